"""The derivative along the positions of bilinear samples, each of which has a weight in a mask.

A step of the positions is the same operator with a *jet* for its mask: four coefficients on a new first
axis, for the sample, its two slopes and its mixed derivative. A bilinear sample has no further
derivatives, so jets stay at four terms.
"""

from collections.abc import Callable
from typing import Any

from subpixel.core.record import Array
from subpixel.rules.hessian import Flags, Rule, Slots, put

POSITION, MASK = 2, 3  # in a point: (g, image, positions, mask, ...)


class Bilinear(Rule):
    """For positions whose two components alternate along the channels."""

    def components(self, positions: Array) -> tuple[Array, Array]:
        return positions[:, 0::2], positions[:, 1::2]

    def joined(self, u: Array, v: Array) -> Array:
        """The inverse of :meth:`components`."""
        return self.xp.reshape(self.xp.stack([u, v], axis=2), (u.shape[0], 2 * u.shape[1], *u.shape[2:]))

    def along_positions(self, point: Slots, tangents: list[Any], wanted: Flags) -> list[Slots]:
        if tangents[POSITION] is None:
            return []
        xp, is_jet = self.xp, self.operator.jet(point[1:]) is not None
        u, v = self.components(self.wide(tangents[POSITION]))
        mask, step = (None if array is None else self.wide(array) for array in (point[MASK], tangents[MASK]))
        tangents[MASK], zero = None, xp.zeros_like(u)
        if is_jet and mask is not None:
            jet = xp.stack([zero, mask[0] * u, mask[0] * v, mask[1] * v + mask[2] * u])
            jet = jet if step is None else jet + step
        else:
            slopes = (u, v) if mask is None else (mask * u, mask * v)
            jet = xp.stack([zero if step is None else step, *slopes, zero])

        term = self.gradient(put(point, MASK, jet), wanted)
        if wanted[MASK]:  # from the gradient of the new jet
            grad = term[MASK]
            first = grad[1] * u + grad[2] * v
            term[MASK] = (
                xp.stack([first, grad[3] * v, grad[3] * u, xp.zeros_like(first)]) if is_jet else first
            )
        return [term]

    def without_jet(self, function: Callable[[Slots], Array], point: Slots, jvp: Any) -> Array:
        if self.operator.jet(point[1:]) is None:
            return function(point)
        positions, jet = point[POSITION], point[MASK]
        zero = self.xp.zeros_like(self.components(positions)[0])
        u, v = self.joined(zero + 1, zero), self.joined(zero, zero + 1)

        def term(at: Array, index: int, *steps: Array) -> Array:
            if not steps:
                return function(put(put(point, POSITION, at), MASK, jet[index]))
            return jvp(lambda moved: term(moved, index, *steps[1:]), (at,), (steps[0],))[1]

        return term(positions, 0) + term(positions, 1, u) + term(positions, 2, v) + term(positions, 3, u, v)
