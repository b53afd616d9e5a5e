"""A checked call of an operator, in the one form that all backends take."""

from typing import Any, NamedTuple

from subpixel.frameworks import Array


class Call(NamedTuple):
    framework: Any  # the module of subpixel.frameworks that owns the arrays
    operator: str
    arrays: dict[str, Array | None]  # by argument name, in the backends' order
    options: Any  # from subpixel.geometry.options
    nhwc: tuple[str, ...] = ()  # the arrays, "output" among them, that the user sees as NHWC

    def run(self) -> Array:
        result = self.framework.run(self.operator, tuple(self.arrays.values()), self.options)
        return self.to_user("output", result)

    def to_user(self, name: str, array: Array) -> Array:
        """View an NCHW array in the axis order that the user chose for ``name``."""
        return self.framework.permute(array, (0, 2, 3, 1)) if name in self.nhwc else array

    def from_user(self, name: str, array: Array) -> Array:
        """The inverse of :meth:`to_user`."""
        return self.framework.permute(array, (0, 3, 1, 2)) if name in self.nhwc else array
