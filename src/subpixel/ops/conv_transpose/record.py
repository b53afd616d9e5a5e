"""The record of transposed convolution."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from subpixel.core.record import Operand, Operator, Role, Shape, register
from subpixel.rules.hessian import Rule


class ConvTranspose(NamedTuple):
    stride: Sequence[int]
    padding: Sequence[int]  # cropped from the top, bottom, left, right; a negative value extends
    dilation: Sequence[int]
    groups: int


def transposed_size(size: Sequence[int], kernel: Sequence[int], options: ConvTranspose) -> tuple[int, int]:
    """Return the height and width of the result."""
    (top, bottom, left, right), stride, dilation = options.padding, options.stride, options.dilation
    return (
        (size[0] - 1) * stride[0] + dilation[0] * (kernel[0] - 1) + 1 - top - bottom,
        (size[1] - 1) * stride[1] + dilation[1] * (kernel[1] - 1) + 1 - left - right,
    )


def _shape(options: ConvTranspose, input: Shape, weight: Shape, bias: Shape | None) -> Shape:
    return input[0], weight[1] * options.groups, *transposed_size(input[2:], weight[2:], options)


def _fits(options: ConvTranspose, input: Shape, weight: Shape, bias: Shape | None) -> bool:
    return (
        len(input) == len(weight) == 4
        and input[1] == weight[0]
        and weight[0] % options.groups == 0
        and bias in (None, (weight[1] * options.groups,))
        and min(*options.stride, *options.dilation) > 0
    )


OPERATOR = register(
    Operator(
        name="conv_transpose2d",
        package=__package__,
        backends=("reference", "cpu", "host", "onnx"),
        operands=(
            Operand("input", image=True, autocast=True),
            Operand("weight", shared=True, autocast=True),
            Operand("bias", Role.BIAS, shared=True, autocast=True),
        ),
        options=ConvTranspose,
        schemas=(
            "(Tensor input, Tensor weight, Tensor? bias, SymInt[] stride, SymInt[] padding, "
            "SymInt[] dilation, SymInt groups, str backend) -> Tensor",
            "(Tensor grad, Tensor input, Tensor weight, SymInt[] stride, SymInt[] padding, "
            "SymInt[] dilation, SymInt groups, str backend, bool[] wanted) -> (Tensor, Tensor)",
        ),
        rule=Rule,
        shape=_shape,
        fits=_fits,
        multiplications=lambda options, input, weight, bias: math.prod((*input, *weight[1:])),
    )
)
