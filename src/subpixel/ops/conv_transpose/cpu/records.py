"""What the planners pass to the kernels, and the words that they share.

A pass reads a *source* and writes a *target*: forward the input and the result, and backward the reverse.
A *tap* is a place in the convolution's window, and a *term* is a pair of a source channel and a tap.
A *team* has its own partial sum of the weight's gradient. A range excludes its ``end``.
"""

from typing import NamedTuple

import numpy as np

from subpixel.cpu.records import Ints, OwnReals, Reals, View


class ConvAxis(NamedTuple):
    """The geometry of the convolution along one axis."""

    input: int  # these three are lengths
    result: int
    kernel: int
    stride: int
    dilation: int
    padding: int  # at the low end

    @property
    def starts(self) -> np.ndarray:
        """Return where each tap puts the first input."""
        return np.arange(self.kernel, dtype=np.int64) * self.dilation - self.padding


# ---- Vectors across pixels


class Phased(NamedTuple):
    """An array, and its tile of [channel][phase down][phase across][row][column].

    A *phase* holds the pixels that are a stride apart, so that a tap is a fixed offset in it.
    """

    array: View
    height: int
    width: int
    stride_y: int
    stride_x: int
    top: int  # where the tile starts, from the first pixel of the target's
    left: int
    rows: int
    columns: int
    plane: int  # the step from phase to phase
    channels: int  # of a group
    chunk: int  # channels that are moved at once
    tile: OwnReals


class Planes(NamedTuple):
    """The tiles of the source and the target, for the kernels in ``planes``."""

    source: Phased
    target: Phased
    pitch: int  # the step from row to row, in both tiles
    tiles_down: int
    tiles_across: int
    images: int
    vector_starts: Ints  # of the vectors that cover the target's tile
    vector_counts: Ints  # [rows]: how many of them cover that many rows
    interleaved: OwnReals  # a chunk of the strided array, as [channel][phase down][row][column·stride_x]
    reader: int  # movers for reals
    writer: int
    zips: int  # whether a group's one channel has two phases across, which go straight into the array


class Parts(NamedTuple):
    """A *part* is the target channels of one task: some whole groups, or some of one group's channels."""

    groups: int
    part_groups: int
    part_channels: int  # in each of its groups
    group_parts: int  # into which a group is cut
    terms: int  # of one target channel, in all its phases
    first_terms: Ints  # [phase + 1]
    offsets: Ints  # [term]: in the source's tile
    packed: Reals  # [block of target channels][1 + term][channel], with the bias first


class Packing(NamedTuple):
    """Says where ``planes.pack`` finds the weights and the bias."""

    weight: Reals
    group_step: int
    target_step: int
    targets: int  # the target channels of a group
    blocks: int  # the most of a part, in each group
    offsets: Ints  # [term]: among the weights
    bias: View


class Sums(NamedTuple):
    """The teams' partial sums of the weight's gradient."""

    start: Reals  # [team], and then as the weight
    teams: int


# ---- Vectors across the channels of a depthwise convolution


class Band(NamedTuple):
    """Some rows of the target, and the rows of the source that they read."""

    first: int
    end: int
    source_first: int
    source_end: int


class ColumnSet(NamedTuple):
    """Columns of the target that are a stride apart and have the same taps."""

    column: int
    columns: int
    first_tap: int
    end_tap: int


class Tap(NamedTuple):
    weight: int  # its offset among the weights
    source: int  # the row that it reads, or the column that it reads for the first of a set


class DepthwiseArray(NamedTuple):
    """An array, which is read or written in place if it holds channels-last reals."""

    array: View
    in_place: int
    width: int
    step: int  # from pixel to pixel
    tile: OwnReals


class Depthwise(NamedTuple):
    """The argument of the kernels in ``depthwise``, whose taps are listed by row and by column."""

    source: DepthwiseArray
    target: DepthwiseArray
    channels: int
    images: int
    band_count: int
    bands: Ints  # rows of Band
    row_starts: Ints  # [target row + 1]: the first of its taps
    row_taps: Ints  # rows of Tap
    set_count: int
    column_sets: Ints  # rows of ColumnSet
    column_taps: Ints  # rows of Tap
    source_stride: int  # from one column of a set to the next
    target_stride: int
    weights: Reals  # [1 + tap][channel], with the bias first; or [team][tap][channel], their gradient
    weight_step: int
    taps: int
    teams: int
    spare: OwnReals  # two vectors


# ---- Vectors across the weights, which stay where they are


class Columns(NamedTuple):
    """The argument of ``columns.spread``, which multiplies first and then adds the products to the result."""

    input: Reals  # [image][pixel][channel]
    input_step: int
    weight: View  # as (channel, output, tap)
    itemsize: int
    in_place: int
    taps_inner: int  # whether the weight has its taps innermost in memory, or else its outputs
    is_contiguous: int  # whether a task's weights for one channel have no gaps
    bias: View
    result: View
    images: int
    task_images: int
    groups: int
    channels: int  # of a group
    outputs: int
    task_outputs: int
    chunk: int  # the channels of one product
    reader: int
    panel: OwnReals
    products: OwnReals  # [pixel][column]
    product_step: int
    transposed: OwnReals  # one pixel's products, as [tap][output]
    sums: OwnReals  # one image of the result, as [pixel][output]


class Gathering(NamedTuple):
    """The argument of ``columns.gather``, which lays out the result's gradient as columns."""

    grad: Reals  # [image][pixel][output]
    outputs: int
    columns: View
    window: OwnReals  # one pixel's columns, as [tap][output]


class WeightProduct(NamedTuple):
    """The argument of ``columns.correlate``, which multiplies those columns by the input."""

    input: View
    images: int
    pixels: int
    columns: Reals  # [pixel][term]
    column_step: int
    d_weight: View  # as (channel, term)
    channels: int
    terms: int
    task_channels: int
    task_terms: int
    inputs: OwnReals  # [channel][pixel]
    sums: OwnReals


# ---- Vectors along the rows of a large kernel


class KernelRows(NamedTuple):
    """The argument of the kernels in ``rows``."""

    input: View
    weight: View  # as (channel, output, tap)
    result: View
    bias: View
    images: int
    groups: int
    channels: int  # of a group
    outputs: int
    block: int  # the most pixels and channels of one product,
    span: int  # and its most taps
    inputs: OwnReals  # [pixel][channel]
    weights: OwnReals  # [channel][tap]; for the input's gradient, [tap][channel]
    columns: OwnReals  # [pixel][tap]
    line: OwnReals  # one row of the result


# ---- Gaps that a long stride leaves


class Filling(NamedTuple):
    """A *segment* is one plane of the result, or one channels-last image."""

    result: View  # as (segment, repeat of the pattern, element)
    bias: View
    segments: int  # of an image
    channels: int  # of a segment
    length: int  # the elements of a segment,
    piece: int  # of a task,
    period: int  # and of the pattern
    pattern: OwnReals


class Compact(NamedTuple):
    """The argument of ``gaps.copy``: a result, and an array of only its pixels that a tap reaches."""

    result: View
    reads: int
    channels: int
    compact: Reals
    image_step: int
    channel_step: int
    pixel_step: int
