"""Forward warping: add each pixel's share to each of the corners around where it lands."""

import math

from array_api_compat import array_namespace

from subpixel.ops.forward_warp.record import ForwardWarp
from subpixel.reference.arrays import Array, append_zero, as_index, count, move_axis, widen
from subpixel.reference.loops import loops_for


def forward(input: Array, flow: Array, weight: Array | None, options: ForwardWarp) -> Array:
    xp, dtype, (batch, _, *size) = array_namespace(input), input.dtype, input.shape
    input, flow, weight = widen(input, flow, weight)
    values = input if options.reduce == "sum" else xp.concat([input, xp.ones_like(flow[:, :1])], axis=1)
    values, pixels = move_axis(values if weight is None else values * weight, 1, -1), batch * math.prod(size)
    far = 2.0**30 if count(0, flow).dtype == xp.int32 else 2.0**40

    corners: list[tuple[Array, Array, Array]] = []  # each one's pixel, its share, and whether it exists
    for axis, (n, order) in enumerate(zip(size, options.orders, strict=True)):
        move = xp.where(xp.abs(flow[:, axis]) < far, flow[:, axis], -far)
        low, fraction = count(n, flow, len(size) - 1 - axis) + as_index(xp.floor(move)), move - xp.floor(move)
        slope = xp.ones_like(fraction) * (order == 1)
        sides = ((low, -slope), (low + 1, slope)) if order else ((low, 1 - fraction), (low + 1, fraction))
        corners = [
            (place * n + i, share * own, exists & (i >= 0) & (i < n))
            for place, share, exists in corners or [(count(batch, flow, len(size)), 1.0, True)]
            for i, own in sides
        ]
    rows, is_finite = (pixels, values.shape[-1]), xp.isfinite(values)
    total = append_zero(xp.zeros_like(xp.reshape(values, rows)), 0)  # the last row takes what is lost
    for place, share, exists in corners:
        # A value that is not finite spoils only the pixels of which it has a share.
        counts = exists[..., None] & (is_finite | (share[..., None] != 0))
        terms = xp.reshape(xp.where(counts, values, 0.0) * share[..., None], rows)
        total = loops_for(total).added(total, xp.reshape(xp.where(exists, place, pixels), (pixels,)), terms)
    total = move_axis(xp.reshape(total[:pixels], values.shape), -1, 1)
    if options.reduce == "mean":
        is_empty = total[:, -1:] == 0
        total = xp.where(is_empty, 0.0, total[:, :-1] / xp.where(is_empty, 1.0, total[:, -1:]))
    return xp.astype(total, dtype, copy=False)
