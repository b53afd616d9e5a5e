"""Derivatives of any order, in both modes, from one forward and one backward kernel.

Dot an operator's result with an incoming gradient ``g`` to get a scalar ``S(g, *operands)``. The
forward pass is the gradient of S for ``g``, and the backward pass is its gradient for the operands. So
every derivative of either is a product with the Hessian of S, which is symmetric: :meth:`Rule.product`
is the forward-mode and the reverse-mode rule of both passes.

Along a slot in which S is linear, its derivative is S with the tangent in that slot. Subclasses say
what it is along positions.
"""

from collections.abc import Callable, Sequence
from types import ModuleType
from typing import Any, NamedTuple, TypeVar

from subpixel.core.record import Array, Like, Role, Step

Slots = Sequence[Array]  # lined up with a point; an entry is None if it is absent, zero or not wanted
Flags = Sequence[bool]
Jvp = Callable[..., tuple[Array, Array]]  # a framework's ``jvp``, which returns a result and its tangent
Item = TypeVar("Item")


class RuleOps(NamedTuple):
    """The operations that a derivative rule needs of a framework."""

    xp: Any  # its array API namespace
    run: Callable[[Step, Slots], list[Array]]  # differentiably, if the framework differentiates
    sum: Callable[[Array, tuple[int, ...]], Array]  # over these axes, accurately, in at least float32


class Rule:
    """The rule of an operator that is linear in each operand. Results may be wider than their slots."""

    known: tuple[object, ...] = ()  # the reference's `constants`, if the caller has them

    def __init__(self, ops: RuleOps, step: Step) -> None:
        self.ops, self.xp, self.step, self.operator = ops, ops.xp, step, step.operator
        self.biases = self.slots(Role.BIAS)

    def slots(self, *roles: Role) -> list[int]:
        return [1 + index for index in self.operator.having(*roles)]

    def linear_options(self) -> NamedTuple:
        """Return the options, without any that add a constant to the result."""
        return self.step.options

    def vjp(self, point: Slots, cotangents: Slots, wanted: Flags) -> list[Array]:
        return self.product(point, cotangents, wanted)

    def jvp(self, point: Slots, tangents: Slots) -> list[Array]:
        return self.product(point, tangents, self.step.wanted)

    def product(self, point: Slots, tangents: Slots, wanted: Flags) -> list[Array]:
        """Return the gradient of S's derivative along ``tangents``."""
        tangents = list(tangents)
        if not self.step.is_forward and sum(tangent is not None for tangent in tangents) > 1:
            # The terms may cancel, so none is rounded to 16 bits before they are added.
            point, tangents = ([self._widened(item) for item in items] for items in (point, tangents))
        terms = self.along_positions(point, tangents, wanted)
        for slot in (0, *self.slots(Role.LINEAR, Role.SOURCE)):
            if tangents[slot] is not None:
                terms.append(self.gradient(put(point, slot, tangents[slot]), put(wanted, slot, False)))
        found = (
            list(terms[0])
            if len(terms) == 1
            else [total([term[slot] for term in terms]) for slot in range(len(point))]
        )
        for slot in self.biases:
            trailing = len(point[1].shape) - 2
            if wanted[slot] and tangents[0] is not None:
                found[slot] = self.ops.sum(tangents[0], (0, *range(2, 2 + trailing)))
            if wanted[0] and tangents[slot] is not None:
                found[0] = total([found[0], self.xp.reshape(tangents[slot], (-1, *[1] * trailing))])
        return found

    def along_positions(self, point: Slots, tangents: list[Array], wanted: Flags) -> list[Slots]:
        """Return the terms for the positions' tangents. Set other tangents that they cover to None."""
        return []

    def gradient(self, point: Slots, wanted: Flags) -> list[Array]:
        """Return the gradient of S without its biases."""
        for slot in self.biases:
            point = put(point, slot, None)
        solved = tuple([want and slot - 1 in self.operator.solved for slot, want in enumerate(wanted)])
        found: list[Array] = [None] * len(point)
        if any(solved):
            found = self.ops.run(self.step._replace(wanted=solved), point)
        if wanted[0]:
            found[0] = self.forward(point)
        return found

    def forward(self, point: Slots) -> Array:
        step = Step.forward(self.operator, self.linear_options(), self.step.backend)
        return self.ops.run(step, put(point, 0, None))[0]

    def by_reference(self, point: Slots, transforms: ModuleType) -> list[Array]:
        """Compute the step with the operator's reference, and the ``jvp`` and ``vjp`` of ``transforms``."""
        reference, grad = self.operator.module("reference").forward, point[0]
        point = [self.zeros(item.shape, grad) if isinstance(item, Like) else item for item in point]
        slots = [slot for slot in range(1, len(point)) if self.step.wanted[slot]]

        def forward(*arrays: Array) -> Array:
            at = [arrays[slots.index(slot)] if slot in slots else item for slot, item in enumerate(point)]
            rest = self.step.options, *self.known
            return self.without_jet(lambda at: reference(*at[1:], *rest), at, transforms.jvp)

        if self.step.is_forward:
            return [forward(), *[None] * (len(point) - 1)]
        result, pullback = transforms.vjp(forward, *[point[slot] for slot in slots])
        grads = pullback(self.xp.astype(grad, result.dtype))
        return [grads[slots.index(slot)] if slot in slots else None for slot in range(len(point))]

    def without_jet(self, function: Callable[[Slots], Array], point: Slots, jvp: Jvp) -> Array:
        """Evaluate ``function``, which takes no jet, at a point that may hold one."""
        return function(point)

    def zeros(self, shape: Sequence[int], like: Array) -> Array:
        return self.xp.broadcast_to(self.xp.zeros_like(self.xp.sum(like[:0]), dtype=like.dtype), tuple(shape))

    def _widened(self, item: Array) -> Array:
        is_float = item is not None and not isinstance(item, Like) and "float" in str(item.dtype)
        return self.wide(item) if is_float else item

    def wide(self, array: Array) -> Array:
        """Cast a 16-bit array to float32, and return a wider one as it is."""
        return array if array.dtype.itemsize >= 4 else self.xp.astype(array, self.xp.float32)


def put(items: Sequence[Item], index: int, item: Item) -> tuple[Item, ...]:
    return *items[:index], item, *items[index + 1 :]


def total(terms: Slots) -> Array | None:
    """Return the sum of the terms that are not None."""
    present = [term for term in terms if term is not None]
    return sum(present[1:], present[0]) if present else None
