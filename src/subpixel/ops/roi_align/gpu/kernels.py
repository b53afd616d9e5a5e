"""The kernels of RoI Align. A program takes a tile of one box's bins and channels."""

from typing import NamedTuple

import triton.language as tl

from subpixel.gpu.launch import device_function, kernel
from subpixel.gpu.scatter import Sink, scatter
from subpixel.gpu.tiles import Corners, add_blend, gather, rounded
from subpixel.ops.roi_align.gpu.geometry import Pooling, Region, corners_of, merged, neighbours, region_of


class Layout(NamedTuple):
    """Of the dense result or its gradient: either ``planar`` (channel by channel) or channels-last."""

    channels: int
    bins: int
    planar: bool


@kernel
def forward(
    first: tl.tensor,
    out: tl.tensor,
    layout: Layout,
    image: tl.tensor,
    selector: tl.tensor,
    pooling: Pooling,
    scale: tl.float64,
    TILE: tl.constexpr,
    UNIT: tl.constexpr,
    RANK: tl.constexpr,
    JET: tl.constexpr,
) -> None:
    region = region_of(first + tl.program_id(0), pooling, scale, TILE, UNIT, RANK)
    total = tl.full(region.live.shape, 0, region.y.start.dtype)
    total = _visit(total, image, None, selector, region, pooling.by_corner, RANK, JET)
    if selector is None:
        total *= _share(region, RANK)
    total = rounded(tl.where(region.broken, float("nan"), total), out.dtype.element_ty)
    # A branch for each layout lets neighbouring threads touch neighbouring addresses in both.
    if layout.planar:
        tl.store(out + _place(layout, region, True), total, region.live)
    else:
        tl.store(out + _place(layout, region, False), total, region.live)


@kernel
def backward(
    first: tl.tensor,
    grad: tl.tensor,
    layout: Layout,
    sink: Sink,
    selector: tl.tensor,
    pooling: Pooling,
    scale: tl.float64,
    TILE: tl.constexpr,
    UNIT: tl.constexpr,
    RANK: tl.constexpr,
    JET: tl.constexpr,
) -> None:
    region = region_of(first + tl.program_id(0), pooling, scale, TILE, UNIT, RANK)
    if layout.planar:
        given = tl.load(grad + _place(layout, region, True), region.live, 0.0)
    else:
        given = tl.load(grad + _place(layout, region, False), region.live, 0.0)
    grads = given.to(region.y.start.dtype)
    if selector is None:
        grads *= _share(region, RANK)
    _visit(grads, None, sink, selector, region, pooling.by_corner, RANK, JET)


@device_function
def _place(layout: Layout, region: Region, PLANAR: tl.constexpr) -> tl.tensor:
    if PLANAR:
        return (region.box * layout.channels + region.channel) * layout.bins + region.bin
    else:
        return (region.box * layout.bins + region.bin) * layout.channels + region.channel


@device_function
def _visit(
    values: tl.tensor,
    image: tl.tensor,
    sink: Sink,
    selector: tl.tensor,
    region: Region,
    by_corner: tl.tensor,
    RANK: tl.constexpr,
    JET: tl.constexpr,
) -> tl.tensor:
    """Add each sample of the image to ``values``, or else scatter them into the sink."""
    if selector is not None:
        winners = _winners(region, selector, by_corner, RANK)
        for side in tl.static_range(RANK - 1):
            corners = _corners_of_winners(region, winners, by_corner, side, RANK, JET)
            values = _sample(values, image, sink, region, corners)
    else:
        next_z = neighbours(region.z, 0, JET)
        for layer in range(region.z.steps if RANK == 3 else 1):
            z, next_z = merged(next_z, neighbours(region.z, layer + 1, JET))
            for side in tl.static_range(RANK - 1):
                next_y = neighbours(region.y, 0, JET)
                for row in range(region.y.steps):
                    y, next_y = merged(next_y, neighbours(region.y, row + 1, JET))
                    next_x = neighbours(region.x, 0, JET)
                    line = (
                        tl.full(values.shape, 0, values.dtype) if sink is None else values
                    )  # sums by rows round less
                    for column in range(region.x.steps):
                        x, next_x = merged(next_x, neighbours(region.x, column + 1, JET))
                        line = _sample(line, image, sink, region, corners_of(region, z, y, x, side, RANK))
                    if sink is None:
                        values += line
    return values


@device_function
def _sample(values: tl.tensor, image: tl.tensor, sink: Sink, region: Region, corners: Corners) -> tl.tensor:
    if sink is None:
        values = add_blend(values, corners, gather(image, corners, region.channel, region.lanes))
    else:
        scatter(sink, corners, region.channel, region.lanes, values)
    return values


@device_function
def _share(region: Region, RANK: tl.constexpr) -> tl.tensor:
    """Return the weight of one visited sample in its bin's average."""
    z, y, x = region.z, region.y, region.x
    share = (y.stride * x.stride).to(y.count.dtype) / (y.count * x.count)
    if RANK == 3:
        share *= z.stride.to(z.count.dtype) / z.count
    return share


@device_function
def _winners(region: Region, selector: tl.tensor, by_corner: tl.tensor, RANK: tl.constexpr) -> tl.tuple:
    """Find for each bin and channel the steps to the largest sample of ``selector``, or corner.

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
                terms = _terms(region, selector, corners_of(region, z, y, x, 0, RANK))
                exists = y.exists & x.exists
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
    region: Region,
    winners: tl.tuple,
    by_corner: tl.tensor,
    SIDE: tl.constexpr,
    RANK: tl.constexpr,
    JET: tl.constexpr,
) -> Corners:
    layer, row, column, corner = winners
    z = neighbours(region.z, layer, JET)
    y = neighbours(region.y, row, JET)
    x = neighbours(region.x, column, JET)
    corners = corners_of(region, z, y, x, SIDE, RANK)
    valid = [corners.valid[k] & (~by_corner | (corner == 4 * SIDE + k)) for k in (0, 1, 2, 3)]
    return Corners(corners.address, valid, corners.weight)
