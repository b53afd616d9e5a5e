"""torchvision's ``deform_conv2d``, ``roi_align`` and ``ps_roi_align``, and so its modules and models.

The functions get new code rather than new names, which reaches every reference taken earlier.
"""

import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

import subpixel
from subpixel.compat import edits, suppression
from subpixel.compat.routing import Original, route, without_autocast

ROUTES: dict[str, Callable[..., Tensor]] = {}
DISPATCH_KEYS = {"cuda": "CUDA", "mps": "MPS", "xpu": "XPU"}


def edit(module: ModuleType) -> None:
    works = sys.modules["torchvision.extension"]._has_ops()
    part = module.__name__.rpartition(".")[2]
    if part == "extension":
        if not works:
            _declare_operators()
    elif part != "boxes" or not works:
        _redirect(module, *FUNCTIONS[part], works)


def _redirect(module: ModuleType, entry: Callable[..., Any], ours: Callable[..., Any], works: bool) -> None:
    name = entry.__name__
    function = getattr(module, name)
    if not edits.same_parameters(function, entry):
        return
    has_kernel = torch._C._dispatch_has_kernel_for_dispatch_key
    lacks = [
        kind for kind, key in DISPATCH_KEYS.items() if works and not has_kernel(f"torchvision::{name}", key)
    ]
    theirs = edits.copy_of(function)
    ROUTES[name] = route(theirs, ours, Original(works, tuple(lacks)))
    edits.set_attribute(function, "__prepare_scriptable__", lambda: theirs)  # what TorchScript compiles
    edits.swap_code(function, entry)


def _declare_operators() -> None:
    """``import torchvision`` fails unless these exist. It attaches rules to them, so they stay for good."""
    schemas = {
        "nms": "(Tensor dets, Tensor scores, float iou_threshold) -> Tensor",
        "qnms": "(Tensor dets, Tensor scores, float iou_threshold) -> Tensor",
    }
    for name, schema in schemas.items():
        if not hasattr(torch.ops.torchvision, name):
            torch.library.define(f"torchvision::{name}", schema)


def _deform_conv2d(
    input: Tensor,
    offset: Tensor,
    weight: Tensor,
    bias: Any,
    stride: Any,
    padding: Any,
    dilation: Any,
    mask: Any,
) -> Tensor:
    with without_autocast(input):
        result = subpixel.deform_conv2d(input, offset, weight, bias, stride, padding, dilation, mask)
    return result.contiguous()


def _ps_roi_align(input: Tensor, boxes: Any, output_size: Any, scale: float, ratio: int) -> Tensor:
    return subpixel.roi_align(input, boxes, output_size, scale, ratio, True, position_sensitive=True)


# The code that torchvision's functions run while patched. It sees their globals, not this module's.


def deform_conv2d(
    input: Any, offset: Any, weight: Any, bias: Any, stride: Any, padding: Any, dilation: Any, mask: Any
) -> Any:
    from subpixel.compat.torchvision import ROUTES

    return ROUTES["deform_conv2d"](input, offset, weight, bias, stride, padding, dilation, mask)


def roi_align(
    input: Any, boxes: Any, output_size: Any, spatial_scale: Any, sampling_ratio: Any, aligned: Any
) -> Any:
    from subpixel.compat.torchvision import ROUTES

    return ROUTES["roi_align"](input, boxes, output_size, spatial_scale, sampling_ratio, aligned)


def ps_roi_align(input: Any, boxes: Any, output_size: Any, spatial_scale: Any, sampling_ratio: Any) -> Any:
    from subpixel.compat.torchvision import ROUTES

    return ROUTES["ps_roi_align"](input, boxes, output_size, spatial_scale, sampling_ratio)


def nms(boxes: Any, scores: Any, iou_threshold: Any) -> Any:
    from subpixel.compat.torchvision import ROUTES

    return ROUTES["nms"](boxes, scores, iou_threshold)


FUNCTIONS: dict[str, tuple[Callable[..., Any], Callable[..., Any]]] = {
    "deform_conv": (deform_conv2d, _deform_conv2d),
    "roi_align": (roi_align, subpixel.roi_align),
    "ps_roi_align": (ps_roi_align, _ps_roi_align),
    "boxes": (nms, suppression.nms),  # only without the extension: every detector needs it
}
