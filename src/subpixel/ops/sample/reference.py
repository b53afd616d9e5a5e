"""The sampler, with every tap written out."""

import math
from typing import Any, NamedTuple

from array_api_compat import array_namespace, device

from subpixel.core import taps
from subpixel.core.taps import Axis, Sampler
from subpixel.ops.sample import geometry
from subpixel.ops.sample.record import SAMPLE
from subpixel.reference import splines
from subpixel.reference.arrays import Array, as_float, as_index, count, move_axis, take, widen
from subpixel.reference.loops import loops_for


class _Taps(NamedTuple):
    """Arrays of shape (items or 1, positions, taps), and for a whole sample (items or 1, positions, 1)."""

    pixel: Array
    weight: Array
    exists: Array
    inside: Array
    known: Array


def forward(input: Array, positions: Array | None, matrix: Array | None, options: Sampler) -> Array:
    xp, dtype = array_namespace(input), input.dtype
    shape = SAMPLE.result_shape((input, positions, matrix), options)
    if 0 in shape:  # sums of nothing keep the arguments in the graph
        zero = sum(xp.sum(array[:0]) for array in (input, positions, matrix) if array is not None)
        return xp.astype(xp.broadcast_to(zero, shape), dtype)
    is_whole = xp.isdtype(dtype, "integral") if hasattr(dtype, "is_floating_point") else dtype.kind in "iu"
    if is_whole and options.sums_in_float64(dtype.itemsize, True):
        input = xp.astype(input, _widest(input))
    input, positions, matrix = widen(input, positions, matrix)
    result = (_splat if options.verb == "splat" else _sample)(input, positions, matrix, options, shape)
    return rounded(result, dtype) if is_whole else xp.astype(result, dtype, copy=False)


def _sample(input: Array, positions: Any, matrix: Any, options: Sampler, shape: tuple[int, ...]) -> Array:
    xp, (items, channels, *_) = array_namespace(input), shape
    found = _taps(input, positions, matrix, options, input.shape[2:], items)
    image = splines.coefficients(input, options) if options.is_filtered else input
    area = math.prod(image.shape[2:])
    pixels = xp.reshape(move_axis(image, 1, -1), (image.shape[0] * area, channels))
    first = count(items, input, 2) // (items // image.shape[0]) * area
    values = xp.where(
        (found.exists & found.inside)[..., None],
        take(pixels, first + found.pixel, 0),
        options.fill if math.isfinite(options.fill) else 0.0,
    )
    result = xp.sum(values * found.weight[..., None], axis=2)
    if not math.isfinite(options.fill):  # added apart, so that it spoils no gradient of a sample outside
        missing = xp.where(found.exists, xp.zeros_like(found.weight), options.fill)
        result = result + xp.sum(missing * xp.where(found.inside, found.weight, 0.0), axis=2)[..., None]
    result = xp.where(found.inside, result, options.outside)
    if not options.drops_nan:
        result = xp.where(found.known, result, math.nan)
    return xp.reshape(move_axis(result, -1, 1), shape)


def _splat(values: Array, positions: Any, matrix: Any, options: Sampler, shape: tuple[int, ...]) -> Array:
    xp, (items, channels, *size) = array_namespace(values), shape
    found, padded = (
        _taps(values, positions, None, options, size, items),
        [n + 2 * options.margin for n in size],
    )
    area, rows = math.prod(padded), math.prod(values.shape[2:])
    values = xp.reshape(
        move_axis(geometry.repeated(values, items), 1, -1), (-1 if rows else 1, rows, 1, channels)
    )
    index = xp.where(found.exists & found.inside, count(items, values, 2) * area + found.pixel, items * area)
    terms = xp.broadcast_to(
        xp.where(found.inside[..., None], values, 0.0) * found.weight[..., None], (*index.shape, channels)
    )
    total = xp.zeros((items * area + 1, channels), dtype=values.dtype, device=device(values))
    total = loops_for(values).added(total, xp.reshape(index, (-1,)), xp.reshape(terms, (-1, channels)))
    image = move_axis(xp.reshape(total[:-1], (items, *padded, channels)), -1, 1)
    return splines.transposed(image, options) if options.is_filtered else image


def _taps(like: Array, positions: Any, matrix: Any, options: Sampler, size: Any, items: int) -> _Taps:
    xp, rank = array_namespace(like), len(size)
    if positions is None:
        if matrix is None:
            matrix = xp.asarray(options.numbers, dtype=_widest(like), device=device(like))
            matrix = xp.reshape(matrix, (1, -1, rank + 1))
        p = geometry.applied(matrix, geometry.indices(options, matrix))
        if matrix.shape[1] > rank:  # at a depth of 0 the position is infinite, and has no slope
            flat, sums = p[:, rank:] == 0, p[:, :rank]
            far = xp.where(sums > 0, math.inf, xp.where(sums < 0, -math.inf, xp.full_like(sums, math.nan)))
            p = xp.where(flat, far, sums / xp.where(flat, 1.0, p[:, rank:]))
    else:
        p = geometry.components(positions, options)
    planes = [geometry.repeated(p, items)[:, axis] for axis in range(rank)]
    if positions is not None and options.verb == "warp":
        planes = [plane + whole for plane, whole in zip(planes, geometry.indices(options, p), strict=True)]

    found = None
    for plane, axis in zip(
        planes[::-1] if options.is_grid else planes, taps.axes(options, size), strict=True
    ):
        own = _axis_taps(xp.reshape(plane, (plane.shape[0], math.prod(plane.shape[1:]), 1)), axis, options)
        found = own if found is None else _product(found, own, axis.n)
    assert found is not None
    return found._replace(weight=as_float(found.weight, like))


def _product(outer: _Taps, inner: _Taps, n: int) -> _Taps:
    xp, shape = (
        array_namespace(outer.pixel),
        (*outer.pixel.shape[:2], outer.pixel.shape[2] * inner.pixel.shape[2]),
    )
    pixel = outer.pixel[..., None] * n + inner.pixel[:, :, None]
    weight = outer.weight[..., None] * inner.weight[:, :, None]
    exists = outer.exists[..., None] & inner.exists[:, :, None]
    each = [xp.reshape(array, shape) for array in (pixel, weight, exists)]
    return _Taps(each[0], each[1], each[2], outer.inside & inner.inside, outer.known & inner.known)


def _axis_taps(p: Array, axis: Axis, options: Sampler) -> _Taps:
    """Follows the steps of ``Axis``."""
    xp, number = array_namespace(p), taps.TAPS[options.mode]
    if options.is_grid:
        p = (p + axis.origin) * axis.scale + axis.shift
    # Without float64, the last of a zoom's positions could round to just beyond the last pixel.
    slack = 3e-7 * axis.n if options.numbers and options.border == taps.CUT and p.dtype.itemsize == 4 else 0
    inside, known = (p >= axis.lowest - slack) & (p <= axis.highest + slack), ~xp.isnan(p)
    p = xp.where(inside, p, 0.0)
    sign = xp.ones_like(p)
    if (fold := axis.fold).period:
        below, beyond = p < fold.base, (p < 0) | (p > axis.n - 1)
        distance = xp.where(below, fold.base - p, p - fold.base)
        rest = xp.where(distance < taps.FAR, distance, taps.FAR) % fold.period
        back = xp.where(below, rest >= fold.turn_down, rest >= fold.turn_up)
        p = xp.where(beyond, xp.where(back, fold.period - rest, rest) + fold.base, p)
        sign = xp.where(distance < taps.FAR, xp.where(beyond & (below != back), -sign, sign), 0.0)
    sign = xp.where((p > axis.floor) & (p < axis.ceiling), sign, 0.0)
    p = xp.where(p <= axis.floor, float(axis.floor), xp.where(p >= axis.ceiling, float(axis.ceiling), p))

    whole = xp.floor(p)
    if number == 1 and options.is_grid:
        whole = xp.round(p)
    elif number % 2:
        whole = xp.floor(p + 0.5) if p.dtype.itemsize == 8 else xp.where(p - whole >= 0.5, whole + 1, whole)
    t, weight = p - whole, xp.zeros_like(p)
    table = xp.asarray(taps.polynomials(options.mode, axis.order), dtype=p.dtype, device=device(p))
    for power in reversed(range(number)):
        weight = weight * t + table[:, power]
    if axis.order:
        weight = weight * (sign * axis.scale) ** axis.order

    period = axis.extension.period
    index = as_index(whole % period if period else whole) + axis.first + count(number, p)
    exists = ((index >= 0) & (index < axis.n)) | (not axis.extension.blank)
    return _Taps(splines.extended(index, axis.n, axis.extension), weight, exists, inside, known)


def _widest(like: Array) -> Any:
    """float64, unless the framework or the device lacks it."""
    xp = array_namespace(like)
    if hasattr(like, "is_mps"):
        return xp.float32 if like.is_mps else xp.float64
    return xp.result_type(float)


def rounded(result: Array, dtype: Any) -> Array:
    """With halves away from zero, and clipped. NaN is 0."""
    xp, limits = array_namespace(result), array_namespace(result).iinfo(dtype)
    ends = taps.integer_limits(limits.min, limits.max, result.dtype.itemsize == 8)
    result = xp.clip(xp.where(xp.isnan(result), 0.0, result), *ends)
    whole = xp.trunc(result)
    return xp.astype(whole + xp.trunc(2 * (result - whole)), dtype)
