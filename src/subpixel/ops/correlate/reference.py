"""Correlation: dot products at the stops of each window, which are then blended one axis at a time."""

import math

from array_api_compat import array_namespace, device

from subpixel.ops.correlate import window
from subpixel.ops.correlate.record import OPERATOR, Correlation
from subpixel.reference.arrays import Array, as_index, count, take, widen
from subpixel.reference.sampling import group_maps


def forward(a: Array, b: Array, centres: Array | None, options: Correlation) -> Array:
    xp, dtype, shape = array_namespace(a), a.dtype, OPERATOR.result_shape((a, b, centres), options)
    a, b, centres = widen(a, b, centres)
    axes, (batch, _, *size) = window.axes(options, centres is not None), a.shape
    rank, pixels = len(size), math.prod(size)
    if centres is None:
        indices = [xp.broadcast_to(count(n, a, rank - 1 - axis), tuple(size)) for axis, n in enumerate(size)]
        dots = _dots(a, b, [xp.reshape(index, (pixels,)) for index in indices], axes, options.groups)
        return xp.astype(xp.reshape(dots, shape), dtype, copy=False)

    centres = xp.reshape(centres, (batch, rank, *[1] * (rank + 1), pixels))
    far = 1.5 * 2**30 if count(0, a).dtype == xp.int32 else 2.0**40
    near = xp.where(xp.abs(centres) < far, centres, -far)
    low = xp.floor(near)
    dots = _dots(a, b, [as_index(low[:, axis]) for axis in range(rank)], axes, options.groups)
    for axis, ((_, taps, step), order) in enumerate(zip(axes, options.orders, strict=True)):
        below, above = (
            dots[(slice(None),) * (2 + axis) + (slice(i, i + taps * step - step + 1, step),)] for i in (0, 1)
        )
        fraction = near[:, axis] - low[:, axis]
        dots = (1 - fraction) * below + fraction * above if order == 0 else (above - below) * (order == 1)
    if not any(options.orders):
        dots = xp.where(xp.any(xp.isnan(centres), axis=1), math.nan, dots)
    return xp.astype(xp.reshape(dots, shape), dtype, copy=False)


def _dots(a: Array, b: Array, starts: list[Array], axes: list[window.AxisStops], groups: int) -> Array:
    """Return (N, groups, *stops, pixels), for windows around the whole pixels ``starts``."""
    xp, rank, (batch, channels, *size) = array_namespace(a), len(axes), a.shape
    maps = group_maps(b, groups, rank + 1)
    own = xp.matrix_transpose(
        xp.reshape(a, (batch, groups, *[1] * rank, channels // groups, math.prod(size)))
    )

    def at(offsets: list[list[int]]) -> Array:
        place, exists = 0, None
        for axis, (start, n) in enumerate(zip(starts, b.shape[2:], strict=True)):
            shifts = xp.asarray(offsets[axis], dtype=start.dtype, device=device(a))
            index = start + xp.reshape(shifts, (-1, *[1] * (rank - axis)))
            inside = (index >= 0) & (index < n)
            place, exists = place * n + index, inside if exists is None else exists & inside
        samples = take(maps.pixels, xp.where(exists, maps.start + place, maps.pixels.shape[0] - 1), 0)
        return xp.where(exists, xp.sum(samples * own, axis=-1), 0.0)

    first, *others = (axis.offsets for axis in axes)
    # One row of the window at a time, since the samples have all the channels.
    return xp.concat([at([[row], *others]) for row in first], axis=2) if others else at([first])
