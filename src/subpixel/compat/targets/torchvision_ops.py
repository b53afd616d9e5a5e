"""``torch.ops.torchvision`` for a torchvision whose extension does not load."""

import functools
from typing import Any

import torch
from torch import Tensor

from subpixel.compat.hooks import pytorch
from subpixel.compat.hooks.errors import Function
from subpixel.compat.operators import convolution, passes, suppression
from subpixel.compat.operators.roi_align import bind
from subpixel.compat.targets import detectron2
from subpixel.core.call import Call
from subpixel.ops import arguments as check

_bind_sensitive = functools.partial(bind, aligned=True, sensitive=True)


def roi_align(
    input: Tensor, rois: Tensor, scale: float, height: int, width: int, ratio: int, aligned: bool
) -> Tensor:
    return passes.forward(bind, input, rois, (height, width), scale, ratio, aligned)


def _roi_align_backward(grad: Tensor, rois: Tensor, scale: float, *numbers: int) -> Tensor:
    """Return the input's gradient. Pooling is linear, so any input of that shape will do."""
    height, width, *shape, ratio, aligned = numbers
    return passes.backward(bind, grad, grad.new_empty(shape), rois, (height, width), scale, ratio, aligned)[0]


def ps_roi_align(
    input: Tensor, rois: Tensor, scale: float, height: int, width: int, ratio: int
) -> tuple[Tensor, Tensor]:
    """Return the result, and the channel that each of its values was read from."""
    pooled = passes.forward(_bind_sensitive, input, rois, (height, width), scale, ratio)
    channels = torch.arange(input.shape[1], dtype=torch.int32, device=input.device)
    return pooled, channels.view(pooled.shape[1:]).expand_as(pooled).contiguous()


def _ps_roi_align_backward(
    grad: Tensor, rois: Tensor, channels: Tensor, scale: float, *numbers: int
) -> Tensor:
    height, width, ratio, *shape = numbers
    options = rois, (height, width), scale, ratio
    return passes.backward(_bind_sensitive, grad, grad.new_empty(shape), *options)[0]


def _bind_convolution(
    input: Tensor, weight: Tensor, offset: Tensor, mask: Tensor, bias: Tensor, *numbers: int
) -> Call:
    """Check the arguments of ``torch.ops.torchvision.deform_conv2d``, and return the operator's call."""
    check.rank("weight", weight, 4, "O, C/groups, kh, kw")
    *window, groups, offset_groups, use_mask = numbers
    convolve = convolution.binder([*weight.shape[2:], *window], groups, offset_groups, "torchvision")
    return convolve(input, offset, weight, mask if use_mask else None, bias)


def deform_conv2d(input: Tensor, *arguments: object) -> Tensor:
    return passes.forward(_bind_convolution, input, *arguments)


def _deform_conv2d_backward(grad: Tensor, *arguments: Any) -> tuple[Tensor, ...]:
    """Return the gradients of input, weight, offset, mask and bias. That of an unused mask is zeros."""
    if arguments[-1]:
        return tuple(passes.backward(_bind_convolution, grad, *arguments, wanted=range(5)))
    *first, bias = passes.backward(_bind_convolution, grad, *arguments, wanted=(0, 1, 2, 4))
    return *first, torch.zeros_like(arguments[3]), bias


_POOLED = "float spatial_scale, SymInt pooled_height, SymInt pooled_width"
_SHAPE = "SymInt batch_size, SymInt channels, SymInt height, SymInt width"
_CONVOLUTION = (
    "Tensor input, Tensor weight, Tensor offset, Tensor mask, Tensor bias, SymInt stride_h, SymInt stride_w, "
    "SymInt pad_h, SymInt pad_w, SymInt dilation_h, SymInt dilation_w, SymInt groups, SymInt offset_groups, "
    "bool use_mask"
)
_NMS = "(Tensor dets, Tensor scores, float iou_threshold) -> Tensor"
_SCHEMAS: dict[Function, str] = {
    roi_align: f"(Tensor input, Tensor rois, {_POOLED}, int sampling_ratio, bool aligned) -> Tensor",
    _roi_align_backward: (
        f"(Tensor grad, Tensor rois, {_POOLED}, {_SHAPE}, int sampling_ratio, bool aligned) -> Tensor"
    ),
    ps_roi_align: f"(Tensor input, Tensor rois, {_POOLED}, int sampling_ratio) -> (Tensor, Tensor)",
    _ps_roi_align_backward: (
        f"(Tensor grad, Tensor rois, Tensor channel_mapping, {_POOLED}, "
        f"int sampling_ratio, {_SHAPE}) -> Tensor"
    ),
    deform_conv2d: f"({_CONVOLUTION}) -> Tensor",
    _deform_conv2d_backward: f"(Tensor grad, {_CONVOLUTION}) -> (Tensor, Tensor, Tensor, Tensor, Tensor)",
    detectron2.box_iou_rotated: "(Tensor boxes1, Tensor boxes2) -> Tensor",
    suppression.nms: _NMS,
}


@functools.cache
def define() -> torch.library.Library:
    """Define the operators for good, since torchvision attaches rules to them and scripts refer to them."""
    library = torch.library.Library("torchvision", "FRAGMENT")
    pytorch.define_operator(library, "qnms", _NMS)  # ``import torchvision`` fails without it
    for function, schema in _SCHEMAS.items():
        pytorch.define_operator(library, function.__name__, schema)
        # torchvision gives nms a rule for shapes, which an operator that is traced through cannot have.
        key = "CompositeExplicitAutograd" if function is suppression.nms else "CompositeImplicitAutograd"
        pytorch.implement_operator(library, function, key)
    return library
