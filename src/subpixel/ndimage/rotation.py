"""The geometry of ``rotate``. Its rounding is SciPy's, for at 30° and 45° many positions are ties."""

import math
from collections.abc import Sequence

import numpy as np

from subpixel.frameworks import adapters
from subpixel.ndimage.arrays import Number
from subpixel.ops import arguments as check


def _terms() -> list[tuple[float, float]]:
    """List the Taylor coefficients of the cosine and the sine, from the highest power down to the second."""
    factorials = [(-1) ** half * math.factorial(2 * half) for half in range(10)]
    return [(1 / factorials[half], 1 / (factorials[half] * (2 * half + 1))) for half in range(9, 0, -1)]


_TERMS = _terms()


def plane(axes: object, rank: int) -> list[int]:
    if rank < 2:
        raise ValueError(f"input must have at least 2 axes, got {rank}")
    given = [check.real("axes", axis) for axis in axes] if check.is_sequence(axes) else []
    found = sorted([int(axis) % rank for axis in given if axis == int(axis) and -rank <= axis < rank])
    if len(given) != 2 or len(found) != 2 or found[0] == found[1]:
        raise ValueError(f"axes must be two different ones of the {rank} axes of input, got {axes!r}")
    return found


def bounds(angle: float, size: Sequence[int]) -> list[int]:
    """Return the size of the box around a turned image."""
    cos, sin = (abs(side) for side in _cos_sin(angle, angle))
    return [int(cos * size[0] + sin * size[1] + 0.5), int(sin * size[0] + cos * size[1] + 0.5)]


def matrix(angle: Number, size: Sequence[int], turned: Sequence[int], fixed: Number) -> list[list[Number]]:
    """Return the matrix that takes the centre of ``turned`` to that of ``size``.

    ``fixed`` is the angle without its gradient.
    """
    cos, sin = _cos_sin(angle, fixed)
    rows, centre = [[cos, sin], [-sin, cos]], [(n - 1) / 2 for n in turned]
    if isinstance(angle, float) and adapters.is_concrete():
        moved = np.matmul(rows, centre).tolist()  # it may fuse its products
    else:
        moved = [row[0] * centre[0] + row[1] * centre[1] for row in rows]
    return [[*rows[i], (size[i] - 1) / 2 - moved[i]] for i in (0, 1)]


def _cos_sin(angle: Number, fixed: Number) -> tuple[Number, Number]:
    """Take the cosine and sine of degrees, exactly at right angles. ``fixed`` is the detached angle."""
    sign = 1.0 - 2.0 * (fixed < 0)
    quarters = (fixed * sign // 45 + 1) // 2
    rest = (angle * sign - 90 * quarters) * math.radians(1)
    square, cos, sin = rest * rest, 0.0, 0.0
    # `torch.compile` would take the numbers of a table, or π, for variables.
    for even, odd in _TERMS if adapters.is_concrete() else _terms():
        cos, sin = even + square * cos, odd + square * sin
    cos, sin = 1 + square * cos, rest + rest * (square * sin)
    right, up, left, down = [1.0 * (quarters % 4 == k) for k in range(4)]
    return cos * (right - left) - sin * (up - down), (sin * (right - left) + cos * (up - down)) * sign
