"""Resample a long axis in float64, computing the weights on the way. A wide filter is taken in pieces."""

import math

from subpixel.cpu.kernels.bridge import kernel, row_of
from subpixel.cpu.kernels.copy import clear
from subpixel.cpu.kernels.move import move
from subpixel.cpu.records import Doubles
from subpixel.ops.resize.cpu.records import AxisFilter, Stream, StreamBand
from subpixel.ops.resize.cpu.weights import advanced, is_plain_linear, weigh
from subpixel.ops.resize.tables import ROUNDING


@kernel
def _inside(n: int, weights: Doubles, first: int, count: int) -> tuple[int, int, Doubles]:
    """Move the weights of taps beyond an edge onto it. Return the pixels that have weight, and theirs."""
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
def _task(job: Stream, task: int) -> tuple[StreamBand, int, int, int]:
    """Return a task's band, its outer index, its first line and its number of lines."""
    groups = (job.lines + job.group - 1) // job.group
    start = task // job.band_count % groups * job.group
    band = row_of(StreamBand, job.bands, task % job.band_count)
    return band, task // job.band_count // groups, start, min(job.group, job.lines - start)


@kernel
def _list_pairs(
    axis: AxisFilter, job: Stream, most: int, floor: int, part: int, low: int, high: int
) -> tuple[int, int, int]:
    """List the place and the fraction of each next linear output that lies in the tile.

    Returns their number, and the floor and the part of the output after them.
    """
    count = 0
    while count < most and floor < high - 1:
        fraction = part / axis.denominator
        is_next = fraction > 1 - ROUNDING
        job.places[count] = floor - low + is_next
        job.weights[count] = 0.0 if is_next or fraction < ROUNDING else fraction
        floor, part = advanced(axis, floor, part)
        count += 1
    return count, floor, part


@kernel
def _blend_pairs(job: Stream, outputs: Doubles, lines: int, count: int) -> None:
    for line in range(lines):
        pixels, out = job.input_tile + line * job.span, outputs + line * job.piece
        for index in range(count):
            place, fraction = job.places[index], job.weights[index]
            left, right = pixels[place], pixels[place + (fraction > 0)]
            out[index] = left if left == right else (1 - fraction) * left + fraction * right


@kernel
def gather(axis: AxisFilter, job: Stream, task: int) -> None:
    """Compute ``outputs[line, o] = sum(weight * inputs[line, i] for each tap) / sum(weights)`` in a band.

    An output whose pixels are all equal gets their value.
    """
    band, outer, start, lines = _task(job, task)
    low, high, floor, part = 0, 0, band.floor, band.part  # the input tile holds the pixels low to high
    output = band.first_output
    while output < band.end_output:
        out, begin, divisor, is_first = job.output_tile + (output - band.first_output), 0, 0.0, True
        if low <= floor < high - 1 and is_plain_linear(axis):
            count, floor, part = _list_pairs(axis, job, band.end_output - output, floor, part, low, high)
            _blend_pairs(job, out, lines, count)
            output += count
            continue
        while begin < axis.width:
            count = min(job.piece, axis.width - begin)
            first, share = weigh(axis, job.weights, output, floor, part, begin, count)
            first, end, weights = _inside(axis.n, job.weights, first + begin, count)
            begin, divisor = begin + count, divisor + share
            if first == end:
                continue
            if first < low or end > high:
                low, high = first, max(min(first + job.span, band.end_input), end)
                move(job.inputs, outer, start, lines, low, high - low, job.input_tile, job.span, 1)
            for line in range(lines):
                pixels = job.input_tile + (line * job.span + first - low)
                common = pixels[0] if is_first else job.common[line]
                total, is_flat = 0.0, True
                for tap in range(end - first):
                    if weights[tap] != 0:
                        total += weights[tap] * pixels[tap]
                        is_flat &= pixels[tap] == common
                out[line * job.piece] = total if is_first else out[line * job.piece] + total
                job.common[line] = common if is_flat else math.nan
            is_first = False
        factor = 1 / divisor if divisor != 0 else 1.0
        for line in range(lines):
            at = line * job.piece
            out[at] = out[at] * factor if math.isnan(job.common[line]) else job.common[line]
        floor, part = advanced(axis, floor, part)
        output += 1
    outputs = band.end_output - band.first_output
    move(job.outputs, outer, start, lines, band.first_output, outputs, job.output_tile, job.piece, 1)


@kernel
def add_weights(axis: AxisFilter, job: Stream, output: int) -> None:
    """Sum the weights of an output whose filter is wider than a piece. Each has a band of its own."""
    band, begin, divisor = row_of(StreamBand, job.bands, output), 0, 0.0
    while begin < axis.width:
        count = min(job.piece, axis.width - begin)
        divisor += weigh(axis, job.weights, output, band.floor, band.part, begin, count)[1]
        begin += count
    job.divisors[output] = divisor


@kernel
def scatter(axis: AxisFilter, job: Stream, task: int) -> None:
    """Transpose ``gather`` for a band of inputs: ``inputs[line, i] += weight * outputs[line, o]``."""
    band, outer, start, lines = _task(job, task)
    low, high, floor, part = band.first_input, band.end_input, band.floor, band.part
    clear(job.input_tile, job.span * lines)
    index, is_wide = job.piece, axis.width > job.piece
    for output in range(band.first_output, band.end_output):
        if index == job.piece:
            index, count = 0, min(job.piece, band.end_output - output)
            move(job.outputs, outer, start, lines, output, count, job.output_tile, job.piece, 1)
        begin, stop = 0, axis.width
        if is_wide:  # only the taps that reach the band
            first = weigh(axis, job.weights, output, floor, part, 0, 0)[0]
            begin = max(low - first, 0) if low else 0
            stop = min(high - first, stop) if high < axis.n else stop
        while begin < stop:
            count = min(job.piece, stop - begin)
            first, divisor = weigh(axis, job.weights, output, floor, part, begin, count)
            first, end, weights = _inside(axis.n, job.weights, first + begin, count)
            begin, divisor = begin + count, job.divisors[output] if is_wide else divisor
            factor = 1 / divisor if divisor != 0 else 1.0
            for line in range(lines):
                pixels = job.input_tile + (line * job.span - low)
                grad = job.output_tile[line * job.piece + index] * factor
                for pixel in range(max(first, low), min(end, high)):
                    if weights[pixel - first] != 0:
                        pixels[pixel] += weights[pixel - first] * grad
        index += 1
        floor, part = advanced(axis, floor, part)
    move(job.inputs, outer, start, lines, low, high - low, job.input_tile, job.span, 1)
