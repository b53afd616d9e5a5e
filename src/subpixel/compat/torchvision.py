"""torchvision's ``deform_conv2d``, ``roi_align`` and ``ps_roi_align``, and so its modules and models."""

import sys
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from subpixel.compat import suppression
from subpixel.compat.routing import Original
from subpixel.frameworks.torch.composite import without_autocast
from subpixel.frameworks.torch.layout import with_contiguous_gradient
from subpixel.frameworks.torch.private import find
from subpixel.ops import deform_conv
from subpixel.ops import roi_align as pooling

DISPATCH_KEYS = {"cuda": "CUDA", "mps": "MPS", "xpu": "XPU"}


def _works() -> bool:
    has_ops = find("_has_ops", sys.modules["torchvision.extension"])
    return has_ops() if has_ops else hasattr(torch.ops.torchvision, "roi_pool")


def abilities(module: ModuleType, name: str) -> Original:
    has_kernel = find("torch._C._dispatch_has_kernel_for_dispatch_key")
    if not (has_kernel and _works()):
        return Original(_works())
    lacks = [kind for kind, key in DISPATCH_KEYS.items() if not has_kernel(f"torchvision::{name}", key)]
    return Original(True, tuple(lacks))


def prepare(module: ModuleType) -> None:
    """``import torchvision`` fails unless these exist. It attaches rules to them, so they stay for good."""
    for name in () if _works() else ("nms", "qnms"):
        if not hasattr(torch.ops.torchvision, name):
            torch.library.define(
                f"torchvision::{name}", "(Tensor dets, Tensor scores, float iou_threshold) -> Tensor"
            )


def deform_conv2d(
    input: Tensor,
    offset: Tensor,
    weight: Tensor,
    bias: Any,
    stride: Any,
    padding: Any,
    dilation: Any,
    mask: Any,
) -> Tensor:
    input, offset, weight, mask = map(with_contiguous_gradient, (input, offset, weight, mask))
    with without_autocast(input):  # the original picks its result's dtype itself
        result = deform_conv.deform_conv2d(input, offset, weight, bias, stride, padding, dilation, mask)
    return result.contiguous()


def roi_align(
    input: Tensor, boxes: Any, output_size: Any, spatial_scale: float, sampling_ratio: int, aligned: bool
) -> Tensor:
    input = with_contiguous_gradient(input)
    return pooling.roi_align(input, boxes, output_size, spatial_scale, sampling_ratio, aligned)


def ps_roi_align(
    input: Tensor, boxes: Any, output_size: Any, spatial_scale: float, sampling_ratio: int
) -> Tensor:
    input = with_contiguous_gradient(input)
    return pooling.roi_align(
        input, boxes, output_size, spatial_scale, sampling_ratio, True, position_sensitive=True
    )


def nms(boxes: Tensor, scores: Tensor, iou_threshold: float) -> Tensor:
    return suppression.nms(boxes, scores, iou_threshold)
