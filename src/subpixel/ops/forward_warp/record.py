"""The record of forward warping."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from subpixel.core.record import Operand, Operator, Role, Shape, register
from subpixel.ops.forward_warp.rule import ForwardWarpRule


class ForwardWarp(NamedTuple):
    reduce: str
    orders: Sequence[int]  # of the derivative of a sum that is computed, one for each component of the flow


def _fits(options: ForwardWarp, input: Shape, flow: Shape, weight: Shape | None) -> bool:
    rank = len(options.orders)
    return (
        1 <= rank == len(input) - 2 <= 3
        and flow == (input[0], rank, *input[2:])
        and (weight is None or weight == (input[0], 1, *input[2:]))
        and min(options.orders) >= 0
        and (options.reduce == "sum" or (options.reduce == "mean" and not any(options.orders)))
    )


_ARGUMENTS = "Tensor input, Tensor flow, Tensor? weight, str reduce, int[] orders, str backend"

OPERATOR = register(
    Operator(
        name="forward_warp",
        package=__package__,
        backends=("reference", "cpu", "gpu", "onnx"),
        operands=(
            Operand("input", image=True),
            Operand("flow", Role.POSITION, image=True),
            Operand("weight", image=True),  # linear in a sum, from which the rule derives a mean
        ),
        options=ForwardWarp,
        schemas=(
            f"({_ARGUMENTS}) -> Tensor",
            f"(Tensor grad, {_ARGUMENTS}, bool[] wanted) -> (Tensor, Tensor, Tensor)",
        ),
        rule=ForwardWarpRule,
        shape=lambda options, input, flow, weight: input,
        fits=_fits,
        multiplications=lambda options, input, flow, weight: math.prod(input) * 2 ** len(options.orders),
    )
)
