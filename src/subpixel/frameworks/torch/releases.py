"""What older releases of PyTorch lack, made from what they have. Their private names can no longer change."""

import inspect
import math
import sys
import types
from collections.abc import Callable
from pkgutil import resolve_name
from typing import Any

import torch
from torch import Tensor

_RELEASE = tuple(map(int, torch.__version__.split(".")[:2]))


def at_least(release: str) -> bool:
    return tuple(map(int, release.split("."))) <= _RELEASE


def require(release: str, feature: str) -> None:
    """Raise if PyTorch is too old for a feature. ``docs/limits.md`` has a table of those."""
    if not at_least(release):
        raise RuntimeError(f"{feature} needs PyTorch {release} or later, found {torch.__version__}")


def _is_exporting() -> bool:
    """Say whether ``torch.export`` is tracing, up the call stack."""
    frame = inspect.currentframe() if "torch.export._trace" in sys.modules else None
    while frame is not None and not (
        frame.f_globals.get("__name__") == "torch.export._trace"
        or frame.f_code.co_name == "run_decompositions"
    ):
        frame = frame.f_back
    return frame is not None


# As `torch.compiler.assume_constant_result` does, which would import the compiler.
vars(_is_exporting)["_dynamo_marked_constant"] = True


def _is_wrapped(tensor: Tensor) -> bool:
    """Say whether a transform of ``torch.func`` is following the tensor."""
    return torch.func.debug_unwrap(tensor, recurse=False) is not tensor


def _register_vmap(op: Any, rule: Callable[..., Any], *, lib: torch.library.Library) -> None:
    innermost = resolve_name("torch._functorch.pyfunctorch:retrieve_current_functorch_interpreter")
    vmap, excluding = resolve_name("torch._functorch.vmap"), resolve_name("torch._C:_ExcludeDispatchKeyGuard")

    def batched(*arguments: Any) -> Any:
        layer = innermost()
        plain, dims = vmap.unwrap_batched(arguments, layer.level())
        with excluding(torch.DispatchKeySet(torch.DispatchKey.FuncTorchBatched)):
            if not any(isinstance(dim, int) for dim in dims):  # only outer levels map these
                return op(*arguments)
            results, places = rule(types.SimpleNamespace(batch_size=layer.batch_size()), dims, *plain)
        return vmap.wrap_batched(results, places, layer.level())

    lib.impl(op, batched, "FuncTorchBatched")


def fixed(value: float) -> Any:
    """Return the present value of a float that is being traced."""
    if _RELEASE < (2, 8):
        return math.ldexp(value, 0)  # it has no symbolic form
    from torch.fx.experimental.symbolic_shapes import guard_scalar

    return guard_scalar(value)


def group_store(group: Any) -> Any:
    if hasattr(group, "get_group_store"):
        return group.get_group_store()
    return resolve_name("torch.distributed.distributed_c10d:_get_process_group_store")(group)


def accelerator() -> torch.device | None:
    """Return the kind of accelerator that this machine has, if any."""
    if at_least("2.7"):
        return torch.accelerator.current_accelerator(check_available=True)
    kinds = {"cuda": torch.cuda, "xpu": torch.xpu, "mps": torch.backends.mps}
    return next((torch.device(kind) for kind, module in kinds.items() if module.is_available()), None)


is_exporting: Callable[[], bool] = getattr(torch.compiler, "is_exporting", _is_exporting)
is_wrapped: Callable[[Tensor], bool] = (
    _is_wrapped
    if hasattr(torch.func, "debug_unwrap")
    else resolve_name("torch._C._functorch:is_functorch_wrapped_tensor")
)
register_vmap: Callable[..., Any] = getattr(torch.library, "register_vmap", _register_vmap)
key_bits: Callable[[Any], Any] = getattr(torch.DispatchKeySet, "raw_repr", repr)
KEEPS_STRIDES = getattr(torch.Tag, "needs_exact_strides", None) or torch.Tag.needs_fixed_stride_order
