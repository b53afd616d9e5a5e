"""What the planners of these kernels pass to them. Steps in images count bytes.

A *map* is an item of float32 planes, and a *pack* is as many maps as have one tile of positions together.
"""

from typing import NamedTuple

from subpixel.cpu.records import Address, Bytes, Doubles, OwnBytes, OwnReals, Reals, View
from subpixel.ops.sample.cpu.records import Word


class MapTraits(NamedTuple):
    taps: int  # on each axis


class Maps(NamedTuple):
    """The argument of the kernels in ``maps``."""

    image: Address
    gradient: Address  # of the image, with the same steps; 0 if it is not wanted
    item_step: Word
    channel_step: Word
    row_step: Word
    column_step: Word
    items: Word
    channels: Word
    height: Word
    width: Word
    numbers: Doubles  # [axis]: rows of Numbers
    constants: Reals  # [Constant]
    is_blank: Word  # whether the fill lies beyond the border, or else the nearest pixel
    is_grid: Word
    positions: View  # as (item, component, position)
    has_pairs: Word  # whether that is a dense array of (item, position, component)
    samples: View  # or their gradient
    slopes: View  # like the positions
    length: Word  # positions of an item
    pack: Word  # its maps
    packs: Word  # of a task,
    stretch: Word  # and the positions that it takes of each
    map_starts: Bytes  # [position of a tile]: the offset of its map in the pack, as 32-bit integers


class MapBuffers(NamedTuple):
    """Each worker's private memory. All are [row][position of the tile]."""

    positions: OwnReals  # [axis]
    signs: OwnReals  # [axis]: the slope of the border's rule, and then that of the samples
    starts: OwnBytes  # of the squares, as 32-bit integers
    substitutes: OwnReals  # the result where there is no sample,
    present: OwnBytes  # and −1 where there is one, as 32-bit integers
    values: OwnReals  # [channel]
    parts: OwnReals  # [position][pixel of its square]: what that gets of a gradient. Before, the positions


class PictureTraits(NamedTuple):
    channels: int


class Pictures(NamedTuple):
    """Describes a warp by a matrix. The target's planes are dense."""

    source: Address
    source_item: Address
    source_plane: Address
    source_row: Address
    height: Address
    width: Address
    new_height: Address
    new_width: Address
    target: Address
    planes: Word  # of an item
    pixel_bytes: Word
    matrix: View  # as (item, row, column)
    is_projective: Word
    is_blank: Word
    fills: Bytes  # [plane][4]: floats for the channels of a pixel; or its bytes, and then those for a NaN
    bands: Word  # of an item


class PictureBuffers(NamedTuple):
    matrix: OwnReals
    positions: OwnReals  # [axis][position of a row's tile]
    starts: OwnBytes  # of the squares or of the nearest pixels, as 32-bit integers
    last: OwnBytes  # a row's last pixels, if they are fewer than a vector
