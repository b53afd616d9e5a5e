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
        given = [array for array in (input, positions, matrix) if array is not None and _is_float(array)]
        zero = sum((xp.sum(array[:0]) for array in given), xp.zeros((), device=device(input)))
        return xp.astype(xp.broadcast_to(zero, shape), dtype)
    is_whole, size = not _is_float(input), shape[2:] if options.verb == "splat" else input.shape[2:]
    where = matrix if positions is None else positions
    width = where.dtype.itemsize if where is not None and _is_float(where) else 8
    kind = _widest(input) if options.places_in_float64(size, dtype.itemsize, is_whole, width) else xp.float32
    found = _taps(input, positions, matrix, options, size, shape[0], kind)
    if options.copies:
        result = _copied(input if is_whole else widen(input)[0], found, options, shape)
        return xp.astype(result, dtype, copy=False)
    if is_whole and options.sums_in_float64(dtype.itemsize, True):
        input = xp.astype(input, _widest(input))
    input = widen(input, where)[0]
    found = found._replace(weight=as_float(found.weight, input))
    result = (_splat if options.verb == "splat" else _sample)(input, found, options, shape)
    return rounded(result, dtype) if is_whole else xp.astype(result, dtype, copy=False)


def _is_float(array: Array) -> bool:
    return "float" in str(array.dtype)


def _read(image: Array, found: _Taps, items: int) -> Array:
    """The pixel of each tap, as (items, positions, taps, channels)."""
    xp, area = array_namespace(image), math.prod(image.shape[2:])
    pixels = xp.reshape(move_axis(image, 1, -1), (image.shape[0] * area, image.shape[1]))
    return take(pixels, count(items, image, 2) // (items // image.shape[0]) * area + found.pixel, 0)


def _copied(input: Array, found: _Taps, options: Sampler, shape: tuple[int, ...]) -> Array:
    """The nearest pixels, which go through no arithmetic."""
    xp = array_namespace(input)
    if _is_float(input):
        fill, unknown = options.fill, as_float(found.weight, input) + math.nan  # positions stay in the graph
    else:
        limits = (0, 1) if input.dtype == xp.bool else (xp.iinfo(input.dtype).min, xp.iinfo(input.dtype).max)
        fill = xp.asarray(taps.whole_number(options.fill, *limits), dtype=input.dtype, device=device(input))
        if hasattr(input, "is_cpu") and limits[0] == 0 and limits[1] > 255:  # PyTorch 2.4 cannot select these
            input, fill = xp.astype(input, xp.int64), xp.astype(fill, xp.int64)
        unknown = xp.zeros_like(fill)
    result = xp.where(found.exists & found.inside, _read(input, found, shape[0])[:, :, 0], fill)
    result = result if options.drops_nan else xp.where(found.known, result, unknown)
    return xp.reshape(move_axis(result, -1, 1), shape)


def _sample(input: Array, found: _Taps, options: Sampler, shape: tuple[int, ...]) -> Array:
    xp, number = array_namespace(input), taps.TAPS[options.mode]
    image = splines.coefficients(input, options) if options.is_filtered else input
    values = xp.where(found.exists[..., None], _read(image, found, shape[0]), options.fill)
    values = xp.where(found.inside[..., None], values, 0.0)
    # The weights add up to 1, or to 0 for a derivative. A sum of differences keeps a flat region exact.
    centre = values[:, :, sum((number - 1) // 2 * number**axis for axis in range(input.ndim - 2))]
    centre = loops_for(centre).constant(xp.where(xp.isfinite(centre), centre, 0.0))
    result = xp.sum(_weighted(values - centre[:, :, None], found.weight), axis=2)
    result = xp.where(found.inside, result if any(options.orders) else centre + result, options.outside)
    if not options.drops_nan:
        result = xp.where(found.known, result, math.nan)
    return xp.reshape(move_axis(result, -1, 1), shape)


def _weighted(values: Array, weight: Array) -> Array:
    """The products, in which a value of weight 0 does not count. It still spoils the weight's slope."""
    xp = array_namespace(values)
    idle = (weight[..., None] == 0) & ~xp.isfinite(values)
    without_slope = 0 * xp.sqrt(xp.where(idle, weight[..., None], 1.0))  # this is 0, and its slope NaN
    return xp.where(idle, 0.0, values) * weight[..., None] + without_slope


def _splat(values: Array, found: _Taps, options: Sampler, shape: tuple[int, ...]) -> Array:
    xp, (items, channels, *size) = array_namespace(values), shape
    padded = [n + 2 * options.margin for n in size]
    area, rows = math.prod(padded), math.prod(values.shape[2:])
    values = xp.reshape(
        move_axis(geometry.repeated(values, items), 1, -1), (-1 if rows else 1, rows, 1, channels)
    )
    index = xp.where(found.exists & found.inside, count(items, values, 2) * area + found.pixel, items * area)
    terms = _weighted(xp.where(found.inside[..., None], values, 0.0), found.weight)
    terms = xp.reshape(xp.broadcast_to(terms, (*index.shape, channels)), (-1, channels))

    def added_up(terms: Array) -> Array:
        total = xp.zeros((items * area + 1, channels), dtype=values.dtype, device=device(values))
        total = loops_for(values).added(total, xp.reshape(index, (-1,)), terms)
        return move_axis(xp.reshape(total[:-1], (items, *padded, channels)), -1, 1)

    if not options.is_filtered:
        return added_up(terms)
    finite = xp.isfinite(terms)
    parts = xp.where(finite, terms, 0.0), xp.where(finite, 0.0, terms)
    return splines.splatted(added_up(parts[0]), added_up(parts[1]), options)


def _taps(
    like: Array, positions: Any, matrix: Any, options: Sampler, size: Any, items: int, kind: Any
) -> _Taps:
    """``kind`` is the float type in which positions are computed."""
    xp, rank = array_namespace(like), len(size)
    if positions is None and matrix is None:
        matrix = xp.reshape(xp.asarray(options.numbers, dtype=kind, device=device(like)), (1, -1, rank + 1))
    if positions is None:
        given = _by_matrix(xp.astype(matrix, kind), options, size)
    else:
        given = geometry.components(positions, options)
    given, found = geometry.repeated(given, items), None
    for axis, own in enumerate(taps.axes(options, size)):
        # The position is p + start, an integer that is kept apart because float32 would round the sum.
        p, start = given[:, rank - 1 - axis if options.is_grid else axis], None
        if not _is_float(p) and not options.is_grid and kind != xp.float64:
            p, start = xp.zeros_like(p), as_index(p)
        if positions is not None and options.verb == "warp":
            index = xp.broadcast_to(count(options.size[axis], like, rank - 1 - axis), p.shape)
            start = index if start is None else start + index
        p, shape = xp.astype(p, kind), (p.shape[0], math.prod(p.shape[1:]), 1)
        if start is not None and (kind == xp.float64 or own.fold.period):
            p, start = p + as_float(start, p), None
        if options.is_grid:
            p = _in_pixels(p, own, taps.fuses_grid(rank, getattr(like, "is_cpu", True)))
        start = None if start is None else xp.reshape(start, shape)
        more = _axis_taps(xp.reshape(p, shape), start, own, options)
        found = more if found is None else _product(found, more, own.n)
    assert found is not None
    return found


def _by_matrix(matrix: Array, options: Sampler, size: Any) -> Array:
    """The positions, as (N, rank, ...)."""
    xp, rank = array_namespace(matrix), len(size)
    p = geometry.applied(matrix, geometry.indices(options, matrix))
    if matrix.shape[1] > rank:  # at a depth of 0 the position is infinite, and has no slope
        flat, sums = p[:, rank:] == 0, p[:, :rank]
        far = xp.where(sums < 0, -math.inf, xp.where(sums >= 0, math.inf, xp.full_like(sums, math.nan)))
        p = xp.where(flat, far, sums / xp.where(flat, 1.0, p[:, rank:]))
    if p.dtype == xp.float64:
        whole, slack = xp.round(p), options.slack(size)
    else:  # a slack this wide would cost accuracy, so it only brings positions back onto the outermost pixels
        whole = xp.stack([xp.clip(p[:, axis], 0, size[axis] - 1) for axis in range(rank)], axis=1)
        slack = 2.0**28 * options.slack(size)
    return p + loops_for(p).constant(xp.where(xp.abs(whole - p) <= slack, whole - p, 0.0))


def _in_pixels(grid: Array, axis: Axis, is_fused: bool) -> Array:
    """One component of a grid as a position, rounded as PyTorch rounds it."""
    xp, moved = array_namespace(grid), grid + axis.origin
    if not is_fused:
        return moved * axis.scale + axis.shift
    # The products of both halves of the digits are exact, which leaves one rounding.
    unit = 2.0 ** (26 if grid.dtype == xp.float64 else 12)
    leading = loops_for(grid).constant(xp.floor(xp.where(xp.abs(moved) < 4, moved, 0.0) * unit) / unit)
    p = (leading * axis.scale + axis.shift) + (moved - leading) * axis.scale
    return (p - axis.fold.base) + axis.fold.base if axis.fold.base else p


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


def _axis_taps(p: Array, start: Array | None, axis: Axis, options: Sampler) -> _Taps:
    """Takes the position ``p + start`` through the steps of ``Axis``, from the second on."""
    xp, number = array_namespace(p), taps.TAPS[options.mode]
    rough = p if start is None else p + as_float(start, p)
    inside, known = (rough >= axis.lowest) & (rough <= axis.highest), ~xp.isnan(p)
    p = xp.where(inside, p, 0.0)
    if start is not None and not axis.extension.period:  # these limits only keep the index from overflowing
        axis = axis._replace(floor=-(2.0**30), ceiling=2.0**30)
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
    index = index if start is None else index + start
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
