"""The private names of PyTorch that differentiation and the eager shortcut need, in one place.

``torch.library.register_autograd`` raises under ``torch.func.grad`` and gives silent zeros in
forward mode, and an ``autograd.Function`` around an operator gives zeros for nested or compiled
``jvp``. A single-level function that serves as the operator's own Autograd kernel behaves like a
built-in operator: each level of a transform sees it once.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._functorch.utils import enable_single_level_autograd_function
from torch.autograd.forward_ad import _set_fwd_grad_enabled
from torch.autograd.function import _SingleLevelFunction

_PLAIN = (Tensor, torch.nn.Parameter)
_keys, _Key = torch._C._dispatch_keys, torch._C.DispatchKey
_INFERENCE = torch._C.DispatchKeySet(_Key.CPU).add(_Key.AutocastCPU)
_CPU_KEYS = {_INFERENCE.raw_repr(), _INFERENCE.add(_Key.AutogradCPU).add(_Key.ADInplaceOrView).raw_repr()}


def is_plain(tensor: Tensor) -> bool:
    """Whether the tensor's values can be read without disturbing a transform or a trace."""
    return type(tensor) in _PLAIN and _unobserved() and not torch._is_functional_tensor(tensor)


def _unobserved() -> bool:
    return (
        torch._C._functorch.peek_interpreter_stack() is None
        and torch._C._len_torch_dispatch_stack() == 0
        and not torch._C._is_tracing()
    )


def is_eager(tensors: Sequence[Tensor | None]) -> bool:
    """Whether these are ordinary CPU tensors, and nothing watches or transforms the call.

    Then the dispatcher, which costs more than a small kernel, would do nothing but call ours.
    """
    for tensor in tensors:
        if tensor is not None and (type(tensor) not in _PLAIN or _keys(tensor).raw_repr() not in _CPU_KEYS):
            return False
    return (
        _unobserved()
        and torch.autograd.forward_ad._current_level < 0
        and not torch._C._is_torch_function_mode_enabled()
        and not torch._C._autograd._profiler_enabled()
    )


def varies(tensor: Tensor) -> bool:
    """Whether a derivative is being taken for the tensor, in either mode."""
    with _set_fwd_grad_enabled(True):
        return tensor.requires_grad or torch._unpack_dual(tensor, 0).tangent is not None


def autograd_kernel(op: Any, rules: Any) -> Callable[..., Any]:
    """A kernel ``(keyset, *arguments)`` that differentiates ``op`` by ``rules``.

    An eager caller may pass, in place of the keyset, the function that computes the result.

    ``rules.count`` is the number of leading tensor arguments, and the rest are settings.
    ``rules.save(tensors, settings)`` returns the tensors and the state that the other two get:
    ``rules.vjp(tensors, state, grads, wanted)`` returns a gradient or None for each tensor, and
    ``rules.jvp(tensors, state, tangents)`` a tangent or None for each result.
    """
    count = rules.count

    def forward(ctx: Any, *arguments: Any) -> Any:
        *arguments, keyset = arguments  # type: ignore[assignment]
        if callable(keyset):
            result = keyset()
        else:  # applying a function turns both modes off, but outer transforms still need them
            with torch.enable_grad(), _set_fwd_grad_enabled(True), torch._C._AutoDispatchBelowAutograd():
                result = op.redispatch(keyset & torch._C._after_autograd_keyset, *arguments)
        saved, ctx.state = rules.save(arguments[:count], arguments[count:])
        ctx.given = [tensor is not None for tensor in arguments[:count]]
        ctx.save_for_backward(*saved)
        if not callable(keyset):  # forward mode may be on
            ctx.results = [
                (r.shape, r.dtype, r.device) for r in (result if type(result) is tuple else [result])
            ]
            ctx.save_for_forward(*saved)
        ctx.set_materialize_grads(False)
        return result

    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        found: Sequence[Tensor | None] = ()
        if any(grad is not None for grad in grads):
            found = rules.vjp(ctx.saved_tensors, ctx.state, grads, _wanted(ctx))
        return *found, *[None] * (len(ctx.needs_input_grad) - len(found))

    def jvp(ctx: Any, *tangents: Tensor | None) -> Any:
        # Forward mode goes back on for the outer levels, so this level's tangents must come off.
        with _set_fwd_grad_enabled(True):
            primals = [None if t is None else torch._unpack_dual(t, 0).primal for t in ctx.saved_tensors]
            found = rules.jvp(primals, ctx.state, tangents[:count])
            filled = tuple(
                torch.zeros(shape, dtype=dtype, device=device)
                if part is None
                else _fitted(part, shape, dtype)
                for part, (shape, dtype, device) in zip(found, ctx.results, strict=True)
            )
        return filled if len(filled) > 1 else filled[0]

    name = op.name().split("::")[1].title().replace("_", "")
    methods = {method.__name__: staticmethod(method) for method in (forward, backward, jvp)}
    function: Any = type(name, (_SingleLevelFunction,), methods)

    def kernel(keyset: Any, *arguments: Any) -> Any:
        if callable(keyset):
            return function.apply(*arguments, keyset)
        with enable_single_level_autograd_function():
            return function.apply(*arguments, keyset)

    return kernel


def _fitted(tangent: Tensor, shape: torch.Size, dtype: torch.dtype) -> Tensor:
    tangent = tangent.to(dtype)
    return tangent if tangent.shape == shape else tangent.expand(shape).contiguous()


def _wanted(ctx: Any) -> list[bool]:
    """Which gradients this backward pass uses. ``needs_input_grad`` ignores its ``inputs=``."""
    nodes = iter(ctx.next_functions)
    return [given and _will_run(next(nodes)[0]) for given in ctx.given]


def _will_run(node: Any) -> bool:
    if node is None:
        return False
    try:
        return torch._C._will_engine_execute_node(node)
    except RuntimeError:  # a leaf that autograd.grad asks for, or a pass outside the engine
        return True
