"""A checked call of an operator."""

from typing import Any, NamedTuple

from subpixel.core.record import Array, Operator


class Call(NamedTuple):
    """The arrays are as the user gave them. Backends take images as (N, C, ...)."""

    framework: Any  # the adapter that owns the arrays
    operator: Operator
    arrays: tuple[Array | None, ...]  # one for each operand
    options: Any
    nhwc: bool = False  # whether images have their channels last,
    unbatched: bool = False  # and whether they lack the batch axis
    elastic: bool = (
        False  # whether the options would be the same for other lengths of the axes that they name
    )

    def operands(self) -> tuple[Array | None, ...]:
        if not (self.nhwc or self.unbatched):
            return self.arrays
        return tuple(
            [
                self.from_user(array) if operand.image and array is not None else array
                for operand, array in zip(self.operator.operands, self.arrays)  # noqa: B905
            ]
        )

    def from_user(self, image: Array) -> Array:
        """View an image of the user's as the backends take it."""
        image = image[None] if self.unbatched else image
        last = image.ndim - 1
        return self.framework.permute(image, (0, last, *range(1, last))) if self.nhwc else image

    def to_user(self, image: Array) -> Array:
        """The inverse of :meth:`from_user`."""
        image = self.framework.permute(image, (0, *range(2, image.ndim), 1)) if self.nhwc else image
        return image.squeeze(0) if self.unbatched else image
