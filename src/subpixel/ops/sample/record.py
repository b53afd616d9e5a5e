"""The sampler's records. They differ only in what they call their operands."""

import math

from subpixel.core import taps
from subpixel.core.layout import is_channels_last
from subpixel.core.record import Operand, Operator, Role, Shape, register
from subpixel.core.taps import Sampler
from subpixel.ops.sample.rule import SamplerRule

_OPERANDS = "Tensor input, Tensor? positions, Tensor? matrix"
_OPTIONS = (
    "str verb, SymInt[] size, str mode, str border, float fill, str like, float[] numbers, float[] origin, "
    "int[] orders, str backend"
)


def _items(input: Shape, *others: Shape | None) -> int:
    """Count the result's items. In an array with fewer, each item serves several adjacent ones."""
    items = input[0]
    for other in [shape[0] for shape in others if shape is not None]:
        if not (items == other or other == 1) and (items == 1 or other == 0 or 0 < items < other):
            items = other
    return items


def _shape(options: Sampler, input: Shape, positions: Shape, matrix: Shape | None) -> Shape:
    size = positions[1:-1] if options.verb == "sample" else options.size
    return _items(input, positions, matrix), input[1], *size


def _fits(options: Sampler, input: Shape, positions: Shape | None, matrix: Shape | None) -> bool:
    rank, items = len(options.orders), _items(input, positions, matrix)
    image = options.size if options.verb == "splat" else input[2:]
    has_matrix = matrix is not None or len(options.numbers) > 0
    if options.verb == "warp":
        shape = (len(options.numbers) / (rank + 1), rank + 1) if matrix is None else matrix[1:]
        fit = shape in ((rank, rank + 1), (rank + 1, rank + 1)) if has_matrix else positions is not None
        fit = fit and (positions is None or positions[1:] == (rank, *options.size))
    elif positions is None or has_matrix:
        return False
    else:
        fit = len(positions) > 1 and positions[-1] == rank
        fit = fit and (options.verb == "sample" or input[2:] == positions[1:-1])
    return (
        fit
        and len(image) == rank <= 3
        and len(options.size) == (0 if options.verb == "sample" else rank)
        and len(options.origin) in ((input[1],) if options.has_fills else (0, rank))
        and not (options.antialiases and (options.picks or not has_matrix))
        and not (options.votes and (options.mode != "linear" or options.verb == "splat"))
        and min(image) > 0
        and min(options.orders) >= 0
        and options.border in (*taps.BORDERS, taps.CUT, taps.CYCLE)
        and all(shape is None or not items or items % shape[0] == 0 for shape in (input, positions, matrix))
    )


def _multiplications(options: Sampler, input: Shape, positions: Shape, matrix: Shape | None) -> int:
    """Count one for each tap and channel."""
    items, channels, *size = _shape(options, input, positions, matrix)
    count = math.prod(input[2:] if options.verb == "splat" else size)
    return items * channels * count * taps.TAPS[options.mode] ** len(options.orders)


def _without_numbers(options: Sampler) -> Sampler:
    """Replace the floats by examples. A fill of zero, or one that is not finite, gets a plan of its own."""
    verb, size, mode, border, fill, like, numbers, origin, orders = options
    fill = 1.0 if fill and math.isfinite(fill) else fill
    example = math.nan if origin and options.has_fills and not all(map(math.isfinite, origin)) else 0.0
    numbers, origin = (0.0,) * len(numbers), (example,) * len(origin)
    return Sampler(verb, size, mode, border, fill, like, numbers, origin, orders)


def _record(name: str, input: str, positions: str) -> Operator:
    return register(
        Operator(
            name=name,
            package=__package__,
            backends=("reference", "cpu", "gpu", "onnx"),
            operands=(
                Operand(input, image=True, any_byte_order=True),
                Operand(positions, Role.POSITION, image=True)
                if name == "warp"
                else Operand(positions, Role.POSITION, gradient_layout=lambda shape, strides: False),
                Operand("matrix", Role.POSITION, gradient_layout=lambda shape, strides: False),
            ),
            options=Sampler,
            schemas=(
                f"({_OPERANDS}, {_OPTIONS}) -> Tensor",
                f"(Tensor grad, {_OPERANDS}, {_OPTIONS}, bool[] wanted) -> (Tensor, Tensor, Tensor)",
            ),
            rule=SamplerRule,
            without_numbers=_without_numbers,
            shape=_shape,
            fits=_fits,
            multiplications=_multiplications,
            channels_last=lambda options, strides: not options.is_grid and is_channels_last(strides),
        )
    )


SAMPLE = _record("sample", "input", "positions")
SPLAT = _record("splat", "values", "positions")
WARP = _record("warp", "input", "flow")
GRID_SAMPLE = _record("grid_sample", "input", "grid")
