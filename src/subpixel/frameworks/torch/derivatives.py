"""Hand the derivative rules to PyTorch's autograd.

``torch.library.register_autograd`` raises under ``torch.func.grad`` and gives silent zeros in
forward mode, and an ``autograd.Function`` around an operator gives zeros for nested or compiled
``jvp``. A single-level function that serves as the operator's own Autograd kernel behaves like a
built-in operator: each level of a transform sees it once. That takes private names. Without them an
``autograd.Function`` serves reverse mode, and all else goes to the reference.
"""

import contextlib
import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.forward_ad import unpack_dual

from subpixel.core.record import Like, Operator, Role, Step
from subpixel.frameworks.torch import internals, releases, schema
from subpixel.frameworks.torch.private import find
from subpixel.rules.hessian import Host, Slots

_SingleLevel = find("torch.autograd.function._SingleLevelFunction")
_single_level = find("torch._functorch.utils.enable_single_level_autograd_function")
_forward_mode = find("torch.autograd.forward_ad._set_fwd_grad_enabled")
below_autograd = find("torch._C._AutoDispatchBelowAutograd")
COMPLETE = None not in (_SingleLevel, _single_level, _forward_mode, below_autograd)


def serves(point: Slots) -> bool:
    """Whether the rules can give every derivative that is being taken."""
    tensors = [item for item in point if isinstance(item, Tensor)]
    return COMPLETE or not any(releases.is_wrapped(t) or unpack_dual(t).tangent is not None for t in tensors)


class Recorder:
    """Records the steps of one PyTorch operator in the autograd graph."""

    def __init__(self, op: Any, host: Host) -> None:
        self._op, self._host = op, host
        methods: dict[str, Any] = {
            "forward": self._forward,
            "jvp": self._jvp,
            # Compiled autograd needs a plain function here, and the key that a full ``Function`` has.
            "backward": _backward,
            "_compiled_autograd_key": lambda ctx: (ctx._autograd_function_id,),
        }
        self._function: Any = type(
            op.name().split("::")[1].title().replace("_", ""),
            (_SingleLevel if COMPLETE else torch.autograd.Function,),
            {name: staticmethod(method) for name, method in methods.items()},
        )

    def eager(self, step: Step, point: Slots, compute: Callable[[], Any]) -> Any:
        """``compute()``, which returns what the operator does. Nothing but autograd is watching."""
        return self._function.apply((step, compute, False), *point)

    def dispatched(self, step: Step, point: Slots, keyset: Any, arguments: Sequence[Any]) -> Any:
        """The operator's Autograd kernel."""

        def compute() -> Any:
            with contextlib.ExitStack() as modes:
                if COMPLETE:  # applying a function turns both modes off, but outer transforms need them
                    for mode in (torch.enable_grad, lambda: _forward_mode(True), below_autograd):
                        modes.enter_context(mode())
                below = keyset.remove(torch.DispatchKey.AutogradFunctionality)
                return self._op.redispatch(below, *arguments)

        with _single_level() if COMPLETE else contextlib.nullcontext():
            return self._function.apply((step, compute, COMPLETE), *point)

    def _forward(self, ctx: Any, call: tuple[Step, Callable[[], Any], bool], *point: Any) -> Any:
        (ctx.step, compute, dual), ctx.host = call, self._host
        returned, step, saved = compute(), ctx.step, list(point)
        operator = step.operator
        for index in operator.having(Role.BIAS):
            saved[1 + index] = None
        if step.is_forward and operator.having(Role.SOURCE):  # only the positions' derivatives read it
            positions = [point[1 + index] for index in operator.having(Role.POSITION)]
            if not any(tensor is not None and _varies(tensor, dual) for tensor in positions):
                saved[1] = like(step, point[1])
        ctx.like = saved[1] if isinstance(saved[1], Like) else None
        ctx.given = [isinstance(item, Tensor) for item in point]
        tensors = [item if isinstance(item, Tensor) else None for item in saved]
        ctx.save_for_backward(*tensors)
        if dual:
            parts = returned if isinstance(returned, tuple) else (returned,)
            ctx.results = [(part.shape, part.dtype, part.device) for part in parts]
            ctx.save_for_forward(*tensors)
        ctx.set_materialize_grads(False)
        return returned

    def _jvp(self, ctx: Any, _: None, *tangents: Tensor | None) -> Any:
        # Forward mode goes back on for the outer levels, so this level's tangents must come off.
        with _forward_mode(True):
            primals = [None if t is None else unpack_dual(t, level=0).primal for t in ctx.saved_tensors]
            found = ctx.step.operator.rule(self._host, ctx.step).jvp(_point(ctx, primals), tangents)
            slots = schema.result_slots(ctx.step)
            parts = [_fitted(found[slot], *result) for slot, result in zip(slots, ctx.results, strict=True)]
        return tuple(parts) if len(parts) > 1 else parts[0]


def _backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
    step, saved = ctx.step, ctx.saved_tensors
    wanted = (
        tuple(ctx.needs_input_grad[1:]) if torch.compiler.is_compiling() else _used(ctx, (*saved, *grads))
    )
    if step.is_forward and grads[0] is not None and _is_solved(step.operator, wanted):
        backward = Step(step.operator, step.options, step.backend, wanted)
        return None, *ctx.host.run(backward, (grads[0], *_point(ctx, saved)[1:]))
    cotangents = (
        [*grads, *[None] * (len(wanted) - 1)] if step.is_forward else schema.unpack_results(step, grads)
    )
    return None, *step.operator.rule(ctx.host, step).vjp(_point(ctx, saved), cotangents, wanted)


def _used(ctx: Any, tensors: Slots) -> tuple[bool, ...]:
    """The gradients that this backward pass uses. ``needs_input_grad`` would ignore its ``inputs=``."""
    nodes = iter(ctx.next_functions)
    edges = [next(nodes)[0] if given else None for given in ctx.given]
    is_alone = len(edges) - edges.count(None) == 1
    values = sum([t.numel() for t in tensors if t is not None])
    is_small = not torch.is_grad_enabled() and values < _few(ctx.step.operator)
    return tuple(
        [
            node is not None
            and (is_alone or (is_small and hasattr(node, "variable")) or internals.will_run(node))
            for node in edges
        ]
    )


@functools.cache
def _few(operator: Operator) -> int:
    """To ask whether a leaf's gradient is wanted takes about as long as the gradient of so few values."""
    has_weight = any(operand.shared and operand.role is Role.LINEAR for operand in operator.operands)
    return 1 << (17 if has_weight else 20)


def _is_solved(operator: Operator, wanted: tuple[bool, ...]) -> bool:
    """Whether one backward pass gives these gradients, which leaves the rule nothing to add."""
    return 0 < wanted.count(True) == [wanted[1 + index] for index in operator.solved].count(True)


def like(step: Step, source: Tensor) -> Like:
    shape = tuple(source.shape)
    return Like(shape, step.operator.operands[0].gradient_layout(shape, source.stride()))


def _point(ctx: Any, saved: Slots) -> Slots:
    return saved if ctx.like is None else (saved[0], ctx.like, *saved[2:])


def _varies(tensor: Tensor, dual: bool) -> bool:
    """Whether a derivative is being taken for the tensor, in either mode."""
    if tensor.requires_grad or not dual:
        return tensor.requires_grad
    with _forward_mode(True):
        return unpack_dual(tensor, level=0).tangent is not None


def _fitted(tangent: Tensor | None, shape: torch.Size, dtype: torch.dtype, device: torch.device) -> Tensor:
    if tangent is None:
        return torch.zeros(shape, dtype=dtype, device=device)
    tangent = tangent.to(dtype)
    return tangent if tangent.shape == shape else tangent.expand(shape).contiguous()
