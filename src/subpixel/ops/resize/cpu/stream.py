"""Resample a long axis in float64, computing the weights on the way. A wide filter is taken in pieces."""

import math
from typing import Any

from subpixel.cpu.kernels.bridge import kernel
from subpixel.cpu.kernels.copy import clear
from subpixel.cpu.kernels.move import move
from subpixel.ops.resize.cpu.weights import advanced, is_between_two, weigh


@kernel
def _inside(n: int, weights: Any, first: int, count: int) -> tuple[int, int, Any]:
    """The pixels from and to which these taps have weight, and their weights. The edges take all beyond."""
    low, high = 0, count - 1
    if first < 0 or first + count > n:
        low = min(max(-first, 0), high)
        high = min(max(n - 1 - first, low), high)
        for tap in range(low):
            weights[low] += weights[tap]
        for tap in range(high + 1, count):
            weights[high] += weights[tap]
        first = min(max(first + low, 0), n - 1) - low
    while low <= high and weights[high] == 0:
        high -= 1
    while low <= high and weights[low] == 0:
        low += 1
    return first + low, first + high + 1, weights + low


@kernel
def _task(s: Any, task: int) -> tuple[Any, int, int, int]:
    """One band of one group of lines: the band, the outer index, the first line and how many."""
    groups = (s.lines + s.group - 1) // s.group
    start = task // s.band_count % groups * s.group
    band = s.bands + 6 * (task % s.band_count)
    return band, task // s.band_count // groups, start, min(s.group, s.lines - start)


@kernel
def gather(line: Any, s: Any, task: int) -> None:
    """An output whose pixels are all equal gets their value."""
    band, outer, start, lines = _task(s, task)
    low, high, floor, part = 0, 0, band[4], band[5]  # `near` holds the pixels from low to high
    for output in range(band[0], band[1]):
        far, begin, divisor, is_first = s.far + (output - band[0]), 0, 0.0, True
        fraction = part / line.denominator
        if low <= floor < high - 1 and is_between_two(line, floor, fraction):
            for at in range(lines):
                pixels = s.near + (at * s.span + floor - low)
                left, right = pixels[0], pixels[1]
                far[at * s.piece] = left if left == right else (1 - fraction) * left + fraction * right
            floor, part = advanced(line, floor, part)
            continue
        while begin < line.width:
            count = min(s.piece, line.width - begin)
            first, share = weigh(line, s.weights, output, floor, part, begin, count)
            first, end, weights = _inside(line.n, s.weights, first + begin, count)
            begin, divisor = begin + count, divisor + share
            if first == end:
                continue
            if first < low or end > high:
                low, high = first, max(min(first + s.span, band[3]), end)
                move(s.inputs, outer, start, lines, low, high - low, s.near, s.span, 1)
            for at in range(lines):
                pixels = s.near + (at * s.span + first - low)
                common = pixels[0] if is_first else s.common[at]
                total, is_flat = 0.0, True
                for tap in range(end - first):
                    if weights[tap] != 0:
                        total += weights[tap] * pixels[tap]
                        is_flat &= pixels[tap] == common
                far[at * s.piece] = total if is_first else far[at * s.piece] + total
                s.common[at] = common if is_flat else math.nan
            is_first = False
        factor = 1 / divisor if divisor != 0 else 1.0
        for at in range(lines):
            far[at * s.piece] = far[at * s.piece] * factor if math.isnan(s.common[at]) else s.common[at]
        floor, part = advanced(line, floor, part)
    move(s.outputs, outer, start, lines, band[0], band[1] - band[0], s.far, s.piece, 1)


@kernel
def add_weights(line: Any, s: Any, output: int) -> None:
    """The divisor of an output whose filter is wider than a piece. Each has a band of its own."""
    band, begin, divisor = s.bands + 6 * output, 0, 0.0
    while begin < line.width:
        count = min(s.piece, line.width - begin)
        divisor += weigh(line, s.weights, output, band[4], band[5], begin, count)[1]
        begin += count
    s.divisors[output] = divisor


@kernel
def scatter(line: Any, s: Any, task: int) -> None:
    band, outer, start, lines = _task(s, task)
    low, high, floor, part, is_wide = band[2], band[3], band[4], band[5], line.width > s.piece
    clear(s.near, s.span * lines)
    index = s.piece
    for output in range(band[0], band[1]):
        if index == s.piece:
            index = 0
            move(s.outputs, outer, start, lines, output, min(s.piece, band[1] - output), s.far, s.piece, 1)
        begin, stop = 0, line.width
        if is_wide:  # only the taps that reach the band
            first = weigh(line, s.weights, output, floor, part, 0, 0)[0]
            begin, stop = (
                max(low - first, 0) if low else 0,
                min(high - first, stop) if high < line.n else stop,
            )
        while begin < stop:
            count = min(s.piece, stop - begin)
            first, divisor = weigh(line, s.weights, output, floor, part, begin, count)
            first, end, weights = _inside(line.n, s.weights, first + begin, count)
            begin, divisor = begin + count, s.divisors[output] if is_wide else divisor
            factor = 1 / divisor if divisor != 0 else 1.0
            for at in range(lines):
                pixels, grad = s.near + (at * s.span - low), s.far[at * s.piece + index] * factor
                for pixel in range(max(first, low), min(end, high)):
                    if weights[pixel - first] != 0:
                        pixels[pixel] += weights[pixel - first] * grad
        index += 1
        floor, part = advanced(line, floor, part)
    move(s.inputs, outer, start, lines, low, high - low, s.near, s.span, 1)
