"""The table of filters. Each gives the weight of a pixel at a distance ``t`` that is not negative.

They have no branches, so that one definition serves NumPy arrays, tensors and the numbers of a compiled
kernel. ``xp`` is the module that has ``sin`` and ``cos`` for those, and ``a`` is the filter's parameter.
"""

import math
from collections.abc import Callable
from types import ModuleType
from typing import NamedTuple

from subpixel.core.record import Array


def linear(t: Array, a: float, xp: ModuleType) -> Array:
    return (1 - t) * (t < 1)


def cubic(t: Array, a: float, xp: ModuleType) -> Array:
    """Evaluate Keys' filter, whose slope at distance 1 is ``a``."""
    rest = (2 - t) * ((t > 1) & (t < 2))
    return (t - 1) * (((a + 2) * t * t - t - 1) * (t <= 1) + a * rest * rest)


def lanczos(t: Array, a: float, xp: ModuleType) -> Array:
    """Evaluate Lanczos's filter of radius ``a``. It is exactly 0 at other pixels' centres."""
    angle = math.pi * (t + (t == 0))
    return a * xp.sin(angle) * xp.sin(angle / a) / angle**2 * ((t < a) & (t % 1 != 0)) + (t == 0)


def hamming(t: Array, a: float, xp: ModuleType) -> Array:
    angle = math.pi * (t + (t == 0))
    return xp.sin(angle) / angle * (0.54 + 0.46 * xp.cos(angle)) * ((t < 1) & (t != 0)) + (t == 0)


def spline(t: Array) -> Array:
    """Evaluate the quadratic B-spline, which Magic Kernel Sharp sharpens."""
    t = abs(t)
    return (0.75 - t * t) * (t < 0.5) + (1.5 - t) ** 2 / 2 * ((t >= 0.5) & (t < 1.5))


def mks2013(t: Array, a: float, xp: ModuleType) -> Array:
    return (6 * spline(t) - spline(t - 1) - spline(t + 1)) / 4


def mks2021(t: Array, a: float, xp: ModuleType) -> Array:
    near, far = spline(t - 1) + spline(t + 1), spline(t - 2) + spline(t + 2)
    return (204 * spline(t) - 35 * near + 6 * far - spline(t - 3) - spline(t + 3)) / 144


class Filter(NamedTuple):
    weight: Callable[[Array, float, ModuleType], Array]
    radius: float  # in pixels


FILTERS = {
    "linear": Filter(linear, 1),
    "cubic": Filter(cubic, 2),
    "lanczos": Filter(lanczos, 3),
    "lanczos5": Filter(lanczos, 5),
    "hamming": Filter(hamming, 1),
    "mks2013": Filter(mks2013, 2.5),
    "mks2021": Filter(mks2021, 4.5),
}
