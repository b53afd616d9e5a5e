"""The tables of ``pictures``, built in native code: a data loader has a new size in every call."""

import math

from subpixel.cpu.kernels.bridge import inlined, kernel, row_of
from subpixel.cpu.kernels.copy import address_of, clear
from subpixel.cpu.kernels.vector import I16, Pointer
from subpixel.ops.resize.cpu.records import AxisFilter, DenseAxis, FilterNumbers, PictureTables
from subpixel.ops.resize.cpu.weights import advanced, weigh


@kernel
def _fill(axis: AxisFilter, dense: DenseAxis, tables: PictureTables) -> None:
    """Compute the weights of ``dense``, unless the filter's width is 0: then the planner has done so."""
    floor, part, weights = dense.floor, dense.part, tables.weights + 2
    if tables.is_elastic:
        n, m, numbers, given = axis.n, axis.m, tables.weights, row_of(FilterNumbers, axis.numbers, 0)
        numbers[0] = given.parameter
        numbers[1] = 1 / (n / m) if dense.antialias and n > m else 1.0
        floor, part = divmod(n - m, 2 * m)
        axis = AxisFilter(
            n, m, n // m, n % m * 2, 2 * m, axis.filter, axis.width, axis.exclude_outside, numbers, axis.picks
        )
    clear(dense.weights, axis.m * dense.taps * (axis.width > 0))
    for output in range(axis.m * (axis.width > 0)):
        first, divisor = weigh(axis, weights, output, floor, part, 0, axis.width)
        factor = 1 / divisor if divisor != 0 else 1.0
        dense.firsts[output] = start = min(max(first, 0), axis.n - dense.taps)
        row = dense.weights + (output * dense.taps - start)
        for tap in range(axis.width):
            row[min(max(first + tap, 0), axis.n - 1)] += weights[tap] * factor
        floor, part = advanced(axis, floor, part)


@inlined
def _as_integers(reals: Pointer) -> Pointer:
    return reals.of(I16)


@kernel
def _binary_places(dense: DenseAxis, outputs: int) -> int:
    """Return the most with which the weights fit 16 bits, and their sums of bytes 32."""
    largest, places = 0.0, 21
    for at in range(outputs * dense.taps):
        largest = max(largest, abs(dense.weights[at]))
    while largest * (1 << places) > 2**15 - 2 and places > 1:
        places -= 1
    return places


@kernel
def tabulate(
    down: AxisFilter, rows: DenseAxis, across: AxisFilter, columns: DenseAxis, tables: PictureTables, _: int
) -> None:
    """Compute both axes' weights, list the rows that have any, and lay out the columns' in slots."""
    _fill(down, rows, tables)
    _fill(across, columns, tables)

    clear(tables.ranks, down.n + 1)
    for output in range(down.m):
        for tap in range(rows.taps):
            tables.ranks[rows.firsts[output] + tap] |= rows.weights[output * rows.taps + tap] != 0
    count = 0
    for row in range(down.n + 1):
        tables.needed[count] = row
        tables.ranks[row], count = count, count + tables.ranks[row]

    taps, slots, pixel = tables.taps, tables.slots, 0  # `taps` vectors take a run of pixels in turn
    clear(tables.across, tables.pixels * tables.steps * taps)
    each, scale = taps, 1.0  # of a slot in a step
    if address_of(tables.bits):
        tables.bits[0] = _binary_places(columns, across.m)
        each, scale = 2 * taps, float(1 << tables.bits[0])
    for run in range(tables.pixels // slots // taps):
        for slot in range(slots):
            for vector in range(run * taps, (run + 1) * taps):
                first = columns.firsts[min(pixel, across.m - 1)]
                tables.starts[vector * slots + slot] = first * tables.channels
                place, left, total = (vector * tables.steps * slots + slot) * each, each, 0.5
                for tap in range(columns.taps * (pixel < across.m)):
                    weight = columns.weights[pixel * columns.taps + tap]
                    if each == taps:
                        tables.across[place + each - left] = weight
                    else:  # Rounding the running total keeps the weights' sum exact.
                        before, total = math.floor(total), total + weight * scale
                        _as_integers(tables.across)[place + each - left] = math.floor(total) - before
                    place, left = (place, left - 1) if left > 1 else (place + slots * each, each)
                pixel += 1
