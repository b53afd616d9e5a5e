"""The derivative along the positions of samples that are linear on each axis, and have a weight in a mask.

A step of the positions is the same operator with a *jet* for its mask: 2^rank coefficients on a new first
axis. Term m is for the sample's derivative along those components of the position whose bits are set in m:
with two, for the sample, its two slopes and its mixed derivative. A second derivative along one component is
zero, so jets get no further terms.
"""

from collections.abc import Callable, Sequence

from subpixel.core.record import Array
from subpixel.rules.hessian import Flags, Jvp, Rule, Slots, put, total

POSITION, MASK = 2, 3  # in a point: (g, image, positions, mask, ...)


class Bilinear(Rule):
    """The rule of an operator whose positions alternate along the channels, one for each spatial axis."""

    def components(self, positions: Array) -> list[Array]:
        rank = positions.ndim - 2
        return [positions[:, axis::rank] for axis in range(rank)]

    def joined(self, parts: Sequence[Array]) -> Array:
        """Interleave the components along the channels again, undoing :meth:`components`."""
        batch, channels, *size = parts[0].shape
        return self.xp.reshape(self.xp.stack(parts, axis=2), (batch, len(parts) * channels, *size))

    def along_positions(self, point: Slots, tangents: list[Array], wanted: Flags) -> list[Slots]:
        if tangents[POSITION] is None:
            return []
        is_jet = self.operator.jet(point[1:]) is not None
        moves = {1 << axis: move for axis, move in enumerate(self.components(self.wide(tangents[POSITION])))}
        terms, zero = range(1 << len(moves)), self.xp.zeros_like(moves[1])
        mask, step = (None if array is None else self.wide(array) for array in (point[MASK], tangents[MASK]))
        tangents[MASK] = None

        def stacked(parts: Slots) -> Array:
            return self.xp.stack([zero if part is None else part for part in parts])

        if is_jet and mask is not None:
            jet = stacked([total([mask[m ^ bit] * moves[bit] for bit in moves if m & bit]) for m in terms])
            jet = jet if step is None else jet + step
        else:
            slopes = moves if mask is None else {bit: mask * move for bit, move in moves.items()}
            jet = stacked([step, *map(slopes.get, terms[1:])])

        term = self.gradient(put(point, MASK, jet), wanted)
        if wanted[MASK]:  # from the gradient of the new jet
            grads = [
                total([term[MASK][m | bit] * moves[bit] for bit in moves if not m & bit])
                for m in (terms if is_jet else [0])
            ]
            term[MASK] = stacked(grads) if is_jet else grads[0]
        return [term]

    def without_jet(self, function: Callable[[Slots], Array], point: Slots, jvp: Jvp) -> Array:
        if self.operator.jet(point[1:]) is None:
            return function(point)
        positions, jet = point[POSITION], point[MASK]
        parts = self.components(positions)
        axes, zero = range(len(parts)), self.xp.zeros_like(parts[0])
        units = [self.joined([zero + int(other == axis) for other in axes]) for axis in axes]

        def term(at: Array, index: int, *steps: Array) -> Array:
            if not steps:
                return function(put(put(point, POSITION, at), MASK, jet[index]))
            return jvp(lambda moved: term(moved, index, *steps[1:]), (at,), (steps[0],))[1]

        return total(
            [term(positions, m, *[units[a] for a in axes if m >> a & 1]) for m in range(1 << len(axes))]
        )
