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

from subpixel.compat import edits, suppression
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
        edits.set_attribute(STAND_IN, "nms", _nms)
        edits.set_attribute(STAND_IN, "softnms", suppression.soft_nms)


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
