"""The sampler, with every tap written out."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
from array_api_compat import array_namespace, device

from subpixel.core import taps
from subpixel.core.record import Shape
from subpixel.core.taps import AxisRule, Fold, Sampler
from subpixel.ops.sample import averaging, digits, geometry, labels
from subpixel.ops.sample.record import SAMPLE
from subpixel.reference import splines
from subpixel.reference.arrays import Array, DType, as_float, as_index, count, move_axis, scalar, take, widen
from subpixel.reference.loops import loops_for


class _Taps(NamedTuple):
    """Each array is (items or 1, positions, taps). The last three are of whole samples, and have one tap."""

    pixel: Array
    weight: Array
    exists: Array
    inside: Array
    known: Array
    total: Array  # of the position's components


class Constants(NamedTuple):
    """Holds what follows from the options' floats, as NumPy arrays."""

    matrix: Array  # the `digits.parts` of a listed matrix,
    origin: Array  # and of the origin
    fill: Array  # in the image's dtype, if that has no fractions. It has an axis if the channels' differ
    fills: Array = None  # as floats, if they differ


def constants(dtype: DType, shape: Shape, options: Sampler) -> Constants:
    name, fill = str(dtype).removeprefix("torch."), None
    if "float" not in name:
        limits = (0, 1) if name == "bool" else (np.iinfo(name).min, np.iinfo(name).max)
        wholes = [taps.whole_number(each, *limits) for each in options.fills]
        fill = np.array(wholes if options.has_fills else wholes[0], name)
    fills = np.array(options.fills, np.float64) if options.has_fills else None
    return Constants(digits.parts(options.numbers), digits.parts(options.start), fill, fills)


def forward(
    input: Array,
    positions: Array | None,
    matrix: Array | None,
    options: Sampler,
    known: Constants | None = None,
) -> Array:
    """``known`` is the result of :func:`constants`, whose arrays may then be traced, like the fill."""
    xp, dtype = array_namespace(input), input.dtype
    shape = SAMPLE.result_shape((input, positions, matrix), options)
    if 0 in shape:  # sums of nothing keep the arguments in the graph
        given = [array for array in (input, positions, matrix) if array is not None and _is_float(array)]
        zero = sum((xp.sum(array[:0]) for array in given), xp.zeros((), device=device(input)))
        return xp.astype(xp.broadcast_to(zero, shape), dtype)
    is_whole, size = not _is_float(input), shape[2:] if options.verb == "splat" else input.shape[2:]
    where = matrix if positions is None else positions
    known = known or constants(dtype, input.shape, options)
    width = where.dtype.itemsize if where is not None and _is_float(where) else 8
    has_matrix = positions is None or matrix is not None or len(options.numbers) > 0
    is_precise = has_matrix or options.places_in_float64(size, dtype.itemsize, is_whole, width)
    operands, kind = (input, positions, matrix), _widest(input) if is_precise else xp.float32
    places = _places(operands, options, known, size, shape[0], kind)
    if options.votes:
        winners = _voted(input, _each_axis(places, options, size), known.fill, shape)
        return xp.astype(winners, dtype, copy=False)
    if options.copies:
        found = _taps(places, options, size)
        values = _read(input if is_whole else widen(input)[0], found, shape[0])
        fill = known.fill if is_whole else _fill(options, known, values)
        return xp.astype(_copied(values, found, fill, options, shape), dtype, copy=False)
    if is_whole and options.sums_in_float64(dtype.itemsize, True):
        input = xp.astype(input, _widest(input))
    input = widen(input, positions, matrix)[0]
    fill = _fill(options, known, input)
    if options.is_filtered and options.verb != "splat":
        input = splines.coefficients(input, options, fill if options.has_fills else None)

    def visit(places: Sequence[geometry.Place]) -> Array:
        found = _taps(places, options, size)
        if options.verb == "splat":
            return _splat(input, found, options, shape)
        return _sample(_read(input, found, shape[0]), found, fill, options, shape)

    if options.antialiases:
        entries = geometry.repeated(_matrix(operands, known, len(size), kind)[0], shape[0])
        result = averaging.mean(visit, places, entries, options, size)
    else:
        result = visit(places)
    return rounded(result, dtype) if is_whole else xp.astype(result, dtype, copy=False)


def by_taps(
    read: Callable[[Array], Array], operands: Sequence[Array], options: Sampler, known: Constants
) -> Array:
    """Sample without a prefilter, from the floats that ``read`` gives for (N, ..., rank) pixel indices."""
    input, size, shape = operands[0], operands[0].shape[2:], SAMPLE.result_shape(operands, options)
    found = _taps(_places(operands, options, known, size, shape[0], _widest(input)), options, size)
    index = [found.pixel // math.prod(size[axis + 1 :]) % n for axis, n in enumerate(size)]
    values = move_axis(read(array_namespace(input).stack(index, axis=-1)), 1, -1)
    return (_copied if options.copies else _sample)(values, found, options.fill, options, shape)


def _is_float(array: Array) -> bool:
    return "float" in str(array.dtype)


def _fill(options: Sampler, known: Constants, like: Array) -> Array:
    """Return the fill, or that of each channel. Where the options hold plain floats, those count."""
    if not options.has_fills:
        return options.fill
    fills = options.fills if all(isinstance(fill, float) for fill in options.fills) else known.fills
    xp = array_namespace(like)
    return as_float(xp.asarray(fills, dtype=_widest(like), device=device(like)), like)


def _whole(values: Array, fill: Array) -> tuple[Array, Array]:
    """Return integer pixels and their fill in a dtype that the framework can compute with."""
    xp = array_namespace(values)
    fill = xp.asarray(fill, dtype=values.dtype, device=device(values)) if fill.ndim else scalar(fill, values)
    if str(values.dtype).startswith("torch.uint") and values.itemsize > 1:  # PyTorch 2.4 has no `where`
        return xp.astype(values, xp.int64), xp.astype(fill, xp.int64)
    return values, fill


def _voted(image: Array, axes: Sequence[_Taps], fill: Array, shape: Shape) -> Array:
    xp, found = array_namespace(image), _joined(axes, image.shape[2:])
    values, fill = _whole(_read(image, found, shape[0]), fill)
    values = xp.where((found.exists & found.inside)[..., None], values, fill)
    flips = str(image.dtype) == "torch.uint64"  # their upper half has become negative
    values = (
        values ^ -(2**63) if flips else xp.astype(values, xp.uint8) if values.dtype == xp.bool else values
    )
    fractions = [xp.astype(axis.weight[:, :, 1:] * float(labels.ONE), xp.int32) for axis in axes]
    winner = labels.vote([values[:, :, tap] for tap in range(2 ** len(axes))], fractions, xp.where, xp.equal)
    winner = xp.where(found.known, winner ^ -(2**63) if flips else winner, xp.zeros_like(winner))
    return xp.reshape(move_axis(winner, -1, 1), shape)


def _read(image: Array, found: _Taps, items: int) -> Array:
    """Return the pixel of each tap, as (items, positions, taps, channels)."""
    xp, area = array_namespace(image), math.prod(image.shape[2:])
    pixels = xp.reshape(move_axis(image, 1, -1), (image.shape[0] * area, image.shape[1]))
    return take(pixels, count(items, image, 2) // (items // image.shape[0]) * area + found.pixel, 0)


def _copied(values: Array, found: _Taps, fill: Array, options: Sampler, shape: Shape) -> Array:
    """Return the nearest pixels, which go through no arithmetic."""
    xp = array_namespace(values)
    if _is_float(values):
        unknown = _unknown(found, values)
    else:
        values, fill = _whole(values, fill)
        unknown = xp.zeros_like(fill)
    result = xp.where(found.exists & found.inside, values[:, :, 0], fill)
    result = result if options.drops_nan else xp.where(found.known, result, unknown)
    return xp.reshape(move_axis(result, -1, 1), shape)


def _sample(values: Array, found: _Taps, fill: Array, options: Sampler, shape: Shape) -> Array:
    xp, number, weight = array_namespace(values), taps.TAPS[options.mode], as_float(found.weight, values)
    values = xp.where(found.exists[..., None], values, fill)
    values = xp.where(found.inside[..., None], values, 0.0)
    # The weights add up to 1, or to 0 for a derivative. A sum of differences keeps a flat region exact.
    centre = values[:, :, sum((number - 1) // 2 * number**axis for axis in range(len(options.orders)))]
    centre = loops_for(centre).constant(xp.where(xp.isfinite(centre), centre, 0.0))
    result = xp.sum(_weighted(values - centre[:, :, None], weight), axis=2)
    result = xp.where(found.inside, *((result, 0.0) if any(options.orders) else (centre + result, fill)))
    if not options.drops_nan:
        result = xp.where(found.known, result, _unknown(found, result))
    return xp.reshape(move_axis(result, -1, 1), shape)


def _unknown(found: _Taps, like: Array) -> Array:
    """Return NaN where a position is NaN, with a slope of NaN along each of its components."""
    xp = array_namespace(like)
    return as_float(xp.sqrt(xp.where(found.known, 1.0, found.total)), like)


def _weighted(values: Array, weight: Array) -> Array:
    """Multiply, such that a value of weight 0 does not count. It still spoils the weight's slope."""
    xp = array_namespace(values)
    idle = (weight[..., None] == 0) & ~xp.isfinite(values)
    without_slope = 0 * xp.sqrt(xp.where(idle, weight[..., None], 1.0))  # this is 0, and its slope NaN
    return xp.where(idle, 0.0, values) * weight[..., None] + without_slope


def _splat(values: Array, found: _Taps, options: Sampler, shape: Shape) -> Array:
    xp, (items, channels, *size) = array_namespace(values), shape
    padded = [n + 2 * options.margin for n in size]
    area, rows = math.prod(padded), math.prod(values.shape[2:])
    values = move_axis(geometry.repeated(values, items), 1, -1)
    values = xp.reshape(values, (-1 if rows else 1, rows, 1, channels))
    index = xp.where(found.exists & found.inside, count(items, values, 2) * area + found.pixel, items * area)
    terms = _weighted(xp.where(found.inside[..., None], values, 0.0), as_float(found.weight, values))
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


def _matrix(operands: Sequence[Array], known: Constants, rank: int, kind: DType) -> Array:
    """Return the matrix in the float type ``kind``, with its parts on axis 0."""
    xp, (like, _, matrix) = array_namespace(operands[0]), operands
    if matrix is not None:
        return xp.astype(matrix, kind)[None]
    return xp.reshape(xp.asarray(known.matrix, dtype=kind, device=device(like)), (3, 1, -1, rank + 1))


def _places(
    operands: Sequence[Array], options: Sampler, known: Constants, size: Shape, items: int, kind: DType
) -> list[geometry.Place]:
    """Find every sample's position on each axis, in the float type ``kind``."""
    like, positions, matrix = operands
    xp, rank = array_namespace(like), len(size)
    has_matrix = positions is None or matrix is not None or len(options.numbers) > 0
    if has_matrix:
        origin = xp.asarray(known.origin, dtype=kind, device=device(like))
        given, starts = _by_matrix(_matrix(operands, known, rank, kind), origin, options, size)
    else:
        given, starts = geometry.components(positions, options), None
    given, places = geometry.repeated(given, items), []
    if has_matrix and positions is not None:
        given = given + geometry.repeated(xp.astype(positions, kind), items)
    if has_matrix and starts is None:
        given = geometry.snapped(given, options.slack(size))
    for axis, own in enumerate(taps.axes(options, size)):
        p = given[:, rank - 1 - axis if options.is_grid else axis]
        start = None if starts is None else geometry.repeated(starts[:, axis], items)
        if not _is_float(p) and not options.is_grid and kind != xp.float64:
            p, start = xp.zeros_like(p), as_index(p)
        if not has_matrix and options.verb == "warp":
            index = xp.broadcast_to(count(options.size[axis], like, rank - 1 - axis), p.shape)
            start = index if start is None else start + index
        p, shape = xp.astype(p, kind), (p.shape[0], math.prod(p.shape[1:]), 1)
        if start is not None and kind == xp.float64:
            p, start = p + as_float(start, p), None
        if options.is_grid:
            p = _in_pixels(p, own, taps.fuses_grid(rank, getattr(like, "is_cpu", True)))
        start = None if start is None else xp.reshape(xp.broadcast_to(start, p.shape), shape)
        places.append(geometry.Place(xp.reshape(p, shape), start))
    return places


def _each_axis(places: Sequence[geometry.Place], options: Sampler, size: Shape) -> list[_Taps]:
    rules = taps.axes(options, size)
    return [axis_taps(*place, rule, options) for place, rule in zip(places, rules, strict=True)]


def _joined(axes: Sequence[_Taps], lengths: Sequence[int]) -> _Taps:
    found = axes[0]
    for inner, n in zip(axes[1:], lengths[1:], strict=True):
        found = _product(found, inner, n)
    return found


def _taps(places: Sequence[geometry.Place], options: Sampler, size: Shape) -> _Taps:
    return _joined(_each_axis(places, options, size), [n + 2 * options.margin for n in size])


def _by_matrix(matrix: Array, origin: Array, options: Sampler, size: Shape) -> tuple[Array, Array | None]:
    """Return the positions as (N, rank, ...), and without float64 the pixels from which they count.

    The matrix and the origin have their parts on axis 0.
    """
    xp, rank, constant = array_namespace(matrix), len(size), loops_for(matrix).constant

    def corrected(rough: Array, value: Array, is_better: Array) -> Array:
        """Return ``value``, with the derivatives of ``rough``."""
        return xp.where(is_better & xp.isfinite(rough), value + (rough - constant(rough)), rough)

    p, exact = geometry.applied(matrix[0], geometry.indices(options.size, origin[0], matrix)), None
    if p.dtype != xp.float64:
        exact = digits.applied(constant(matrix), origin, options.size)
        p = corrected(p, sums := digits.total(exact), xp.isfinite(sums))
    if p.shape[1] > rank:  # at a depth of 0 the position is infinite, and has no slope
        flat, sums = p[:, rank:] == 0, p[:, :rank]
        far = xp.where(sums < 0, -math.inf, xp.where(sums >= 0, math.inf, xp.full_like(sums, math.nan)))
        p = xp.where(flat, far, sums / xp.where(flat, 1.0, p[:, rank:]))
    if exact is None:
        return p, None
    starts, fractions, is_near = digits.located(exact, constant(p), options.slack(size))
    return corrected(p, fractions, is_near), starts


def _in_pixels(grid: Array, axis: AxisRule, is_fused: bool) -> Array:
    """Turn one component of a grid into a position, rounded as PyTorch rounds it."""
    xp, moved = array_namespace(grid), grid + axis.origin
    if not is_fused:
        return moved * axis.scale + axis.shift
    # The products of both halves of the digits are exact, which leaves one rounding.
    unit = 2.0 ** (26 if grid.dtype == xp.float64 else 12)
    leading = loops_for(grid).constant(xp.floor(xp.where(xp.abs(moved) < 4, moved, 0.0) * unit) / unit)
    p = (leading * axis.scale + axis.shift) + (moved - leading) * axis.scale
    return (p - axis.fold.base) + axis.fold.base if axis.fold.base else p


def _product(outer: _Taps, inner: _Taps, n: int) -> _Taps:
    xp = array_namespace(outer.pixel)
    shape = (*outer.pixel.shape[:2], outer.pixel.shape[2] * inner.pixel.shape[2])
    pixel = outer.pixel[..., None] * n + inner.pixel[:, :, None]
    weight = outer.weight[..., None] * inner.weight[:, :, None]
    exists = outer.exists[..., None] & inner.exists[:, :, None]
    pixel, weight, exists = (xp.reshape(array, shape) for array in (pixel, weight, exists))
    inside, known = outer.inside & inner.inside, outer.known & inner.known
    return _Taps(pixel, weight, exists, inside, known, outer.total + inner.total)


def axis_taps(p: Array, start: Array | None, axis: AxisRule, options: Sampler) -> _Taps:
    """Take the position ``p + start`` through the steps of ``AxisRule``, from the second on."""
    xp, number = array_namespace(p), taps.TAPS[options.mode]
    first, last, end = p, p, 0  # the position from the first pixel on, and from pixel `end` on
    if start is not None:
        end = axis.n - 1 - 2 * options.margin
        first, last = p + as_float(start, p), p + as_float(xp.where(start < -1, -1, start) - end, p)
    given, inside, known = p, (first >= axis.lowest) & (last <= axis.highest - end), ~xp.isnan(p)
    p = xp.where(inside, p, 0.0)
    if start is not None and not axis.extension.period:  # these limits only keep the index from overflowing
        axis = axis._replace(floor=-(2.0**30), ceiling=2.0**30)
    sign = xp.ones_like(p)
    if (fold := axis.fold).period and start is not None:
        p, start, sign = _folded(p, start, (first < 0) | (last > 0), first < fold.base, fold)
    elif fold.period:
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
    return _Taps(splines.extended(index, axis.n, axis.extension), weight, exists, inside, known, given)


def _folded(p: Array, start: Array, beyond: Array, below: Array, fold: Fold) -> tuple[Array, Array, Array]:
    """Fold a position that is in two parts. Return its new parts, and its slope."""
    xp, period = array_namespace(p), int(fold.period)
    is_near, distance = xp.abs(p) < taps.FAR, xp.where(below, fold.base - p, p - fold.base)
    distance = xp.where(is_near, distance, taps.FAR)
    steps = xp.floor(distance)
    few_steps = as_index(xp.where(abs(steps) < 2**30, steps, steps % period))
    rest = (xp.where(below, -start, start) + few_steps) % period
    back = xp.where(below, rest >= int(fold.turn_down), rest >= int(min(fold.turn_up, period)))
    moved = xp.where(back, steps - distance, distance - steps) + fold.base
    sign = xp.where(is_near, xp.where(beyond & (below != back), -1.0, xp.ones_like(p)), 0.0)
    return xp.where(beyond, moved, p), xp.where(beyond, xp.where(back, period - rest, rest), start), sign


def _widest(like: Array) -> DType:
    """Return float64, unless the framework or the device lacks it."""
    xp = array_namespace(like)
    if hasattr(like, "is_mps"):
        return xp.float32 if like.is_mps else xp.float64
    return xp.result_type(float)


def rounded(result: Array, dtype: DType) -> Array:
    """Round with halves away from zero, and clip. NaN is 0."""
    xp = array_namespace(result)
    limits = xp.iinfo(dtype)
    ends = taps.integer_limits(limits.min, limits.max, result.dtype.itemsize == 8)
    result = xp.clip(xp.where(xp.isnan(result), 0.0, result), *ends)
    whole = xp.trunc(result)
    return xp.astype(whole + xp.trunc(2 * (result - whole)), dtype)
