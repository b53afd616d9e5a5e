"""What the deformable engine's planners pass to its kernels, and the words that they share.

A *tap* is a place in the convolution's window, and a *sample* is what one tap reads for one result pixel: a
blend of the *corners* around its position. A *group* of channels shares its positions and mask, and a
*filter* is a group of channels that shares its weights. A range from ``first`` to ``end`` excludes ``end``.
"""

from typing import Literal, NamedTuple

from subpixel.cpu.records import Address, Ints, OwnInts, OwnReals, Reals, View


class Traits(NamedTuple):
    """Chooses a compiled variant."""

    mixing: Literal["matrix", "depthwise", "sum"]  # how the samples of a pixel make its outputs
    corners: int  # 2, 4 or 8 for linear samples along 1, 2 or 3 axes; 1 for taps on an image's whole pixels
    sliced: bool = False  # the planner decides: see Tiling.slice

    @property
    def rank(self) -> int:
        return self.corners.bit_length() - 1 or 2


# ---- The rows of tables, which kernels read with ``bridge.row_of``


class Range(NamedTuple):
    first: int
    end: int


class ResultAxis(NamedTuple):
    length: int
    stride: int  # of the convolution


class Block(NamedTuple):
    """Channels whose samples fit in the cache at once. Groups cut it into runs, and filters into products."""

    first_run: int
    first_product: int
    end_run: int
    end_product: int


class Run(NamedTuple):
    """Adjacent channels of one group, which one tap table serves."""

    group: int
    first_channel: int
    channels: int
    first_column: int
    tap_step: int  # columns from tap to tap


class Product(NamedTuple):
    """Adjacent channels of one filter, whose samples are multiplied by one matrix of weights."""

    filter: int
    first_channel: int  # within the filter
    channels: int
    first_column: int
    packed: int  # where that matrix starts among the packed weights,
    transposed: int  # and among the transposed ones


class Part(NamedTuple):
    """The blocks that one task of a backward pass takes, with their channels and packed weights."""

    first_block: int
    first_channel: int
    first_weight: int
    end_block: int
    end_channel: int
    end_weight: int


# ---- The arguments of kernels


class Geometry(NamedTuple):
    """What is to be sampled."""

    pixels: int  # of one result image
    axes: Ints  # a ResultAxis for each axis
    taps: int
    groups: int
    terms: int  # of the mask: 0, 1, or as many as corners for a jet
    x_first: int  # whether a position's numbers are in the reverse order of the axes
    clamps: int  # whether the last pixel of an axis extends to the border
    tap_reals: Reals  # [tap]: the axes' whole starts, their rests, their scales; lowest coordinate inside
    tap_ints: Ints  # [tap]: each axis's length and the first pixel of the map that it samples
    filters: int
    outputs: int  # of one filter


class Tiling(NamedTuple):
    """How the work is cut up, and the steps within the buffers."""

    tile: int  # pixels handled at once
    tiles: int  # of one image
    blocks: Ints  # rows of Block
    block_count: int
    runs: Ints  # rows of Run
    products: Ints  # rows of Product
    padded: int  # a filter's outputs, rounded up to whole vectors
    panel: int  # width of a panel of packed weights
    slice: int  # if not 0, images are held in slices of this many channels, each with a spare pixel
    channel_step: int  # a run starts this far into an image for each channel before it
    plane_step: int
    column_step: int
    output_step: int


class Buffers(NamedTuple):
    """Each worker's private memory, which holds one tile."""

    origins: OwnReals  # [axis][pixel]: where each pixel's window starts
    planes: OwnReals  # positions [group][tap][axis][pixel], then the mask [term][group][tap][pixel]
    sources: OwnInts  # the tap table: addresses of the corners in the image,
    targets: OwnInts  # their addresses in the accumulator,
    coefficients: OwnReals  # and what each is multiplied by
    dots: OwnReals  # [tap][pixel][corner]
    columns: OwnReals  # samples [pixel][column]; for depthwise weights, their gradient [tap][channel]
    result: OwnReals  # [pixel][output], or its gradient
    zeros: OwnReals  # the spare pixel that missing corners read,
    sink: OwnReals  # and the one that they add to
    bases: OwnInts  # the addresses of the image and the accumulator, when the table holds offsets into slices
    touched: OwnInts  # one Range: the image's pixels that this band's tables have pointed at


class Sampling(NamedTuple):
    """One shape's plan."""

    geometry: Geometry
    tiling: Tiling
    own: Buffers


class Deformation(NamedTuple):
    """The positions and the mask, or their gradients."""

    positions: View
    mask: View
    term_stride: int  # bytes from term to term of the mask


class Operands(NamedTuple):
    """Says where the arrays of a pass are."""

    image: Address  # of channels-last reals
    image_stride: int  # bytes
    pixel_stride: int
    weights: Reals  # packed
    deformation: Deformation
    result: View  # or its gradient
    bias: View


class Split(NamedTuple):
    """How a backward pass is shared out. A task is one team's work on one part of the channels."""

    images: int
    bands: int  # an image's tiles are cut into bands; teams take the bands in turn
    teams: int
    parts: Ints  # rows of Part
    part_count: int
    channels: int
    filter_channels: int
    group_channels: int
    pixels: int  # of the image
    capacity: int  # the pixels that an accumulator holds
    first_pixels: Ints  # [band]: the first of those
    part_channels: int  # of the widest part
    slice: int
    packed_size: int


class Gradients(NamedTuple):
    """Says where the backward kernel sums each gradient, and where that ends up."""

    image: View
    in_place: int  # whether the accumulators are the image's gradient itself
    accumulators: Reals
    filled: Ints  # a Range for each accumulator: the pixels that it ends up with
    initial: Reals  # [channel]: what the image's gradient starts from
    deformation: Deformation
    part_images: int  # parts that share a group write copies of its gradients, this many images apart
    weights: Reals  # [team][packed]
    wants_weights: int


class Merge(NamedTuple):
    """The argument of ``accumulators.merge``, whose tasks each sum one tile of pixels."""

    tile: int
    sums: OwnReals  # [pixel][channel]


class Packing(NamedTuple):
    """The argument of ``weights.repack``, which moves weights or their gradient to or from panels."""

    weight: View  # as (output, channel, tap)
    real_mover: int  # for reals, in the same direction
    packed: Reals
    transposed: int
    copies: int  # to sum when unpacking
    packed_size: int
    staging: OwnReals  # room for two panels


class Panels(NamedTuple):
    """The columns of the pixels that fill whole vectors, as [panel][column][pixel]. All images count."""

    first: View  # the first panel, as (tap, channel, pixel)
    size: int  # of a panel, in reals
    pixels: int


class UnpackedProduct(NamedTuple):
    """The argument of ``unpacked.multiply``, which reads the weights where they lie."""

    weight: View  # as (output, column)
    in_place: int  # whether the weights are reals, and so need no conversion
    panels: Panels
    columns: Reals  # [pixel][column], of the pixels that follow those of the panels
    result: View
    bias: View
    outputs: int
    depth: int  # the number of columns
    image_pixels: int
    pixels: int  # of all images
    task_outputs: int
    tile: int  # the pixels of a task
    chunk: int  # the columns that are multiplied at once
    pixel_starts: Ints  # [pixel]: where it starts in ``columns``
    vector_starts: Ints  # [vector]: where it starts in a chunk
    sums: OwnReals  # [output][pixel]
    staging: OwnReals  # a chunk of a few outputs' weights, if they are not read in place
