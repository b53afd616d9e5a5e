"""RoI Align."""

from collections.abc import Sequence

import torch
import triton.language as tl
from torch import Tensor

from subpixel.gpu import buffers, plans
from subpixel.gpu.launch import device_function, kernel, launch
from subpixel.gpu.scatter import Sink, accumulate, scatter
from subpixel.gpu.tiles import Corners, Layout, blend, gather, load_tile, store_tile
from subpixel.ops.roi_align.gpu.geometry import Pooling, Region, corners_of, neighbours, region_of
from subpixel.ops.roi_align.record import RoIAlign

# Averages hold more channels a thread, to share the work of placing a sample.
MAXIMUM_BINS = plans.Tile(16, 32)
AVERAGE_BINS = plans.Tile(16, 64)
SPREAD_BINS = plans.Tile(16, 128, threads=256)


def forward(
    out: Tensor, input: Tensor, boxes: Tensor, jet: Tensor | None, selector: Tensor | None, options: RoIAlign
) -> None:
    dtype = buffers.operand_dtype([input, selector], [boxes, jet])
    plan, pooling = _plan(out, options, backward=False), _describe(out, input, boxes, jet, options, dtype)
    image = buffers.pack(_runs_last(input, options), dtype)
    chooser = (
        image if selector is None or selector is input else buffers.pack(_runs_last(selector, options), dtype)
    )
    with buffers.written_as(out, dtype) as result:
        arguments = result, buffers.layout_of(result), image, chooser, pooling, options.spatial_scale
        launch(_forward, plan, *arguments, MAXIMUM=options.mode != "avg")


def backward(
    gradients: Sequence[Tensor],
    grad: Tensor,
    boxes: Tensor,
    jet: Tensor | None,
    selector: Tensor | None,
    options: RoIAlign,
) -> None:
    (d_input,) = gradients
    dtype = buffers.operand_dtype([grad, selector], [d_input, boxes, jet])
    plan, pooling = _plan(grad, options, backward=True), _describe(grad, d_input, boxes, jet, options, dtype)
    grad = buffers.dense(grad, dtype)
    chooser = grad if selector is None else buffers.pack(_runs_last(selector, options), dtype)

    def run(sink: Sink) -> None:
        arguments = grad, buffers.layout_of(grad), sink, chooser, pooling, options.spatial_scale
        launch(_backward, plan, *arguments, MAXIMUM=options.mode != "avg")

    accumulate(_runs_last(d_input, options), dtype, grad.device, run)


def _runs_last(image: Tensor, options: RoIAlign) -> Tensor:
    """The image viewed as (N, H, W, runs, run), where a run is the channels that one bin reads."""
    runs = options.output_size[0] * options.output_size[1] if options.position_sensitive else 1
    return buffers.runs_last(image, runs).transpose(3, 4)


def _plan(pooled: Tensor, options: RoIAlign, backward: bool) -> plans.Plan:
    """A program for each box, tile of bins and block of channels."""
    boxes, channels, rows, columns = pooled.shape
    tile = MAXIMUM_BINS if options.mode != "avg" else SPREAD_BINS if backward else AVERAGE_BINS
    return plans.Plan(
        boxes * plans.blocks(rows * columns, tile.pixels) * plans.blocks(channels, tile.channels), tile
    )


def _describe(
    pooled: Tensor, image: Tensor, boxes: Tensor, jet: Tensor | None, options: RoIAlign, dtype: torch.dtype
) -> Pooling:
    (_, channels, rows, columns), (images, _, height, width) = pooled.shape, image.shape
    boxes = boxes.to(buffers.sum_dtype(dtype)).contiguous()
    return Pooling(
        boxes,
        boxes if jet is None else jet.to(boxes.dtype).contiguous(),
        jet is not None,
        images,
        height,
        width,
        channels,
        plans.blocks(channels, buffers.vector(dtype)),
        rows,
        columns,
        options.sampling_ratio,
        options.aligned,
        options.position_sensitive,
        options.mode == "onnx_max",
    )


@kernel
def _forward(
    first: tl.int64,
    out: tl.tensor,
    layout: Layout,
    image: tl.tensor,
    selector: tl.tensor,
    pooling: Pooling,
    scale: tl.float64,
    TILE: tl.constexpr,
    MAXIMUM: tl.constexpr,
) -> None:
    program = first + tl.program_id(0).to(tl.int64)
    region = region_of(program, pooling, scale, 128 // out.dtype.element_ty.primitive_bitwidth, TILE)
    if MAXIMUM:
        corners = _winners(region, selector, pooling.by_corner)
        total = blend(corners, gather(image, corners, region.channel, region.lanes))
    else:
        total = tl.full(region.live.shape, 0, region.y.start.dtype)
        for row in range(region.y.steps):
            y = neighbours(region.y, row, True)
            for column in range(region.x.steps):
                corners = corners_of(region, y, neighbours(region.x, column, True))
                total += blend(corners, gather(image, corners, region.channel, region.lanes))
        total *= _share(region)
    total = tl.where(region.broken, float("nan"), total)
    store_tile(out, layout, region.box, region.bin, region.channel, total, region.live)


@kernel
def _backward(
    first: tl.int64,
    grad: tl.tensor,
    layout: Layout,
    sink: Sink,
    selector: tl.tensor,
    pooling: Pooling,
    scale: tl.float64,
    TILE: tl.constexpr,
    MAXIMUM: tl.constexpr,
) -> None:
    program = first + tl.program_id(0).to(tl.int64)
    region = region_of(program, pooling, scale, 128 // grad.dtype.element_ty.primitive_bitwidth, TILE)
    grads = load_tile(grad, layout, region.box, region.bin, region.channel, region.live).to(
        region.y.start.dtype
    )
    if MAXIMUM:
        scatter(sink, _winners(region, selector, pooling.by_corner), region.channel, region.lanes, grads)
    else:
        grads *= _share(region)
        for row in range(region.y.steps):
            y = neighbours(region.y, row, True)
            for column in range(region.x.steps):
                corners = corners_of(region, y, neighbours(region.x, column, True))
                scatter(sink, corners, region.channel, region.lanes, grads)


@device_function
def _share(region: Region) -> tl.tensor:
    """What one visited sample counts for in its bin's average."""
    y, x = region.y, region.x
    return (y.stride * x.stride).to(y.count.dtype) / (y.count * x.count)


@device_function
def _winners(region: Region, selector: tl.tensor, by_corner: tl.tensor) -> Corners:
    """For each bin and channel, the corners of the largest sample of ``selector``, or the one largest corner.

    The first of equals wins, and so does the first NaN.
    """
    best = tl.full(region.live.shape, float("-inf"), region.y.start.dtype)
    best_row = tl.full(region.live.shape, 0, tl.int32)
    best_column, best_corner = best_row, best_row
    for row in range(region.y.steps):
        y = neighbours(region.y, row, False)
        for column in range(region.x.steps):
            x = neighbours(region.x, column, False)
            corners = corners_of(region, y, x)
            values = gather(selector, corners, region.channel, region.lanes)
            parts = [corners.weight[k] * values[k] for k in (0, 1, 2, 3)]
            whole = parts[0] + parts[1] + parts[2] + parts[3]
            for k in tl.static_range(4):  # without ``by_corner`` the same value competes four times
                value = tl.where(by_corner, parts[k], whole)
                wins = y.exists & x.exists & (best == best) & ~(value <= best)
                best = tl.where(wins, value, best)
                best_row = tl.where(wins, tl.cast(row, tl.int32), best_row)
                best_column = tl.where(wins, tl.cast(column, tl.int32), best_column)
                best_corner = tl.where(wins, k, best_corner)
    corners = corners_of(
        region, neighbours(region.y, best_row, True), neighbours(region.x, best_column, True)
    )
    valid = [corners.valid[k] & (~by_corner | (best_corner == k)) for k in (0, 1, 2, 3)]
    return Corners(corners.address, valid, corners.weight)
