"""The kernels that warp by a diagonal matrix, one axis after the other.

They see the image as planes of rows of columns. A task makes a *band* of the result's rows in some planes,
and keeps all that lies between two axes in its cache. Planes and rows are blended by vectors that run along a
row. For the columns, a *block* of rows is transposed, so that vectors run across those. That is the dearest
step, so it comes first if the result has more rows than the input, and otherwise last.

Every blend is its central tap plus the weighted differences from it, which keeps a flat region exact.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from subpixel.cpu.kernels.bridge import kernel, primitive
from subpixel.cpu.kernels.move import call_mover
from subpixel.cpu.kernels.vector import (
    Cell,
    Operand,
    Pointer,
    Value,
    build,
    cases,
    constant,
    fma,
    loop,
    maximum,
    minimum,
    select,
    size_of,
    spans,
    when,
)
from subpixel.cpu.records import View
from subpixel.ops.sample.cpu.records import AxisTaps
from subpixel.ops.sample.cpu.separable_records import BLOCK, BLOCKS, Separable
from subpixel.ops.sample.cpu.sweeps import views_at
from subpixel.ops.sample.cpu.table import is_finite

_ZERO, _ONE, _BLOCK = constant(0), constant(1), constant(BLOCK)


class _Task(NamedTuple):
    source: View
    target: View
    first_plane: Value  # of the result
    stop_plane: Value
    first_row: Value
    stop_row: Value
    checksum: Cell  # the sum of the results, which shows whether all are finite


def _begin(job: Separable, number: Value) -> _Task:
    """Find a task's share, and write the fill behind the last column and into a row of its own."""
    volume = number // job.bands // job.runs
    source, target = views_at(job.source, job.target, job.outer, job.outer_axes, volume)
    with when(job.columns.taps > 0):
        _write_fill(job, job.given + job.columns.n * job.depth * BLOCK, job.depth * BLOCK)
    _write_fill(job, job.fill_row, job.step)
    plane, row = number // job.bands % job.runs * job.run, number % job.bands * job.band
    stop = select(job.spoiled[0] > 0, plane, minimum(plane + job.run, job.planes.size))
    checksum = Cell(constant(0, build.real, build.lanes))
    return _Task(source, target, plane, stop, row, minimum(row + job.band, job.rows.size), checksum)


def _end(job: Separable, task: _Task) -> None:
    with when((job.checks > 0) & ~is_finite(task.checksum.value).all()):
        job.spoiled.store(_ONE)


def _write_fill(job: Separable, start: Pointer, count: Operand) -> None:
    for at in loop(0, count, build.lanes):
        (start + at).store(job.fill[0].spread(build.lanes))


def _forget(held: Pointer) -> None:
    for slot in range(max(build.traits, BLOCKS)):
        (held + slot).store(constant(-1))


def _blended(sources: Sequence[Pointer], weights: Sequence[Value], at: Operand, lanes: int) -> Value:
    values, middle = [(source + at).load(lanes) for source in sources], (len(sources) - 1) // 2
    if len(values) == 2:
        return fma(values[1] - values[0], weights[1], values[0])
    differences = None
    for tap in range(len(values)):
        if tap != middle:
            differences = fma(values[tap] - values[middle], weights[tap], differences)
    return values[middle] if differences is None else values[middle] + differences


def _blend_rows(
    axis: AxisTaps, index: Value, starts: Pointer, shift: Operand, line: Pointer, length: Value,
    checksum: Cell | None = None,
) -> None:  # fmt: skip
    """Write the blend of the rows at the addresses ``starts``, moved on by ``shift``, for one result."""
    for taps in cases((build.traits, axis.taps > 1), (1, None)) if build.traits > 1 else [1]:
        sources = [Pointer.at(starts[tap], build.real) + shift for tap in range(taps)]
        weights = [axis.weights[index * taps + tap] for tap in range(taps)]
        for span in spans(length, 2):
            values = [_blended(sources, weights, at, lanes) for at, lanes in span]
            for (at, _), value in zip(span, values, strict=True):
                (line + at).store(value)
            if checksum is not None:
                checksum.value += sum(values[1:], values[0]).widened(build.lanes)


def _blend_columns(job: Separable, count: Value, checksum: Cell | None = None) -> None:
    """Resample the columns of ``count`` rows, from ``job.lines`` into ``job.blended``."""
    columns, run, size = job.columns, job.depth * BLOCK, size_of(build.real)
    lines = View(job.lines.address(), job.real_mover, 0, size * job.line_step, size)  # type: ignore[arg-type]
    call_mover(lines, _ZERO, _ZERO, count, _ZERO, columns.n * job.depth, job.given, _ONE, _BLOCK)
    for column in loop(0, columns.size):
        taps = [column * build.traits + tap for tap in range(build.traits)]
        sources = [job.given + columns.pixels[tap] * run for tap in taps]
        weights = [columns.weights[tap] for tap in taps]
        for start in loop(0, run, BLOCK):
            places = range(0, BLOCK, build.lanes)
            values = [_blended(sources, weights, start + at, build.lanes) for at in places]
            for at, value in zip(places, values, strict=True):
                (job.blended + column * run + start + at).store(value)
            if checksum is not None:
                checksum.value += sum(values[1:], values[0])


def _misses(job: Separable, axis: AxisTaps, index: Value, starts: Pointer) -> Iterator[tuple[Value, Pointer]]:
    """Note where in the ring each tap of a result is. Yield the pixel and the slot of each that is not there.

    A pixel keeps its slot while the taps move on, in either direction.
    """
    pixels = axis.pixels + index * axis.taps
    for tap in loop(0, axis.taps):
        pixel, number = pixels[tap], (pixels[0] + tap) % axis.taps
        (starts + tap).store((slot := job.ring + number * job.slot).address())
        with when(~job.held_slots[number].equals(pixel)):
            (job.held_slots + number).store(pixel)
            for exists in cases((True, pixel < axis.n), (False, None)):
                if exists:
                    yield pixel, slot
                else:
                    _write_fill(job, slot, job.slot)


def _load_block(job: Separable, source: View, plane: Value, row: Value, count: Value, block: Pointer) -> None:
    """Read ``count`` rows of the input, and resample their columns."""
    size, length = size_of(build.real), job.columns.n * job.depth
    for is_resampled in cases((True, job.columns.taps > 0), (False, None)):
        # Memory is much quicker to read along its lines, so the rows are copied before they are transposed.
        lines, step = (job.lines, job.line_step) if is_resampled else (block, job.step)
        call_mover(source, plane, row, count, _ZERO, length, lines, step, _ONE)
        if is_resampled:
            _blend_columns(job, count)
            blended = View(job.blended.address(), job.real_mover, 0, size, size * BLOCK)  # type: ignore[arg-type]
            call_mover(blended, _ZERO, _ZERO, count, _ZERO, job.length, block, job.step, _ONE)


def _load_plane(job: Separable, task: _Task, plane: Value, reach: tuple[Value, Value], band: Pointer) -> None:
    """Resample the columns and rows of one input plane, of which the band reads the rows within ``reach``.

    A row's taps are neighbours, unless they wrap around to the first block. So that has a slot of its own,
    and the other blocks take turns in two.
    """
    rows, (lowest, highest) = job.rows, reach
    _forget(job.held_blocks)
    for index in loop(task.first_row, task.stop_row):
        for tap in loop(0, rows.taps):
            row = rows.pixels[index * rows.taps + tap]
            number = (row - lowest) // BLOCK
            slot, first = select(number > 0, 1 + number % 2, 0), lowest + number * BLOCK
            block = job.blocks + slot * BLOCK * job.step
            with when((row < rows.n) & ~job.held_blocks[slot].equals(number)):
                (job.held_blocks + slot).store(number)
                count = minimum(minimum((highest - first | 3) + 1, BLOCK), rows.n - first)  # fours are quick
                _load_block(job, task.source, plane, first, count, block)
            start = (block + (row - first) * job.step).address()
            (job.row_starts + tap).store(select(row < rows.n, start, job.fill_row.address()))
        line = band + (index - task.first_row) * job.step
        _blend_rows(rows, index, job.row_starts, 0, line, (job.length + 15) & -16)


@primitive
def _columns_first(job: Separable, number: Value) -> None:
    task, rows = _begin(job, number), job.rows
    lowest, highest, target = Cell(rows.n), Cell(_ZERO), task.target
    for at in loop(task.first_row * rows.taps, task.stop_row * rows.taps):
        lowest.value = minimum(lowest.value, row := rows.pixels[at])
        highest.value = maximum(highest.value, select(row < rows.n, row, 0))
    _forget(job.held_slots)
    for index in loop(task.first_plane, task.stop_plane):
        for plane, slot in _misses(job, job.planes, index, job.plane_starts):
            _load_plane(job, task, plane, (lowest.value, highest.value), slot)
        for row in loop(task.first_row, task.stop_row):
            address = target.address + index * target.image + row * target.channel
            line = Pointer.at(select(job.in_place > 0, address, job.lines.address()), build.real)
            shift = (row - task.first_row) * job.step
            _blend_rows(job.planes, index, job.plane_starts, shift, line, job.length, task.checksum)
            with when(job.in_place.equals(0)):
                call_mover(target, index, row, _ONE, _ZERO, job.length, job.lines, job.length, _ONE)
    _end(job, task)


def _load_row(job: Separable, source: View, index: Value, row: Value, line: Pointer) -> None:
    """Blend one row of the input planes that the result's plane ``index`` reads."""
    planes, length = job.planes, job.columns.n * job.depth
    for tap in loop(0, planes.taps):
        plane, copy = planes.pixels[index * planes.taps + tap], job.blocks + tap * job.step
        with when((plane < planes.n) & job.in_place.equals(0)):
            call_mover(source, plane, row, _ONE, _ZERO, length, copy, length, _ONE)
        is_direct, address = job.in_place > 0, source.address + plane * source.image + row * source.channel
        start = select(is_direct, address, copy.address())
        (job.plane_starts + tap).store(select(plane < planes.n, start, job.fill_row.address()))
    _blend_rows(planes, index, job.plane_starts, 0, line, length)


@primitive
def _columns_last(job: Separable, number: Value) -> None:
    task = _begin(job, number)
    for plane in loop(task.first_plane, task.stop_plane):
        _forget(job.held_slots)
        for first in loop(task.first_row, task.stop_row, BLOCK):
            count = minimum(task.stop_row - first, BLOCK)
            for index in loop(first, first + count):
                for row, slot in _misses(job, job.rows, index, job.row_starts):
                    _load_row(job, task.source, plane, row, slot)
                line = job.lines + (index - first) * job.line_step
                _blend_rows(job.rows, index, job.row_starts, 0, line, (job.columns.n * job.depth + 15) & -16)
            _blend_columns(job, count, task.checksum)
            call_mover(task.target, plane, first, count, _ZERO, job.length, job.blended, _ONE, _BLOCK)
    _end(job, task)


@kernel
def columns_first(job: Separable, task: int) -> None:
    """Compute a band of some planes, and set ``job.spoiled`` if a result is not finite::

    for plane, row, column, and a tap (i, j, k) on each of the three axes:
        target[plane, row, column] += weight[i] * weight[j] * weight[k] * source[pixel[i], pixel[j], pixel[k]]

    The ring holds the band of each input plane that the result's current plane reads.
    """
    _columns_first(job, task)


@kernel
def columns_last(job: Separable, task: int) -> None:
    """Compute the same as :func:`columns_first`. The ring holds the rows that the current row reads."""
    _columns_last(job, task)
