"""Resize's kernels. A task takes one tile of the result through both of its axes while it is in cache."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

from subpixel.cpu.kernels.bridge import kernel, pointer_at, primitive, row_of
from subpixel.cpu.kernels.copy import address_of, real_size
from subpixel.cpu.kernels.move import move
from subpixel.cpu.kernels.vector import (
    I8,
    I32,
    Cell,
    Pointer,
    Value,
    as_value,
    build,
    cases,
    common_counts,
    constant,
    loop,
    minimum,
    permuted,
    size_of,
    spans,
    when,
)
from subpixel.cpu.records import Reals, View
from subpixel.ops.resize.cpu.records import Band, Blending, Order, Shuffles, SparseAxis
from subpixel.ops.resize.cpu.sums import Sum
from subpixel.ops.resize.tables import SUM_BLOCK

_AHEAD = 2048  # bytes: results are written in order, and fetching their lines early hides the wait


Taps = Iterator[tuple[Pointer, Value]]  # each is a line of values and its weight


class Lines(NamedTuple):
    """Lines of values that lie ``step`` apart."""

    start: Reals
    step: int


def _sum_into(out: Pointer, count: Value | int, taps: Callable[[], Taps], prefetches: bool) -> None:
    """``out`` becomes the weighted sum of the lines that ``taps`` yields."""
    keeps_flat, is_long = build.traits
    for span in spans(count, 4 if keeps_flat else 8):
        sums, terms = [Sum(lanes) for _, lanes in span], Cell(constant(0))
        earlier = [Cell(constant(0, build.real, lanes)) for _, lanes in span] * is_long
        for line, weight in taps():
            for total, (at, lanes) in zip(sums, span, strict=True):
                total.add((line + at).load(lanes), weight)
            if is_long:
                terms.value += 1
                with when((terms.value % SUM_BLOCK).equals(0)):
                    for total, cell in zip(sums, earlier, strict=True):
                        total.move_into(cell)
        for index, (total, (at, _)) in enumerate(zip(sums, span, strict=True)):
            if prefetches and index * build.isa.vector_bytes % 64 == 0:
                ((out + at).of(I8) + _AHEAD).prefetch()
            (out + at).store(total.result(earlier[index] if is_long else None))


def _taps(axis: SparseAxis, first: Value, end: Value, source: Lines) -> Taps:
    for tap in loop(first, end):
        yield source.start + axis.inputs[tap] * source.step, axis.weights[tap]


@primitive
def blend(axis: SparseAxis, band: Band, target: Lines, source: Lines, count: Value) -> None:
    """Compute ``target[output] = sum(weight * source[input] for each tap)``, on lines of ``count`` values."""
    source = Lines(source.start + (0 - band.first_input * source.step), source.step)
    for known in common_counts(count, 32):
        for output in loop(band.first_output, band.end_output):
            taps = partial(_taps, axis, axis.starts[output], axis.starts[output + 1], source)
            out = target.start + (output - band.first_output) * target.step
            _sum_into(out, known, taps, prefetches=not isinstance(known, int))


@primitive
def _blend_both(
    rows: SparseAxis, columns: SparseAxis, y: Band, x: Band, target: Lines, source: Lines, inner: Value
) -> None:
    """Sum over the taps of both axes at once, with no tile between them."""
    source = Lines(source.start + (0 - y.first_input * source.step - x.first_input * inner), source.step)

    def taps(down: tuple[Value, Value], across: tuple[Value, Value]) -> Taps:
        for line, row_weight in _taps(rows, *down, source):
            for pixel, weight in _taps(columns, *across, Lines(line, inner)):  # type: ignore[arg-type]
                yield pixel, row_weight * weight

    def two_by_two(out: Pointer, row_tap: Value, column_tap: Value) -> None:
        """Sum four taps that stay in registers. The last vector may overlap the one before."""
        start, step = source
        lines = [(start + rows.inputs[row_tap + i] * step, rows.weights[row_tap + i]) for i in (0, 1)]
        corners = [
            (line + columns.inputs[column_tap + j] * inner, weight * columns.weights[column_tap + j])
            for line, weight in lines
            for j in (0, 1)
        ]
        wide = max(64 // size_of(build.real), build.lanes)
        for lanes in cases((wide, inner >= wide), (8, None)):  # smaller pixels are transposed instead
            for first in loop(0, inner, lanes):
                at, total = minimum(first, inner - lanes), Sum()
                for pixel, weight in corners:
                    total.add((pixel + at).load(lanes), weight)
                ((out + at).of(I8) + _AHEAD).prefetch()
                (out + at).store(total.result())

    for row in loop(y.first_output, y.end_output):
        down = rows.starts[row], rows.starts[row + 1]
        for column in loop(x.first_output, x.end_output):
            out = target.start + (row - y.first_output) * target.step + (column - x.first_output) * inner
            across = columns.starts[column], columns.starts[column + 1]
            is_square = (down[1] - down[0]).equals(2) & (across[1] - across[0]).equals(2)
            for square in cases((True, is_square), (False, None)):
                if square:
                    two_by_two(out, down[0], across[0])
                else:
                    _sum_into(out, inner, partial(taps, down, across), prefetches=True)


@primitive
def _shuffle_columns(shuffles: Shuffles, band: Value, target: Lines, source: Lines, rows: Value) -> None:
    lanes, count, chunks, places = build.lanes, as_value(shuffles.taps), shuffles.chunks, shuffles.places
    for taps in cases((2, count.equals(2)), (4, count.equals(4)), (1, None)):
        for first in loop(0, rows, 8):
            for chunk in loop(band * chunks, (band + 1) * chunks):
                out, start = target.start + places[2 * chunk], source.start + places[2 * chunk + 1]
                table = [
                    ((shuffles.lanes.of(I32) + at).load(lanes), (shuffles.weights + at).load(lanes))
                    for at in [(chunk * taps + tap) * lanes for tap in range(taps)]
                ]
                for row in loop(first, minimum(first + 8, rows)):
                    window, total = (start + row * source.step).load(lanes), Sum()
                    for picks, weights in table:
                        total.add(permuted(window, picks), weights)
                    (out + row * target.step).store(total.result())


@kernel
def _blend_columns(
    columns: SparseAxis, index: int, job: Blending, target: Lines, source: Lines, rows: int
) -> None:
    """Resample band ``index`` of the columns, in each of ``rows`` lines."""
    band, inner = row_of(Band, columns.bands, index), job.inner
    if job.shuffles.chunks:
        _shuffle_columns(job.shuffles, index, target, source, rows)
        return
    if job.transposed_rows == 0:
        for row in range(rows):
            out, pixels = target.start + row * target.step, source.start + row * source.step
            blend(columns, band, Lines(out, inner), Lines(pixels, inner), inner)
        return
    # Too few values a pixel to fill a vector: transpose, so that vectors run across rows.
    size, before, after = real_size(), job.transposed_source, job.transposed_target
    reader = View(address_of(source.start), job.reader, 0, source.step * size, size)
    writer = View(address_of(target.start), job.writer, 0, target.step * size, size)
    count = min(job.transposed_rows, rows)
    line = count * inner
    for group in range((rows + job.transposed_rows - 1) // job.transposed_rows):
        row = min(group * count, rows - count)
        move(reader, 0, row, count, 0, (band.end_input - band.first_input) * inner, before, 1, count)
        blend(columns, band, Lines(after, line), Lines(before, line), line)
        move(writer, 0, row, count, 0, (band.end_output - band.first_output) * inner, after, 1, count)


@kernel
def resample(rows: SparseAxis, columns: SparseAxis, job: Blending, task: int) -> None:
    """Compute one tile of one plane, which is a band of the rows by a band of the columns:

    for y, x, row_tap, column_tap:
        target[y, x, :] += row_tap.weight * column_tap.weight * source[row_tap.input, column_tap.input, :]
    """
    band, inner = task % columns.band_count, job.inner
    x = row_of(Band, columns.bands, band)
    y = row_of(Band, rows.bands, task // columns.band_count % rows.band_count)
    plane, size = task // columns.band_count // rows.band_count, real_size()
    if not job.needed[plane % job.period]:
        return
    height, width = y.end_input - y.first_input, (x.end_input - x.first_input) * inner
    new_height, new_width = y.end_output - y.first_output, (x.end_output - x.first_output) * inner

    source, target = Lines(job.source_tile, width), Lines(job.target_tile, new_width)
    if job.source_in_place:
        step = job.source.channel // size
        start = pointer_at(job.source.address + plane * job.source.image, source.start)
        source = Lines(start + (y.first_input * step + x.first_input * inner), step)
    else:
        move(job.source, plane, y.first_input, height, x.first_input * inner, width, source.start, width, 1)
    if job.target_in_place:
        step = job.target.channel // size
        start = pointer_at(job.target.address + plane * job.target.image, target.start)
        target = Lines(start + (y.first_output * step + x.first_output * inner), step)

    if not columns.resampled:
        blend(rows, y, target, source, width)
    elif not rows.resampled:
        _blend_columns(columns, band, job, target, source, height)
    elif job.order == Order.BOTH_AT_ONCE:
        _blend_both(rows, columns, y, x, target, source, inner)
    elif job.order == Order.ROWS_FIRST:
        blend(rows, y, Lines(job.middle, width), source, width)
        _blend_columns(columns, band, job, target, Lines(job.middle, width), new_height)
    else:
        _blend_columns(columns, band, job, Lines(job.middle, new_width), source, height)
        blend(rows, y, target, Lines(job.middle, new_width), new_width)
    if not job.target_in_place:
        top, left = y.first_output, x.first_output * inner
        move(job.target, plane, top, new_height, left, new_width, target.start, new_width, 1)
