"""The record of resizing."""

import math

from subpixel.core.layout import is_channels_last
from subpixel.core.record import Operand, Operator, Role, Shape, register
from subpixel.ops.resize.axes import output_shape
from subpixel.ops.resize.options import Resize
from subpixel.rules.hessian import Rule

_OPTIONS = (
    "int[] axes, SymInt[] sizes, float[] scales, str mode, str coordinate_transformation_mode, "
    "str nearest_mode, float cubic_coeff_a, bool exclude_outside, bool antialias, float[] roi, "
    "float extrapolation_value, str keep_aspect_ratio_policy, str like, str backend"
)


class _Rule(Rule):
    def linear_options(self) -> Resize:
        return self.step.options._replace(extrapolation_value=0.0)


def _channels_last(options: Resize, strides: Shape) -> bool:
    """PyTorch has no channels-last signals, and programs written for it ``view`` the result."""
    return is_channels_last(strides) and not (len(strides) == 3 and options.is_torch)


def _item_axis(options: Resize, rank: int) -> int | None:
    """Find an axis of independent items. An image's height and width sway PyTorch's picks, so not those."""
    return next((axis for axis in range(2 if rank == 4 else rank) if axis not in options.axes), None)


def _multiplications(options: Resize, input: Shape) -> int:
    """Count one pass an axis, at the filter's usual width. PyTorch counts none for its own resizing."""
    taps = 0 if options.is_torch else int(2 * options.radius)
    return taps * len(options.axes) * math.prod(output_shape(input, options))


OPERATOR = register(
    Operator(
        name="resize",
        package=__package__,
        backends=("reference", "cpu", "gpu", "host", "onnx"),
        operands=(Operand("input", Role.SOURCE, image=True),),
        options=Resize,
        schemas=(
            f"(Tensor input, {_OPTIONS}) -> Tensor",
            f"(Tensor grad, {_OPTIONS}, SymInt[] input_size, bool input_channels_last) -> Tensor",
        ),
        rule=_Rule,
        shape=lambda options, input: output_shape(input, options),
        fits=lambda options, input: all(0 <= axis < len(input) for axis in options.axes),
        multiplications=_multiplications,
        channels_last=_channels_last,
        item_axis=_item_axis,
    )
)
