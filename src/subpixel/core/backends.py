"""The choice of a backend. Each is asked in turn, and takes the call or says why not."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from subpixel.core import journal
from subpixel.core.record import Operator


class Request(NamedTuple):
    """What the backends are asked about."""

    operator: Operator
    operands: Sequence[Any] | None  # None in a backward pass
    options: Any
    framework: str  # "NumPy", "PyTorch" or "JAX"
    device: str  # its type, such as "cpu" or "cuda"
    forced: str  # the user's choice, or "auto"
    # Given whether they were forced, this says why the GPU kernels cannot run.
    without_gpu: Callable[[bool], str | None] | None = None
    is_eager: bool = False  # whether PyTorch's own kernel could take it on the CPU
    obstacle: str | None = None  # why the CPU kernels cannot read these arrays


class Choice(NamedTuple):
    """The backend that takes a request."""

    request: Request
    backend: str
    declined: dict[str, str]  # the reason of each backend that was asked before it


def choose(request: Request) -> str:
    """Return the name of the operator's module that is to compute: "cpu", "gpu", "host" or "reference"."""
    operator, declined = request.operator, dict[str, str]()
    for name in _ORDER.get(request.forced, _ORDER["auto"]):
        # PyTorch's own kernel stands in for GPU kernels that an operator lacks.
        module = "host" if name == "gpu" and name not in operator.backends else name
        is_listed = module in operator.backends
        reason = _DECLINES[name](request) if is_listed else f"has no implementation of {operator.name}"
        if reason is None:
            journal.note(Choice(request._replace(operands=None), module, declined))
            return module
        declined[name] = reason
    raise RuntimeError(f"backend {request.forced!r} {next(iter(declined.values()))}")


def _cpu(request: Request) -> str | None:
    if request.device not in ("cpu", "meta"):
        return f"cannot take arrays on device {request.device}"
    if request.is_eager and request.forced == "auto" and request.operands is not None:
        is_faster = getattr(request.operator.module("host"), "is_faster", None)
        if is_faster and is_faster(*request.operands, request.options):
            return "is slower at this call than PyTorch's own kernel"
    return request.obstacle


def _host(request: Request) -> str | None:
    """Decline unless PyTorch's own kernel gives our values and gradients."""
    operator = request.operator
    if request.framework != "PyTorch" or request.operands is None:
        return "takes only forward passes on PyTorch tensors"
    return (
        None
        if operator.module("host").serves(*request.operands, request.options)
        else "would give other values"
    )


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
