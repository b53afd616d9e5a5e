"""The floats among a call's options as one more operand, so that a new value needs no compilation.

The options then hold a placeholder for each float. The operand holds their bits as pairs of uint32, since JAX
would narrow float64. Only the CPU kernels can take it: the reference builds its graph from the values.
"""

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from subpixel.core.call import Call
from subpixel.core.floats import keyed_options
from subpixel.core.record import OPERATORS, Operand, Operator, Role, Step
from subpixel.rules.hessian import Host, Slots

OPERAND = Operand("numbers", Role.CONSTANT, shared=True)


@dataclasses.dataclass(frozen=True)
class Placeholder:
    """Stands for one of the operand's floats. It has no arithmetic, so no rule can use a wrong value."""

    index: int
    shapes: Any = None  # of the input and the result, if the float decides the latter
    example: float = dataclasses.field(default=0.0, compare=False)  # one value that gives those shapes


def separated(call: Call) -> Call:
    """The same call with its floats in an operand, if it has any."""
    operator, values = call.operator, list[float]()

    def held(name: str, value: Any) -> Any:
        if not isinstance(value, float):
            return tuple([held(name, item) for item in value]) if isinstance(value, tuple) else value
        if not math.isfinite(value):  # There are only three such values, and a rule may ask for them.
            return value
        values.append(value)
        if name not in operator.sizing:
            return _placeholder(len(values) - 1)
        shapes = [None if array is None else _shape_for_backends(call, array) for array in call.arrays]
        return Placeholder(len(values) - 1, (shapes[0], operator.shape(call.options, *shapes)), value)

    options = operator.options(*map(held, call.options._fields, call.options))
    if not values:
        return call
    words = np.array(values, np.float64).view(np.uint32)
    return call._replace(operator=_with_operand(operator), arrays=(*call.arrays, words), options=options)


def restored(operator: Operator, fields: Sequence[Any], words: bytes) -> Any:
    """The options, from their fields as JSON gives them back: a placeholder is ``{"index": ...}``."""
    values = np.frombuffer(words, np.float64).tolist()

    def value(field: Any) -> Any:
        if isinstance(field, list):
            return tuple(map(value, field))
        return values[field["index"]] if isinstance(field, dict) else field

    return keyed_options(operator.options(*map(value, fields)))


_placeholder = functools.cache(Placeholder)


def _shape_for_backends(call: Call, image: Any) -> tuple[int, ...]:
    shape = (1, *image.shape) if call.unbatched else image.shape
    return (shape[0], shape[-1], *shape[1:-1]) if call.nhwc else shape


@functools.cache
def _with_operand(operator: Operator) -> Operator:
    def shape(options: Any, *shapes: Any) -> tuple[int, ...]:
        sizing = [name for name in operator.sizing if name in options._fields]
        examples = {name: tuple(held.example for held in getattr(options, name)) for name in sizing}
        return operator.shape(options._replace(**examples), *shapes[:-1])

    operands = (*operator.operands, OPERAND)
    return dataclasses.replace(operator, backends=("cpu",), operands=operands, rule=_Rule, shape=shape)


class _Rule:
    """The operator's own rule, which does not see the operand. Every step that it runs gets it."""

    def __init__(self, host: Host, step: Step) -> None:
        self._host, self._step = host, step

    def vjp(self, point: Slots, cotangents: Slots, wanted: Sequence[bool]) -> list[Any]:
        return [*self._own(point[-1]).vjp(point[:-1], cotangents[:-1], wanted[:-1]), None]

    def jvp(self, point: Slots, tangents: Slots) -> list[Any]:
        return [*self._own(point[-1]).jvp(point[:-1], tangents[:-1]), None]

    def _own(self, words: Any) -> Any:
        host, outer = self._host, self._step

        def run(step: Step, point: Slots) -> list[Any]:
            step = step._replace(operator=outer.operator, wanted=(*step.wanted, False))
            return host.run(step, (*point, words))[:-1]

        operator = OPERATORS[outer.operator.name]
        return operator.rule(
            host._replace(run=run), outer._replace(operator=operator, wanted=outer.wanted[:-1])
        )
