"""RoI Align."""

import math
from collections.abc import Sequence

import torch
import triton.language as tl
from torch import Tensor

from subpixel.gpu import buffers, plans
from subpixel.gpu.launch import device_function, kernel, launch
from subpixel.gpu.scatter import Sink, accumulate, scatter
from subpixel.gpu.tiles import Corners, Layout, blend, gather, load_tile, store_tile
from subpixel.ops.roi_align.gpu.geometry import Pooling, Region, corners_of, neighbours, region_of
from subpixel.ops.roi_align.record import RoIAlign, parts

# Averages hold more channels a thread, to share the work of placing a sample.
MAXIMUM_BINS = plans.Tile(16, 32)
AVERAGE_BINS = plans.Tile(16, 64)
SPREAD_BINS = plans.Tile(16, 128, threads=256)
VOLUME_REGISTERS = 168  # with fewer, the third axis spills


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
        arguments = (
            result,
            buffers.layout_of(_stacked(result)),
            image,
            chooser,
            pooling,
            options.spatial_scale,
        )
        launch(_forward, plan, *arguments, MAXIMUM=options.mode != "avg", RANK=out.ndim - 2)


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
    grad = buffers.dense(_stacked(grad), dtype)
    chooser = grad if selector is None else buffers.pack(_runs_last(selector, options), dtype)

    def run(sink: Sink) -> None:
        arguments = grad, buffers.layout_of(grad), sink, chooser, pooling, options.spatial_scale
        launch(_backward, plan, *arguments, MAXIMUM=options.mode != "avg", RANK=d_input.ndim - 2)

    accumulate(_runs_last(d_input, options), dtype, grad.device, run)


def _stacked(image: Tensor) -> Tensor:
    """A volume as an image of its planes, one below the other. A dense one is never copied."""
    return image if image.ndim == 4 else image.flatten(2, 3)


def _runs_last(image: Tensor, options: RoIAlign) -> Tensor:
    """The image viewed as (N, H, W, runs, run), where a run is the channels that one bin reads."""
    return buffers.runs_last(_stacked(image), parts(options)).transpose(3, 4)


def _plan(pooled: Tensor, options: RoIAlign, backward: bool) -> plans.Plan:
    """A program for each box, tile of bins and block of channels."""
    boxes, channels, *bins = pooled.shape
    tile = MAXIMUM_BINS if options.mode != "avg" else SPREAD_BINS if backward else AVERAGE_BINS
    if len(bins) == 3 and tile is not SPREAD_BINS:
        tile = tile._replace(registers=VOLUME_REGISTERS)
    return plans.Plan(
        boxes * plans.blocks(math.prod(bins), tile.pixels) * plans.blocks(channels, tile.channels), tile
    )


def _describe(
    pooled: Tensor, image: Tensor, boxes: Tensor, jet: Tensor | None, options: RoIAlign, dtype: torch.dtype
) -> Pooling:
    (_, channels, *bins), (images, _, *size) = pooled.shape, image.shape
    (depth, height, width), (layers, rows, columns) = [1, *size][-3:], [1, *bins][-3:]
    boxes = boxes.to(buffers.sum_dtype(dtype)).contiguous()
    return Pooling(
        boxes,
        boxes if jet is None else jet.to(boxes.dtype).contiguous(),
        jet is not None,
        images,
        depth,
        height,
        width,
        channels,
        plans.blocks(channels, buffers.vector(dtype)),
        layers,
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
    RANK: tl.constexpr,
) -> None:
    program = first + tl.program_id(0).to(tl.int64)
    region = region_of(program, pooling, scale, 128 // out.dtype.element_ty.primitive_bitwidth, TILE, RANK)
    total = tl.full(region.live.shape, 0, region.y.start.dtype)
    if MAXIMUM:
        winners = _winners(region, selector, pooling.by_corner, RANK)
        for side in tl.static_range(RANK - 1):
            corners = _corners_of_winners(region, winners, pooling.by_corner, side, RANK)
            total += blend(corners, gather(image, corners, region.channel, region.lanes))
    else:
        for layer in range(region.z.steps if RANK == 3 else 1):
            z = neighbours(region.z, layer, True)
            for side in tl.static_range(RANK - 1):
                for row in range(region.y.steps):
                    y = neighbours(region.y, row, True)
                    for column in range(region.x.steps):
                        corners = corners_of(region, z, y, neighbours(region.x, column, True), side, RANK)
                        total += blend(corners, gather(image, corners, region.channel, region.lanes))
        total *= _share(region, RANK)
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
    RANK: tl.constexpr,
) -> None:
    program = first + tl.program_id(0).to(tl.int64)
    region = region_of(program, pooling, scale, 128 // grad.dtype.element_ty.primitive_bitwidth, TILE, RANK)
    grads = load_tile(grad, layout, region.box, region.bin, region.channel, region.live).to(
        region.y.start.dtype
    )
    if MAXIMUM:
        winners = _winners(region, selector, pooling.by_corner, RANK)
        for side in tl.static_range(RANK - 1):
            corners = _corners_of_winners(region, winners, pooling.by_corner, side, RANK)
            scatter(sink, corners, region.channel, region.lanes, grads)
    else:
        grads *= _share(region, RANK)
        for layer in range(region.z.steps if RANK == 3 else 1):
            z = neighbours(region.z, layer, True)
            for side in tl.static_range(RANK - 1):
                for row in range(region.y.steps):
                    y = neighbours(region.y, row, True)
                    for column in range(region.x.steps):
                        corners = corners_of(region, z, y, neighbours(region.x, column, True), side, RANK)
                        scatter(sink, corners, region.channel, region.lanes, grads)


@device_function
def _share(region: Region, RANK: tl.constexpr) -> tl.tensor:
    """What one visited sample counts for in its bin's average."""
    z, y, x = region.z, region.y, region.x
    share = (y.stride * x.stride).to(y.count.dtype) / (y.count * x.count)
    if RANK == 3:
        share *= z.stride.to(z.count.dtype) / z.count
    return share


@device_function
def _winners(region: Region, selector: tl.tensor, by_corner: tl.tensor, RANK: tl.constexpr) -> tl.tuple:
    """For each bin and channel, the steps to the largest sample of ``selector``, or to the largest corner.

    The first of equals wins, and so does the first NaN.
    """
    best = tl.full(region.live.shape, float("-inf"), region.y.start.dtype)
    best_row = tl.full(region.live.shape, 0, tl.int32)
    best_layer, best_column, best_corner = best_row, best_row, best_row
    for layer in range(region.z.steps if RANK == 3 else 1):
        z = neighbours(region.z, layer, False)
        for row in range(region.y.steps):
            y = neighbours(region.y, row, False)
            for column in range(region.x.steps):
                x = neighbours(region.x, column, False)
                terms, exists = (
                    _terms(region, selector, corners_of(region, z, y, x, 0, RANK)),
                    y.exists & x.exists,
                )
                if RANK == 3:
                    terms += _terms(region, selector, corners_of(region, z, y, x, 1, RANK))
                    exists &= z.exists
                whole = terms[0]
                for k in tl.static_range(1, 4 * RANK - 4):
                    whole += terms[k]
                for k in tl.static_range(
                    4 * RANK - 4
                ):  # without ``by_corner`` the same value competes each time
                    value = tl.where(by_corner, terms[k], whole)
                    wins = exists & (best == best) & ~(value <= best)
                    best = tl.where(wins, value, best)
                    best_layer = tl.where(wins, tl.cast(layer, tl.int32), best_layer)
                    best_row = tl.where(wins, tl.cast(row, tl.int32), best_row)
                    best_column = tl.where(wins, tl.cast(column, tl.int32), best_column)
                    best_corner = tl.where(wins, k, best_corner)
    return best_layer, best_row, best_column, best_corner


@device_function
def _terms(region: Region, image: tl.tensor, corners: Corners) -> tl.tuple:
    values = gather(image, corners, region.channel, region.lanes)
    return [corners.weight[k] * values[k] for k in (0, 1, 2, 3)]


@device_function
def _corners_of_winners(
    region: Region, winners: tl.tuple, by_corner: tl.tensor, SIDE: tl.constexpr, RANK: tl.constexpr
) -> Corners:
    layer, row, column, corner = winners
    z, y, x = (
        neighbours(region.z, layer, True),
        neighbours(region.y, row, True),
        neighbours(region.x, column, True),
    )
    corners = corners_of(region, z, y, x, SIDE, RANK)
    valid = [corners.valid[k] & (~by_corner | (corner == 4 * SIDE + k)) for k in (0, 1, 2, 3)]
    return Corners(corners.address, valid, corners.weight)
