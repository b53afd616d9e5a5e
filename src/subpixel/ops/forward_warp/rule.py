"""The derivatives of forward warping.

A step of the flow along one axis is a sum with that axis's order one higher, and with the step in its weight.
A mean is a quotient of sums: that of the input, over that of one more channel of ones.
"""

from subpixel.core.record import Array
from subpixel.rules.hessian import Flags, Rule, Slots, put, total

INPUT, FLOW, WEIGHT = 1, 2, 3  # in a point


class ForwardWarpRule(Rule):
    def _with(self, **changes: object) -> "ForwardWarpRule":
        return ForwardWarpRule(self.ops, self.step._replace(options=self.step.options._replace(**changes)))

    def along_positions(self, point: Slots, tangents: list[Array], wanted: Flags) -> list[Slots]:
        terms: list[Slots] = []
        orders = self.step.options.orders
        for axis, order in enumerate(orders if tangents[FLOW] is not None else ()):
            step = self.wide(tangents[FLOW][:, axis : axis + 1])
            weight = step if point[WEIGHT] is None else self.wide(point[WEIGHT]) * step
            term = self._with(orders=put(orders, axis, order + 1)).gradient(
                put(point, WEIGHT, weight), wanted
            )
            terms.append(term if term[WEIGHT] is None else put(term, WEIGHT, term[WEIGHT] * step))
        return terms

    def product(self, point: Slots, tangents: Slots, wanted: Flags) -> list[Array]:
        if self.step.options.reduce == "sum" or all(tangent is None for tangent in tangents[1:]):
            return super().product(point, tangents, wanted)
        xp, summing = self.xp, self._with(reduce="sum")
        (grad, input, *rest), (step, d_input, *d_rest) = ([*map(self._widened, x)] for x in (point, tangents))
        ones = xp.ones_like(rest[0][:, :1], dtype=input.dtype)
        operands = [xp.concat([input, ones], axis=1), *rest]
        d_operands = [None if d_input is None else xp.concat([d_input, 0 * ones], axis=1), *d_rest]
        sums = summing.forward([None, *operands])
        d_sums = summing.product([None, *operands], [None, *d_operands], (True, False, False, False))[0]
        is_empty = sums[:, -1:] == 0
        divisor = xp.where(is_empty, 1.0, sums[:, -1:])

        def divided(array: Array) -> Array:
            return xp.where(is_empty, 0.0, array / divisor)

        def for_sums(share: Array, weighted: Array) -> Array:
            return xp.concat([share, -xp.sum(weighted, axis=1, keepdims=True)], axis=1)

        mean = divided(sums[:, :-1])
        d_mean = divided(d_sums[:, :-1] - mean * d_sums[:, -1:])
        found: Slots = [None] * len(point)
        if any(wanted[1:]):  # the gradient of the sums, and its tangent, go through the rule of a sum
            share = divided(grad)
            d_share = divided(total([step, -share * d_sums[:, -1:]]))
            at = [for_sums(share, share * mean), *operands]
            along = [for_sums(d_share, d_share * mean + share * d_mean), *d_operands]
            found = summing.product(at, along, put(wanted, 0, False))
        d_values = found[INPUT]
        return [d_mean if wanted[0] else None, None if d_values is None else d_values[:, :-1], *found[FLOW:]]
