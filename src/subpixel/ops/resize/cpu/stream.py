"""Resample a long axis, computing each output's weights on the way. They are those of ``tables``."""

import math
from typing import Any

from subpixel.cpu.kernels.bridge import kernel
from subpixel.cpu.kernels.copy import clear
from subpixel.cpu.kernels.move import move
from subpixel.ops.resize.cpu.records import Filter


@kernel
def _filter(line: Any, t: float) -> float:
    if line.filter == Filter.LINEAR:
        return max(1 - t, 0.0)
    if line.filter == Filter.CUBIC:
        a, rest = line.numbers[0], max(2 - t, 0.0)
        return (t - 1) * ((a + 2) * t * t - t - 1 if t <= 1 else a * rest * rest)
    radius = line.numbers[2]
    if t >= radius or t == math.floor(t):
        return 1.0 if t == 0 else 0.0
    return radius * math.sin(math.pi * t) * math.sin(math.pi * t / radius) / (math.pi * t) ** 2


@kernel
def weigh(line: Any, weights: Any, output: int, floor: int, part: int) -> tuple[int, float]:
    """The pixel of the first weight, which may lie outside, and the factor that makes them add up to 1."""
    if line.filter == Filter.NEAREST:
        weights[0] = 1
        return line.picks[output], 1.0
    if line.filter == Filter.AREA:
        first, end = output * line.n // line.m, ((output + 1) * line.n + line.m - 1) // line.m
        for tap in range(line.width):
            weights[tap] = first + tap < end
        return first, 1 / (end - first)
    if line.filter == Filter.LINEAR and line.numbers[1] == 1 and 0 <= floor < line.n - 1:  # the commonest
        weights[1] = part / line.denominator
        weights[0] = 1 - weights[1]
        return floor, 1.0
    before = line.width // 2 - 1
    first, position, total = floor - before, before + part / line.denominator, 0.0
    for tap in range(line.width):
        weights[tap] = _filter(line, abs(tap - position) * line.numbers[1])
        total += weights[tap]
    if line.exclude_outside and (first < 0 or first + line.width > line.n):
        inner = 0.0
        for tap in range(max(-first, 0), min(line.width, line.n - first)):
            inner += weights[tap]
        for tap in range(line.width if inner != 0 else 0):
            weights[tap] *= 0 <= first + tap < line.n
        total = inner if inner != 0 else total
    return first, 1 / total if total != 0 else 1.0


@kernel
def stream(line: Any, s: Any, task: int) -> None:
    """One band of one group of lines."""
    band, groups = s.bands + 6 * (task % s.band_count), (s.lines + s.group - 1) // s.group
    outer, start = task // s.band_count // groups, task // s.band_count % groups * s.group
    lines, low, high, floor, part = min(s.group, s.lines - start), band[2], band[3], band[4], band[5]
    if s.backward:
        clear(s.near, (high - low) * lines)
    else:
        move(s.inputs, outer, start, lines, low, high - low, s.near, 1, lines)
    chunk = band[0]
    while chunk < band[1]:
        count = min(s.chunk, band[1] - chunk)
        if s.backward:
            move(s.outputs, outer, start, lines, chunk, count, s.far, 1, lines)
        else:
            clear(s.far, count * lines)
        for index in range(count):
            first, factor = weigh(line, s.weights, chunk + index, floor, part)
            far = s.far + index * lines
            for tap in range(line.width):
                pixel, weight = min(max(first + tap, 0), line.n - 1), s.weights[tap] * factor
                if weight != 0 and low <= pixel < high:
                    near = s.near + (pixel - low) * lines
                    source, target = (far, near) if s.backward else (near, far)
                    for at in range(lines):
                        target[at] += weight * source[at]
            carry = part + line.part >= line.denominator
            floor, part = floor + line.whole + carry, part + line.part - carry * line.denominator
        if not s.backward:
            move(s.outputs, outer, start, lines, chunk, count, s.far, 1, lines)
        chunk += count
    if s.backward:
        move(s.inputs, outer, start, lines, low, high - low, s.near, 1, lines)
