"""How the adapters enter an operator's ``cpu`` or ``gpu`` module.

Kernels fill destinations that the adapter allocates. Calls with an empty array stop here, so
kernels never see one.
"""

from collections.abc import Sequence
from typing import Any

from subpixel.core import cache
from subpixel.core.record import Array, Step
from subpixel.cpu import threads


def fill(backend: str, step: Step, results: Sequence[Array | None], point: Sequence[Any]) -> Any:
    """Fill the results that are not None. The CPU may return a ``cpu.work.Done``, or backward a list."""
    operator, operands = step.operator, point[1:]
    arrays = operands if step.is_forward else [point[0], *[operands[index] for index in operator.read]]
    if True in [0 in array.shape for array in (*results, *arrays) if array is not None]:
        for result in results:
            if result is not None:
                result[...] = 0
        return None
    module, jet = operator.module(backend), {} if operator.jet(operands) is None else {"jet": True}
    if step.is_forward:
        return module.forward(results[0], *arrays, step.options, **jet)
    if True in step.wanted:
        return module.backward(
            [results[1 + index] for index in operator.solved], *arrays, step.options, **jet
        )
    return None


def program_key(step: Step, layouts: Sequence[Any]) -> tuple[Any, ...]:
    """Passes with equal keys differ only in where their arrays are."""
    return step.operator, step.options, step.wanted, threads.count(), *layouts


def keep_program(key: tuple[Any, ...], done: Any, addresses: list[int], result: Any) -> None:
    """Cache ``(program, result)`` if that program did all the work on the arrays themselves."""
    if done is not None and done[1] == addresses:
        cache.put(key, (done[0], result))
