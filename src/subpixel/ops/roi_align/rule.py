"""The derivative along the boxes.

On each axis the samples' weights are piecewise linear in the box's two corners. A *jet* of shape
(K, rank, 3) makes the kernels use, for each axis in the array's order, a combination of those weights
and their two slopes. So a step of the boxes is one more call an axis, and a slope dotted with the
incoming gradient is a forward call and a sum.
"""

from collections.abc import Callable

from subpixel.core.record import Array
from subpixel.rules.hessian import Flags, Rule, Slots, put, total

INPUT, BOXES, JET = 1, 2, 3  # in a point


class BoxRule(Rule):
    @property
    def corners(self) -> list[tuple[int, int]]:
        """Return each axis's two columns of the boxes, which list x first."""
        rank = len(self.step.options.output_size)
        return [(rank - axis, 2 * rank - axis) for axis in range(rank)]

    def gradient(self, point: Slots, wanted: Flags) -> list[Array]:
        found, xp = super().gradient(point, wanted), self.xp
        if not (wanted[BOXES] or wanted[JET]):
            return found
        jet, image = self._jet(point), point[INPUT]
        if image.dtype.itemsize < jet.dtype.itemsize:
            image = xp.astype(image, jet.dtype)
        zero = xp.zeros_like(jet[:, 0, 0])

        def dot(axis: int, term: int) -> Array:
            unit = xp.stack([zero + (term == other) for other in range(3)], axis=1)
            slope = self.forward(put(put(point, INPUT, image), JET, self._replaced(jet, axis, unit)))
            sums = self.ops.sum(slope * self.wide(point[0]), tuple(range(1, slope.ndim)))
            # A padding box has slopes of 0, but its incoming gradient may be NaN.
            return xp.where(point[BOXES][:, 0] < 0, zero, xp.astype(sums, jet.dtype))

        axes = range(len(self.corners))
        slopes = [(dot(axis, 1), dot(axis, 2)) for axis in axes]
        if wanted[BOXES]:
            columns = [jet[:, axis, 0] * slopes[axis][side] for side in (0, 1) for axis in reversed(axes)]
            found[BOXES] = xp.stack([zero, *columns], axis=1)
        if wanted[JET]:
            terms = [term for axis in axes for term in (dot(axis, 0), *slopes[axis])]
            found[JET] = xp.reshape(xp.stack(terms, axis=1), jet.shape)
        return found

    def along_positions(self, point: Slots, tangents: list[Array], wanted: Flags) -> list[Slots]:
        """Differentiate along the boxes. Only forward mode does, for the result or the input's gradient."""
        step, jet_step, terms = tangents[BOXES], tangents[JET], []
        if step is None and jet_step is None:
            return []
        jet = self._jet(point)
        for axis, (low, high) in enumerate(self.corners):
            moved = None if jet_step is None else jet_step[:, axis]
            if step is not None:
                slopes = self.xp.stack([self.xp.zeros_like(step[:, 0]), step[:, low], step[:, high]], axis=1)
                moved = total([moved, slopes * jet[:, axis, :1]])
            terms.append(self.gradient(put(point, JET, self._replaced(jet, axis, moved)), wanted))
        return terms  # type: ignore[return-value]

    def without_jet(
        self, function: Callable[[Slots], Array], point: Slots, jvp: Callable[..., Array]
    ) -> Array:
        jet, xp = point[JET], self.xp
        if jet is None:
            return function(point)

        def along(axis: int, boxes: Array) -> Array:
            if axis == len(self.corners):
                return function(put(put(point, BOXES, boxes), JET, None))
            slopes = dict(zip(self.corners[axis], (jet[:, axis, 1], jet[:, axis, 2]), strict=True))
            zero = xp.zeros_like(jet[:, 0, 0])
            step = xp.stack([slopes.get(column, zero) for column in range(boxes.shape[1])], axis=1)
            value, slope = jvp(lambda moved: along(axis + 1, moved), (boxes,), (step,))
            factor = jet[(slice(None), axis, 0, *[None] * (value.ndim - 1))]
            return xp.astype(factor * value + slope, value.dtype)

        return along(0, point[BOXES])

    def _jet(self, point: Slots) -> Array:
        if point[JET] is not None:
            return point[JET]
        zero = self.xp.zeros_like(point[BOXES][:, : len(self.corners)])
        return self.xp.stack([zero + 1, zero, zero], axis=2)

    def _replaced(self, jet: Array, axis: int, terms: Array) -> Array:
        return self.xp.stack(
            [terms if other == axis else jet[:, other] for other in range(jet.shape[1])], axis=1
        )
