"""detectron2's ``_C``: BasicSR's convolutions, and the rotated operators in ``torch.ops.detectron2``."""

import functools
import math
from typing import Any

import torch
from torch import Tensor

from subpixel.compat import edits, rotated, tally
from subpixel.compat.errors import as_compiled
from subpixel.compat.extensions import passes
from subpixel.compat.extensions.basicsr import (
    deform_conv_backward_input,
    deform_conv_forward,
    modulated_deform_conv_backward,
    modulated_deform_conv_forward,
)
from subpixel.compat.extensions.basicsr import deform_conv_backward_parameters as deform_conv_backward_filter
from subpixel.compat.extensions.finder import missing
from subpixel.ops import arguments as check
from subpixel.ops.arguments import IntOrPair

__all__ = [
    "deform_conv_backward_filter",
    "deform_conv_backward_input",
    "deform_conv_forward",
    "modulated_deform_conv_backward",
    "modulated_deform_conv_forward",
]
_COCO = ("COCOevalAccumulate", "COCOevalEvaluateImages", "ImageEvaluation", "InstanceAnnotation")
EXTRAS = {
    "get_compiler_version": lambda: "none: subpixel stands in",
    "get_cuda_version": lambda: "not available",
    "has_cuda": lambda: False,
    **{name: missing("detectron2._C", name) for name in _COCO},
}


def _in_radians(name: str, boxes: Tensor, columns: int) -> Tensor:
    check.float_arrays({name: boxes})
    check.shape(name, boxes, (*boxes.shape[:1], columns), "K rows that end in cx, cy, w, h, degrees")
    boxes = passes.wide(boxes.detach())
    return boxes * boxes.new_tensor([1] * (columns - 1) + [math.pi / 180])


def _exact(name: str, boxes: Tensor) -> Tensor:
    """In float64, so that a turn by 90° is one. An empty tensor may have any shape."""
    boxes = boxes if boxes.numel() else boxes.reshape(0, 5)
    return _in_radians(name, boxes if boxes.device.type == "mps" else boxes.double(), 5)


def box_iou_rotated(boxes1: Tensor, boxes2: Tensor) -> Tensor:
    return rotated.box_iou_rotated(
        _exact("boxes1", boxes1), _exact("boxes2", boxes2), clockwise=False
    ).float()


def nms_rotated(dets: Tensor, scores: Tensor, iou_threshold: float) -> Tensor:
    return rotated.nms_rotated(_exact("dets", dets), scores, iou_threshold, clockwise=False)


def roi_align_rotated(
    input: Tensor, rois: Tensor, output_size: IntOrPair, spatial_scale: float, sampling_ratio: int
) -> Tensor:
    """Differentiable, in place of the ``autograd.Function``."""
    rois = _in_radians("rois", rois, 6)
    return rotated.roi_align_rotated(input, rois, output_size, spatial_scale, max(sampling_ratio, 0))


def roi_align_rotated_forward(
    input: Tensor, rois: Tensor, spatial_scale: float, height: int, width: int, sampling_ratio: int
) -> Tensor:
    return roi_align_rotated(input, rois, (height, width), spatial_scale, sampling_ratio)


def roi_align_rotated_backward(grad: Tensor, rois: Tensor, spatial_scale: float, *sizes: int) -> Tensor:
    """Pooling is linear, so its gradient is that of pooling zeros."""
    height, width, *shape, sampling_ratio = sizes
    return passes.recomputed(
        lambda zeros: roi_align_rotated(zeros, rois, (height, width), spatial_scale, sampling_ratio),
        grad,
        grad.new_zeros(shape),
    )[0]


_POOLING = "Tensor rois, float spatial_scale, int pooled_height, int pooled_width"
_SCHEMAS: dict[Any, str] = {
    box_iou_rotated: "Tensor boxes1, Tensor boxes2",
    nms_rotated: "Tensor dets, Tensor scores, float iou_threshold",
    roi_align_rotated_forward: f"Tensor input, {_POOLING}, int sampling_ratio",
    roi_align_rotated_backward: (
        f"Tensor grad, {_POOLING}, int batch_size, int channels, int height, int width, int sampling_ratio"
    ),
}
_overrides: list[torch.library.Library] = []  # dropping a library takes its kernels away


def prepare(works: bool) -> None:
    _overrides.clear()
    if not works:
        _define()
    elif edits.state.replace_extensions:
        _overrides.append(torch.library.Library("detectron2", "IMPL"))
        edits.on_undo(_overrides.clear)
        _implement(_overrides[0], ("Autograd", "CPU", "CUDA"))


@functools.cache
def _define() -> torch.library.Library:
    """For good, since scripted and traced programs refer to the operators."""
    library = torch.library.Library("detectron2", "FRAGMENT")
    for function, schema in _SCHEMAS.items():
        if not hasattr(torch.ops.detectron2, function.__name__):
            library.define(f"{function.__name__}({schema}) -> Tensor")
    _implement(library, ("CompositeImplicitAutograd",))
    return library


def _implement(library: torch.library.Library, keys: tuple[str, ...]) -> None:
    for function in _SCHEMAS:
        counted = tally.counted(f"torch.ops.detectron2.{function.__name__}", as_compiled(function))
        for key in keys:
            library.impl(function.__name__, counted, key)
