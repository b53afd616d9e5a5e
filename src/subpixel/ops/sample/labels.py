"""The label mode's vote, written once for arrays, ONNX graphs and the CPU's vectors.

Weights are 32-bit integers that add up to exactly ``ONE``. So a total does not depend on the order of its
terms or on what a compiler fuses, and every backend finds the same winner for the same fractions.
"""

from collections.abc import Callable, Sequence

from subpixel.core.record import Array

ONE = 1 << 30
# Totals that are closer than this tie. Rounding down three fractions and six products can part two totals
# that are equal in exact arithmetic by 18 at most.
TIE = 32
_DIGIT = 1 << 15


def vote(
    labels: Sequence[Array],
    fractions: Sequence[Array],
    where: Callable[[Array, Array, Array], Array],
    equal: Callable[[Array, Array], Array],
) -> Array:
    """Return the label with the greatest total weight: at a tie the nearest pixel's, or else the smallest.

    ``labels`` has those of the corners, last axis fastest. Each axis's fraction is in units of 1 / ``ONE``.
    """
    totals = [ONE - fractions[0], fractions[0]]
    for fraction in fractions[1:]:
        shares = [(weight, _share(weight, fraction)) for weight in totals]
        totals = [part for weight, upper in shares for part in (weight - upper, upper)]
    for corner, label in enumerate(labels):  # the first corner that has a label gets all of its weight
        for later in range(corner + 1, len(labels)):
            totals[corner] = totals[corner] + where(equal(label, labels[later]), totals[later], 0)

    best, winner = totals[0], labels[0]
    for total, label in zip(totals[1:], labels[1:], strict=True):
        is_better = total > best
        best, winner = where(is_better, total, best), where(is_better, label, winner)
    nearest = labels
    for fraction in reversed(fractions):
        is_upper = fraction >= ONE // 2
        nearest = [where(is_upper, high, low) for low, high in zip(nearest[::2], nearest[1::2], strict=True)]
    least, keeps = best - TIE, None
    for total, label in zip(totals, labels, strict=True):
        is_tied = total > least
        winner = where(is_tied & (label < winner), label, winner)
        is_nearest = is_tied & equal(label, nearest[0])
        keeps = is_nearest if keeps is None else keeps | is_nearest
    return where(keeps, nearest[0], winner)


def _share(weight: Array, fraction: Array) -> Array:
    """Return ``weight * fraction // ONE``, without a step that overflows 32 bits."""
    high, upper = weight // _DIGIT, fraction // _DIGIT
    low, lower = weight - high * _DIGIT, fraction - upper * _DIGIT
    return high * upper + (high * lower + low * upper + low * lower // _DIGIT) // _DIGIT
