"""Nearest resizing at any size: ``ops.resize.nearest``, computed by the graph.

Runtimes place the samples of a Resize node in float32, and so pick other pixels at some lengths.
"""

import functools
import math
from collections.abc import Sequence
from fractions import Fraction

from onnxscript import opset18 as op

from subpixel.core import onnx_nodes as v
from subpixel.core.onnx_nodes import Size, Value
from subpixel.ops.resize.axes import HALF, stored
from subpixel.ops.resize.nearest import FLOAT32_INDICES, TORCH_SMALL, arithmetic, torch_image
from subpixel.ops.resize.onnx import taps
from subpixel.ops.resize.options import TORCH, Resize

Terms = list[tuple[Fraction | int, Value]]
"""A sum of integers in the graph, each times an exact constant."""

_FINEST = 2**60  # the largest denominator for which a remainder fits in 64 bits


def nearest(input: Value, lengths: Sequence[Size], options: Resize) -> Value:
    """``lengths`` are those of the result."""
    given, wanted = [v.scalar(v.length(input, axis)) for axis in options.axes], [*map(v.scalar, lengths)]
    shape = [v.length(input, axis) for axis in range(len(input.shape))]
    shape = [wanted[options.axes.index(a)] if a in options.axes else n for a, n in enumerate(shape)]
    x, masks = input, []
    for i, (axis, n, m) in enumerate(zip(options.axes, given, wanted, strict=True)):
        if arithmetic(options) == "onnx":
            index, outside = _exact(i, given, wanted, options)
            masks += [] if outside is None else [v.reshape(outside, m, *[1] * (len(shape) - 1 - axis))]
        else:
            index = op.Cast(_rounded_positions(i, n, m, shape, options), to=v.INT64)
        if options.like == "opencv" and options.scales and not options.roi:  # it copies if no length changes
            is_kept = functools.reduce(op.And, map(op.Equal, given, wanted))
            index = op.Where(is_kept, v.arange(m), index)
        x = op.Gather(x, op.Min(op.Max(index, v.constant(0)), _plus(n, -1)), axis=axis)
    for outside in masks:
        x = op.Where(outside, taps.fill(options.extrapolation_value, input.dtype), x)
    return x


def _exact(i: int, given: list[Value], wanted: list[Value], options: Resize) -> tuple[Value, Value | None]:
    """The picks on the ``i``-th resized axis, and which outputs lie outside a crop."""
    terms, divisor = _positions(i, given, wanted, options)
    outside = None
    if options.roi:
        last = op.Mul(_plus(given[i], -1), divisor)
        outside = op.Or(op.Less(_floor(terms), v.constant(0)), op.Greater(_ceil(terms), last))
    # Div truncates, which is wrong only where the pick is clipped to 0 anyway.
    shift = HALF if options.nearest_mode.startswith("round") else 0
    if options.nearest_mode in ("floor", "round_prefer_ceil"):
        return op.Div(_floor([*terms, (shift, divisor)]), divisor), outside
    return op.Div(op.Add(_ceil([*terms, (-shift, divisor)]), _plus(divisor, -1)), divisor), outside


def _positions(i: int, given: list[Value], wanted: list[Value], options: Resize) -> tuple[Terms, Value]:
    """The positions of ``ops.resize.axes``, as a sum and its divisor."""
    n, m, mode, one = given[i], wanted[i], options.coordinate_transformation_mode, v.constant(1)
    outputs, gaps = v.arange(m), op.Max(_plus(m, -1), one)
    if mode == "align_corners":
        return [(1, op.Mul(outputs, _plus(n, -1)))], gaps
    if mode == "tf_crop_and_resize":
        start, end = (Fraction(repr(float(side))) for side in options.roi[i :: len(given)])
        along, whole = op.Where(op.Greater(m, one), op.Add(outputs, outputs), one), op.Add(gaps, gaps)
        return [
            (start, op.Mul(_plus(n, -1), op.Sub(whole, along))),
            (end, op.Mul(_plus(n, -1), along)),
        ], whole

    factor, top, bottom = _step(i, given, wanted, options)
    if mode == "asymmetric":
        return [(factor, op.Mul(top, outputs))], bottom
    terms: Terms = [(factor / 2, op.Mul(top, _plus(op.Add(outputs, outputs), 1)))]
    if mode != "tf_half_pixel_for_nn":
        terms.append((-HALF, bottom))
    if mode == "half_pixel_symmetric":
        terms += [(HALF, op.Mul(n, bottom)), (-factor / 2, op.Mul(top, m))]
    if mode == "pytorch_half_pixel":
        terms = [(constant, op.Mul(x, op.Min(_plus(m, -1), one))) for constant, x in terms]
    return terms, bottom


def _step(i: int, given: list[Value], wanted: list[Value], options: Resize) -> tuple[Fraction, Value, Value]:
    """The distance between outputs, as a constant times one integer over another."""
    if options.scales:
        return 1 / Fraction(stored(options.scales[i], options.like)), v.constant(1), v.constant(1)
    if options.keep_aspect_ratio_policy == "stretch":
        return Fraction(1), given[i], wanted[i]
    wins = op.Greater if options.keep_aspect_ratio_policy == "not_larger" else op.Less
    (top, bottom), *others = zip(given, map(v.scalar, options.sizes), strict=True)
    for n, size in others:
        is_next = wins(op.Mul(n, bottom), op.Mul(top, size))
        top, bottom = op.Where(is_next, n, top), op.Where(is_next, size, bottom)
    return Fraction(1), top, bottom


def _floor(terms: Terms) -> Value:
    """Exact. Where the numerator may overflow, a float64 estimate is corrected by the small remainder."""
    denominator = min(math.lcm(*(constant.denominator for constant, _ in terms)), _FINEST)
    numerators = [round(constant * denominator) for constant, _ in terms]
    products = [op.Mul(x, v.constant(_wrapped(top))) for top, (_, x) in zip(numerators, terms, strict=True)]
    rest, bottom, estimate = functools.reduce(op.Add, products), v.constant(denominator), v.constant(0)
    if max(map(abs, numerators)) > 2**8:
        parts = [op.Mul(op.Cast(x, to=v.DOUBLE), _double(float(constant))) for constant, x in terms]
        estimate = op.Cast(functools.reduce(op.Add, parts), to=v.INT64)
        rest = op.Sub(rest, op.Mul(estimate, bottom))
    return op.Add(estimate, op.Div(op.Sub(rest, op.Mod(rest, bottom)), bottom))


def _ceil(terms: Terms) -> Value:
    return op.Neg(_floor([(-constant, x) for constant, x in terms]))


def _wrapped(number: int) -> int:
    return (number + 2**63) % 2**64 - 2**63


def _plus(x: Value, number: int) -> Value:
    return op.Add(x, v.constant(number))


def _rounded_positions(i: int, length: Value, size: Value, shape: Sequence[Size], options: Resize) -> Value:
    """What a library truncates to an index, with its rounding errors. ``shape`` is that of the result."""
    n, m = (op.Cast(each, to=v.DOUBLE) for each in (length, size))
    like, centred = arithmetic(options), options.nearest_mode == "round_prefer_ceil"
    scale = _double(stored(options.scales[i], options.like)) if options.scales else op.Div(m, n)
    step = op.Reciprocal(scale) if options.scales else op.Div(n, m)
    outputs = v.arange(size, v.DOUBLE)
    centres = op.Add(outputs, _double(0.5)) if centred else outputs
    if like == "opencv" and not centred:  # not Div(1, scale), which ONNX Runtime would merge with the product
        return op.Mul(outputs, op.Reciprocal(scale))
    if like in ("opencv", "pillow"):
        return op.CumSum(
            op.Where(op.Equal(outputs, _double(0)), op.Div(step, _double(2)), step), v.constant(0)
        )
    precise = op.Mul(centres, step)
    if like in TORCH:
        narrow = _torch_positions(centres, step, n, m, shape, options)
    elif like == "tensorflow":
        narrow = op.Mul(_narrow(centres), _narrow(step))
    elif like == "jax":
        narrow = op.Mul(_narrow(centres), _narrow(op.Mul(n, _narrow(op.Reciprocal(m)))))
    else:
        return precise
    return op.Where(op.Greater(op.Max(n, m), _double(FLOAT32_INDICES)), precise, _narrow(narrow))


def _torch_positions(
    centres: Value, step: Value, n: Value, m: Value, shape: Sequence[Size], options: Resize
) -> Value:
    half, centred = _double(0.5), options.nearest_mode == "round_prefer_ceil"
    small = large = op.Mul(centres, _narrow(step))
    if options.like == "torch_float64":
        large = op.Mul(centres, step)
    elif centred:
        large = op.Add(_narrow(op.Sub(large, half)), half)
    if not (image := torch_image(len(shape), options)):
        return large
    if not centred:
        is_shortcut = op.Or(op.Equal(m, n), op.Equal(m, op.Add(n, n)))
        small = op.Where(is_shortcut, op.Mul(centres, op.Div(n, m)), small)
    sides = op.Add(*(v.scalar(shape[axis]) for axis in image))
    return op.Where(op.LessOrEqual(sides, v.constant(TORCH_SMALL)), small, large)


def _double(number: float) -> Value:
    return v.constant(number, v.DOUBLE)


def _narrow(x: Value) -> Value:
    """Round float64 to the nearest float32. An optimiser may fuse two casts that nothing stands between."""
    return op.Neg(op.Cast(op.Neg(op.Cast(x, to=v.FLOAT)), to=v.DOUBLE))
