"""DCNv2's ``_ext``."""

from typing import Any

from torch import Tensor

from subpixel.compat.extensions import passes
from subpixel.compat.extensions.convolution import binder
from subpixel.compat.extensions.finder import StandIn
from subpixel.compat.extensions.psroi import Pooling, Settings
from subpixel.ops import arguments as check

__all__ = [
    "dcn_v2_backward",
    "dcn_v2_forward",
    "dcn_v2_psroi_pooling_backward",
    "dcn_v2_psroi_pooling_forward",
]
EXTRAS = {"dcn_v2": StandIn("_ext.dcn_v2")}  # CenterNet imports this, for classes that ``mends`` replaces


def dcn_v2_forward(
    input: Tensor, weight: Tensor, bias: Tensor, offset: Tensor, mask: Tensor, kernel_h: int, kernel_w: int,
    stride_h: int, stride_w: int, pad_h: int, pad_w: int, dilation_h: int, dilation_w: int,
    deformable_group: int,
) -> Tensor:  # fmt: skip
    window = kernel_h, kernel_w, stride_h, stride_w, pad_h, pad_w, dilation_h, dilation_w
    return passes.forward(binder(window, 1, deformable_group), input, offset, weight, mask, bias)


def dcn_v2_backward(
    input: Tensor, weight: Tensor, bias: Tensor, offset: Tensor, mask: Tensor, grad_output: Tensor,
    kernel_h: int, kernel_w: int, stride_h: int, stride_w: int, pad_h: int, pad_w: int, dilation_h: int,
    dilation_w: int, deformable_group: int,
) -> list[Tensor]:  # fmt: skip
    """The gradients of input, offset, mask, weight and bias."""
    check.float_arrays({"input": input, "mask": mask, "bias": bias})
    call = binder(
        (kernel_h, kernel_w, stride_h, stride_w, pad_h, pad_w, dilation_h, dilation_w), 1, deformable_group
    )
    return passes.backward(call, grad_output, input, offset, weight, mask, bias, wanted=[0, 1, 3, 2, 4])


def dcn_v2_psroi_pooling_forward(
    input: Tensor, rois: Tensor, offset: Tensor, *settings: Any
) -> tuple[Tensor, Tensor]:
    pooling = Pooling(input, rois, offset, Settings(*settings))
    return pooling.forward(), pooling.counts()


def dcn_v2_psroi_pooling_backward(
    grad_output: Tensor, input: Tensor, rois: Tensor, offset: Tensor, count: Tensor, *settings: Any
) -> tuple[Tensor, ...]:
    return tuple(Pooling(input, rois, offset, Settings(*settings)).backward(grad_output))
