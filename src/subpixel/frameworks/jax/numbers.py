"""The floats among a call's options as more operands, so that a new value needs no compilation.

The options then hold a placeholder for each float. For the CPU kernels, the first operand holds their bits
as pairs of uint32, since JAX would narrow float64. The others are for the reference: each option that is a
single float, and the arrays that its function ``constants`` makes of the options, if it has one.
"""

import dataclasses
import functools
import math
from collections.abc import Sequence
from types import ModuleType
from typing import Any, NamedTuple

import jax
import numpy as np

from subpixel.core.call import Call
from subpixel.core.floats import keyed_options
from subpixel.core.record import OPERATORS, Array, Operand, Operator, Role, Shape, Step, shapes_of
from subpixel.rules.hessian import Rule, RuleOps, Slots

OPERAND = Operand("numbers", Role.CONSTANT, shared=True)


@dataclasses.dataclass(frozen=True)
class Placeholder:
    """Stands for one of the operand's floats. It has no arithmetic, so no rule can use a wrong value."""

    index: int
    shapes: tuple[Shape, Shape] | None = None  # of the input and the result, if the float decides the latter
    example: float = dataclasses.field(default=0.0, compare=False)  # one value that gives those shapes


def separated(call: Call, for_reference: bool) -> Call:
    """Move the floats of a call's options into operands. A call without any is returned as it is."""
    operator, values = call.operator, list[float]()

    def held(name: str, value: object) -> object:
        if not isinstance(value, float):
            return tuple([held(name, item) for item in value]) if isinstance(value, tuple) else value
        if not math.isfinite(value):  # There are only three such values, and a rule may ask for them.
            return value
        values.append(value)
        if name not in operator.sizing:
            return _placeholder(len(values) - 1)
        shapes = _shapes(call)
        return Placeholder(len(values) - 1, (shapes[0], operator.shape(call.options, *shapes)), value)

    options = operator.options(*map(held, call.options._fields, call.options))
    if not values:
        return call
    words = np.array(values, np.float64).view(np.uint32)
    arrays, layout = _for_reference(call) if for_reference else ([], None)
    operator = _with_operands(operator, layout)
    return call._replace(operator=operator, arrays=(*call.arrays, words, *arrays), options=options)


class _Layout(NamedTuple):
    """How the reference's operands make up its floats and constants."""

    tree: jax.tree_util.PyTreeDef
    leaves: tuple[int | None, ...]  # None for an operand


def _for_reference(call: Call) -> tuple[list[Array], _Layout]:
    floats = {name: float(x) for name, x in call.options._asdict().items() if isinstance(x, float)}
    derive = getattr(call.operator.module("reference"), "constants", None)
    dtype = jax.dtypes.canonicalize_dtype(call.arrays[0].dtype)  # type: ignore[union-attr]
    leaves, tree = jax.tree.flatten(
        (floats, (derive(dtype, _shapes(call)[0], call.options),) if derive else ())
    )
    fixed = tuple([leaf if isinstance(leaf, int) else None for leaf in leaves])
    return [leaf for leaf in leaves if not isinstance(leaf, int)], _Layout(tree, fixed)


def restored(operator: Operator, fields: Sequence[object], words: bytes) -> NamedTuple:
    """Rebuild the options from their JSON fields, reading each ``{"index": ...}`` from ``words``."""
    values = np.frombuffer(words, np.float64).tolist()

    def value(field: object) -> object:
        if isinstance(field, list):
            return tuple(map(value, field))
        return values[field["index"]] if isinstance(field, dict) else field

    return keyed_options(operator.options(*map(value, fields)))


_placeholder = functools.cache(Placeholder)


def _shapes(call: Call) -> list[Any]:
    """Return the arrays' shapes, the first with a batch axis and its channels second."""
    first, *others = shapes_of(call.arrays)
    shape: Any = (1, *first) if call.unbatched else first  # type: ignore[misc]
    return [(shape[0], shape[-1], *shape[1:-1]) if call.nhwc else shape, *others]


def _with_examples(operator: Operator, options: NamedTuple) -> NamedTuple:
    sizing = [name for name in operator.sizing if name in options._fields]
    return options._replace(**{name: tuple(x.example for x in getattr(options, name)) for name in sizing})


@functools.cache
def _with_operands(operator: Operator, layout: _Layout | None) -> Operator:
    def shape(options: NamedTuple, *shapes: Shape | None) -> Shape:
        return operator.shape(_with_examples(operator, options), *shapes[: len(operator.operands)])

    return dataclasses.replace(
        operator,
        backends=("cpu", "reference") if layout else ("cpu",),
        operands=(*operator.operands, *[OPERAND] * (1 + (layout.leaves.count(None) if layout else 0))),
        rule=functools.partial(_Rule, layout),
        shape=shape,
    )


class _Rule:
    """The operator's own rule, which does not see the added operands. Every step that it runs gets them."""

    def __init__(self, layout: Any, ops: RuleOps, step: Step) -> None:
        self._layout, self._ops, self._step = layout, ops, step
        self._operator = OPERATORS[step.operator.name]
        self._end = 1 + len(self._operator.operands)  # of the operator's own slots
        self._nothing = [None] * (len(step.wanted) - self._end)

    def vjp(self, point: Slots, cotangents: Slots, wanted: Sequence[bool]) -> list[Array]:
        own = [items[: self._end] for items in (point, cotangents, wanted)]
        return [*self._own(point, self._step.options).vjp(*own), *self._nothing]

    def jvp(self, point: Slots, tangents: Slots) -> list[Array]:
        rule = self._own(point, self._step.options)
        return [*rule.jvp(point[: self._end], tangents[: self._end]), *self._nothing]

    def by_reference(self, point: Slots, transforms: ModuleType) -> list[Array]:
        arrays, options = iter(point[self._end + 1 :]), _with_examples(self._operator, self._step.options)
        floats, known = self._layout.tree.unflatten(
            [next(arrays) if x is None else x for x in self._layout.leaves]
        )
        held = {name: x for name, x in floats.items() if isinstance(getattr(options, name), Placeholder)}
        rule = self._own(point, options._replace(**held))
        rule.known = known
        return [*rule.by_reference(point[: self._end], transforms), *self._nothing]

    def _own(self, point: Slots, options: NamedTuple) -> Rule:
        ops, outer, end = self._ops, self._step, self._end

        def run(step: Step, at: Slots) -> list[Array]:
            step = step._replace(operator=outer.operator, wanted=(*step.wanted, *outer.wanted[end:]))
            return ops.run(step, (*at, *point[end:]))[:end]

        step = Step(self._operator, options, outer.backend, outer.wanted[:end])
        return self._operator.rule(ops._replace(run=run), step)
