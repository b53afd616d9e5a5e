"""Register ``torch.ops.subpixel``: for each record, a forward and a backward operator."""

import functools
import sys
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import array_api_compat.torch as xp
import torch
from torch import Tensor

from subpixel import settings
from subpixel.core import backends, cache
from subpixel.core.record import OPERATORS, Operator, Role, Step
from subpixel.core.source import Source
from subpixel.frameworks.torch import (
    composite,
    derivatives,
    flops,
    internals,
    keys,
    launch,
    releases,
    schema,
    triton_support,
)
from subpixel.rules import batching
from subpixel.rules.hessian import RuleOps, Slots, put

PINNED = "default"  # as a backend: "auto", whatever `subpixel.backend` says where the step runs

_LIBRARY = torch.library.Library("subpixel", "DEF")
_TAGS = (torch.Tag.pt2_compliant_tag, releases.KEEPS_STRIDES)


def run(step: Step, point: Slots) -> list[Any]:
    """Run any step differentiably. A step on plain tensors skips the dispatcher."""
    operator, is_forward, point = step.operator, step.wanted[0], _as_read(step, point)
    if compute := eager(step, point):
        return [compute(point), *[None] * len(operator.operands)] if is_forward else compute(point)
    return schema.unpack_results(step, BINDINGS[operator.name][not is_forward].op(*schema.pack(step, point)))


def _as_read(step: Step, point: Slots) -> Slots:
    """Replace a source that the step does not read by its ``Like``."""
    if not step.is_forward and step.operator.having(Role.SOURCE) and isinstance(point[1], Tensor):
        return put(point, 1, derivatives.like(step, point[1]))
    return point


def eager(step: Step, point: Slots) -> Callable[[Slots], Any] | None:
    """Return the function that gives a step's result, or its gradients, for plain tensors like these.

    Return None if the call must go through the dispatcher.
    """
    if not (state := _eager_state(step, point)):
        return None
    return cache.get(key := launch.key_of(step, point, state)) or cache.put(key, _prepare(step, point))


def _eager_state(step: Step, point: Slots) -> keys.State | None:
    on_gpu = step.backend == "triton" or point[step.is_forward].is_cuda
    return None if step.backend == "reference" else keys.describe_eager(launch.tensors_of(point), on_gpu)


def _repeating(step: Step) -> Callable[[Slots], list[Any]]:
    """Return `run` for one backward step, with a guard for the first plain point that it meets."""
    find: Callable[[], Any] = lambda: None  # noqa: E731

    def run_again(point: Slots) -> list[Any]:
        nonlocal find
        if torch.compiler.is_dynamo_compiling():
            return run(step, point)
        if guarded := find():
            return guarded(point) or run(step, point)
        if _as_read(step, point) is point and (state := _eager_state(step, point)):
            source, compute = Source(), eager(step, point)
            slots = zip(source.unpack("point", len(point)), point, strict=True)
            keys.add_guard(source, {name: x for name, x in slots if isinstance(x, Tensor)}, state)
            source.lines.append(f"return {source.name(compute)}(point)")
            find = weakref.ref(cache.put(object(), cache.holding(source.function("point"), compute)))
        return run(step, point)

    return run_again


def _prepare(step: Step, point: Slots) -> Callable[[Slots], Any]:
    backend = _choose(step, point, point[step.is_forward].device, is_eager=True)
    if backend == "host" and step.is_forward:
        return composite.by_host(step, point)
    if backend not in ("cpu", "gpu"):
        wanted = 0 if step.is_forward else slice(None)
        return lambda point: composite.run(backend, RULE_OPS, step, point)[wanted]
    compute = launch.prepare(backend, step, point)
    if not _is_recorded(point):
        return compute
    settled = step._replace(backend="cpu" if backend == "cpu" else "triton")
    recorder = BINDINGS[step.operator.name][not step.is_forward].recorder
    return cache.holding(recorder.eager(settled, point, compute), compute)


def _is_recorded(point: Slots) -> bool:
    return torch.is_grad_enabled() and any(tensor.requires_grad for tensor in launch.tensors_of(point))


def only_runs_cpu_kernels(step: Step, point: Slots) -> bool:
    """Say whether `eager` leaves a forward step to the CPU's program, and records nothing for autograd."""
    return not _is_recorded(point) and _choose(step, point, point[1].device, is_eager=True) == "cpu"


def _sum(tensor: Tensor, axes: tuple[int, ...]) -> Tensor:
    return tensor.sum(axes, dtype=torch.promote_types(tensor.dtype, torch.float32))


RULE_OPS = RuleOps(xp, run, _sum)


class Binding:
    """One of an operator's two passes, as a PyTorch operator."""

    def __init__(self, operator: Operator, forward: bool) -> None:
        self.operator, self.forward = operator, forward
        name = operator.name if forward else f"{operator.name}_backward"
        _LIBRARY.define(name + operator.schemas[not forward], tags=_TAGS)
        self.op = op = getattr(torch.ops.subpixel, name).default
        self.recorder = derivatives.Recorder(op, RULE_OPS, _repeating)
        _LIBRARY.impl(op, self._kernel, "CompositeExplicitAutograd")
        _LIBRARY.impl(op, self._autograd, "Autograd", with_keyset=True)
        torch.library.register_fake(op, self._fake, lib=_LIBRARY)
        releases.register_vmap(op, self._vmap, lib=_LIBRARY)
        flops.register(getattr(torch.ops.subpixel, name), operator, forward)

    def _unpack(self, arguments: Sequence[Any]) -> tuple[Step, list[Any], str]:
        """Return the step, its point and who computes it. Its backend is settled, for its derivatives too."""
        step, point = schema.unpack(self.operator, self.forward, arguments)
        forced = step.backend
        if forced == "auto" and not releases.is_exporting():  # a saved program obeys where it runs
            forced = PINNED if settings.choice.backend == "auto" else settings.choice.backend
        step = step._replace(backend=forced)
        return step, point, _choose(step, point, arguments[0].device)

    def _fake(self, *arguments: Any) -> Any:
        if not releases.at_least("2.9") and internals.caller_locals("torch.onnx", "model"):
            releases.require("2.9", "Exporting subpixel's operators to ONNX with dynamo=True")
        if _is_onnx_export():
            import subpixel.frameworks.torch.export as export

            export.teach_exporter()
        step, point = schema.unpack(self.operator, self.forward, arguments)
        return schema.pack_results(step, launch.allocate(step, point), arguments[0])

    def _kernel(self, *arguments: Any) -> Any:
        step, point, backend = self._unpack(arguments)
        if backend in ("cpu", "gpu"):
            return schema.pack_results(step, launch.run(backend, step, point), arguments[0])
        self.operator.check(point[1:], step.options, point[0])
        return schema.pack_results(step, composite.run(backend, RULE_OPS, step, point), arguments[0])

    def _autograd(self, keyset: Any, *arguments: Any) -> Any:
        flops.teach_counters()
        step, point, backend = self._unpack(arguments)
        is_translated = _is_onnx_export() and "onnx" in self.operator.backends
        if not derivatives.serves(point) or _is_onnx_export():
            backend = "reference"
        if backend in ("cpu", "gpu") or is_translated:  # the exporter must see the operator itself
            whole = schema.with_empty_lists(self.operator, self.forward, arguments)
            return self.recorder.dispatched(step, point, keyset, whole)
        return schema.pack_results(step, composite.run(backend, RULE_OPS, step, point), arguments[0])

    def _vmap(self, info: Any, mapped: Sequence[Any], *arguments: Any) -> tuple[Any, Any]:
        step, point = schema.unpack(self.operator, self.forward, arguments)
        dims = schema.spread(self.operator, schema.slots(self.operator, self.forward), mapped)
        size = info.batch_size
        ops = RULE_OPS._replace(
            run=lambda step, point: schema.unpack_results(step, self.op(*schema.pack(step, point)))
        )
        results, axes = batching.folded(ops, step, point, dims, size) or _looped(ops, step, point, dims, size)
        places = tuple(axes[slot] for slot in schema.result_slots(step))
        return schema.pack_results(step, results, arguments[0]), places if len(places) > 1 else places[0]


def _choose(step: Step, point: Slots, device: torch.device, is_eager: bool = False) -> str:
    why_not = functools.partial(triton_support.why_not, device)
    has_host = step.is_forward and "host" in step.operator.backends
    is_eager = is_eager and has_host and launch.may_leave_to_pytorch(point)
    operands = point[1:] if has_host else None
    return backends.choose(
        backends.Request(
            step.operator, operands, step.options, "PyTorch", device.type, step.backend, why_not, is_eager
        )
    )


def _looped(ops: RuleOps, step: Step, point: Slots, dims: Slots, size: int) -> tuple[list[Any], list[Any]]:
    def item(tensor: Any, dim: int | None, index: int) -> Any:
        if dim is None:
            return tensor
        return tensor.select(dim, index) if size else tensor.sum(dim)  # zeros, to learn the shape

    each = [ops.run(step, [*map(item, point, dims, [index] * len(dims))]) for index in range(max(size, 1))]
    results = [None if parts[0] is None else torch.stack(parts)[:size] for parts in zip(*each, strict=True)]
    return results, [0 if want else None for want in step.wanted]


def _is_onnx_export() -> bool:
    return "torch.onnx" in sys.modules and torch.onnx.is_in_onnx_export()


def _stop_gradient(input: Tensor) -> Tensor:
    if _is_onnx_export() or not derivatives.COMPLETE:  # ONNX has no gradients to stop
        return input.detach().clone()
    with derivatives.below_autograd():
        return torch.ops.subpixel.stop_gradient.default(input)


# It stands for ``detach`` in exported programs, from which ``run_decompositions`` drops every ``detach``.
_LIBRARY.define("stop_gradient(Tensor input) -> Tensor", tags=_TAGS)
_LIBRARY.impl("stop_gradient", lambda input: input.clone(), "CompositeExplicitAutograd")
_LIBRARY.impl("stop_gradient", _stop_gradient, "Autograd")
torch.library.register_fake("subpixel::stop_gradient", lambda input: torch.empty_like(input), lib=_LIBRARY)

BINDINGS = {name: (Binding(record, True), Binding(record, False)) for name, record in OPERATORS.items()}
flops.teach_counters()
