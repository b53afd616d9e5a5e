"""``torch.ops.torchvision`` for a torchvision whose extension does not load."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from subpixel.compat import pooling, suppression, tally
from subpixel.compat.errors import as_compiled
from subpixel.compat.extensions import convolution, detectron2, passes
from subpixel.ops import arguments as check


def roi_align(
    input: Tensor, rois: Tensor, scale: float, height: int, width: int, ratio: int, aligned: bool
) -> Tensor:
    return passes.forward(pooling.binder(rois, (height, width), scale, ratio, aligned), input)


def _roi_align_backward(grad: Tensor, rois: Tensor, scale: float, *numbers: Any) -> Tensor:
    height, width, *shape, ratio, aligned = numbers
    call = pooling.binder(rois, (height, width), scale, ratio, aligned)
    return passes.backward(call, grad, grad.new_empty(shape))[0]  # pooling is linear: any input will do


def ps_roi_align(
    input: Tensor, rois: Tensor, scale: float, height: int, width: int, ratio: int
) -> tuple[Tensor, Tensor]:
    """The result, and the channel that each of its values was read from."""
    pooled = passes.forward(pooling.binder(rois, (height, width), scale, ratio, True, sensitive=True), input)
    channels = torch.arange(input.shape[1], dtype=torch.int32, device=input.device)
    return pooled, channels.view(pooled.shape[1:]).expand_as(pooled).contiguous()


def _ps_roi_align_backward(
    grad: Tensor, rois: Tensor, channels: Tensor, scale: float, *numbers: int
) -> Tensor:
    height, width, ratio, *shape = numbers
    call = pooling.binder(rois, (height, width), scale, ratio, True, sensitive=True)
    return passes.backward(call, grad, grad.new_empty(shape))[0]


def deform_conv2d(*arguments: Any) -> Tensor:
    return passes.forward(*_convolution(*arguments))


def _deform_conv2d_backward(grad: Tensor, *arguments: Any) -> tuple[Tensor, ...]:
    """The gradients of input, weight, offset, mask and bias."""
    call, *tensors = _convolution(*arguments)
    if tensors[3] is not None:
        return tuple(passes.backward(call, grad, *tensors, wanted=[0, 2, 1, 3, 4]))
    *first, bias = passes.backward(call, grad, *tensors, wanted=[0, 2, 1, 4])
    return *first, torch.zeros_like(arguments[3]), bias


def _convolution(
    input: Tensor, weight: Tensor, offset: Tensor, mask: Tensor, bias: Tensor, *numbers: Any
) -> tuple[Any, ...]:
    check.rank("weight", weight, 4, "O, C/groups, kh, kw")
    *window, groups, offset_groups, use_mask = numbers
    call = convolution.binder([*weight.shape[2:], *window], groups, offset_groups, "torchvision")
    return call, input, offset, weight, mask if use_mask else None, bias


_POOLED = "float spatial_scale, SymInt pooled_height, SymInt pooled_width"
_SHAPE = "SymInt batch_size, SymInt channels, SymInt height, SymInt width"
_CONVOLUTION = (
    "Tensor input, Tensor weight, Tensor offset, Tensor mask, Tensor bias, SymInt stride_h, SymInt stride_w, "
    "SymInt pad_h, SymInt pad_w, SymInt dilation_h, SymInt dilation_w, SymInt groups, SymInt offset_groups, "
    "bool use_mask"
)
_NMS = "(Tensor dets, Tensor scores, float iou_threshold) -> Tensor"
_SCHEMAS: dict[Callable[..., Any], str] = {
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
    """For good, since torchvision attaches rules to them, and scripted programs refer to them."""
    library = torch.library.Library("torchvision", "FRAGMENT")
    schemas = {function.__name__: schema for function, schema in _SCHEMAS.items()}
    for name, schema in (schemas | {"qnms": _NMS}).items():  # ``import torchvision`` fails without the last
        if not hasattr(torch.ops.torchvision, name):
            library.define(name + schema)
    for function in _SCHEMAS:
        name = function.__name__
        # torchvision gives nms a rule for shapes, which an operator that is traced through cannot have.
        key = "CompositeExplicitAutograd" if name == "nms" else "CompositeImplicitAutograd"
        library.impl(name, tally.counted(f"torch.ops.torchvision.{name}", as_compiled(function)), key)
    return library
