"""Floats that can stand in a cache's key.

Two kinds of float cannot: a NaN differs from every other NaN, and −0.0 equals 0.0 though a fill shows its
sign.
"""

import math
from typing import Any


class _NegativeZero(float):
    """A −0.0 that equals only itself."""

    __slots__ = ()

    def __eq__(self, other: object) -> bool:
        return type(other) is _NegativeZero

    def __ne__(self, other: object) -> bool:
        return type(other) is not _NegativeZero

    def __hash__(self) -> int:
        return 1


NEGATIVE_ZERO = _NegativeZero(-0.0)


def keyed(value: float) -> float:
    """Return ``value`` in a form that matches exactly the floats that give the same results."""
    if value:
        return value if value == value else math.nan  # Containers compare by identity first.
    return NEGATIVE_ZERO if math.copysign(1, value) < 0 else value


def keyed_options(options: Any) -> Any:
    """Return an operator's options with :func:`keyed` floats. Those in tuples are positions, so they stay."""
    for value in options:
        if type(value) is float and (value != value or (not value and math.copysign(1, value) < 0)):
            return type(options)(*[keyed(field) if type(field) is float else field for field in options])
    return options
