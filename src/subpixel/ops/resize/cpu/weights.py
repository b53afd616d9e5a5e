"""An output's weights, computed in native code. They are those of ``tables`` and ``areas``."""

import math

import numpy as np

from subpixel.cpu.kernels.bridge import kernel, row_of
from subpixel.cpu.records import Doubles
from subpixel.ops.resize import filters
from subpixel.ops.resize.areas import NOISE, SLIVER, TRACE
from subpixel.ops.resize.cpu.records import AxisFilter, Filter, FilterNumbers
from subpixel.ops.resize.tables import ROUNDING

_linear, _cubic, _lanczos = kernel(filters.linear), kernel(filters.cubic), kernel(filters.lanczos)
_hamming, _mks2013, _mks2021 = kernel(filters.hamming), kernel(filters.mks2013), kernel(filters.mks2021)


@kernel
def _filter(axis: AxisFilter, t: float) -> float:
    if abs(t - int(t + 0.5)) < ROUNDING:
        t = float(int(t + 0.5))
    a = row_of(FilterNumbers, axis.numbers, 0).parameter
    if axis.filter == Filter.LINEAR:
        return _linear(t, a, math)
    if axis.filter == Filter.CUBIC:
        return _cubic(t, a, math)
    if axis.filter == Filter.LANCZOS:
        return _lanczos(t, a, math)
    if axis.filter == Filter.HAMMING:
        return _hamming(t, a, math)
    return _mks2013(t, a, math) if axis.filter == Filter.MKS2013 else _mks2021(t, a, math)


@kernel
def _unless_sliver(share: float) -> float:
    return share if share > SLIVER else TRACE * (share > NOISE)


@kernel
def _box(axis: AxisFilter, output: int, floor: int, part: int) -> tuple[int, int, float, float, float]:
    """Return an area's first and last pixel, their weights, and the divisor. Those between weigh 1."""
    number, head, tail = row_of(FilterNumbers, axis.numbers, 0).parameter, 1.0, 1.0
    if axis.filter == Filter.TOUCHED:
        first, last = output * axis.n // axis.m, ((output + 1) * axis.n - 1) // axis.m
    elif axis.filter == Filter.COVERED:
        carry = part + axis.part > axis.denominator
        first, last = floor, floor + axis.whole + carry - (part + axis.part == 0)
        head, rest = (axis.denominator - part) / axis.denominator, part + axis.part - carry * axis.denominator
        tail = rest / axis.denominator if rest and last < axis.n else 1.0
        last = min(last, axis.n - 1)
    elif axis.filter == Filter.CENTRES:
        centre, side = (output + 0.5) * number, max(number, 1.0)
        lowest = min(max(math.floor(centre - side / 2 + 0.5), 0), axis.n)
        first, last = lowest, min(math.floor(centre + side / 2 + 0.5), axis.n) - 1
        first += (first - centre + 0.5) * (1 / side) <= -0.5
        last -= (last - centre + 0.5) * (1 / side) > 0.5
        if last < first:
            first = last = lowest
    elif axis.filter == Filter.TWO_PIXELS:
        first = min(int(output * (1 / number)), axis.n - 1)
        beyond = float(np.float32(output + 1 - (first + 1) * number))
        tail = beyond - math.floor(beyond) if beyond > 0 and first < axis.n - 1 else 0.0
        return first, first + 1, 1 - tail, tail, 1.0
    else:
        step = 1 / number
        start = output * step
        first, last = int(start), min(int(start + step), axis.n - 1)
        head, tail = min(start + step, first + 1) - start, min(start + step, last + 1) - last
        return first, last, _unless_sliver(head), _unless_sliver(tail), min(step, axis.n - start)
    return first, last, head, tail, head + tail + (last - first - 1) if last > first else head


@kernel
def is_plain_linear(axis: AxisFilter) -> bool:
    """Say whether an output inside the input blends just two pixels, by ``1 − fraction`` and ``fraction``."""
    return axis.filter == Filter.LINEAR and row_of(FilterNumbers, axis.numbers, 0).shrink == 1


@kernel
def weigh(
    axis: AxisFilter, weights: Doubles, output: int, floor: int, part: int, begin: int, count: int
) -> tuple[int, float]:
    """Write the weights of ``count`` taps from ``begin`` on.

    Returns the pixel of tap 0, which may lie outside, and these taps' share of the divisor of all weights.
    """
    if axis.filter == Filter.NEAREST:
        weights[0] = 1
        return axis.picks[output], 1.0
    if axis.filter < Filter.LINEAR:
        first, last, head, tail, divisor = _box(axis, output, floor, part)
        for tap in range(count):
            pixel = first + begin + tap
            weights[tap] = head if pixel == first else 1.0 if pixel < last else tail if pixel == last else 0.0
        return first, divisor if begin == 0 else 0.0
    fraction, before = part / axis.denominator, axis.width // 2 - 1
    numbers = row_of(FilterNumbers, axis.numbers, 0)
    is_between = 0 <= floor < axis.n - 1 and ROUNDING <= fraction <= 1 - ROUNDING
    if count == 2 and is_between and is_plain_linear(axis):
        weights[0], weights[1] = 1 - fraction, fraction
        return floor, 1.0
    # A whole pixel beyond the border, a filter that interpolates would have no weight left inside.
    is_beyond = floor >= axis.n and numbers.shrink == 1 and axis.filter < Filter.MKS2013
    first, total = floor - before, 0.0
    for tap in range(begin, begin + count):
        weight = 0.0
        if 0 <= first + tap < axis.n or is_beyond or not axis.exclude_outside:
            weight = _filter(axis, abs(tap - before - fraction) * numbers.shrink)
        weights[tap - begin] = weight
        total += weight
    return first, total


@kernel
def advanced(axis: AxisFilter, floor: int, part: int) -> tuple[int, int]:
    """Return the floor and the part of the next output's position."""
    carry = part + axis.part >= axis.denominator
    return floor + axis.whole + carry, part + axis.part - carry * axis.denominator
