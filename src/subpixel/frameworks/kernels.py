"""How the NumPy and PyTorch adapters enter the kernels of ``cpu`` and ``gpu``.

Kernels fill destinations that the adapter allocates. Calls with an empty array stop here, so
kernels never see one.
"""

import functools
import importlib
from collections.abc import Sequence
from typing import Any

from subpixel.frameworks import Array

MODULES = {
    "deform_conv2d": "deform_conv",
    "conv_transpose2d": "conv_transpose",
    "roi_align": "roi_align",
    "resize": "resize",
    "deform_attention": "deform_attention",
    "deform_aggregate": "deform_aggregate",
}
WITH_BIAS = ("deform_conv2d", "conv_transpose2d")


def forward(package: str, operator: str, out: Array, arrays: Sequence[Array | None], options: Any) -> Any:
    """Fill ``out`` with the operator's result. A CPU kernel may return a ``cpu.work.Done``."""
    if _any_empty((out, *arrays)):
        out[...] = 0
        return None
    return _module(package, operator).forward(out, *arrays, options)


def backward(
    package: str, operator: str, grads: Sequence[Array | None], arrays: Sequence[Array | None], options: Any
) -> None:
    """Fill each of ``grads`` that is not None. ``arrays`` starts with the incoming gradient."""
    wanted = [grad for grad in grads if grad is not None]
    if _any_empty(arrays) or _any_empty(wanted):
        for grad in wanted:
            grad[...] = 0
    elif wanted:
        _module(package, operator).backward(grads if len(grads) > 1 else grads[0], *arrays, options)


def _any_empty(arrays: Sequence[Array | None]) -> bool:
    return True in [0 in array.shape for array in arrays if array is not None]


@functools.cache
def _module(package: str, operator: str) -> Any:
    return importlib.import_module(f"subpixel.{package}.{MODULES[operator]}")
