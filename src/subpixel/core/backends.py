"""The choice of a backend. Each is asked in turn, and takes the call or says why not."""

import functools
import importlib
import os
import warnings
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from subpixel.core.record import Operator


class Request(NamedTuple):
    operator: Operator
    operands: Sequence[Any] | None  # None in a backward pass
    options: Any
    framework: str  # "NumPy", "PyTorch" or "JAX"
    device: str  # its type, such as "cpu" or "cuda"
    forced: str  # the user's choice, or "auto"


def choose(request: Request) -> str:
    """The name of the operator's module that is to compute: "cpu", "gpu", "host" or "reference"."""
    reasons = []
    for name in _ORDER.get(request.forced, _ORDER["auto"]):
        reasons.append(_DECLINES[name](request))
        if reasons[-1] is None:
            return name if name in request.operator.backends else "host"
    raise RuntimeError(f"backend {request.forced!r} {reasons[0]}")


def _cpu(request: Request) -> str | None:
    return None if request.device in ("cpu", "meta") else f"cannot take arrays on device {request.device}"


def _host(request: Request) -> str | None:
    """PyTorch's own kernels, where they give our values and gradients."""
    operator = request.operator
    if request.framework != "PyTorch" or "host" not in operator.backends or request.operands is None:
        return "has no such operator"
    return None if operator.module("host").serves(*request.operands, request.options) else "would differ"


def _gpu(request: Request) -> str | None:
    if request.framework != "PyTorch":
        return f"takes PyTorch tensors, not {request.framework} arrays"
    if request.device == "meta":
        return None
    unsuited = f"cannot take tensors on device {request.device}: it needs a GPU"
    if request.device not in ("cpu", "cuda"):
        return unsuited
    try:
        triton = importlib.import_module("triton")
    except ImportError:
        if request.forced != "triton":
            warn_once("Triton is not installed, so subpixel runs its slower reference on the GPU")
        return "needs the triton package"
    on_host = triton.knobs.runtime.interpret or os.environ.get("SUBPIXEL_TRITON_HOST_TENSORS") == "1"
    return (
        None if request.device == "cuda" or on_host else f"{unsuited}, or TRITON_INTERPRET=1 for CPU tensors"
    )


@functools.cache
def warn_once(message: str) -> None:
    warnings.warn(message, stacklevel=2)


_DECLINES: dict[str, Callable[[Request], str | None]] = {
    "cpu": _cpu,
    "host": _host,
    "gpu": _gpu,
    "reference": lambda request: None,
}
_ORDER = {"auto": tuple(_DECLINES), "cpu": ("cpu",), "triton": ("gpu",), "reference": ("reference",)}
