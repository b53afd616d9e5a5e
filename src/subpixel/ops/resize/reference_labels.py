"""``mode="label"``: total the weight of each tap's label, and keep the best.

A total may need more bits than any integer has, and JAX has only 32 by default. So it is a list of digits.
"""

from typing import NamedTuple

import numpy as np
from array_api_compat import array_namespace, device

from subpixel.ops.resize.ballots import axis_ballots, digits, total_weight
from subpixel.ops.resize.options import Resize
from subpixel.reference.arrays import Array, take

_BITS = 14  # of a digit: int32 holds the sum of the five products with the digits of one axis's weight


class Taps(NamedTuple):
    """Holds the table of one axis. Tap 0 is the nearest pixel."""

    axis: int
    pixels: Array  # (taps, m)
    weights: Array  # (digits, taps, m)


def constants(shape: tuple[int, ...], options: Resize) -> list[Taps]:
    ballots = axis_ballots(shape, options)
    bits, found = total_weight(ballots).bit_length(), []
    for ballot in ballots:
        pixels, weights = ballot.nearest_first()
        weights = digits(weights, 1 if bits < 32 else -(-bits // _BITS), _BITS)
        found.append(Taps(ballot.axis, pixels, weights.astype(np.int32)))
    return found


def elected(input: Array, tables: list[Taps]) -> Array:
    xp = array_namespace(input)
    if not tables:
        return xp.astype(input, input.dtype, copy=True)
    # PyTorch cannot order unsigned integers. With the sign bit flipped, signed ones have the same order.
    is_unsigned = "uint" in str(input.dtype)
    signed = getattr(xp, f"int{8 * input.dtype.itemsize}")
    flip = xp.iinfo(signed).min if is_unsigned else 0
    labels, weights = (xp.astype(input, signed) ^ flip)[None], list[Array]()
    for table in tables:  # the first axis lists the taps
        pixels, factors = (xp.asarray(array, device=device(input)) for array in table[1:])
        shape = (1, *[-1 if axis == table.axis else 1 for axis in range(input.ndim)])
        taps, places = range(pixels.shape[0]), range(factors.shape[0])
        labels = xp.concat([take(labels, pixels[tap], 1 + table.axis) for tap in taps])
        parts = [_product(weights, [xp.reshape(factors[i, tap], shape) for i in places]) for tap in taps]
        weights = [xp.concat(digit) for digit in zip(*parts, strict=True)]

    def total(label: Array) -> list[Array]:
        is_same = xp.astype(labels == label, xp.int32)
        return _carried([xp.sum(is_same * digit, axis=0, dtype=xp.int32) for digit in weights])

    nearest = winner = labels[0]
    best = total(nearest)
    for tap in range(1, labels.shape[0]):
        label, own = labels[tap], total(labels[tap])
        wins = (label < winner) & (winner != nearest)  # if the totals are equal
        for digit, other in zip(own, best, strict=True):
            wins = (digit > other) | ((digit == other) & wins)
        winner = xp.where(wins, label, winner)
        best = [xp.where(wins, digit, other) for digit, other in zip(own, best, strict=True)]
    return xp.astype(winner ^ flip, input.dtype)


def _product(a: list[Array], b: list[Array]) -> list[Array]:
    """Multiply numbers whose product has no more digits than they have. Without digits, ``a`` is 1."""
    if not a:
        return b
    return _carried([sum(a[i] * b[place - i] for i in range(place + 1)) for place in range(len(a))])


def _carried(number: list[Array]) -> list[Array]:
    for place in range(len(number) - 1):
        number[place + 1] = number[place + 1] + (number[place] >> _BITS)
        number[place] = number[place] & (2**_BITS - 1)
    return number
