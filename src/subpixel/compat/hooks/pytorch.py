"""The hooks that need PyTorch: the policy for calls on tensors, and stand-ins in ``torch.ops``."""

import dataclasses
from collections.abc import Sequence
from typing import ClassVar

import torch
from torch import Tensor

import subpixel.frameworks.torch.operators  # noqa: F401  # now, and not in the middle of someone's trace
from subpixel.compat.hooks import counters, edits
from subpixel.compat.hooks.errors import Function, as_compiled
from subpixel.compat.hooks.router import UNREPORTED, Policy
from subpixel.frameworks.torch import flops, releases
from subpixel.frameworks.torch.adapter import is_special


@dataclasses.dataclass(eq=False)
class Original(Policy):
    """The policy for a library's function. If it works, it keeps the calls that are recorded or measured.

    If its kernels are missing, its Python code still checks what we refuse, and then calls their stand-ins.
    """

    works: bool = True
    lacks: tuple[str, ...] = ()  # the device types for which it has no kernel
    crash_check: Function | None = None  # the body of ``check_safe``
    # The last two come before our checks, as for None in place of a tensor.
    refusals: ClassVar[tuple[type[Exception], ...]] = (TypeError, ValueError, IndexError, AttributeError)

    def why_left(self, arguments: Sequence[object]) -> str | None:
        tensors = [value for value in arguments if isinstance(value, Tensor)]
        if any(isinstance(value, torch.fx.Proxy) for value in arguments):
            return "being traced by torch.fx" if self.works else None
        if not tensors:
            return UNREPORTED
        if is_special(tensors[0]):
            return "a quantised, MKL-DNN or distributed tensor"
        device = tensors[0].device.type
        if not self.works or device in self.lacks:
            return None
        if releases.is_exporting() or torch.jit.is_tracing() or torch.onnx.is_in_onnx_export():
            return "being traced or exported"
        if not torch.compiler.is_compiling() and flops.running_counters():
            return "FLOPs are being counted"
        if device == "cuda":
            return None if edits.state.cuda else "CUDA tensors, without --cuda or patch(cuda=True)"
        return None if device == "cpu" else f"subpixel has no kernels for {device} tensors"

    def check_safe(self, refusal: Exception, /, *args: object, **kwargs: object) -> None:
        if self.works and self.crash_check is not None:
            self.crash_check(refusal, *args, **kwargs)


def define_operator(library: torch.library.Library, name: str, schema: str) -> None:
    """Define an operator in the library's namespace, unless a half-loaded extension has done so."""
    if not hasattr(getattr(torch.ops, library.ns), name):
        library.define(name + schema)


def implement_operator(library: torch.library.Library, function: Function, *dispatch_keys: str) -> None:
    """Register ``function`` as the kernel of the operator with its name, and count its calls."""
    counted = counters.counted(f"torch.ops.{library.ns}.{function.__name__}", as_compiled(function))
    for key in dispatch_keys:
        library.impl(function.__name__, counted, key)
