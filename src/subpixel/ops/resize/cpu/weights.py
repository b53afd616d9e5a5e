"""An output's weights, computed in native code. They are those of ``tables`` and ``areas``."""

import math
from typing import Any

import numpy as np

from subpixel.cpu.kernels.bridge import kernel
from subpixel.ops.resize.areas import NOISE, SLIVER, TRACE
from subpixel.ops.resize.cpu.records import Filter
from subpixel.ops.resize.tables import ROUNDING


@kernel
def _spline(t: float) -> float:
    """The quadratic B-spline at distance ``t``."""
    t = abs(t)
    return 0.75 - t * t if t < 0.5 else max(1.5 - t, 0.0) ** 2 / 2


@kernel
def _filter(line: Any, t: float) -> float:
    if abs(t - int(t + 0.5)) < ROUNDING:
        t = float(int(t + 0.5))
    if line.filter == Filter.LINEAR:
        return max(1 - t, 0.0)
    if line.filter == Filter.CUBIC:
        a, rest = line.numbers[0], max(2 - t, 0.0)
        return (t - 1) * ((a + 2) * t * t - t - 1 if t <= 1 else a * rest * rest)
    if line.filter == Filter.MKS2013:
        return (6 * _spline(t) - _spline(t - 1) - _spline(t + 1)) / 4
    if line.filter == Filter.MKS2021:
        near, far = _spline(t - 1) + _spline(t + 1), _spline(t - 2) + _spline(t + 2)
        return (204 * _spline(t) - 35 * near + 6 * far - _spline(t - 3) - _spline(t + 3)) / 144
    radius, angle = line.numbers[2], math.pi * t
    if t >= radius or t == math.floor(t):
        return 1.0 if t == 0 else 0.0
    if line.filter == Filter.HAMMING:
        return math.sin(angle) / angle * (0.54 + 0.46 * math.cos(angle))
    return radius * math.sin(angle) * math.sin(angle / radius) / angle**2


@kernel
def _unless_sliver(share: float) -> float:
    return share if share > SLIVER else TRACE * (share > NOISE)


@kernel
def _box(line: Any, output: int, floor: int, part: int) -> tuple[int, int, float, float, float]:
    """An area's first and last pixel, their weights, and the divisor. Pixels between them weigh 1."""
    number, head, tail = line.numbers[0], 1.0, 1.0
    if line.filter == Filter.TOUCHED:
        first, last = output * line.n // line.m, ((output + 1) * line.n - 1) // line.m
    elif line.filter == Filter.COVERED:
        carry = part + line.part > line.denominator
        first, last = floor, floor + line.whole + carry - (part + line.part == 0)
        head, rest = (line.denominator - part) / line.denominator, part + line.part - carry * line.denominator
        tail = rest / line.denominator if rest and last < line.n else 1.0
        last = min(last, line.n - 1)
    elif line.filter == Filter.CENTRES:
        centre, side = (output + 0.5) * number, max(number, 1.0)
        lowest = min(max(math.floor(centre - side / 2 + 0.5), 0), line.n)
        first, last = lowest, min(math.floor(centre + side / 2 + 0.5), line.n) - 1
        first += (first - centre + 0.5) * (1 / side) <= -0.5
        last -= (last - centre + 0.5) * (1 / side) > 0.5
        if last < first:
            first = last = lowest
    elif line.filter == Filter.TWO_PIXELS:
        first = min(int(output * (1 / number)), line.n - 1)
        beyond = float(np.float32(output + 1 - (first + 1) * number))
        tail = beyond - math.floor(beyond) if beyond > 0 and first < line.n - 1 else 0.0
        return first, first + 1, 1 - tail, tail, 1.0
    else:
        step = 1 / number
        start = output * step
        first, last = int(start), min(int(start + step), line.n - 1)
        head, tail = min(start + step, first + 1) - start, min(start + step, last + 1) - last
        return first, last, _unless_sliver(head), _unless_sliver(tail), min(step, line.n - start)
    return first, last, head, tail, head + tail + (last - first - 1) if last > first else head


@kernel
def is_between_two(line: Any, floor: int, fraction: float) -> bool:
    """The commonest case: the pixels at ``floor`` and after it weigh ``1 − fraction`` and ``fraction``."""
    is_plain = line.filter == Filter.LINEAR and line.numbers[1] == 1
    return is_plain and 0 <= floor < line.n - 1 and ROUNDING <= fraction <= 1 - ROUNDING


@kernel
def weigh(
    line: Any, weights: Any, output: int, floor: int, part: int, begin: int, count: int
) -> tuple[int, float]:
    """Write the weights of ``count`` taps from ``begin`` on.

    Returns the pixel of tap 0, which may lie outside, and these taps' share of the divisor of all weights.
    """
    if line.filter == Filter.NEAREST:
        weights[0] = 1
        return line.picks[output], 1.0
    if line.filter < Filter.LINEAR:
        first, last, head, tail, divisor = _box(line, output, floor, part)
        for tap in range(count):
            pixel = first + begin + tap
            weights[tap] = head if pixel == first else 1.0 if pixel < last else tail if pixel == last else 0.0
        return first, divisor if begin == 0 else 0.0
    fraction, before = part / line.denominator, line.width // 2 - 1
    if count == 2 and is_between_two(line, floor, fraction):
        weights[0], weights[1] = 1 - fraction, fraction
        return floor, 1.0
    # A whole pixel beyond the border, a filter that interpolates would have no weight left inside.
    is_beyond = floor >= line.n and line.numbers[1] == 1 and line.filter < Filter.MKS2013
    first, total = floor - before, 0.0
    for tap in range(begin, begin + count):
        weight = 0.0
        if 0 <= first + tap < line.n or is_beyond or not line.exclude_outside:
            weight = _filter(line, abs(tap - before - fraction) * line.numbers[1])
        weights[tap - begin] = weight
        total += weight
    return first, total


@kernel
def advanced(line: Any, floor: int, part: int) -> tuple[int, int]:
    """Where the next output lies."""
    carry = part + line.part >= line.denominator
    return floor + line.whole + carry, part + line.part - carry * line.denominator
