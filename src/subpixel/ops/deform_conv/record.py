"""The records of deformable convolution, one for each number of spatial axes."""

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from subpixel.core import borders
from subpixel.core.record import Operand, Operator, Role, Shape, register
from subpixel.core.window import offsets_fit
from subpixel.rules.bilinear import Bilinear

BORDERS = {"torchvision": borders.CLOSED, "mmcv": borders.OPEN, "mxnet": borders.EDGE}


class DeformConv(NamedTuple):
    stride: Sequence[int]
    padding: Sequence[int]  # the low and the high side of each axis
    dilation: Sequence[int]
    convention: str


def _shape(
    options: DeformConv, input: Shape, offset: Shape, mask: object, weight: Shape, bias: object
) -> Shape:
    return input[0], weight[0], *offset[2:]


def _fits(rank: int, options: DeformConv, input: Any, offset: Any, mask: Any, weight: Any, bias: Any) -> bool:
    outputs, channels, *kernel = weight
    return (
        len(kernel) == rank
        and input[1] % channels == 0
        and outputs % (input[1] // channels) == 0
        and bias in (None, (outputs,))
        and offsets_fit(options, input, offset, mask, kernel, math.prod(kernel))
    )


def _multiplications(options: DeformConv, input: Any, offset: Any, mask: Any, weight: Any, bias: Any) -> int:
    """Count the multiplications of the plain convolution."""
    return math.prod((input[0], *offset[2:], *weight))


def _record(rank: int) -> Operator:
    return register(
        Operator(
            name=f"deform_conv{rank}d",
            package=__package__,
            backends=("reference", "cpu", "gpu", "onnx"),
            operands=(
                Operand("input", image=True, autocast=True),
                Operand("offset", Role.POSITION, image=True),
                Operand("mask", image=True, jet_rank=rank + 3),
                Operand("weight", shared=True, autocast=True),
                Operand("bias", Role.BIAS, shared=True, autocast=True),
            ),
            options=DeformConv,
            schemas=(
                "(Tensor input, Tensor offset, Tensor? mask, Tensor weight, Tensor? bias, SymInt[] stride, "
                "SymInt[] padding, SymInt[] dilation, str convention, str backend) -> Tensor",
                "(Tensor grad, Tensor input, Tensor offset, Tensor? mask, Tensor weight, SymInt[] stride, "
                "SymInt[] padding, SymInt[] dilation, str convention, str backend, bool[] wanted) "
                "-> (Tensor, Tensor, Tensor, Tensor)",
            ),
            rule=Bilinear,
            shape=_shape,
            fits=functools.partial(_fits, rank),
            multiplications=_multiplications,
        )
    )


RECORDS = {rank: _record(rank) for rank in (2, 1, 3)}
