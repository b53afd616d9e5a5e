"""From a step and its point to the flat arguments of ``torch.ops.subpixel``, and back.

The forward operator takes the operands, the options' fields and the backend. The backward operator takes
the incoming gradient and the operands that it reads, then the options and the backend. Last come a
source's size and layout, or else which gradients are wanted; one that is not wanted is returned empty.
"""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from subpixel.core.floats import NEGATIVE_ZERO
from subpixel.core.record import Like, Operator, Role, Step
from subpixel.rules.hessian import Slots


def slots(operator: Operator, forward: bool) -> list[int]:
    """List the slots of a point that the operator's leading arguments fill."""
    if forward:
        return list(range(1, 1 + len(operator.operands)))
    return [0, *[1 + index for index in operator.read]]


def pack(step: Step, point: Slots) -> tuple[Any, ...]:
    operator = step.operator
    options = [-0.0 if option is NEGATIVE_ZERO else option for option in step.options]
    arguments = *[point[slot] for slot in slots(operator, step.is_forward)], *options, step.backend
    if step.is_forward:
        return arguments
    if operator.having(Role.SOURCE):
        return *arguments, *point[1]
    return *arguments, [step.wanted[1 + index] for index in operator.solved]


def unpack(operator: Operator, forward: bool, arguments: Sequence[Any]) -> tuple[Step, list[Any]]:
    arguments = with_empty_lists(operator, forward, arguments)
    rest: Any = iter([tuple(argument) if isinstance(argument, list) else argument for argument in arguments])
    point = spread(operator, slots(operator, forward), rest)
    options = operator.options(*[next(rest) for _ in operator.options._fields])
    step = Step.forward(operator, options, next(rest))
    if forward:
        return step, point
    if source := operator.having(Role.SOURCE):
        point[1] = Like(*rest)
    wanted = spread(operator, [1 + index for index in operator.solved], [True] if source else next(rest))
    return step._replace(wanted=tuple(map(bool, wanted))), point


def with_empty_lists(operator: Operator, forward: bool, arguments: Sequence[Any]) -> list[Any]:
    """AOTInductor hands an empty list over as None, which only a tensor may be."""
    tensors = len(operator.operands) if forward else 1 + len(operator.read)
    return [*arguments[:tensors], *[[] if argument is None else argument for argument in arguments[tensors:]]]


def spread(operator: Operator, places: Sequence[int], items: Any) -> list[Any]:
    """Line up ``items`` with a point."""
    lined: list[Any] = [None] * (1 + len(operator.operands))
    for slot, item in zip(places, items):  # noqa: B905
        lined[slot] = item
    return lined


def result_slots(step: Step) -> list[int]:
    return [0] if step.is_forward else [1 + index for index in step.operator.solved]


def pack_results(step: Step, results: Slots, like: Tensor) -> Any:
    """Arrange the results as the operator returns them, with an empty tensor for an absent one."""
    parts = [like.new_empty(0) if results[slot] is None else results[slot] for slot in result_slots(step)]
    return parts[0] if len(parts) == 1 else tuple(parts)


def unpack_results(step: Step, returned: Any) -> list[Any]:
    parts = returned if isinstance(returned, tuple) else (returned,)
    lined = spread(step.operator, result_slots(step), parts)
    return [part if want else None for part, want in zip(lined, step.wanted, strict=True)]
