"""The record of correlation, and its derivative along the centres."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from subpixel.core.record import Array, Operand, Operator, Role, Shape, register
from subpixel.rules.hessian import Flags, Rule, Slots, put

MOST_TAPS = 2**16
MOST_REACH = 2**28  # from a centre to a tap, so that a position fits 32 bits
CENTRES = 3  # in a point


class Correlation(NamedTuple):
    radius: Sequence[int]  # the taps before and after the centre, on each axis in turn
    dilation: Sequence[int]
    groups: int
    orders: Sequence[int]  # of the derivative that is computed, one for each component of a centre


def count_taps(radius: Sequence[int]) -> int:
    return math.prod([radius[at] + radius[at + 1] + 1 for at in range(0, len(radius), 2)])


class CorrelationRule(Rule):
    """A step of the centres along one axis is the same operator, with that axis's order one higher."""

    def along_positions(self, point: Slots, tangents: list[Array], wanted: Flags) -> list[Slots]:
        terms: list[Slots] = []
        options = self.step.options
        for axis, order in enumerate(options.orders if tangents[CENTRES] is not None else ()):
            higher = options._replace(orders=put(options.orders, axis, order + 1))
            step = self.wide(tangents[CENTRES][:, axis : axis + 1])
            scaled = None if point[0] is None else self.wide(point[0]) * step
            term = Rule(self.ops, self.step._replace(options=higher)).gradient(put(point, 0, scaled), wanted)
            terms.append(term if term[0] is None else put(term, 0, term[0] * step))
        return terms


def _shape(options: Correlation, a: Shape, b: Shape, centres: Shape | None) -> Shape:
    return a[0], options.groups * count_taps(options.radius), *a[2:]


def _fits(options: Correlation, a: Shape, b: Shape, centres: Shape | None) -> bool:
    radius, dilation, groups, orders = options
    rank = len(orders)
    return (
        1 <= rank <= 3
        and len(a) == len(b) == rank + 2
        and (len(radius), len(dilation)) == (2 * rank, rank)
        and a[:2] == b[:2]
        and (not any(orders) if centres is None else centres == (a[0], rank, *a[2:]))
        and min(*radius, *orders) >= 0
        and min(groups, *dilation) > 0
        and a[1] % groups == 0
        and count_taps(radius) <= MOST_TAPS
        and max(side * dilation[index // 2] for index, side in enumerate(radius)) <= MOST_REACH
    )


def _multiplications(options: Correlation, a: Shape, b: Shape, centres: Shape | None) -> int:
    """Count one for each tap and channel."""
    return math.prod(a) * count_taps(options.radius)


_ARGUMENTS = (
    "Tensor a, Tensor b, Tensor? centres, int[] radius, int[] dilation, SymInt groups, int[] orders, "
    "str backend"
)

OPERATOR = register(
    Operator(
        name="correlate",
        package=__package__,
        backends=("reference", "cpu", "gpu", "onnx"),
        operands=(
            Operand("a", image=True),
            Operand("b", image=True),
            Operand("centres", Role.POSITION, image=True),
        ),
        options=Correlation,
        schemas=(
            f"({_ARGUMENTS}) -> Tensor",
            f"(Tensor grad, {_ARGUMENTS}, bool[] wanted) -> (Tensor, Tensor, Tensor)",
        ),
        rule=CorrelationRule,
        shape=_shape,
        fits=_fits,
        multiplications=_multiplications,
    )
)
