"""What the planners pass to the kernels. A pass reads a *source* and writes a *target*.

In the forward pass those are the input and the result; for the input's gradient, the reverse.
"""

from typing import NamedTuple

import numpy as np

from subpixel.cpu.records import Ints, OwnReals, Reals, View


class Axis(NamedTuple):
    n: int  # of the input
    m: int  # of the result
    kernel: int
    stride: int
    dilation: int
    padding: int  # at the low end

    @property
    def starts(self) -> np.ndarray:
        """Where each tap puts the first input."""
        return np.arange(self.kernel, dtype=np.int64) * self.dilation - self.padding


# ---- Vectors across pixels


class Side(NamedTuple):
    """An array, and its tile of [channel][phase down][phase across][row][column].

    A *phase* holds the pixels that are a stride apart, so that a tap is a fixed offset in it.
    """

    array: View
    height: int
    width: int
    down: int  # the strides
    across: int
    top: int  # where the tile starts, from the first pixel of the target's
    left: int
    rows: int
    columns: int
    plane: int  # from phase to phase
    group: int  # channels of a group
    chunk: int  # channels that are moved at once
    tile: OwnReals


class Planes(NamedTuple):
    source: Side
    target: Side
    pitch: int  # from row to row, in both tiles
    tiles_down: int
    tiles_across: int
    images: int
    spots: Ints  # where the vectors start that cover the target's tile
    covering: Ints  # [rows]: how many of them cover that many rows
    woven: OwnReals  # a chunk of the strided side, as [channel][phase down][row][column·across]
    reader: int  # movers for reals
    writer: int


class Parts(NamedTuple):
    """A part is a ``bundle`` of whole groups, or a ``share`` of one group's targets."""

    groups: int
    bundle: int
    share: int
    splits: int  # of a group
    depth: int  # terms of one target channel, in all its phases
    phases: Ints  # [phase + 1]: the first term
    reach: Ints  # [term]: the offset in the source's tile
    packed: Reals  # [block of targets][1 + term][target], with the bias first


class Packing(NamedTuple):
    weight: Reals
    group_step: int
    target_step: int
    targets: int  # of a group
    blocks: int  # the most of a share
    places: Ints  # [term]: the offset of its weight
    bias: View


class Sums(NamedTuple):
    start: Reals  # [team], and then as the weight
    teams: int


# ---- Vectors across the channels of a depthwise convolution


class Pixels(NamedTuple):
    """An array, which is read or written in place if it holds channels-last reals."""

    array: View
    in_place: int
    width: int
    step: int  # from pixel to pixel
    tile: OwnReals


class Depthwise(NamedTuple):
    source: Pixels
    target: Pixels
    channels: int
    images: int
    band_count: int
    bands: Ints  # [band]: first and last row of the target, and of the source
    row_starts: Ints  # [target row + 1]: the first of its taps
    row_taps: Ints  # [tap]: the offset among the weights, the source row
    run_count: int
    runs: Ints  # [run]: columns with the same taps. The first, their number, first and last tap
    column_taps: Ints  # [tap]: the offset among the weights, the source column of the run's first
    source_stride: int  # from one column of a run to the next
    target_stride: int
    weights: Reals  # [1 + tap][channel], with the bias first; or [team][tap][channel], their gradient
    weight_step: int
    taps: int
    teams: int
    spare: OwnReals  # two vectors


# ---- Vectors across the weights, which stay where they are


class Columns(NamedTuple):
    input: Reals  # [image][pixel][channel]
    input_step: int
    weight: View  # as (channel, output, tap)
    itemsize: int
    in_place: int
    taps_inner: int  # whether the weight has its taps innermost in memory, or else its outputs
    is_run: int  # whether a block's weights for a channel have no gaps
    bias: View
    result: View
    images: int
    bundle: int  # images of a task
    groups: int
    channels: int  # of a group
    outputs: int
    block: int  # outputs of a task
    depth: int  # channels of one product
    reader: int
    panel: OwnReals
    products: OwnReals  # [pixel][column]
    product_step: int
    turned: OwnReals  # one pixel's, as [tap][output]
    sums: OwnReals  # one image of the result, as [pixel][output]


class Gathering(NamedTuple):
    grad: Reals  # [image][pixel][output]
    outputs: int
    columns: View
    window: OwnReals  # one pixel's, as [tap][output]


class Outer(NamedTuple):
    """The weight's gradient."""

    input: View
    images: int
    pixels: int
    columns: Reals
    step: int
    grad: View  # as (channel, term)
    channels: int
    depth: int
    share: int  # channels of a task,
    chunk: int  # and its terms
    left: OwnReals  # [channel][pixel]
    sums: OwnReals


# ---- Vectors along the rows of a large kernel


class Rows(NamedTuple):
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
    terms: OwnReals  # [pixel][tap]
    line: OwnReals  # one row of the result


# ---- Gaps that a long stride leaves


class Filling(NamedTuple):
    """A *run* is one plane of the result, or one channels-last image."""

    result: View  # as (run, repeat of the pattern, element)
    bias: View
    runs: int  # of an image
    channels: int  # of a run
    length: int  # the elements of a run,
    piece: int  # of a task,
    period: int  # and of the pattern
    pattern: OwnReals


class Compact(NamedTuple):
    result: View
    reads: int
    channels: int
    compact: Reals
    image_step: int
    channel_step: int
    pixel_step: int
