"""What the planners pass to the kernels. Every field is one 64-bit word, or a flat record of them.

Annotations give the kernel its types. Steps between rows of a tile count elements.
"""

from typing import Annotated, NamedTuple

Reals = Annotated[int, "real"]  # the address of float32 or float64 values, as the kernel computes
Doubles = Annotated[int, "float64"]
Ints = Annotated[int, "int64"]
Bytes = Annotated[int, "uint8"]
OwnReals = Annotated[int, "real", "own"]  # an offset into each worker's private memory
OwnInts = Annotated[int, "int64", "own"]


COUNTER_WORDS = 16  # the workers' task counters follow the records, on cache lines of their own


class Header(NamedTuple):
    """Precedes the records of every launch."""

    arrivals: int
    thread_number: int  # a function that numbers the threads; if 0, they are numbered as they arrive
    tasks: int
    workers: int
    private: int
    private_size: int
    zeroed: int


class View(NamedTuple):
    """An array of (image, channel, pixel) that a kernel reads or writes in tiles. Strides are bytes."""

    address: int = 0  # 0: there is no such array
    mover: int = 0  # the function that converts and transposes, in the right direction
    image: int = 0
    channel: int = 0
    pixel: int = 0


class Copy(NamedTuple):
    array: View
    dense: Reals  # [image][slice][pixel][channel]
    width: int  # channels of a slice
    step: int
    spare: int  # whether each slice ends with a pixel of zeros
    channels: int
    pixels: int
    tile: int


# ---- The sampling engine: convolutions, aggregation and attention


class Traits(NamedTuple):
    """Chooses a compiled variant."""

    mixing: str  # what follows the sampling: "matrix", "depthwise" or a plain "sum" over the taps
    corners: int  # 4 for bilinear samples, 1 for taps on whole pixels
    sliced: bool = False  # the planner decides: see Sampling.slice


class Sampling(NamedTuple):
    """One shape's plan. A *group* is an offset group; a *filter* is a weight group."""

    pixels: int  # of one output image
    width: int
    stride_y: int
    stride_x: int
    taps: int
    groups: int
    terms: int  # of the mask: 0, 1, or 4 for a jet
    y_plane: int  # whether y is the second of a position's two numbers
    edge: int  # whether the last pixel of an axis extends to the border
    tap_reals: Reals  # [tap]: y, x, scale of y, scale of x, lowest coordinate that is inside
    tap_ints: Ints  # [tap]: height, width and first pixel of the map that it samples
    tile: int  # pixels handled at once
    tiles: int  # of one image
    blocks: Ints  # [block + 1]: first run, first product
    block_count: int
    runs: Ints  # [run]: group, first channel, channels, first column, columns from tap to tap
    products: Ints  # [product]: filter, its first channel, channels, first column, two packed offsets
    filters: int
    outputs: int  # of one filter,
    padded: int  # and rounded up to whole vectors
    panel: int  # width of a panel of packed weights
    slice: int  # if not 0, images are held in slices of this many channels, each with a spare pixel
    channel_step: int  # a run starts this far into an image for each channel before it
    plane_step: int
    column_step: int
    output_step: int
    origins: OwnReals  # [y or x][pixel]
    planes: OwnReals  # [group][tap][2][pixel], then [term][group][tap][pixel]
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


class Operands(NamedTuple):
    image: int  # address of channels-last reals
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


# ---- RoI Align


class Pooling(NamedTuple):
    backward: int
    mode: int  # 0: average; 1: largest sample; 2: largest weighted corner
    image: View  # the input, or its gradient
    in_place: int  # whether it is channels-last reals, which need no slab
    selector: View
    pooled: View  # the result, or its gradient, as (box, channel, bin)
    sensitive: int
    height: int
    width: int
    bins_y: int
    bins_x: int
    ratio: int
    aligned: int
    narrow: int  # whether coordinates are rounded as in float32
    scale: Doubles
    boxes: Doubles
    jets: Doubles
    has_jets: int
    order: Ints  # the boxes, by image
    jobs: Ints  # [job]: image, first and last in `order`, whether to read the whole image
    channels: int
    block: int  # channels of one task
    capacity: int  # of a tap list
    lists: OwnInts
    list_weights: OwnReals
    tile: OwnReals
    values: OwnReals
    best: OwnReals
    winners: OwnInts
    slab: OwnReals
    selector_slab: OwnReals


# ---- Resize


class Axis(NamedTuple):
    """A sparse matrix by rows, cut into bands of outputs."""

    starts: Ints
    inputs: Ints
    weight: Reals
    bands: Ints  # [band]: first and last output, first and last input
    band_count: int
    resampled: int  # 0: the identity, with no matrix


class Shuffles(NamedTuple):
    """Columns resampled a vector at a time, by permuting one vector of the input for each tap."""

    chunks: int = 0  # of a band; 0 if the columns do not allow it
    taps: int = 0
    places: Ints = 0  # [band][chunk]: where it goes and where it reads, within the band
    lanes: Bytes = 0  # [band][chunk][tap][lane], as 32-bit integers
    weights: Reals = 0


class Blending(NamedTuple):
    source: View  # as (outer, row, column × inner)
    target: View
    source_in_place: int
    target_in_place: int
    reader: int  # movers for reals
    writer: int
    shuffles: Shuffles
    inner: int
    order: int  # 0: columns, then rows; 1: rows, then columns; 2: both at once
    turn: int  # how many rows are transposed at once to resample columns; 0 for none
    first: OwnReals  # a tile of the source,
    last: OwnReals  # of the target,
    middle: OwnReals  # and between the axes
    turned: OwnReals  # transposed rows before
    blended: OwnReals  # and after


class Picking(NamedTuple):
    source: Bytes
    target: Bytes
    shuffles: Shuffles
    rows: Ints
    columns: Ints
    source_rows: int
    source_columns: int
    target_rows: int
    target_columns: int
    item: int  # bytes
    total: int  # rows of all planes
    band: int
