"""A stand-in for ``mmcv._ext``, mmcv's compiled part, so that ``mmcv.ops`` imports without it."""

import importlib
import importlib.util
import sys
import warnings
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any, NoReturn

import torch
from torch import Tensor

from subpixel.compat import detection, edits, mmcv_norm, rotated, suppression, tally
from subpixel.compat.routing import Original

NAME = "mmcv._ext"


class _StandIn(ModuleType):
    """Has every operator that mmcv asks for at import, as a function that raises."""

    def __getattr__(self, name: str) -> Callable[..., NoReturn]:
        if name.startswith("_"):
            raise AttributeError(name)

        def missing(*args: Any, **kwargs: Any) -> NoReturn:
            reason = "does not supply it" if edits.state.active else "has been undone"
            raise NotImplementedError(
                f"mmcv's operator {name} needs a compiled mmcv, and subpixel.patch() {reason}"
            )

        return missing

    def get_compiler_version(self) -> str:  # for mmcv.utils.collect_env
        return "n/a"

    get_compiling_cuda_version = get_compiler_version


class _NoFile:
    """A loader, for code that asks whether the extension has one."""


STAND_IN = _StandIn(NAME)  # one for good: mmcv's modules keep it from one patch() to the next
STAND_IN.__spec__ = ModuleSpec(NAME, _NoFile())  # type: ignore[arg-type]


def provide(mmcv: ModuleType) -> None:
    """Put the stand-in in place, unless the real extension loads."""
    try:
        importlib.import_module(NAME)
    except Exception as error:  # a mismatched binary fails in many ways
        if not (isinstance(error, ModuleNotFoundError) and error.name == NAME):
            warnings.warn(f"{NAME} failed to load ({error}); subpixel stands in for it", stacklevel=2)
        sys.modules[NAME] = STAND_IN
        edits.on_undo(lambda: sys.modules.pop(NAME, None))
        edits.set_attribute(mmcv, "_ext", STAND_IN)
        for name, function in FUNCTIONS.items():
            edits.set_attribute(STAND_IN, name, tally.counted(f"{NAME}.{name}", function))


def abilities(extension: Any) -> Original:
    if extension is STAND_IN:
        return Original(works=False)
    version = getattr(extension, "get_compiling_cuda_version", lambda: "")()
    return Original(lacks=("meta", "mps", "xpu", *["cuda"] * (version == "not available")))


def _nms(boxes: Tensor, scores: Tensor, iou_threshold: float, offset: int) -> Tensor:
    if importlib.util.find_spec("torchvision") is None:
        return suppression.nms(boxes, scores, iou_threshold, offset)
    from torchvision.ops import nms  # compiled if it can be; patch() has mended it otherwise

    dtype = torch.promote_types(torch.promote_types(boxes.dtype, scores.dtype), torch.float32)
    boxes = boxes.to(dtype)
    return nms(boxes + boxes.new_tensor([0, 0, offset, offset]), scores.to(dtype), iou_threshold)


def _box_iou_rotated(boxes1: Tensor, boxes2: Tensor, ious: Tensor, mode_flag: int, aligned: bool) -> None:
    ious.copy_(rotated.box_iou_rotated(boxes1, boxes2, ("iou", "iof")[mode_flag], aligned).view_as(ious))


def _nms_rotated(
    dets: Tensor,
    scores: Tensor,
    order: Tensor,
    dets_sorted: Tensor,
    labels: Tensor,
    iou_threshold: float,
    multi_label: bool,
) -> Tensor:
    """Labels come as a last column. mmcv's CPU and CUDA kernels skip it, so classes suppress one another."""
    return rotated.nms_rotated(dets[:, :5] if multi_label else dets, scores, iou_threshold)


FUNCTIONS: dict[str, Callable[..., Any]] = {
    "nms": _nms,
    "softnms": suppression.soft_nms,
    "nms_match": suppression.nms_match,
    "nms_rotated": _nms_rotated,
    "box_iou_rotated": _box_iou_rotated,
    "masked_im2col_forward": detection.masked_im2col,
    "masked_col2im_forward": detection.masked_col2im,
    "sync_bn_forward_mean": mmcv_norm.forward_mean,
    "sync_bn_forward_var": mmcv_norm.forward_var,
    "sync_bn_forward_output": mmcv_norm.forward_output,
    "sync_bn_backward_param": mmcv_norm.backward_param,
    "sync_bn_backward_data": mmcv_norm.backward_data,
}
