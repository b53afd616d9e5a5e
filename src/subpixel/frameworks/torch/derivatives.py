"""Hand the derivative rules to PyTorch's autograd.

``torch.library.register_autograd`` raises under ``torch.func.grad`` and gives silent zeros in
forward mode, and an ``autograd.Function`` around an operator gives zeros for nested or compiled
``jvp``. A single-level function that serves as the operator's own Autograd kernel behaves like a
built-in operator: each level of a transform sees it once. That takes private names. Without them an
``autograd.Function`` serves reverse mode, and all else goes to the reference.
"""

import contextlib
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.forward_ad import unpack_dual

from subpixel.core.call import picker
from subpixel.core.record import Like, Operator, Role, Step
from subpixel.frameworks.torch import internals, releases, schema
from subpixel.frameworks.torch.private import find
from subpixel.rules.hessian import RuleOps, Slots, put

_SingleLevel = find("torch.autograd.function._SingleLevelFunction")
_single_level = find("torch._functorch.utils.enable_single_level_autograd_function")
_forward_mode = find("torch.autograd.forward_ad._set_fwd_grad_enabled")
below_autograd = find("torch._C._AutoDispatchBelowAutograd")
COMPLETE = None not in (_SingleLevel, _single_level, _forward_mode, below_autograd)

Compute = Callable[[Slots], Any]  # gives a step's result, or its gradients, at a point


def serves(point: Slots) -> bool:
    """Say whether the rules can give every derivative that is being taken."""
    tensors = [item for item in point if isinstance(item, Tensor)]
    return COMPLETE or not any(releases.is_wrapped(t) or unpack_dual(t).tangent is not None for t in tensors)


class _SinglePass(NamedTuple):
    """The one backward pass that gives all gradients that a forward step needs, but for a bias's."""

    wanted: tuple[bool, ...]  # for each slot, whether it needs a gradient
    compute: Compute
    bias: int  # the slot of a bias that does, or 0


class _Node(NamedTuple):
    """What the derivatives of a step need to know, besides its saved tensors."""

    step: Step
    ops: RuleOps
    dual: bool  # whether forward mode may ask for a tangent
    given: list[bool]  # for each slot of the point, whether it holds a tensor,
    saved: Callable[[Slots], Slots] | None  # unless all are, picks what is saved from the point and a None
    like: Like | None  # stands for a source that is not saved
    is_small: bool  # whether a gradient takes less time than asking if it is wanted
    single: _SinglePass | None


class Recorder:
    """Records the steps of one PyTorch operator in the autograd graph."""

    def __init__(self, op: Any, ops: RuleOps, repeating: Callable[[Step], Compute]) -> None:
        """``repeating`` makes a quicker ``ops.run`` for a backward step that will come up many times."""
        self._op, self._ops, self._repeating = op, ops, repeating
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
        if node_class := find("_backward_cls", self._function):
            node_class.apply = _backward  # PyTorch's own method would first look for it.

    def eager(self, step: Step, point: Slots, compute: Compute) -> Compute:
        """Make ``compute``, which gives the result or the gradients, differentiable at points like this one.

        Nothing but autograd may be watching.
        """
        apply, node = self._function.apply, self._node(step, point, dual=False, is_eager=True)
        if step.is_forward:
            call = node, compute
            return lambda point: apply(call, *point)

        def packed(point: Slots) -> Any:
            return schema.pack_results(step, compute(point), point[0])

        return lambda point: schema.unpack_results(step, apply((node, packed), *point))

    def dispatched(self, step: Step, point: Slots, keyset: Any, arguments: Sequence[Any]) -> Any:
        """Serve as the operator's Autograd kernel: record a node, and pass the call down the dispatcher."""

        def compute(point: Slots) -> Any:
            with contextlib.ExitStack() as modes:
                if COMPLETE:  # applying a function turns both modes off, but outer transforms need them
                    for mode in (torch.enable_grad, lambda: _forward_mode(True), below_autograd):
                        modes.enter_context(mode())
                below = keyset.remove(torch.DispatchKey.AutogradFunctionality)
                return self._op.redispatch(below, *arguments)

        with _single_level() if COMPLETE else contextlib.nullcontext():
            return self._function.apply((self._node(step, point, COMPLETE), compute), *point)

    def _node(self, step: Step, point: Slots, dual: bool, is_eager: bool = False) -> _Node:
        operator, given, source = step.operator, [isinstance(item, Tensor) for item in point], point[1]
        saved = [
            is_given and slot - 1 not in operator.having(Role.BIAS) for slot, is_given in enumerate(given)
        ]
        if step.is_forward and operator.having(Role.SOURCE):  # only the positions' derivatives read it
            positions = [point[1 + index] for index in operator.having(Role.POSITION)]
            if not any(tensor is not None and _varies(tensor, dual) for tensor in positions):
                saved[1], source = False, like(step, source)
        saves_all = all(kept or item is None for item, kept in zip(point, saved, strict=True))
        is_small = False
        if is_eager:
            values = math.prod(operator.result_shape(point[1:], step.options))
            values += sum(item.numel() for item, is_saved in zip(point, saved, strict=True) if is_saved)
            is_small = values < _few(operator, point[step.is_forward].is_cuda)
        return _Node(
            step,
            self._ops,
            dual,
            given,
            None if saves_all else picker([slot if kept else -1 for slot, kept in enumerate(saved)]),
            source if isinstance(source, Like) else None,
            is_small,
            self._single_pass(step, point, is_eager),
        )

    def _single_pass(self, step: Step, point: Slots, is_eager: bool) -> _SinglePass | None:
        wanted = tuple([isinstance(item, Tensor) and item.requires_grad for item in point])
        bias = next((1 + index for index in step.operator.having(Role.BIAS) if wanted[1 + index]), 0)
        solved = put(wanted, bias, False)
        if not (step.is_forward and 0 < sum(solved) == sum(solved[1 + i] for i in step.operator.solved)):
            return None
        backward = step._replace(wanted=solved)
        return _SinglePass(
            wanted,
            self._repeating(backward) if is_eager else functools.partial(self._ops.run, backward),
            bias,
        )

    def _forward(self, ctx: Any, call: tuple[_Node, Compute], *point: Any) -> Any:
        node, compute = call
        ctx.node, returned = node, compute(point)
        tensors = node.saved((*point, None)) if node.saved else point
        ctx.save_for_backward(*tensors)
        if node.dual:
            parts = returned if isinstance(returned, tuple) else (returned,)
            ctx.results = [(part.shape, part.dtype, part.device) for part in parts]
            ctx.save_for_forward(*tensors)
        ctx.set_materialize_grads(False)
        return returned

    def _jvp(self, ctx: Any, _: None, *tangents: Tensor | None) -> Any:
        # Forward mode goes back on for the outer levels, so this level's tangents must come off.
        with _forward_mode(True):
            primals = [None if t is None else unpack_dual(t, level=0).primal for t in ctx.saved_tensors]
            step, like = ctx.node.step, ctx.node.like
            point = primals if like is None else put(primals, 1, like)
            found = step.operator.rule(self._ops, step).jvp(point, tangents)
            slots = schema.result_slots(step)
            parts = [_fitted(found[slot], *result) for slot, result in zip(slots, ctx.results, strict=True)]
        return tuple(parts) if len(parts) > 1 else parts[0]


def _backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
    (step, ops, _, given, _, like, is_small, single), point = ctx.node, ctx.saved_tensors
    point = point if like is None else put(point, 1, like)
    if is_small and single and not torch.is_grad_enabled():
        wanted = single.wanted
    elif torch.compiler.is_compiling():
        wanted = tuple(ctx.needs_input_grad[1:])
    else:
        wanted = _used(ctx.next_functions, given)
    if single and wanted == single.wanted and grads[0] is not None:
        found = single.compute((grads[0], *point[1:]))
        if single.bias:
            found[single.bias] = ops.sum(grads[0], (0, *range(2, grads[0].ndim)))
        return None, *found
    cotangents = (
        [*grads, *[None] * (len(wanted) - 1)] if step.is_forward else schema.unpack_results(step, grads)
    )
    return None, *step.operator.rule(ops, step).vjp(point, cotangents, wanted)


def _used(edges: Sequence[tuple[object, int]], given: list[bool]) -> tuple[bool, ...]:
    """Return which gradients this backward pass uses. ``needs_input_grad`` would ignore its ``inputs=``."""
    following = iter(edges)
    targets = [next(following)[0] if is_given else None for is_given in given]
    is_alone = len(targets) - targets.count(None) == 1
    return tuple([target is not None and (is_alone or internals.will_run(target)) for target in targets])


def _few(operator: Operator, on_gpu: bool) -> int:
    """To ask whether a leaf's gradient is wanted takes about as long as the gradient of so few values."""
    has_weight = any(operand.shared and operand.role is Role.LINEAR for operand in operator.operands)
    return 1 << (17 if has_weight else 20) + 6 * on_gpu


def like(step: Step, source: Tensor) -> Like:
    shape = tuple(source.shape)
    return Like(shape, step.operator.operands[0].gradient_layout(shape, source.stride()))


def _varies(tensor: Tensor, dual: bool) -> bool:
    """Say whether a derivative is being taken for the tensor, in either mode."""
    if tensor.requires_grad or not dual:
        return tensor.requires_grad
    with _forward_mode(True):
        return unpack_dual(tensor, level=0).tangent is not None


def _fitted(tangent: Tensor | None, shape: torch.Size, dtype: torch.dtype, device: torch.device) -> Tensor:
    if tangent is None:
        return torch.zeros(shape, dtype=dtype, device=device)
    tangent = tangent.to(dtype)
    return tangent if tangent.shape == shape else tangent.expand(shape).contiguous()
