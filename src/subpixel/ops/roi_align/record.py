"""The record of RoI Align."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from subpixel.core.record import Operand, Operator, Role, Shape, register
from subpixel.ops.roi_align.rule import BoxRule


class RoIAlign(NamedTuple):
    output_size: Sequence[int]
    spatial_scale: float
    sampling_ratio: int  # 0 is adaptive
    aligned: bool
    mode: str  # "avg", "max" or "onnx_max"
    position_sensitive: bool
    channels_last: bool  # the memory layout of the result


def _shape(options: RoIAlign, input: Any, boxes: Any, jet: Any, selector: Any) -> Shape:
    rows, columns = options.output_size
    return boxes[0], input[1] // (rows * columns) if options.position_sensitive else input[1], rows, columns


def _fits(options: RoIAlign, input: Any, boxes: Any, jet: Any, selector: Any) -> bool:
    rows, columns = options.output_size
    return (
        len(input) == 4
        and boxes[1:] == (5,)
        and jet in (None, (boxes[0], 2, 3))
        and selector == (None if options.mode == "avg" else input)
        and options.sampling_ratio >= 0
        and not (options.position_sensitive and input[1] % (rows * columns))
    )


def _multiplications(options: RoIAlign, *shapes: Any) -> int:
    """Four a sample. Adaptive sampling depends on the boxes, and counts as one sample a bin."""
    return 4 * max(options.sampling_ratio, 1) ** 2 * math.prod(_shape(options, *shapes))


OPERATOR = register(
    Operator(
        name="roi_align",
        package=__package__,
        backends=("reference", "cpu", "gpu", "onnx", "legacy_onnx"),
        operands=(
            Operand("input", Role.SOURCE, image=True),
            Operand("boxes", Role.POSITION, shared=True, switch="box_grad"),
            Operand("jet", Role.POSITION, shared=True),  # only the rule passes one
            Operand("selector", Role.CONSTANT, image=True),  # the input that picks the maxima
        ),
        options=RoIAlign,
        schemas=(
            "(Tensor input, Tensor boxes, Tensor? jet, Tensor? selector, SymInt[] output_size, "
            "float spatial_scale, SymInt sampling_ratio, bool aligned, str mode, bool position_sensitive, "
            "bool channels_last, str backend) -> Tensor",
            "(Tensor grad, Tensor boxes, Tensor? jet, Tensor? selector, SymInt[] output_size, "
            "float spatial_scale, SymInt sampling_ratio, bool aligned, str mode, bool position_sensitive, "
            "bool channels_last, str backend, SymInt[] input_size, bool input_channels_last) -> Tensor",
        ),
        rule=BoxRule,
        shape=_shape,
        fits=_fits,
        multiplications=_multiplications,
        channels_last=lambda options, strides: bool(options.channels_last),
        item_axis=lambda options, rank: 1,  # a box may name any image, but channels are independent
    )
)
