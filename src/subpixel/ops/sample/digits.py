"""Positions from a matrix where float64 is missing.

A number is held as float32 *digits* on a first axis, which add up to it. All but the last are multiples of
fixed units, so they add without rounding. As no step before the last rounds, it does not matter which
products and sums a compiler fuses.
"""

from collections.abc import Sequence

import numpy as np
from array_api_compat import array_namespace

from subpixel.reference.arrays import Array, as_float, as_index, count

_UNITS = 2.0**17, 1.0, 2.0**-17, 2.0**-34  # 17 bits a digit leave room for a sum of 256
_FAR = 2.0**30  # up to here, a position's pixel is a safe int32
_OFF_TIE = 2.0**-23  # float32 tells a half from what is this far from it


def parts(numbers: Sequence[float]) -> np.ndarray:
    """Return three rows. The first has the numbers, and in float32 all three add up to them."""
    rows = [np.array(numbers, np.float64)]
    with np.errstate(all="ignore"):
        for _ in range(2):
            rest = rows[-1] - rows[-1].astype(np.float32)
            rows.append(np.where(np.isfinite(rest), rest, 0.0))
    return np.stack(rows)


def applied(matrix: Array, origin: Array, size: Sequence[int]) -> Array:
    """Return the digits of ``geometry.applied``. The matrix and the origin have their parts on axis 0."""
    xp, rank = array_namespace(matrix), len(size)
    entries = xp.reshape(matrix, (*matrix.shape, *[1] * rank))
    found = _product(entries[:, :, :, -1], xp.ones_like(entries[:1, :, :, -1]))
    for axis in range(origin.shape[1]):
        found = found + _product(entries[:, :, :, axis], origin[(slice(None), axis, *[None] * (2 + rank))])
    for axis, length in enumerate(size):
        index = count(length, matrix, rank - 1 - axis)[(None,) * (3 + axis)]
        index = index if length <= 2**24 else xp.concat([index - index % 4096, index % 4096])
        found = found + _product(entries[:, :, :, axis], as_float(index, matrix))
    return found


def total(digits: Array, less: Array | float = 0.0) -> Array:
    """Round digits to one float. What cancels does so first."""
    return sum([digits[place] for place in range(1, digits.shape[0])], digits[0] - less)


def located(sums: Array, rough: Array, slack: float) -> tuple[Array, Array, Array]:
    """Return each position's pixel, its fraction, and whether it is near enough to have those.

    ``sums`` are from :func:`applied`, and ``rough`` has the positions in float32. A position within ``slack``
    of a pixel is on it, and one that float64 would round to a half is that half.
    """
    xp, rank = array_namespace(rough), rough.shape[1]
    base = xp.round(2 * rough) / 2
    if sums.shape[2] == rank:
        rest = total(sums, base)
    else:
        depth = sums[:, :, rank:]
        rest = total(sums[:, :, :rank] - _product(depth, base[None])) / total(depth)
    is_near = (xp.abs(base) < _FAR) & (xp.abs(rest) < _FAR)
    base, rest = xp.where(is_near, base, 0.0), xp.where(is_near, rest, 0.0)
    more = xp.round(2 * rest) / 2  # from 2²² on, the rough position may be pixels away
    halves, rest = base - xp.floor(base) + more, rest - more
    half = halves - xp.floor(halves)
    beside = xp.where(rest < 0, -_OFF_TIE, xp.full_like(rest, _OFF_TIE))
    beside = xp.where(xp.abs(rest) <= xp.abs(_leading(base, 1)) * 2.0**-53, 0.0, beside)
    tolerance = xp.where(half > 0, _OFF_TIE, xp.full_like(rest, slack))
    rest = xp.where(xp.abs(rest) <= tolerance, 2 * half * beside, rest)
    return as_index(xp.floor(base)) + as_index(xp.floor(halves)), half + rest, is_near


def _product(first: Array, second: Array) -> Array:
    """Return the digits of the product of two sums, whose terms are on axis 0."""
    xp, found = array_namespace(first), []
    terms = _halved(first)[:, None] * _halved(second)[None]
    for unit in _UNITS:
        whole = xp.round(terms * (1 / unit)) * unit
        found.append(xp.sum(whole, axis=(0, 1)))
        terms = terms - whole
    return xp.stack([*found, xp.sum(terms, axis=(0, 1))])


def _halved(terms: Array) -> Array:
    """Split each term into two of 12 bits, whose products float32 holds."""
    heads = _leading(terms, 12)
    return array_namespace(terms).concat([heads, terms - heads])


def _leading(array: Array, bits: int) -> Array:
    xp = array_namespace(array)
    return (array.view(xp.int32) & -(1 << 24 - bits)).view(xp.float32)
