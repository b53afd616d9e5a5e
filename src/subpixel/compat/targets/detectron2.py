"""detectron2's ``_C``: BasicSR's convolutions, and the rotated operators in ``torch.ops.detectron2``."""

import contextlib
import functools
import importlib
import math
from types import ModuleType

import torch
from torch import Tensor

from subpixel.compat.hooks import counters, edits, pytorch, stand_ins
from subpixel.compat.hooks.errors import Function
from subpixel.compat.operators import passes, rotated
from subpixel.compat.operators.tensors import wide
from subpixel.compat.targets import basicsr
from subpixel.ops import arguments as check
from subpixel.ops.arguments import IntOrPair

FUNCTIONS = {name.replace("_parameters", "_filter"): each for name, each in basicsr.FUNCTIONS.items()}
_COCO = ("COCOevalAccumulate", "COCOevalEvaluateImages", "ImageEvaluation", "InstanceAnnotation")
EXTRAS = {
    "get_compiler_version": lambda: "none: subpixel stands in",
    "get_cuda_version": lambda: "not available",
    "has_cuda": lambda: False,
    **{name: stand_ins.missing("detectron2._C", name) for name in _COCO},
}


def edit(module: ModuleType) -> None:
    """Let the deformable layers take CPU tensors, and keep rotated RoI Align from pooling twice."""
    compiled = importlib.import_module("detectron2._C")
    if module.__name__.endswith("roi_align_rotated"):
        stand_ins.bypass_function(module, "roi_align_rotated", roi_align_rotated, compiled)
        return
    if "_C" not in vars(module):
        counters.left(module.__name__, "it disabled its layers at import, before patch()")
    basicsr.bypass_device_checks(module, compiled)


def surround() -> contextlib.AbstractContextManager[None]:
    """Fail the import of its own COCO evaluation for a stand-in, so that it falls back to pycocotools."""
    if isinstance(importlib.import_module("detectron2._C"), stand_ins.StandIn):
        counters.left("detectron2's fast COCO evaluation", "pycocotools does it instead")
        raise ImportError(
            "detectron2's fast COCO evaluation needs its compiled module, for which subpixel stands in"
        )
    return contextlib.nullcontext()


def _in_radians(name: str, boxes: Tensor, columns: int) -> Tensor:
    """Check rows that end in an angle in degrees, and convert that to radians."""
    check.float_arrays({name: boxes})
    check.shape(name, boxes, (*boxes.shape[:1], columns), "K rows that end in cx, cy, w, h, degrees")
    boxes = wide(boxes.detach())
    return torch.cat([boxes[:, :-1], boxes[:, -1:] * (math.pi / 180)], 1)


def _exact(name: str, boxes: Tensor) -> Tensor:
    """Convert to radians in float64, so that a turn by 90° is exact. An empty tensor may have any shape."""
    boxes = boxes if boxes.numel() else boxes.reshape(0, 5)
    return _in_radians(name, boxes if boxes.device.type == "mps" else boxes.double(), 5)


def box_iou_rotated(boxes1: Tensor, boxes2: Tensor) -> Tensor:
    first, second = _exact("boxes1", boxes1), _exact("boxes2", boxes2)
    return rotated.box_iou_rotated(first, second, clockwise=False).float()


def nms_rotated(dets: Tensor, scores: Tensor, iou_threshold: float) -> Tensor:
    return rotated.nms_rotated(_exact("dets", dets), scores, iou_threshold, clockwise=False)


def roi_align_rotated(
    input: Tensor, rois: Tensor, output_size: IntOrPair, spatial_scale: float, sampling_ratio: int
) -> Tensor:
    """Replace the ``autograd.Function``. The result is differentiable."""
    rois = _in_radians("rois", rois, 6)
    return rotated.roi_align_rotated(input, rois, output_size, spatial_scale, max(sampling_ratio, 0))


def roi_align_rotated_forward(
    input: Tensor, rois: Tensor, spatial_scale: float, height: int, width: int, sampling_ratio: int
) -> Tensor:
    return roi_align_rotated(input, rois, (height, width), spatial_scale, sampling_ratio)


def roi_align_rotated_backward(grad: Tensor, rois: Tensor, spatial_scale: float, *sizes: int) -> Tensor:
    """Return the input's gradient. Pooling is linear, so it is that of pooling zeros."""
    height, width, *shape, sampling_ratio = sizes
    options = rois, (height, width), spatial_scale, sampling_ratio
    return passes.recomputed(roi_align_rotated, grad, grad.new_zeros(shape), *options)[0]


_POOLING = "Tensor rois, float spatial_scale, int pooled_height, int pooled_width"
_SCHEMAS: dict[Function, str] = {
    box_iou_rotated: "Tensor boxes1, Tensor boxes2",
    nms_rotated: "Tensor dets, Tensor scores, float iou_threshold",
    roi_align_rotated_forward: f"Tensor input, {_POOLING}, int sampling_ratio",
    roi_align_rotated_backward: (
        f"Tensor grad, {_POOLING}, int batch_size, int channels, int height, int width, int sampling_ratio"
    ),
}
_overrides: list[torch.library.Library] = []  # dropping a library takes its kernels away


def prepare(works: bool) -> None:
    """Define the rotated operators for a stand-in, or override those of a working module if asked."""
    _overrides.clear()
    if not works:
        _define()
    elif edits.state.replace_extensions:
        _overrides.append(torch.library.Library("detectron2", "IMPL"))
        edits.undo.callback(_overrides.clear)
        for function in _SCHEMAS:
            pytorch.implement_operator(_overrides[0], function, "Autograd", "CPU", "CUDA")


@functools.cache
def _define() -> torch.library.Library:
    """Define the operators for good, since scripted and traced programs refer to them."""
    library = torch.library.Library("detectron2", "FRAGMENT")
    for function, schema in _SCHEMAS.items():
        pytorch.define_operator(library, function.__name__, f"({schema}) -> Tensor")
        pytorch.implement_operator(library, function, "CompositeImplicitAutograd")
    return library
