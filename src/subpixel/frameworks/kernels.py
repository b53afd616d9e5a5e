"""How the adapters enter an operator's ``cpu`` or ``gpu`` module.

Kernels fill destinations that the adapter allocates. Calls with an empty array stop here, so
kernels never see one.
"""

from collections.abc import Sequence
from typing import Any

from subpixel.core.record import Array, Step


def fill(backend: str, step: Step, results: Sequence[Array | None], point: Sequence[Any]) -> Any:
    """Fill the results that are not None. A forward pass on the CPU may return a ``cpu.work.Done``."""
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
        module.backward([results[1 + index] for index in operator.solved], *arrays, step.options, **jet)
    return None
