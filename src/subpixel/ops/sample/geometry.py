"""Positions as arrays, for the reference and for derivatives that the kernels do not fuse."""

from collections.abc import Sequence
from typing import NamedTuple

from array_api_compat import array_namespace

from subpixel.core.record import Array
from subpixel.core.taps import Sampler
from subpixel.reference.arrays import as_float, count, move_axis
from subpixel.reference.loops import loops_for


class Place(NamedTuple):
    """The positions on one axis, as (items or 1, positions, 1). Each is ``p + start``."""

    p: Array
    start: Array | None  # an integer that is kept apart because float32 would round the sum


def components(positions: Array, options: Sampler) -> Array:
    """View points, a grid or a flow as (N, rank, ...)."""
    return positions if options.verb == "warp" else move_axis(positions, -1, 1)


def indices(size: Sequence[int], origin: Array, like: Array) -> list[Array]:
    """Return the index on each axis of the result, from the origin on. They broadcast with each other."""
    rank = len(size)
    origin = origin if len(origin) else (0.0,) * rank
    return [as_float(count(size[axis], like, rank - 1 - axis), like) + origin[axis] for axis in range(rank)]


def applied(matrix: Array, index: Sequence[Array]) -> Array:
    """Multiply each matrix by [*index, 1], adding in SciPy's order. The result is (N, rows, ...)."""
    xp = array_namespace(matrix)
    entries = xp.reshape(matrix, (*matrix.shape, *[1] * len(index)))
    total = entries[:, :, -1]
    for axis, whole in enumerate(index):
        total = total + whole * entries[:, :, axis]
    return total


def snapped(p: Array, slack: float) -> Array:
    """Move each position that is within ``slack`` of a whole number onto that number."""
    xp = array_namespace(p)
    miss = xp.round(p) - p
    return p + loops_for(p).constant(xp.where(xp.abs(miss) <= slack, miss, 0.0))


def repeated(array: Array, items: int) -> Array:
    """Repeat each item as often as it is shared. A single one is left to broadcast."""
    xp, own = array_namespace(array), array.shape[0]
    if own in (1, items):
        return array
    wide = xp.broadcast_to(array[:, None], (own, items // own, *array.shape[1:]))
    return xp.reshape(wide, (items, *array.shape[1:]))
