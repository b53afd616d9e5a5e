"""The tables of ``pictures``, built in native code: a data loader has a new size in every call."""

import math

from subpixel.cpu.kernels.bridge import inlined, kernel, row_of
from subpixel.cpu.kernels.copy import clear
from subpixel.cpu.kernels.vector import I16, Pointer
from subpixel.ops.resize.cpu.records import LOAD_BYTES, AxisFilter, DenseAxis, FilterNumbers, PictureTables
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
def _lay_out_in_slots(columns: DenseAxis, outputs: int, tables: PictureTables) -> None:
    taps, slots, pixel = tables.taps, tables.slots, 0  # `taps` vectors take a run of pixels in turn
    for run in range(tables.pixels // slots // taps):
        for slot in range(slots):
            for vector in range(run * taps, (run + 1) * taps):
                first = columns.firsts[min(pixel, outputs - 1)]
                tables.starts[vector * slots + slot] = first * tables.channels
                place, left = (vector * tables.steps * slots + slot) * taps, taps
                for tap in range(columns.taps * (pixel < outputs)):
                    tables.across[place + taps - left] = columns.weights[pixel * columns.taps + tap]
                    place, left = (place, left - 1) if left > 1 else (place + slots * taps, taps)
                pixel += 1


@kernel
def _lay_out_in_pairs(columns: DenseAxis, outputs: int, tables: PictureTables) -> None:
    """List the loads of ``fixed_point``, which skip pixels that have no weight, and round the weights."""
    fixed, loaded = tables.fixed_point, LOAD_BYTES // tables.channels // 4 * 4  # the pixels of a load
    bits, steps, chunks, loads = _binary_places(columns, outputs), 1, 0, 0
    # The chunk holds `held` pixels. The last of them are those of the source from `start` to `end`.
    held, start, end = 2 * fixed.chunk_pairs, 0, 0
    clear(tables.starts, tables.pixels)
    for pixel in range(outputs):
        if pixel % 4 == 0 and held >= 2 * fixed.chunk_pairs:
            fixed.chunks[2 * chunks], fixed.chunks[2 * chunks + 1] = loads, pixel
            chunks, held, start, end = chunks + 1, 0, 0, 0
        weights = columns.weights + (pixel * columns.taps - columns.firsts[pixel])
        first, last = columns.firsts[pixel], columns.firsts[pixel] + columns.taps - 1
        while first < last and weights[first] == 0:
            first += 1
        while first < last and weights[last] == 0:
            last -= 1
        if first < start or first >= end:
            start, end = first, first
        while end <= last:
            fixed.loads[loads] = end * tables.channels
            loads, end, held = loads + 1, end + loaded, held + loaded
        place = held - (end - first)
        tables.starts[pixel], steps = place >> 1, max(steps, ((place & 1) + last - first + 2) >> 1)
        integers, total = _as_integers(tables.across) + (2 * pixel * tables.steps + (place & 1) - first), 0.5
        for tap in range(first, last + 1):  # Rounding the running total keeps the weights' sum exact.
            before, total = math.floor(total), total + weights[tap] * float(1 << bits)
            integers[tap] = math.floor(total) - before
    fixed.chunks[2 * chunks], fixed.chunks[2 * chunks + 1] = loads, tables.pixels
    fixed.summary[0], fixed.summary[1], fixed.summary[2] = bits, steps, chunks


@kernel
def tabulate(
    down: AxisFilter, rows: DenseAxis, across: AxisFilter, columns: DenseAxis, tables: PictureTables, _: int
) -> None:
    """Compute both axes' weights, list the rows that have any, and lay out the columns'."""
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

    clear(tables.across, tables.pixels * tables.steps * tables.taps)
    if tables.fixed_point.chunk_pairs:
        _lay_out_in_pairs(columns, across.m, tables)
    else:
        _lay_out_in_slots(columns, across.m, tables)
