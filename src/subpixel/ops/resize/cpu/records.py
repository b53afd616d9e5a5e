"""What the planners of resizing pass to its kernels.

A *tap* is one input pixel of an output, with its weight. A *band* is a stretch of an axis that one task
takes, and a range from ``first`` to ``end`` excludes ``end``. An exact position is held as a whole number
and a *part*, which is the numerator of its fraction.
"""

import enum
from typing import Literal, NamedTuple

from subpixel.cpu.records import (
    Address,
    Bytes,
    Doubles,
    Ints,
    OwnBytes,
    OwnDoubles,
    OwnInts,
    OwnReals,
    Reals,
    View,
)


class Order(enum.IntEnum):
    """Which axis of a tile is resampled first."""

    COLUMNS_FIRST = 0
    ROWS_FIRST = 1
    BOTH_AT_ONCE = 2


class Band(NamedTuple):
    """Gives a band's outputs and inputs. A kernel reads one row, and the planner holds whole columns."""

    first_output: Ints
    end_output: Ints
    first_input: Ints
    end_input: Ints


class SparseAxis(NamedTuple):
    """Output o has the taps from ``starts[o]`` to ``starts[o + 1]``."""

    starts: Ints
    inputs: Ints
    weights: Reals
    bands: Ints  # rows of Band
    band_count: int
    resampled: int  # 0: the identity, with no matrix


class Shuffles(NamedTuple):
    """Resamples a chunk of columns at once, by permuting one vector of the input for each tap."""

    chunks: int = 0  # of a band; 0 if the columns do not allow it
    taps: int = 0
    places: Ints = 0  # [band][chunk]: where it goes and where it reads, within the band
    lanes: Bytes = 0  # [band][chunk][tap][lane], as 32-bit integers
    weights: Reals = 0


class Blending(NamedTuple):
    """The arrays and buffers of ``blend.resample``."""

    source: View  # as (outer, row, column × inner)
    target: View
    source_in_place: int
    target_in_place: int
    reader: int  # movers for reals
    writer: int
    shuffles: Shuffles
    inner: int  # values of a pixel
    order: int  # an Order
    needed: Bytes  # [plane]: whether a later pass reads it; the pattern repeats
    period: int
    transposed_rows: int  # how many are transposed at once to resample columns; 0 for none
    source_tile: OwnReals
    target_tile: OwnReals
    middle: OwnReals  # the tile between the two axes
    transposed_source: OwnReals
    transposed_target: OwnReals


DOUBLED_SIZES = 4, 1, 2, 8, 3, 12  # the bytes of the pixels that ``pick`` doubles by a fixed shuffle


class Picking(NamedTuple):
    """The argument of ``pick.pick``, which copies each output's nearest pixel."""

    source: Bytes
    source_plane: Address  # strides, in bytes
    source_row: Address
    target: Bytes
    shuffles: Shuffles
    rows: Ints  # the source's row for each of the target's
    columns: Ints
    target_rows: int
    target_columns: int
    pixel_bytes: int
    inner_columns: Address  # how many columns are followed by a pixel in both rows, and may be overrun
    doubles: int  # whether each pixel has such a size and is repeated once, in rows of 96 bytes or more
    total_rows: int  # of all planes
    task_rows: int
    is_zen: int  # AMD's processors need no prefetch of a line that one store fills


class Placing(NamedTuple):
    """The adjoint of picks that take no pixel twice. Its source is the gradient of their result."""

    source: Bytes
    source_plane: Address  # strides, in bytes
    source_row: Address
    target: Bytes
    rows: Ints  # the source's row for each of the target's, or −1
    columns: Ints  # for each pixel that is placed, its offsets in a row of the source and of the target
    placed: int  # pixels in a row
    target_rows: int
    row_bytes: int  # of the target
    pixel_bytes: int
    total_rows: int  # of all planes
    task_rows: int


RUN_BYTES = 32  # of each row, that are searched at once for the end of a run of one label

# Who wins a tie: the nearest pixel's label or else the lowest; the lowest; or the highest. With "half", the
# highest label that has half of the weight wins, or else 0. All but the first need weights that are floats.
Rule = Literal["nearest", "lowest", "highest", "half"]


class VoteAxis(NamedTuple):
    first: int  # and end: its entries, one for each output
    end: int
    step: int  # bytes from the low tap to the high one


class Voting(NamedTuple):
    """Describes a resize of labels. The last axis is that of the columns, and the others are *outer*."""

    source: Bytes
    target: Bytes
    length: int  # of a row of the source
    columns: int
    rows: int  # of all planes
    task_rows: int
    axes: Ints  # rows of VoteAxis
    outer_axes: int
    voters: Ints  # the axes with two taps, and in any case the last
    rank: int  # how many those are
    offsets: Ints  # [entry]: of the low tap, in bytes
    nearest: Bytes  # [entry]: 1 if the high tap is the nearest, as 32-bit integers
    repeats: Bytes  # [entry]: 1 if both weights are for the nearest tap
    weights: Ints  # [entry][tap], as int64 or float64
    low_shares: Reals  # [entry]: the weights in float32
    high_shares: Reals
    limits: Reals  # half of all shares, and the margin within which totals of them are too close to call
    lowest: Ints  # [column]: the first input that this or any later column reads
    reached: Ints  # [input]: the first column that reads this or any later input
    has_runs: int  # whether to search for runs of one label
    windows: int  # if not 0, a vector of outputs has its low taps within this many vectors of inputs
    is_unsigned: int
    places: OwnInts  # [axis]: the entry of the current output
    row: OwnBytes  # one of the target, with room after it
    keys: OwnInts  # [tap]: one output's labels,
    products: OwnBytes  # and their weights


class VoteTraits(NamedTuple):
    """Chooses a compiled variant for labels."""

    itemsize: int
    rank: int  # 0: too high for vectors
    bits: int  # of an exact total; 0 for float64
    rule: Rule


class Filter(enum.IntEnum):
    """The filters that kernels compute themselves, without a table from the planner."""

    NEAREST = 0
    TOUCHED = 1  # the areas, named as in ``areas``
    COVERED = 2
    CENTRES = 3
    TWO_PIXELS = 4
    WITHOUT_SLIVERS = 5
    LINEAR = 6
    CUBIC = 7
    LANCZOS = 8
    HAMMING = 9
    MKS2013 = 10
    MKS2021 = 11


class FilterNumbers(NamedTuple):
    parameter: float  # of the filter, or an area's scale
    shrink: float  # 1 / the filter's stretch


class AxisFilter(NamedTuple):
    """Gives the weights of m outputs, each ``whole + part / denominator`` pixels after the one before."""

    n: Address
    m: int
    whole: int
    part: int
    denominator: int
    filter: int  # a Filter
    width: int  # taps of an output
    exclude_outside: int
    numbers: Doubles  # one row of FilterNumbers
    picks: Ints  # for nearest


class StreamBand(NamedTuple):
    """The outputs and inputs of one task in ``stream``."""

    first_output: int
    end_output: int
    first_input: int
    end_input: int
    floor: int  # and part: where the first output lies
    part: int


class Stream(NamedTuple):
    """The arrays and buffers of the kernels in ``stream``, which resize an axis without a table."""

    inputs: View  # the input or its gradient, as (outer, line, pixel)
    outputs: View
    lines: int
    group: int  # lines handled at once,
    piece: int  # taps and outputs,
    span: int  # and inputs
    bands: Ints  # rows of StreamBand
    band_count: int
    divisors: Doubles  # [output], for the gradient of a filter that is wider than a piece
    weights: OwnDoubles
    places: OwnInts  # [output]: of the first of two pixels, in the input tile
    common: OwnDoubles  # [line]: the value of all pixels so far, or NaN
    input_tile: OwnDoubles  # [line][input]
    output_tile: OwnDoubles  # [line][output]


class BlendTraits(NamedTuple):
    """Chooses a compiled variant for blending."""

    keeps_flat: bool
    is_long: bool


class PictureTraits(NamedTuple):
    """Chooses a compiled variant for pictures."""

    stored: str
    channels: int
    keeps_flat: bool
    is_fixed_point: bool = False  # whether the columns' weights are 16-bit integers


class DenseAxis(NamedTuple):
    """Every output has the same number of adjacent taps, from its entry in ``firsts`` on."""

    floor: int  # and part: where the first output lies
    part: int
    antialias: int
    taps: int
    firsts: Ints  # ascending
    weights: Reals  # [output][tap]


LOAD_BYTES = 16  # of each row, that ``fixed_point`` transposes at once


class FixedPointSummary(NamedTuple):
    bits: int  # the binary places of the weights
    steps: int  # the most pairs that an output reads
    chunks: int


class Chunk(NamedTuple):
    """Some outputs whose transposed pixels fit the first cache. It ends where the next one starts."""

    first_load: int
    first_pixel: int


class FixedPoint(NamedTuple):
    """Holds the tables that only ``fixed_point`` has."""

    summary: Ints = 0  # one row of FixedPointSummary
    loads: Ints = 0  # the offset of each in a row
    chunks: Ints = 0  # rows of Chunk
    chunk_pairs: int = 0  # A chunk ends once it has so many.


class PictureTables(NamedTuple):
    """The tables that ``picture_tables.tabulate`` fills for ``pictures.resize``."""

    ranks: Ints  # [row + 1]: how many rows before it have a weight
    needed: Ints  # [rank]: the row
    starts: Ints  # [vector][slot]: its first value in a row. In fixed point, [pixel]: its chunk's pair
    across: Reals  # [vector][step][slot][tap]. In fixed point, [pixel][step]: two 16-bit integers
    fixed_point: FixedPoint
    channels: int
    pixels: int  # in whole blocks
    slots: int  # of a vector
    taps: int  # of a step
    steps: int
    is_elastic: int  # whether the filters hold only lengths, from which the kernel finds their steps
    weights: OwnDoubles


class Pictures(NamedTuple):
    """Says where the pictures are. Strides are in bytes."""

    source: Address
    source_picture: Address
    source_row: Address
    target: Address
    target_picture: int
    target_row: int
    target_channel: int  # if not 0, the target has planes although the source has none
    height: int  # of the target
    width: int
    rounds: int  # whether to round between the axes
    is_listed: int  # whether ``source`` and ``target`` point to tables of the rows' addresses, as in Pillow
    bands: int
    row: OwnBytes  # one of the target, before it is split into planes


class PictureBlending(NamedTuple):
    """The tables and buffers of ``pictures.resize``."""

    source_bytes: Address  # of a row of the source,
    slack: int  # and beyond it that may be loaded
    source_end: Address  # or if its rows are listed, their number
    taps: int  # these three are the DenseAxis of the rows
    firsts: Ints
    down: Reals
    ranks: Ints  # these five are as in PictureTables
    needed: Ints
    starts: Ints
    across: Reals
    fixed_point: FixedPoint
    blocks: int
    steps: int
    steps_per_load: int
    has_alpha: int  # whether the colours of the source must be multiplied by its fourth channel
    is_padded: int  # in fixed point, whether to skip the fourth channel, which Pillow's RGB leaves unused
    windows: int  # if not 0, a slot is a lane, and a block's taps are permuted out of this many vectors
    ring_step: int  # from row to row
    ring_mask: int  # the ring's rows, less one
    spare: OwnBytes  # copies of rows at the very end of the source
    rows: OwnInts  # the addresses of the rows that are being read,
    row_weights: OwnReals  # and their weights
    ring: OwnReals
    pairs: OwnBytes  # a chunk's transposed pixels
