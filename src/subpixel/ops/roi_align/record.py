"""The records of RoI Align. They differ only in the rank that they take."""

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

from subpixel.core.record import Operand, Operator, Role, Shape, register
from subpixel.ops.roi_align.rule import BoxRule

_ARGUMENTS = (
    "Tensor boxes, Tensor? jet, Tensor? selector, SymInt[] output_size, float spatial_scale, "
    "SymInt sampling_ratio, bool aligned, str mode, bool position_sensitive, bool channels_last, str backend"
)


class RoIAlign(NamedTuple):
    output_size: Sequence[int]
    spatial_scale: float
    sampling_ratio: int  # 0 is adaptive
    aligned: bool
    mode: str  # "avg", "max" or "onnx_max"
    position_sensitive: bool
    channels_last: bool  # the memory layout of the result


def parts(options: RoIAlign) -> int:
    """Return how many channels of the input there are to one of the result."""
    return math.prod(options.output_size) if options.position_sensitive else 1


def _shape(options: RoIAlign, input: Shape, boxes: Shape, *others: Shape | None) -> Shape:
    return boxes[0], input[1] // parts(options), *options.output_size


def _fits(
    rank: int, options: RoIAlign, input: Shape, boxes: Shape, jet: Shape | None, selector: Shape | None
) -> bool:
    return (
        len(input) - 2 == len(options.output_size) == rank
        and boxes[1:] == (1 + 2 * rank,)
        and jet in (None, (boxes[0], rank, 3))
        and selector == (None if options.mode == "avg" else input)
        and options.sampling_ratio >= 0
        and not (options.position_sensitive and input[1] % parts(options))
    )


def _multiplications(options: RoIAlign, input: Shape, boxes: Shape, *others: Shape | None) -> int:
    """Count one for each corner. Adaptive sampling depends on the boxes, and counts as one sample a bin."""
    corners = (2 * max(options.sampling_ratio, 1)) ** len(options.output_size)
    return corners * math.prod(_shape(options, input, boxes))


def _record(name: str, rank: int) -> Operator:
    return register(
        Operator(
            name=name,
            package=__package__,
            backends=("reference", "cpu", "gpu", "onnx"),
            operands=(
                Operand("input", Role.SOURCE, image=True),
                Operand("boxes", Role.POSITION, shared=True, switch="box_grad"),
                Operand("jet", Role.POSITION, shared=True),  # only the rule passes one
                Operand("selector", Role.CONSTANT, image=True),  # the input that picks the maxima
            ),
            options=RoIAlign,
            schemas=(
                f"(Tensor input, {_ARGUMENTS}) -> Tensor",
                f"(Tensor grad, {_ARGUMENTS}, SymInt[] input_size, bool input_channels_last) -> Tensor",
            ),
            rule=BoxRule,
            shape=_shape,
            fits=functools.partial(_fits, rank),
            multiplications=_multiplications,
            channels_last=lambda options, strides: bool(options.channels_last),
            item_axis=lambda options, rank: 1,  # a box may name any image, but channels are independent
        )
    )


IMAGES = _record("roi_align", 2)
VOLUMES = _record("roi_align3d", 3)
