"""The tables of ``mode="label"``, in which the pixels under the linear taps vote with their weights.

Weights are whole numbers, so totals are exact and every backend finds the same ties.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from subpixel.core.cache import cached
from subpixel.ops.resize.axes import ResizedAxis
from subpixel.ops.resize.options import Resize
from subpixel.ops.resize.tables import changing_axes, check_memory

MOST_AXES = 12  # that vote. Each doubles the taps of an output
_FINEST = 1 << 61  # the largest denominator of a position, which only a crop can exceed


class Ballot(NamedTuple):
    """On one axis, output o reads the pixel ``low[o]``, and if the axis ``votes`` also the one after it."""

    axis: int
    low: np.ndarray  # (m,) int64
    weights: np.ndarray  # (m, 2), of the two pixels
    nearest: np.ndarray  # (m,) int64: which of the two is the nearest pixel
    total: int  # of an output's two weights
    votes: bool
    # The outputs whose two taps both read the nearest pixel. Only weights that are floats need that: SciPy
    # repeats the edge so, and its sums round accordingly.
    repeats: np.ndarray | None = None

    @classmethod
    def of_picks(cls, axis: int, picks: np.ndarray) -> "Ballot":
        """Describe an axis on which each output has one pixel."""
        weights = np.broadcast_to(np.array([1, 0], np.int64), (len(picks), 2))
        return cls(axis, picks, weights, np.zeros_like(picks), 1, False)

    def nearest_first(self) -> tuple[np.ndarray, np.ndarray]:
        """Return the pixels and their weights as (taps, m), with the nearest pixel as tap 0."""
        taps = np.stack([self.nearest, 1 - self.nearest][: 1 + self.votes])
        return self.low + taps, np.take_along_axis(self.weights.T, taps, 0)


@cached
def axis_ballots(input_shape: tuple[int, ...], options: Resize) -> tuple[Ballot, ...]:
    """Build the tables of the axes that change, in ascending order of axis."""
    axes = changing_axes(input_shape, options)
    check_memory(input_shape, options, sum(2 * axis.m + axis.n // 8 for axis in axes))
    found = tuple(_ballot(axis, options.nearest_mode) for axis in axes)
    if (count := sum(ballot.votes for ballot in found)) > MOST_AXES:
        raise ValueError(f"mode 'label' interpolates along at most {MOST_AXES} axes, got {count}")
    return found


def total_weight(ballots: Sequence[Ballot]) -> int:
    """Return what the weights of all an output's taps add up to."""
    return math.prod(ballot.total for ballot in ballots)


def digits(weights: np.ndarray, count: int, bits: int) -> np.ndarray:
    """Split weights along a new first axis, lowest digit first. The last digit keeps all that is left."""
    shifted = [weights >> min(bits * place, 63) for place in range(count)]
    return np.stack([*[digit & (2**bits - 1) for digit in shifted[:-1]], shifted[-1]])


def _ballot(axis: ResizedAxis, nearest_mode: str) -> Ballot:
    total = min(math.lcm(axis.origin.denominator, axis.step.denominator), _FINEST)
    first, stride, end = round(axis.origin * total), round(axis.step * total), (axis.n - 1) * total
    outputs = np.arange(axis.m, dtype=np.int64)
    if max(abs(first) + abs(stride) * axis.m, end) >= 2**62:
        outputs = outputs.astype(object)  # Python's integers
    positions = np.minimum(np.maximum(first + stride * outputs, 0), end)
    if not (positions % total).any():
        return Ballot.of_picks(axis.axis, (positions // total).astype(np.int64))
    low = np.minimum(positions // total, axis.n - 2)
    high = (positions - low * total).astype(np.int64)
    common = math.gcd(total, int(np.gcd.reduce(high)))
    total, high = total // common, high // common
    # From this weight on, the high pixel is the nearest. For "round_prefer_ceil", that is half.
    thresholds = {"floor": total, "ceil": 1, "round_prefer_floor": total // 2 + 1}
    least = thresholds.get(nearest_mode, (total + 1) // 2)
    weights, nearest = np.stack([total - high, high], 1), (high >= least).astype(np.int64)
    return Ballot(axis.axis, low.astype(np.int64), weights, nearest, total, True)
