"""The choice of a backend. Each is asked in turn, and takes the call or says why not."""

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
    without_gpu: Callable[[bool], str | None] | None = (
        None  # given whether they were forced, why not the GPU kernels
    )


def choose(request: Request) -> str:
    """The name of the operator's module that is to compute: "cpu", "gpu", "host" or "reference"."""
    operator, reasons = request.operator, []
    for name in _ORDER.get(request.forced, _ORDER["auto"]):
        # PyTorch's own kernel stands in for GPU kernels that an operator lacks.
        module = "host" if name == "gpu" and name not in operator.backends else name
        is_listed = module in operator.backends
        reasons.append(_DECLINES[name](request) if is_listed else f"has no implementation of {operator.name}")
        if reasons[-1] is None:
            return module
    raise RuntimeError(f"backend {request.forced!r} {reasons[0]}")


def _cpu(request: Request) -> str | None:
    return None if request.device in ("cpu", "meta") else f"cannot take arrays on device {request.device}"


def _host(request: Request) -> str | None:
    """PyTorch's own kernels, where they give our values and gradients."""
    operator = request.operator
    if request.framework != "PyTorch" or request.operands is None:
        return "has no such operator"
    return None if operator.module("host").serves(*request.operands, request.options) else "would differ"


def _gpu(request: Request) -> str | None:
    if request.without_gpu is None:
        return f"takes PyTorch tensors, not {request.framework} arrays"
    if request.device == "cpu" and request.forced != "triton":
        return "takes CPU tensors only when it is forced"
    return request.without_gpu(request.forced == "triton")


_DECLINES: dict[str, Callable[[Request], str | None]] = {
    "cpu": _cpu,
    "host": _host,
    "gpu": _gpu,
    "reference": lambda request: None,
}
_ORDER = {"auto": tuple(_DECLINES), "cpu": ("cpu",), "triton": ("gpu",), "reference": ("reference",)}
