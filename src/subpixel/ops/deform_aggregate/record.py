"""The record of deformable aggregation."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from subpixel.core.record import Operand, Operator, Role, Shape, register
from subpixel.core.window import offsets_fit
from subpixel.rules.bilinear import Bilinear


class DeformAggregate(NamedTuple):
    kernel_size: Sequence[int]
    stride: Sequence[int]
    padding: Sequence[int]  # top, bottom, left, right
    dilation: Sequence[int]
    offset_scale: float
    remove_center: bool

    @property
    def taps(self) -> int:
        return self.kernel_size[0] * self.kernel_size[1] - int(self.remove_center)


def tap_places(options: DeformAggregate) -> list[tuple[float, float]]:
    """List where each tap of output pixel (0, 0) lies at zero offset, as (y, x), column by column."""
    (rows, columns), (dy, dx), scale = options.kernel_size, options.dilation, options.offset_scale
    cy, cx = dy * (rows - 1) // 2, dx * (columns - 1) // 2
    top, _, left, _ = options.padding
    return [
        (cy - top + scale * (i * dy - cy), cx - left + scale * (j * dx - cx))
        for j in range(columns)
        for i in range(rows)
        if not (options.remove_center and i == rows // 2 and j == columns // 2)
    ]


def _shape(options: DeformAggregate, input: Shape, offset: Shape, mask: Shape) -> Shape:
    return *input[:2], *offset[2:]


def _fits(options: DeformAggregate, input: Shape, offset: Shape, mask: Shape) -> bool:
    return offsets_fit(options, input, offset, mask, options.kernel_size, options.taps)


OPERATOR = register(
    Operator(
        name="deform_aggregate",
        package=__package__,
        backends=("reference", "cpu", "gpu", "onnx"),
        operands=(
            Operand("input", image=True),
            Operand("offset", Role.POSITION, image=True),
            Operand("mask", image=True, jet_rank=5),
        ),
        options=DeformAggregate,
        schemas=(
            "(Tensor input, Tensor offset, Tensor mask, SymInt[] kernel_size, SymInt[] stride, "
            "SymInt[] padding, SymInt[] dilation, float offset_scale, bool remove_center, str backend) "
            "-> Tensor",
            "(Tensor grad, Tensor input, Tensor offset, Tensor mask, SymInt[] kernel_size, SymInt[] stride, "
            "SymInt[] padding, SymInt[] dilation, float offset_scale, bool remove_center, str backend, "
            "bool[] wanted) -> (Tensor, Tensor, Tensor)",
        ),
        rule=Bilinear,
        shape=_shape,
        fits=_fits,
        multiplications=lambda options, *shapes: 4 * options.taps * math.prod(_shape(options, *shapes)),
    )
)
