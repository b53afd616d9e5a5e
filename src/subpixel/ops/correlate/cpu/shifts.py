"""Kernels for windows around each pixel's own index. Vectors run along a line of pixels.

A tap is then a shift of that line. Taps that leave the source altogether are skipped, and the others read
the zeros between its lines. Both gradients are gathered, that of b with the shifts reversed.
"""

from collections.abc import Iterator

from subpixel.cpu.kernels.bridge import inlined_kernel, kernel, primitive, row_of
from subpixel.cpu.kernels.copy import clear
from subpixel.cpu.kernels.move import move
from subpixel.cpu.kernels.vector import (
    Cell,
    Pointer,
    Value,
    as_value,
    build,
    constant,
    fma,
    loop,
    minimum,
    when,
)
from subpixel.ops.correlate.cpu.records import Offset, Padded, Shifts

_TAPS = 9  # whose sums are in registers: enough to hide the latency, and a divisor of the usual windows
_CHANNELS = 8  # likewise


@kernel
def pad(job: Padded, task: int) -> None:
    """Copy some channels of one row."""
    row, part, rows = task // job.parts, task % job.parts, job.size.depth * job.size.height
    first, end = part * job.channels // job.parts, (part + 1) * job.channels // job.parts
    lines, width = job.lines + (row * job.channels + first) * job.pitch, job.size.width
    clear(lines, (end - first) * job.pitch + job.tail * (task == job.tasks - 1))
    move(job.array, row // rows, first, end - first, row % rows * width, width, lines + job.gap, job.pitch, 1)


@inlined_kernel
def _tile(job: Shifts, task: int) -> tuple[int, int, int, int]:
    """Return a task's image and group, its first pixel and their number."""
    width, rows = job.size.width, job.size.depth * job.size.height
    tiles = (width + job.tile - 1) // job.tile
    x, row, index = task % tiles * job.tile, task // tiles % rows, task // tiles // rows
    return index // job.groups, index % job.groups, row * width + x, min(job.tile, width - x)


@kernel
def _list_taps(job: Shifts, image: int, group: int, pixel: int, count: int, first: int, taps: int) -> int:
    """List those of some taps that read any pixel, and count them. If ``mirrored``, fetch their factors."""
    source, row, listed = job.source, pixel // job.size.width, 0
    own_z, own_y, own_x = row // job.size.height, row % job.size.height, pixel % job.size.width
    for tap in range(taps):
        offset, width = row_of(Offset, job.offsets, first + tap), source.size.width
        z, y, x = own_z + offset.z, own_y + offset.y, own_x + offset.x
        if 0 <= z < source.size.depth and 0 <= y < source.size.height and -count < x < width:
            line = z * source.size.height + y
            source_row = image * source.size.depth * source.size.height + line
            lines = source_row * source.channels + group * job.run
            job.places[listed], job.slots[listed] = lines * source.pitch + source.gap + x, tap * job.tile
            listed += 1
            if job.mirrored:
                factors, low, high = job.by_tap + tap * job.tile, max(x, 0), min(x + count, width)
                if high - low < count:
                    clear(factors, count)
                channel, start = group * job.taps + first + tap, line * width + low
                move(job.given, image, channel, 1, start, high - low, factors + (low - x), job.tile, 1)
    return listed


@primitive
def _multiply(job: Shifts, listed: Value, count: Value) -> None:
    """Set ``by_tap[tap] = sum(by_channel[c] * source[c, tap])``. The last block repeats its last tap."""
    lanes = build.lanes
    for first in loop(0, listed, _TAPS):
        taps = [minimum(first + i, listed - 1) for i in range(_TAPS)]
        lines: list[Pointer] = [job.source.lines + job.places[tap] for tap in taps]
        for x in loop(0, count, lanes):
            sums, own = [Cell(constant(0, build.real, lanes)) for _ in taps], Cell(x)
            for at in loop(x, x + job.run * job.source.pitch, job.source.pitch):
                factor, own.value = (job.by_channel + own.value).load(lanes), own.value + job.tile
                for cell, line in zip(sums, lines, strict=True):
                    cell.value = fma(factor, (line + at).load(lanes), cell.value)
            for cell, tap in zip(sums, taps, strict=True):
                (job.by_tap + job.slots[tap] + x).store(cell.value)


def _blocks(channels: Value) -> Iterator[tuple[Value, int]]:
    """Cover the channels with (first, number), in halving numbers."""
    for first in loop(0, channels & -_CHANNELS, _CHANNELS):
        yield first, _CHANNELS
    size = _CHANNELS
    while size := size // 2:
        with when((channels & size) > 0):
            yield channels & (-2 * size), size


@primitive
def _add_weighted(job: Shifts, listed: Value, count: Value) -> None:
    """Add ``sum(by_tap[tap] * source[c, tap])`` to ``by_channel[c]``."""
    lanes = build.lanes
    for first, size in _blocks(as_value(job.run)):
        lines = [job.source.lines + (first + c) * job.source.pitch for c in range(size)]
        for x in loop(0, count, lanes):
            totals = [job.by_channel + (first + c) * job.tile + x for c in range(size)]
            sums = [Cell(total.load(lanes)) for total in totals]
            for tap in loop(0, listed):
                factor, at = (job.by_tap + x + job.slots[tap]).load(lanes), job.places[tap] + x
                for cell, line in zip(sums, lines, strict=True):
                    cell.value = fma(factor, (line + at).load(lanes), cell.value)
            for cell, total in zip(sums, totals, strict=True):
                total.store(cell.value)


@kernel
def dot(job: Shifts, task: int) -> None:
    """Compute ``result[tap, pixel] = sum(given[c, pixel] * source[c, pixel + tap])`` for one tile."""
    image, group, pixel, count = _tile(job, task)
    move(job.given, image, group * job.run, job.run, pixel, count, job.by_channel, job.tile, 1)
    for first in range(0, job.taps, job.chunk):
        taps = min(job.chunk, job.taps - first)
        listed = _list_taps(job, image, group, pixel, count, first, taps)
        if listed < taps:
            clear(job.by_tap, taps * job.tile)
        _multiply(job, listed, count)
        move(job.result, image, group * job.taps + first, taps, pixel, count, job.by_tap, job.tile, 1)


@kernel
def gather(job: Shifts, task: int) -> None:
    """Compute ``result[c, pixel] = sum(given[tap, pixel] * source[c, pixel + tap])`` for one tile."""
    image, group, pixel, count = _tile(job, task)
    clear(job.by_channel, job.run * job.tile)
    for first in range(0, job.taps, job.chunk):
        taps = min(job.chunk, job.taps - first)
        if not job.mirrored:
            move(job.given, image, group * job.taps + first, taps, pixel, count, job.by_tap, job.tile, 1)
        _add_weighted(job, _list_taps(job, image, group, pixel, count, first, taps), count)
    move(job.result, image, group * job.run, job.run, pixel, count, job.by_channel, job.tile, 1)
