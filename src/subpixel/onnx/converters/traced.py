"""Control flow for ``torch.export``, where a condition has no value yet.

``torch.cond`` and ``torch.while_loop`` would compile our interpreter with Dynamo, so their operators are
called directly. A function given to those must take every traced value as an argument.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import SymInt, Tensor
from torch.overrides import TorchFunctionMode

from subpixel.frameworks.torch import releases
from subpixel.onnx.sizes import Held, Sizes, as_tensor

Run = Callable[[dict[str, Held], Sequence[Held]], list[Held]]  # a subgraph: (captured, inputs) -> outputs
Traced = Tensor | SymInt
Restore = Callable[[Sequence[Traced]], dict[str, Held]]


def is_symbolic(number: object) -> bool:
    return isinstance(number, (torch.SymBool, SymInt, torch.SymFloat))


def refuse_tracing(operator: str) -> None:
    """Raise under a trace, which would fix an operator's data-dependent steps at the example's."""
    if torch.jit.is_tracing() or releases.is_exporting():
        raise NotImplementedError(f"{operator} cannot be traced or exported again")


class _WithoutConstants(TorchFunctionMode):
    """Spells ``torch.tensor`` as operators, since an exported subgraph cannot store a tensor."""

    def __torch_function__(self, function: Any, types: object, args: Any = (), kwargs: Any = None) -> object:
        return (_spelled if function is torch.tensor else function)(*args, **(kwargs or {}))


def _spelled(numbers: float | list[float], **options: Any) -> Tensor:
    if not isinstance(numbers, list):
        return torch.full((), numbers, **options)
    return torch.stack([_spelled(n, **options) for n in numbers]) if numbers else torch.empty(0, **options)


def _replaced(value: object, replace: Callable[[Traced], Traced]) -> Any:
    """Copy a nested value, with ``replace`` applied to each tensor and symbolic size in it."""
    if isinstance(value, dict):
        return {name: _replaced(entry, replace) for name, entry in value.items()}
    if isinstance(value, list):
        return [_replaced(entry, replace) for entry in value]
    if isinstance(value, Sizes):
        return Sizes.of(_replaced(value.tolist(), replace), value.dtype)
    return replace(value) if isinstance(value, (Tensor, SymInt)) else value


def _lifted(captured: dict[str, Held]) -> tuple[tuple[Traced, ...], Restore]:
    """Return the traced values in ``captured``, and a function that puts others in their places."""
    releases.require("2.14", "exporting an If or a Loop that depends on an input")
    operands: dict[int, Traced] = {}
    _replaced(captured, lambda value: operands.setdefault(id(value), value))

    def restore(given: Sequence[Traced]) -> dict[str, Held]:
        others = dict(zip(operands, given, strict=True))
        return _replaced(captured, lambda value: others[id(value)])

    if torch.onnx.is_in_onnx_export():  # a file has no gradients, and tracing them fails at dynamic sizes
        return tuple(x.detach() if isinstance(x, Tensor) else x for x in operands.values()), restore
    return tuple(operands.values()), restore


def _fresh(values: Sequence[Held], device: torch.device) -> tuple[Tensor, ...]:
    """Copy the values into new tensors, since no result of ``cond`` or ``while_loop`` may share memory."""
    tensors = [as_tensor(value, device) for value in values]
    if not all(isinstance(tensor, Tensor) for tensor in tensors):
        raise NotImplementedError("a sequence or optional that depends on a condition cannot be exported")
    return tuple(tensor.clone(memory_format=torch.contiguous_format) for tensor in tensors)


def branch(condition: Tensor, runs: Sequence[Run], captured: dict[str, Held]) -> tuple[Tensor, ...]:
    operands, restore = _lifted(captured)

    def function(run: Run) -> Callable[..., tuple[Tensor, ...]]:
        def take(*given: Tensor) -> tuple[Tensor, ...]:
            with _WithoutConstants():
                return _fresh(run(restore(given), ()), condition.device)

        return take

    return tuple(torch.ops.higher_order.cond(condition.reshape(()), *map(function, runs), operands))


def repeat(
    counters: Sequence[Held], state: Sequence[Held], run: Run, captured: dict[str, Held], device: torch.device
) -> tuple[Tensor, ...]:
    """Export the remaining trips of a loop. ``counters`` are the trip count, next number and condition."""
    operands, restore = _lifted(captured)
    limit, *carried = _fresh([*counters, *state], device)

    def goes_on(number: Tensor, condition: Tensor, *rest: Tensor) -> Tensor:
        return (number < rest[-1].reshape(())) & condition.reshape(())

    def step(*given: Tensor) -> tuple[Tensor, ...]:
        with _WithoutConstants():
            outputs = run(restore(given[len(carried) : -1]), given[: len(carried)])
            condition, *results = _fresh(outputs, device)
        return given[0] + 1, condition.reshape(given[1].shape), *results

    return tuple(torch.ops.higher_order.while_loop(goes_on, step, tuple(carried), (*operands, limit))[2:])
