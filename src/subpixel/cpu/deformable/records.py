"""What the deformable engine's planners pass to its kernels."""

from typing import NamedTuple

from subpixel.cpu.records import Address, Ints, OwnInts, OwnReals, Reals, View


class Traits(NamedTuple):
    """Chooses a compiled variant."""

    mixing: str  # what follows the sampling: "matrix", "depthwise" or a plain "sum" over the taps
    corners: int  # 2, 4 or 8 for linear samples along 1, 2 or 3 axes; 1 for taps on an image's whole pixels
    sliced: bool = False  # the planner decides: see Sampling.slice

    @property
    def rank(self) -> int:
        return self.corners.bit_length() - 1 or 2


class Geometry(NamedTuple):
    """What is to be sampled. A *group* is an offset group; a *filter* is a weight group."""

    pixels: int  # of one output image
    axes: Ints  # [axis]: length of the result, stride
    taps: int
    groups: int
    terms: int  # of the mask: 0, 1, or as many as corners for a jet
    x_first: int  # whether a position's numbers are in the reverse order of the axes
    edge: int  # whether the last pixel of an axis extends to the border
    tap_reals: Reals  # [tap]: the axes' whole starts, their rests, their scales; lowest coordinate inside
    tap_ints: Ints  # [tap]: each axis's length and the first pixel of the map that it samples
    filters: int
    outputs: int  # of one filter


class Tiling(NamedTuple):
    """How the work is cut up, and the steps within the buffers."""

    tile: int  # pixels handled at once
    tiles: int  # of one image
    blocks: Ints  # [block + 1]: first run, first product
    block_count: int
    runs: Ints  # [run]: group, first channel, channels, first column, columns from tap to tap
    products: Ints  # [product]: filter, its first channel, channels, first column, two packed offsets
    padded: int  # a filter's outputs, rounded up to whole vectors
    panel: int  # width of a panel of packed weights
    slice: int  # if not 0, images are held in slices of this many channels, each with a spare pixel
    channel_step: int  # a run starts this far into an image for each channel before it
    plane_step: int
    column_step: int
    output_step: int


class Buffers(NamedTuple):
    """Each worker's private memory."""

    origins: OwnReals  # [axis][pixel]
    planes: OwnReals  # [group][tap][axis][pixel], then [term][group][tap][pixel]
    sources: OwnInts  # the tap table: addresses of the corners in the image,
    targets: OwnInts  # their addresses in the image's gradient,
    shares: OwnReals  # and their weights
    dots: OwnReals  # [tap][pixel][corner]
    columns: OwnReals  # [pixel][column]; for depthwise weights, one tile's gradient [tap][channel]
    rows: OwnReals  # [pixel][output]
    zeros: OwnReals  # the pixel that missing corners read,
    dump: OwnReals  # and the one that they add to
    starts: OwnInts  # of the image and the window, when the table holds offsets into slices
    span: OwnInts  # the range of pixels that the table touches


class Sampling(NamedTuple):
    """One shape's plan."""

    problem: Geometry
    tiling: Tiling
    own: Buffers


class Operands(NamedTuple):
    image: Address  # of channels-last reals
    image_stride: int  # bytes
    pixel_stride: int
    weights: Reals  # packed
    positions: View
    mask: View
    mask_term: int  # bytes from term to term
    rows: View  # the result, or its gradient
    bias: View


class Split(NamedTuple):
    """How a backward pass is shared out. A task is one team's work on one part of the channels."""

    images: int
    bands: int  # an image's tiles are cut into bands; teams take the bands in turn
    teams: int
    parts: Ints  # [part + 1]: first block, first channel, first packed weight
    part_count: int
    channels: int
    filter_channels: int
    group_channels: int
    pixels: int  # of the image
    held: int  # pixels of a window
    firsts: Ints  # [band]: the first of those
    widest: int  # part
    slice: int
    packed_size: int


class Gradients(NamedTuple):
    image: View
    in_place: int  # whether the windows are the image's gradient itself
    windows: Reals
    spans: Ints  # [image][band][part]: the pixels that the window holds
    blank: Reals  # [channel]: what the image's gradient starts from
    positions: View
    mask: View
    mask_term: int
    part_images: int  # parts that share a group write copies, this many images apart
    weights: Reals  # [team][packed]
    wants_weights: int


class Merge(NamedTuple):
    tile: int
    rows: OwnReals


class Packing(NamedTuple):
    weight: View  # as (output, channel, tap)
    real_mover: int  # for reals, in the same direction
    packed: Reals
    transposed: int
    copies: int  # to sum when unpacking
    packed_size: int
    spare: OwnReals  # room for two panels


class Lean(NamedTuple):
    weight: View  # as (row, term)
    in_place: int
    columns: Reals  # [pixel][term]
    result: View
    bias: View
    rows: int
    depth: int
    pixels: int  # of an image,
    total: int  # and of all
    share: int  # rows of a task,
    tile: int  # and its pixels
    chunk: int  # terms of one product
    offsets: Ints  # [pixel] among the columns
    spots: Ints  # [vector] in a chunk
    sums: OwnReals  # [row][pixel]
    spare: OwnReals  # a block of rows, if they are not read in place
