"""Formulas for ``torch.utils.flop_counter``, which counts a multiplication and its addition as two."""

import functools
import sys
from typing import Any

from subpixel.core.record import Operator, shapes_of
from subpixel.frameworks.torch import internals, schema

_MODULE = "torch.utils.flop_counter"  # never imported from here: it would import Triton
_formulas: dict[Any, Any] = {}


def register(packet: Any, operator: Operator, forward: bool) -> None:
    """Add a pass's formula. Backward counts as a forward pass for the weights and one for all else."""

    def formula(*arguments: Any, out_val: Any = None) -> int:
        step, point = schema.unpack(operator, forward, arguments)
        wanted = zip(operator.operands, step.wanted[1:], strict=True)
        passes = forward + len({operand.shared for operand, want in wanted if want})
        return 2 * passes * operator.multiplications(step.options, *shapes_of(point[1:]))

    _formulas[packet] = formula


def running_counters() -> list[Any]:
    if _MODULE not in sys.modules:
        return []
    counters = [getattr(mode, "counter", mode) for mode in internals.dispatch_modes()]  # once its own mode
    return [counter for counter in counters if isinstance(counter, sys.modules[_MODULE].FlopCounterMode)]


def teach_counters() -> None:
    """Give the formulas to PyTorch's table, and to running counters, which copied that when made."""
    if sys.modules.get(_MODULE):
        _publish()
        for counter in running_counters():
            counter.flop_registry = _formulas | counter.flop_registry


@functools.cache
def _publish() -> None:
    counting = sys.modules[_MODULE]
    for packet, formula in _formulas.items():
        if packet not in counting.flop_registry:  # the user's own formula wins
            counting.register_flop_formula(packet, get_raw=True)(formula)
