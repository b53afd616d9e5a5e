"""Deformable convolution as the compiled modules of DCNv2, BasicSR, detectron2 and mmcv take it."""

import functools
from collections.abc import Sequence

from torch import Tensor

from subpixel.compat.operators import passes
from subpixel.core.call import Call
from subpixel.ops import arguments as check
from subpixel.ops.arguments import IntOrPair
from subpixel.ops.deform_conv import deform_conv2d
from subpixel.ops.public import BINDERS


def binder(
    window: Sequence[int], groups: int, deformable_groups: int, convention: str = "mmcv"
) -> passes.Binder:
    """Make a binder of input, offset, weight, mask and bias.

    ``window`` is the kernel, stride, padding and dilation, each as height and width.
    """
    pairs = window[:2], window[2:4], window[4:6], window[6:]
    return functools.partial(_bind, *pairs, groups, deformable_groups, convention=convention)


def _bind(
    kernel: Sequence[int] | None, stride: IntOrPair, padding: IntOrPair, dilation: IntOrPair, groups: int,
    deformable_groups: int, input: Tensor, offset: Tensor, weight: Tensor, mask: Tensor | None = None,
    bias: Tensor | None = None, convention: str = "mmcv",
) -> Call:  # fmt: skip
    """Return the operator's call. Without ``kernel``, its size is the weight's."""
    call = BINDERS[deform_conv2d](
        input, offset, weight, bias, stride, padding, dilation, mask, convention=convention
    )
    check_groups(input, offset, weight, groups, deformable_groups, kernel)
    return call


def check_groups(
    input: Tensor, offset: Tensor, weight: Tensor, groups: int, deformable_groups: int,
    kernel: Sequence[int] | None = None,
) -> None:  # fmt: skip
    """Check the group counts and kernel size against the shapes, from which our operator infers them."""
    rows, columns = kernel or weight.shape[2:]
    filters = (weight.shape[0], input.shape[1] // check.integer("groups", groups, 1), rows, columns)
    if input.shape[1] % groups:
        raise ValueError(f"input has {input.shape[1]} channels, expected a multiple of groups = {groups}")
    check.shape("weight", weight, filters, f"O, C/groups, kh, kw with groups = {groups}")
    channels = (offset.shape[0], 2 * deformable_groups * rows * columns, *offset.shape[2:])
    check.shape(
        "offset", offset, channels, f"2·kh·kw channels for each of {deformable_groups} deformable_groups"
    )


def deform_conv(
    input: Tensor, offset: Tensor, weight: Tensor, stride: IntOrPair = 1, padding: IntOrPair = 0,
    dilation: IntOrPair = 1, groups: int = 1, deformable_groups: int = 1, im2col_step: int = 64,
) -> Tensor:  # fmt: skip
    """Replace the ``autograd.Function`` without a mask. The result is differentiable."""
    return modulated_deform_conv(
        input, offset, None, weight, None, stride, padding, dilation, groups, deformable_groups
    )


def modulated_deform_conv(
    input: Tensor, offset: Tensor, mask: Tensor | None, weight: Tensor, bias: Tensor | None = None,
    stride: IntOrPair = 1, padding: IntOrPair = 0, dilation: IntOrPair = 1, groups: int = 1,
    deformable_groups: int = 1,
) -> Tensor:  # fmt: skip
    """Replace the ``autograd.Function`` with a mask. The result is differentiable."""
    call = functools.partial(_bind, None, stride, padding, dilation, groups, deformable_groups)
    return passes.forward(call, input, offset, weight, mask, bias)
