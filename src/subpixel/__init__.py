"""Fast, differentiable sampling operators for vision.

The public API is ``__all__`` here and in ``ndimage``, ``nn``, ``onnx``, ``testing``, ``sparse`` and
``distributed``, which load on first use. All else is internal. Examples assume
``import numpy as np`` and ``import subpixel as sp``.
"""

import importlib.util
import sys
from types import ModuleType
from typing import TYPE_CHECKING

from subpixel.compat import patch, patch_report, unpatch
from subpixel.core import first_use
from subpixel.ops.conv_transpose import conv_transpose2d
from subpixel.ops.correlate import correlate
from subpixel.ops.deform_aggregate import deform_aggregate
from subpixel.ops.deform_attention import deform_attention
from subpixel.ops.deform_conv import deform_conv1d, deform_conv2d, deform_conv3d
from subpixel.ops.explain import explain
from subpixel.ops.forward_warp import forward_warp
from subpixel.ops.resize import resize
from subpixel.ops.resize.interpolate import interpolate
from subpixel.ops.roi_align import roi_align, roi_align3d
from subpixel.ops.sample import sample, splat, warp
from subpixel.ops.sample.grid import grid_sample
from subpixel.ops.vjp import vjp
from subpixel.settings import backend, set_num_threads

if TYPE_CHECKING:
    from subpixel import distributed as distributed
    from subpixel import ndimage as ndimage
    from subpixel import nn as nn
    from subpixel import onnx as onnx
    from subpixel import sparse as sparse
    from subpixel import testing as testing

__version__ = "0.2.0"

__all__ = [
    "backend",
    "conv_transpose2d",
    "correlate",
    "deform_aggregate",
    "deform_attention",
    "deform_conv1d",
    "deform_conv2d",
    "deform_conv3d",
    "explain",
    "forward_warp",
    "grid_sample",
    "interpolate",
    "patch",
    "patch_report",
    "resize",
    "roi_align",
    "roi_align3d",
    "sample",
    "set_num_threads",
    "splat",
    "unpatch",
    "vjp",
    "warp",
]

# Public too, but not in __all__, since `import *` must work without the package that each one needs.
_SUBMODULES = {name: ["torch"] for name in ("distributed", "nn", "sparse", "testing")}
_SUBMODULES |= {"ndimage": ["numpy"], "onnx": ["torch", "onnx"]}


def __dir__() -> list[str]:
    """``help()`` loads every name in this list, so it leaves out a submodule that cannot be imported."""
    usable = [name for name, needs in _SUBMODULES.items() if all(map(importlib.util.find_spec, needs))]
    return sorted({*globals(), *usable})


if not TYPE_CHECKING:  # A type checker would take any misspelt name for a module.

    def __getattr__(name: str) -> ModuleType:
        if name == "ndimage" and f"{__name__}.{name}" not in sys.modules:  # This may be part of a first call.
            return first_use.module(f"{__name__}.{name}")
        if name in _SUBMODULES:
            return importlib.import_module(f"{__name__}.{name}")
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
