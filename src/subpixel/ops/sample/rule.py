"""The derivative along the positions.

The options hold an order of derivative for each component of a position. A step along one component is the
same operator with that order one higher, and with each sample's values scaled by the length of its step.
"""

import math
from types import ModuleType

from subpixel.core.record import Array
from subpixel.rules.hessian import Flags, Rule, Slots, put

INPUT, POSITIONS, MATRIX = 1, 2, 3  # in a point


def _geometry() -> ModuleType:
    from subpixel.ops.sample import geometry  # it needs NumPy

    return geometry


class SamplerRule(Rule):
    def _with(self, **changes: object) -> "SamplerRule":
        return SamplerRule(self.ops, self.step._replace(options=self.step.options._replace(**changes)))

    def _higher(self, axis: int) -> "SamplerRule":
        orders = self.step.options.orders
        return self._with(orders=put(orders, axis, orders[axis] + 1))

    def along_positions(self, point: Slots, tangents: list[Array], wanted: Flags) -> list[Slots]:
        terms: list[Slots] = []
        options, xp = self.step.options, self.xp
        has_gaps = options.is_filtered and options.verb != "splat" and point[INPUT] is not None
        if tangents[INPUT] is not None and has_gaps:  # the prefilter steps over the same pixels
            tangents[INPUT] = xp.where(xp.isfinite(point[INPUT]), tangents[INPUT], math.nan)
        if tangents[INPUT] is not None and (options.fill != 0 or options.has_fills):  # a fill is a constant
            gaps = [has_gaps and (fill != fill or fill in (math.inf, -math.inf)) for fill in options.fills]
            fills = tuple([math.nan if is_gap else 0.0 for is_gap in gaps])
            rule = self._with(origin=fills) if options.has_fills else self._with(fill=fills[0])
            moved = put(point, INPUT, tangents[INPUT])
            terms, tangents[INPUT] = [rule.gradient(moved, put(wanted, INPUT, False))], None
        if tangents[POSITIONS] is not None:
            steps = _geometry().components(self.wide(tangents[POSITIONS]), self.step.options)
            terms += self._along_steps(point, steps, wanted)
        if tangents[MATRIX] is not None:
            terms += self._along_matrix(point, self.wide(tangents[MATRIX]), wanted)
        return terms

    def _along_steps(self, point: Slots, steps: Array, wanted: Flags) -> list[Slots]:
        """Differentiate along ``steps``, which is (N, rank, ...): one term for each component."""
        options, terms, repeated = self.step.options, [], _geometry().repeated
        items = self.operator.result_shape(point[1:], options)[0]
        slot = INPUT if options.verb == "splat" else 0  # the one with a value for each sample
        for axis in range(len(options.orders)):
            step = repeated(steps[:, axis : axis + 1], items)
            scaled = None if point[slot] is None else repeated(self.wide(point[slot]), items) * step
            term = self._higher(axis).gradient(put(point, slot, scaled), wanted)
            if term[slot] is not None:
                term[slot] = self._shared(term[slot] * step, items if slot == 0 else point[slot].shape[0])
            terms.append(term)
        return terms  # type: ignore[return-value]

    def _along_matrix(self, point: Slots, step: Array, wanted: Flags) -> list[Slots]:
        geometry, options, xp = _geometry(), self.step.options, self.xp
        rank, index = len(options.size), geometry.indices(options.size, options.start, step)
        moves = geometry.applied(step, index)
        if step.shape[1] == rank:
            return self._along_steps(point, moves, wanted)
        sums = geometry.applied(self.wide(point[MATRIX]), index)
        depth = xp.where(sums[:, rank:] == 0, 1.0, sums[:, rank:])  # there the position is outside
        positions, deepening = sums[:, :rank] / depth, moves[:, rank:] / depth
        steps = moves[:, :rank] / depth - positions * deepening
        terms = self._along_steps(point, steps, wanted)
        if wanted[MATRIX]:  # the steps depend on the matrix too
            samples = (self._higher(axis).forward(point) for axis in range(rank))
            slopes = xp.stack([self.ops.sum(self.wide(point[0]) * x, (1,)) for x in samples], axis=1)
            slopes = self._shared(slopes, step.shape[0]) / depth
            last = xp.sum(slopes * (positions * deepening - steps), axis=1, keepdims=True)
            rows, axes = xp.concat([-slopes * deepening, last], axis=1), tuple(range(2, 2 + rank))
            columns = [self.ops.sum(rows * whole, axes) for whole in (*index, 1.0)]
            terms.append([None, None, None, xp.stack(columns, axis=2)])
        return terms

    def _shared(self, array: Array, items: int) -> Array:
        """Sum over the adjacent items that share one of ``items``."""
        if array.shape[0] == items:
            return array
        return self.ops.sum(self.xp.reshape(array, (items, array.shape[0] // items, *array.shape[1:])), (1,))
