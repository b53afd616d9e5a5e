"""The whole pixels that a window reads, which are its *stops*.

All taps of a window share one fraction. So every backend takes dot products at the stops, and blends those
afterwards. Without dilation, K taps on an axis need K + 1 stops; with it, 2·K; and without centres, K.
"""

import itertools
import math
from typing import NamedTuple

import numpy as np

from subpixel.ops.correlate.record import Correlation


class AxisStops(NamedTuple):
    offsets: list[int]  # of the stops, from the pixel at or below the centre
    taps: int
    step: int  # tap i blends the stops i·step and i·step + 1


def axes(options: Correlation, blends: bool) -> list[AxisStops]:
    found = []
    for before, after, dilation in zip(
        options.radius[::2], options.radius[1::2], options.dilation, strict=True
    ):
        taps = [i * dilation for i in range(-before, after + 1)]
        if not blends:
            found.append(AxisStops(taps, len(taps), 1))
        elif dilation == 1 or len(taps) == 1:
            found.append(AxisStops([*taps, taps[-1] + 1], len(taps), 1))
        else:
            found.append(AxisStops([tap + side for tap in taps for side in (0, 1)], len(taps), 2))
    return found


def in_volume(size: tuple[int, ...]) -> tuple[int, ...]:
    """Return a signal's or an image's lengths as a volume's. The kernels know only those."""
    return (1, 1, *size)[-3:]


def offsets(window: list[AxisStops]) -> np.ndarray:
    """List (z, y, x) for each stop, in row-major order."""
    return np.array(
        [(0, 0, *stop)[-3:] for stop in itertools.product(*[x.offsets for x in window])], np.int64
    )


def blended(window: list[AxisStops]) -> tuple[np.ndarray, np.ndarray]:
    """Return each tap's first stop, and how many stops further on each of its corners is."""
    counts = [len(axis.offsets) for axis in window]
    stops = np.arange(math.prod(counts), dtype=np.int64).reshape(counts)
    firsts = stops[tuple(slice(0, axis.taps * axis.step, axis.step) for axis in window)]
    return firsts.flatten(), stops[(slice(2),) * len(window)].flatten()
