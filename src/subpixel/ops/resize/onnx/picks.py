"""Nearest resizing at any size: ``ops.resize.nearest``, computed by the graph.

Runtimes place the samples of a Resize node in float32, and so pick other pixels at some lengths.
"""

import functools
import math
from collections.abc import Callable, Sequence
from fractions import Fraction
from typing import TYPE_CHECKING, TypeVar

from subpixel.core.graph import Graph, Size, Value
from subpixel.ops.resize.axes import HALF, stored
from subpixel.ops.resize.nearest import FLOAT32_INDICES, TORCH_SMALL, arithmetic, torch_image
from subpixel.ops.resize.onnx import taps
from subpixel.ops.resize.options import Resize

if TYPE_CHECKING:
    from torch import Tensor

Real = TypeVar("Real", Value, "Tensor")
Terms = list[tuple[Fraction | int, Value]]
"""A sum of integers in the graph, each times an exact constant."""

_FINEST = 2**60  # the largest denominator for which a remainder fits in 64 bits


def nearest(g: Graph, input: Value, lengths: Sequence[Size], options: Resize) -> Value:
    """Gather the nearest pixels, for a result that has ``lengths`` on the resized axes."""
    given, wanted = [g.tensor(input.length(axis)) for axis in options.axes], [*map(g.tensor, lengths)]
    shape = [wanted[options.axes.index(a)] if a in options.axes else n for a, n in enumerate(input.lengths())]
    x, masks = input, []
    for i, (axis, n, m) in enumerate(zip(options.axes, given, wanted, strict=True)):
        if arithmetic(options) == "exact":
            index, outside = _exact(g, i, given, wanted, options)
            masks += [] if outside is None else [outside.reshape(m, *[1] * (len(shape) - 1 - axis))]
        else:
            index = _rounded_positions(g, i, n, m, shape, options).to("int64")
        if options.library.copies == "array" and options.scales and not options.roi:
            index = g.Where(functools.reduce(g.And, map(g.Equal, given, wanted)), g.arange(m), index)
        x = g.Gather(x, g.Min(g.Max(index, 0), n - 1), axis=axis)
    for outside in masks:
        x = taps.filled(g, x, outside, options.extrapolation_value)
    return x


def _exact(
    g: Graph, i: int, given: list[Value], wanted: list[Value], options: Resize
) -> tuple[Value, Value | None]:
    """Find the picks on the ``i``-th resized axis, and which outputs lie outside a crop."""
    terms, divisor = _positions(g, i, given, wanted, options)
    outside = (_floor(terms) < 0) | (_ceil(terms) > (given[i] - 1) * divisor) if options.roi else None
    # Div truncates, which is wrong only where the pick is clipped to 0 anyway.
    shift = HALF if options.nearest_mode.startswith("round") else 0
    if options.nearest_mode in ("floor", "round_prefer_ceil"):
        return _floor([*terms, (shift, divisor)]) / divisor, outside
    return (_ceil([*terms, (-shift, divisor)]) + (divisor - 1)) / divisor, outside


def _positions(
    g: Graph, i: int, given: list[Value], wanted: list[Value], options: Resize
) -> tuple[Terms, Value]:
    """Find the positions of ``ops.resize.axes``, as a sum and its divisor."""
    n, m, mode = given[i], wanted[i], options.coordinate_transformation_mode
    outputs, gaps = g.arange(m), g.Max(m - 1, 1)
    if mode == "align_corners":
        return [(1, outputs * (n - 1))], gaps
    if mode == "tf_crop_and_resize":
        start, end = (Fraction(repr(float(side))) for side in options.roi[i :: len(given)])
        along, whole = g.Where(m > 1, 2 * outputs, 1), 2 * gaps
        return [(start, (n - 1) * (whole - along)), (end, (n - 1) * along)], whole

    factor, top, bottom = _step(g, i, given, wanted, options)
    if mode == "asymmetric":
        return [(factor, top * outputs)], bottom
    terms: Terms = [(factor / 2, top * (2 * outputs + 1))]
    if mode != "tf_half_pixel_for_nn":
        terms.append((-HALF, bottom))
    if mode == "half_pixel_symmetric":
        terms += [(HALF, n * bottom), (-factor / 2, top * m)]
    if mode == "pytorch_half_pixel":
        terms = [(constant, x * g.Min(m - 1, 1)) for constant, x in terms]
    return terms, bottom


def _step(
    g: Graph, i: int, given: list[Value], wanted: list[Value], options: Resize
) -> tuple[Fraction, Value, Value]:
    """Find the distance between outputs, as a constant times one integer over another."""
    if options.scales:
        return 1 / Fraction(stored(options.scales[i], options)), g.tensor(1), g.tensor(1)
    if options.keep_aspect_ratio_policy == "stretch":
        return Fraction(1), given[i], wanted[i]
    wins = g.Greater if options.keep_aspect_ratio_policy == "not_larger" else g.Less
    (top, bottom), *others = zip(given, map(g.tensor, options.sizes), strict=True)
    for n, size in others:
        is_next = wins(n * bottom, top * size)
        top, bottom = g.Where(is_next, n, top), g.Where(is_next, size, bottom)
    return Fraction(1), top, bottom


def _floor(terms: Terms) -> Value:
    """Round down exactly. Where the numerator may overflow, the small remainder corrects an estimate."""
    denominator = min(math.lcm(*(constant.denominator for constant, _ in terms)), _FINEST)
    numerators = [round(constant * denominator) for constant, _ in terms]
    wrapped = [(top + 2**63) % 2**64 - 2**63 for top in numerators]
    products = [x * top for top, (_, x) in zip(wrapped, terms, strict=True)]
    rest = sum(products[1:], products[0])
    if max(map(abs, numerators)) <= 2**8:
        return rest // denominator
    parts = [x.to("float64") * [float(constant)] for constant, x in terms]  # no scalars: see `Graph.vector`
    estimate = sum(parts[1:], parts[0]).to("int64")
    return estimate + (rest - estimate * denominator) // denominator


def _ceil(terms: Terms) -> Value:
    return -_floor([(-constant, x) for constant, x in terms])


def _rounded_positions(
    g: Graph, i: int, length: Value, size: Value, shape: Sequence[Size], options: Resize
) -> Value:
    """Find what a library truncates to an index, with its rounding errors. ``shape`` is the result's."""
    n, m = (g.vector([each]).to("float64") for each in (length, size))
    kind, centred = arithmetic(options), options.nearest_mode == "round_prefer_ceil"
    scale = g.tensor([stored(options.scales[i], options)], "float64") if options.scales else m / n
    step, outputs = g.Reciprocal(scale) if options.scales else n / m, g.arange(size, "float64")
    centres = outputs + 0.5 if centred else outputs
    if kind == "reciprocal":  # not 1 / scale, which ONNX Runtime would merge with the product
        return outputs * g.Reciprocal(scale)
    if kind == "summed":
        return g.CumSum(g.Where(outputs.eq(0), step / 2, step), 0)
    if kind.startswith("torch"):
        sides = [g.tensor(shape[axis]) for axis in torch_image(len(shape), options)]
        wide = kind == "torch_float64"
        return torch_positions(g.Where, _narrow, centres, step, (n, m), sides, centred, wide)
    if kind == "float64":
        return centres * step
    rough_step = _narrow(step if kind == "float32" else n * _narrow(g.Reciprocal(m)))
    return g.Where(g.Max(n, m) > FLOAT32_INDICES, centres * step, _narrow(_narrow(centres) * rough_step))


def torch_positions(
    where: Callable[..., Real],
    narrow: Callable[[Real], Real],
    centres: Real,
    step: Real,
    lengths: tuple[Real, Real],
    sides: Sequence[Real],
    centred: bool,
    wide: bool,
) -> Real:
    """Find what PyTorch's CPU kernels truncate, in float64 values of a graph or in float64 tensors.

    ``lengths`` are the axis's before and after, and ``sides`` those of the result if it is an image.
    ``narrow`` rounds to float32, which the kernel for large images of ``wide`` pixels does only at the end.
    """
    n, m = lengths
    small = positions = centres * narrow(step)
    if wide:
        positions = centres * step
    elif centred:
        positions = narrow(positions - 0.5) + 0.5
    if sides:
        small = small if centred else where(m.eq(n) | m.eq(n + n), centres * (n / m), small)
        positions = where(sides[0] + sides[1] > TORCH_SMALL, positions, small)
    return where((n > FLOAT32_INDICES) | (m > FLOAT32_INDICES), centres * step, narrow(positions))


def _narrow(x: Value) -> Value:
    """Round float64 to the nearest float32. An optimiser may fuse two casts that nothing stands between."""
    return -(-x.to("float32")).to("float64")
