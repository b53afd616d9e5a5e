"""torchvision's ``deform_conv2d``, ``roi_align`` and ``ps_roi_align``, and so its modules and models."""

import sys
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from subpixel.compat import edits, hazards, torchvision_operators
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
    known = DISPATCH_KEYS.items() if has_kernel and _works() else ()
    lacks = [kind for kind, key in known if not has_kernel(f"torchvision::{name}", key)]
    return Original(_works(), tuple(lacks), getattr(hazards, name))


def prepare(module: ModuleType) -> None:
    """Supply the operators of a broken extension, and let the modules that call them find it whole."""
    if _works():
        return
    torchvision_operators.define()
    for name in ("_has_ops", "_assert_has_ops"):
        if module.__name__ != "torchvision.extension" and name in vars(module):
            edits.set_attribute(module, name, _supplied)


def _supplied() -> bool:
    return True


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
    return pooling.roi_align(
        input, boxes, output_size, spatial_scale, sampling_ratio, aligned, data_format="NCHW"
    )


def ps_roi_align(
    input: Tensor, boxes: Any, output_size: Any, spatial_scale: float, sampling_ratio: int
) -> Tensor:
    input = with_contiguous_gradient(input)
    return pooling.roi_align(
        input,
        boxes,
        output_size,
        spatial_scale,
        sampling_ratio,
        True,
        position_sensitive=True,
        data_format="NCHW",
    )
