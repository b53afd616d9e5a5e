"""A checked call of an operator, and what it needs of the framework that owns its arrays."""

from collections.abc import Callable, Sequence
from operator import itemgetter
from typing import Any, Literal, NamedTuple, Protocol

from subpixel.core.record import Array, Operator


class Adapter(Protocol):
    """What each framework's module in ``subpixel.frameworks`` provides."""

    KIND: str  # how a message names its arrays, as in "a NumPy array"

    def accepts(self, array: object, /) -> bool: ...
    def dtype_name(self, array: Array, /) -> str: ...
    def device(self, array: Array, /) -> object: ...
    def permute(self, array: Array, axes: Sequence[int], /) -> Array: ...
    def cast(self, array: Array, dtype: str, /) -> Array: ...
    def stop_gradient(self, array: Array, /) -> Array: ...
    def ones_like(self, array: Array, /) -> Array: ...
    def integers(self, items: Array, /) -> Array: ...

    def values(self, array: Array, /) -> Array | None:
        """Return the contents as a NumPy array, or None if that would wait for a device or break a trace."""

    def label_parts(self, parts: Sequence[Array], like: Array, /) -> Array:
        """Join one (L, 4) array of boxes an image into (K, 5) rows that start with the image's index."""

    def label_runs(self, corners: Array, counts: Array, /) -> Array:
        """Put the image's index before (K, 4) boxes, of which each image has ``counts``.

        Where the counts could not be checked, boxes beyond them get index N. So do all boxes if the counts
        are negative or add up to too many.
        """

    def run(self, call: "Call", /) -> Array:
        """Choose a backend and compute the result, differentiably."""


class NumPyAdapter(Adapter, Protocol):
    NAME: Literal["numpy"]

    def gradients(self, call: "Call", grad: Array, wanted: Sequence[bool], /) -> Sequence[Array]: ...


class TorchAdapter(Adapter, Protocol):
    NAME: Literal["torch"]

    def is_special(self, array: Array, /) -> bool: ...
    def is_exporting(self) -> bool: ...


class JaxAdapter(Adapter, Protocol):
    NAME: Literal["jax"]


Framework = NumPyAdapter | TorchAdapter | JaxAdapter  # A comparison of NAME tells a type checker which.


class Call(NamedTuple):
    """An operator with its arguments. The arrays are as the user gave them."""

    framework: Framework
    operator: Operator
    arrays: tuple[Array | None, ...]  # one for each operand
    options: Any  # an instance of the operator's record of options
    nhwc: bool = False  # whether images have their channels last,
    unbatched: bool = False  # and whether they lack the batch axis
    # If the options would serve an input of other lengths: whether the result's would then stay, or follow.
    elastic: Literal["", "fixed size", "same size"] = ""
    # The checks that read values, which a repeated call cannot skip. It takes a reader, then the arrays.
    check_values: Callable[..., None] | None = None

    def operands(self, arrays: Sequence[Array | None] | None = None) -> Sequence[Array | None]:
        """Return the call's arrays, or others like them, as the backends take them: images as (N, C, ...)."""
        arrays = self.arrays if arrays is None else arrays
        if not (self.nhwc or self.unbatched):
            return arrays
        return [
            self.from_user(array) if operand.image and array is not None else array
            for operand, array in zip(self.operator.operands, arrays)  # noqa: B905
        ]

    def from_user(self, image: Array) -> Array:
        """View an image of the user's as the backends take it."""
        image = image[None] if self.unbatched else image
        last = image.ndim - 1
        return self.framework.permute(image, (0, last, *range(1, last))) if self.nhwc else image

    def to_user(self, image: Array) -> Array:
        """Undo :meth:`from_user`."""
        image = self.framework.permute(image, (0, *range(2, image.ndim), 1)) if self.nhwc else image
        return image.squeeze(0) if self.unbatched else image


def picker(indices: Sequence[int]) -> Callable[[Sequence[Any]], Sequence[Any]]:
    """Return a quick function that takes the items at these indices from a sequence."""
    if len(indices) > 1:
        return itemgetter(*indices)
    return itemgetter(slice(indices[0], indices[0] + 1) if indices else slice(0))
