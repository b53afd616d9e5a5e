"""Run float32 as float32, whatever PyTorch's precision switches say, and then put them back.

The ``fp32_precision`` switches form a tree: one that is "none" reads as its parent. The older switches, such
as ``allow_tf32``, write into that tree, but also keep a value of their own, and raise when they are read
while the two disagree.
"""

import functools
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, ParamSpec, Protocol, TypeVar

import torch

from subpixel.frameworks.torch import releases
from subpixel.frameworks.torch.private import find

P = ParamSpec("P")
R = TypeVar("R")


class _Switch(Protocol):
    fp32_precision: str


def has_float64(device: torch.device) -> bool:
    try:
        torch.zeros(1, dtype=torch.float64, device=device)
    except (TypeError, RuntimeError):
        return False
    return True


def at_full_precision(function: Callable[P, R]) -> Callable[P, R]:
    """Decorate a function that can be run twice.

    cuDNN's switches start in a state that no setter can bring back, and its ``allow_tf32`` overwrites them.
    So that one is only turned off for a function that trips over it.
    """

    @functools.wraps(function)
    def decorated(*args: P.args, **kwargs: P.kwargs) -> R:
        if not releases.at_least("2.9"):
            with _without_tf32():
                return function(*args, **kwargs)
        try:
            with _ieee(older_cudnn=False):
                return function(*args, **kwargs)
        except RuntimeError as error:
            if "allow_tf32" not in str(error):
                raise
        with _ieee(older_cudnn=True):
            return function(*args, **kwargs)

    return decorated


@contextmanager
def _without_tf32() -> Iterator[None]:
    """Turn TF32 off in the releases of PyTorch that have only the older switches."""
    cudnn, mkldnn = torch.backends.cudnn, torch.backends.mkldnn
    with ExitStack() as undo:
        undo.callback(torch.set_float32_matmul_precision, torch.get_float32_matmul_precision())
        torch.set_float32_matmul_precision("highest")
        undo.enter_context(
            cudnn.flags(cudnn.enabled, cudnn.benchmark, cudnn.benchmark_limit, cudnn.deterministic, False)
        )
        if getattr(mkldnn, "allow_tf32", None):  # Intel's GPUs
            undo.enter_context(mkldnn.flags(mkldnn.enabled, mkldnn.deterministic, allow_tf32=False))
        yield


@contextmanager
def _ieee(older_cudnn: bool) -> Iterator[None]:
    backends: Any = torch.backends
    cudnn, mkldnn = backends.cudnn, backends.mkldnn
    parents = _switches(generic=backends, cuda=cudnn, mkldnn=mkldnn)
    cudnn_leaves = _switches(cuda_conv=cudnn.conv, cuda_rnn=cudnn.rnn)
    leaves = _switches(
        cuda_matmul=backends.cuda.matmul,
        mkldnn_matmul=mkldnn.matmul,
        mkldnn_conv=mkldnn.conv,
        mkldnn_rnn=mkldnn.rnn,
    )
    with ExitStack() as undo:

        def change(switch: _Switch, value: str, back: str | None = None) -> None:
            undo.callback(setattr, switch, "fp32_precision", back or switch.fp32_precision)
            switch.fp32_precision = value

        effective = [switch.fp32_precision for switch in cudnn_leaves]
        for switch in parents:  # from the top, so that each reads as its own value
            change(switch, "none")
        for switch in leaves:
            change(switch, "ieee")
        own = [switch.fp32_precision for switch in cudnn_leaves]
        for switch in parents:
            switch.fp32_precision = "ieee"
        for switch, was, value in zip(cudnn_leaves, effective, own, strict=True):
            if older_cudnn or switch.fp32_precision != "ieee":
                change(switch, "tf32" if older_cudnn else "ieee", value if value == was else "none")

        undo.callback(torch.set_float32_matmul_precision, torch.get_float32_matmul_precision())
        torch.set_float32_matmul_precision("highest")
        if older_cudnn:
            undo.enter_context(
                cudnn.flags(cudnn.enabled, deterministic=cudnn.deterministic, allow_tf32=False)
            )
        if mkldnn.allow_tf32:  # Intel's GPUs
            undo.enter_context(mkldnn.flags(None, None, allow_tf32=False, fp32_precision=None))
        yield


def _switches(**public: _Switch) -> list[_Switch]:
    """Return the switches named ``backend`` or ``backend_operator``.

    The public ones are second best: oneDNN's writes to its parent, and PyTorch's test utilities lock some.
    """
    make = find("torch.backends._FP32Precision")
    if make is None:
        return list(public.values())
    return [make(*[*name.split("_"), "all"][:2]) for name in public]
