"""The tables of ``pictures``, built in native code: a data loader has a new size in every call."""

from typing import Any

from subpixel.cpu.kernels.bridge import kernel
from subpixel.cpu.kernels.copy import clear
from subpixel.ops.resize.cpu.records import Line
from subpixel.ops.resize.cpu.weights import advanced, weigh


@kernel
def _fill(line: Any, band: Any, t: Any) -> None:
    floor, part, weights = band.floor, band.part, t.weights + 3
    if t.is_elastic:
        n, m, numbers = line.n, line.m, t.weights
        numbers[0], numbers[2] = line.numbers[0], line.numbers[2]
        numbers[1] = 1 / (n / m) if band.antialias and n > m else 1.0
        floor, part = divmod(n - m, 2 * m)
        line = Line(
            n, m, n // m, n % m * 2, 2 * m, line.filter, line.width, line.exclude_outside, numbers, line.picks
        )
    clear(band.weights, line.m * band.taps * (line.width > 0))
    for output in range(line.m * (line.width > 0)):
        first, divisor = weigh(line, weights, output, floor, part, 0, line.width)
        factor = 1 / divisor if divisor != 0 else 1.0
        band.firsts[output] = start = min(max(first, 0), line.n - band.taps)
        row = band.weights + (output * band.taps - start)
        for tap in range(line.width):
            row[min(max(first + tap, 0), line.n - 1)] += weights[tap] * factor
        floor, part = advanced(line, floor, part)


@kernel
def tabulate(down: Any, rows: Any, across: Any, columns: Any, t: Any, task: int) -> None:
    """A line of width 0 has its band already."""
    _fill(down, rows, t)
    _fill(across, columns, t)

    clear(t.ranks, down.n + 1)
    for output in range(down.m):
        for tap in range(rows.taps):
            t.ranks[rows.firsts[output] + tap] |= rows.weights[output * rows.taps + tap] != 0
    count = 0
    for row in range(down.n + 1):
        t.needed[count] = row
        t.ranks[row], count = count, count + t.ranks[row]

    taps, pixel = t.taps, 0  # as many vectors share a run of pixels, taking them in turn
    clear(t.across, t.pixels * t.steps * taps)
    for run in range(t.pixels // t.slots // taps):
        for slot in range(t.slots):
            for vector in range(run * taps, (run + 1) * taps):
                t.starts[vector * t.slots + slot] = columns.firsts[min(pixel, across.m - 1)] * t.channels
                place, left = t.across + (vector * t.steps * t.slots + slot) * taps, taps
                for tap in range(columns.taps * (pixel < across.m)):
                    place[taps - left] = columns.weights[pixel * columns.taps + tap]
                    place, left = (place, left - 1) if left > 1 else (place + t.slots * taps, taps)
                pixel += 1
