"""InternImage's ``DCNv3``."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from subpixel.compat.extensions import metadata, passes
from subpixel.core.call import Call
from subpixel.frameworks.torch.composite import is_autocast
from subpixel.ops import arguments as check
from subpixel.ops.deform_aggregate import deform_aggregate
from subpixel.ops.public import BINDERS

__all__ = ["dcnv3_backward", "dcnv3_forward"]


def prepare(works: bool) -> None:
    if not works:
        metadata.announce()


def dcnv3_forward(
    input: Tensor, offset: Tensor, mask: Tensor, kernel_h: int, kernel_w: int, stride_h: int, stride_w: int,
    pad_h: int, pad_w: int, dilation_h: int, dilation_w: int, group: int, group_channels: int,
    offset_scale: float, im2col_step: int, remove_center: int = 0,
) -> Tensor:  # fmt: skip
    window = kernel_h, kernel_w, stride_h, stride_w, pad_h, pad_w, dilation_h, dilation_w
    call = functools.partial(bind, window, group, group_channels, offset_scale, remove_center)
    return passes.forward(call, input, offset, mask)


def dcnv3_backward(
    input: Tensor, offset: Tensor, mask: Tensor, kernel_h: int, kernel_w: int, stride_h: int, stride_w: int,
    pad_h: int, pad_w: int, dilation_h: int, dilation_w: int, group: int, group_channels: int,
    offset_scale: float, grad_output: Tensor, im2col_step: int, remove_center: int = 0,
) -> list[Tensor]:  # fmt: skip
    window = kernel_h, kernel_w, stride_h, stride_w, pad_h, pad_w, dilation_h, dilation_w
    call = functools.partial(bind, window, group, group_channels, offset_scale, remove_center)
    return passes.backward(call, grad_output, input, offset, mask)


def dcnv3_core_pytorch(
    input: Tensor, offset: Tensor, mask: Tensor, kernel_h: int, kernel_w: int, stride_h: int, stride_w: int,
    pad_h: int, pad_w: int, dilation_h: int, dilation_w: int, group: int, group_channels: int,
    offset_scale: float, remove_center: int,
) -> Tensor | None:  # fmt: skip
    """The ``grid_sample`` form. It swaps the two paddings, and raises for the kernels that this declines."""
    if remove_center and (kernel_h != kernel_w or kernel_h % 2 == 0):
        return None
    dtype = torch.promote_types(input.dtype, mask.dtype)
    input = passes.wide(input.to(dtype)) if is_autocast(input) else input.to(dtype)
    if torch.is_grad_enabled() and offset.requires_grad:
        # One pixel outside the map it has a slope, and the kernel none. So that pixel joins the map.
        if min(pad_h, pad_w) < 1:
            return None
        input, pad_h, pad_w = F.pad(input, (0, 0, 1, 1, 1, 1)), pad_h - 1, pad_w - 1
    window = kernel_h, kernel_w, stride_h, stride_w, pad_w, pad_h, dilation_h, dilation_w
    return dcnv3_forward(input, offset, mask, *window, group, group_channels, offset_scale, 1, remove_center)


def bind(
    window: Sequence[int], group: int, group_channels: int, offset_scale: float, remove_center: Any,
    input: Tensor, offset: Tensor, mask: Tensor,
) -> Call:  # fmt: skip
    check.float_arrays({"input": input, "offset": offset, "mask": mask})
    # DCNv4's scripts give the groups an axis of their own. The kernels see only the memory.
    offset, mask = (tensor.flatten(3) if tensor.ndim > 4 else tensor for tensor in (offset, mask))
    kernel, stride, padding, dilation = window[:2], window[2:4], window[4:6], window[6:]
    call = BINDERS[deform_aggregate](
        input, offset, mask, kernel, stride, padding, dilation,
        offset_scale=offset_scale, remove_center=remove_center,
    )  # fmt: skip
    check.shape("input", input, (*input.shape[:3], group * group_channels), "group × group_channels")
    check.shape("mask", mask, (*mask.shape[:3], group * call.options.taps), f"group = {group} × the taps")
    return call
