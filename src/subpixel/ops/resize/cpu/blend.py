"""Resize's kernels. A task takes one tile of the result through both of its axes while it is in cache."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from subpixel.cpu.kernels.bridge import kernel, pointer_at, primitive
from subpixel.cpu.kernels.copy import address_of, real_size
from subpixel.cpu.kernels.move import move
from subpixel.cpu.kernels.vector import (
    I8,
    I32,
    Cell,
    Pointer,
    Value,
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
from subpixel.cpu.records import View
from subpixel.ops.resize.cpu.records import Order
from subpixel.ops.resize.cpu.sums import Sum
from subpixel.ops.resize.tables import SUM_BLOCK

_AHEAD = 2048  # bytes: results are written in order, and fetching their lines early hides the wait


def _sum_into(
    out: Pointer, count: Any, taps: Callable[[], Iterator[tuple[Pointer, Value]]], far: bool
) -> None:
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
            if far and index * build.isa.vector_bytes % 64 == 0:
                ((out + at).of(I8) + _AHEAD).prefetch()
            (out + at).store(total.result(earlier[index] if is_long else None))


def _taps(
    axis: Any, begin: Value, end: Value, source: Pointer, step: Value
) -> Iterator[tuple[Pointer, Value]]:
    for tap in loop(begin, end):
        yield source + axis.inputs[tap] * step, axis.weight[tap]


@primitive
def blend(
    axis: Any,
    band: Pointer,
    target: Pointer,
    target_step: Value,
    source: Pointer,
    source_step: Value,
    count: Value,
) -> None:
    """Each output line of a band is a weighted sum of input lines of ``count`` values."""
    first, source = band[0], source + (0 - band[2] * source_step)
    for known in common_counts(count, 32):
        for output in loop(first, band[1]):
            taps = partial(_taps, axis, axis.starts[output], axis.starts[output + 1], source, source_step)
            _sum_into(target + (output - first) * target_step, known, taps, far=not isinstance(known, int))


@primitive
def _blend_both(
    rows: Any,
    columns: Any,
    y: Pointer,
    x: Pointer,
    target: Pointer,
    target_step: Value,
    source: Pointer,
    source_step: Value,
    inner: Value,
) -> None:
    top, left, right = y[0], x[0], x[1]
    source = source + (0 - y[2] * source_step - x[2] * inner)

    def taps(down: tuple[Value, Value], across: tuple[Value, Value]) -> Iterator[tuple[Pointer, Value]]:
        for line, row_weight in _taps(rows, *down, source, source_step):
            for pixel, weight in _taps(columns, *across, line, inner):
                yield pixel, row_weight * weight

    def two_by_two(out: Pointer, row_tap: Value, column_tap: Value) -> None:
        """Bilinear, with the taps in registers. The last vector may overlap the one before."""
        lines = [(source + rows.inputs[row_tap + i] * source_step, rows.weight[row_tap + i]) for i in (0, 1)]
        corners = [
            (line + columns.inputs[column_tap + j] * inner, weight * columns.weight[column_tap + j])
            for line, weight in lines
            for j in (0, 1)
        ]
        wide = max(64 // size_of(build.real), build.lanes)
        for lanes in cases(
            (wide, inner >= wide), (8, None)
        ):  # pixels of fewer than 8 values are transposed instead
            for start in loop(0, inner, lanes):
                at, total = minimum(start, inner - lanes), Sum()
                for pixel, weight in corners:
                    total.add((pixel + at).load(lanes), weight)
                ((out + at).of(I8) + _AHEAD).prefetch()
                (out + at).store(total.result())

    for row in loop(top, y[1]):
        down = rows.starts[row], rows.starts[row + 1]
        for column in loop(left, right):
            out = target + (row - top) * target_step + (column - left) * inner
            across = columns.starts[column], columns.starts[column + 1]
            is_square = (down[1] - down[0]).equals(2) & (across[1] - across[0]).equals(2)
            for square in cases((True, is_square), (False, None)):
                if square:
                    two_by_two(out, down[0], across[0])
                else:
                    _sum_into(out, inner, partial(taps, down, across), far=True)


@primitive
def _shuffle_columns(
    s: Any, band: Value, target: Pointer, target_step: Value, source: Pointer, source_step: Value, rows: Value
) -> None:
    lanes = build.lanes
    for taps in cases((2, s.taps.equals(2)), (4, s.taps.equals(4)), (1, None)):
        for first in loop(0, rows, 8):
            for chunk in loop(band * s.chunks, (band + 1) * s.chunks):
                out, start = target + s.places[2 * chunk], source + s.places[2 * chunk + 1]
                entries = [(chunk * taps + tap) * lanes for tap in range(taps)]
                table = [((s.lanes.of(I32) + at).load(lanes), (s.weights + at).load(lanes)) for at in entries]
                for row in loop(first, minimum(first + 8, rows)):
                    window, total = (start + row * source_step).load(lanes), Sum()
                    for picks, weights in table:
                        total.add(permuted(window, picks), weights)
                    (out + row * target_step).store(total.result())


@kernel
def _blend_columns(
    columns: Any, index: int, b: Any, target: Any, target_step: int, source: Any, source_step: int, rows: int
) -> None:
    band = columns.bands + 4 * index
    if b.shuffles.chunks:
        _shuffle_columns(b.shuffles, index, target, target_step, source, source_step, rows)
        return
    if b.turn == 0:
        for row in range(rows):
            blend(
                columns,
                band,
                target + row * target_step,
                b.inner,
                source + row * source_step,
                b.inner,
                b.inner,
            )
        return
    # Too few values a pixel to fill a vector: transpose, so that vectors run across rows.
    size = real_size()
    reader = View(address_of(source), b.reader, 0, source_step * size, size)
    writer = View(address_of(target), b.writer, 0, target_step * size, size)
    turn = min(b.turn, rows)
    line = turn * b.inner
    for turned in range((rows + b.turn - 1) // b.turn):
        row = min(turned * turn, rows - turn)
        move(reader, 0, row, turn, 0, (band[3] - band[2]) * b.inner, b.turned, 1, turn)
        blend(columns, band, b.blended, line, b.turned, line, line)
        move(writer, 0, row, turn, 0, (band[1] - band[0]) * b.inner, b.blended, 1, turn)


@kernel
def resample(rows: Any, columns: Any, b: Any, task: int) -> None:
    band = task % columns.band_count
    x = columns.bands + 4 * band
    y = rows.bands + 4 * (task // columns.band_count % rows.band_count)
    outer, size = task // columns.band_count // rows.band_count, real_size()
    if not b.needed[outer % b.period]:
        return
    height, width = y[3] - y[2], (x[3] - x[2]) * b.inner
    new_height, new_width = y[1] - y[0], (x[1] - x[0]) * b.inner

    source, source_step, target, target_step = b.first, width, b.last, new_width
    if b.source_in_place:
        source_step = b.source.channel // size
        source = pointer_at(b.source.address + outer * b.source.image, source) + (
            y[2] * source_step + x[2] * b.inner
        )
    else:
        move(b.source, outer, y[2], height, x[2] * b.inner, width, source, width, 1)
    if b.target_in_place:
        target_step = b.target.channel // size
        target = pointer_at(b.target.address + outer * b.target.image, target) + (
            y[0] * target_step + x[0] * b.inner
        )

    if not columns.resampled:
        blend(rows, y, target, target_step, source, source_step, width)
    elif not rows.resampled:
        _blend_columns(columns, band, b, target, target_step, source, source_step, height)
    elif b.order == Order.BOTH_AT_ONCE:
        _blend_both(rows, columns, y, x, target, target_step, source, source_step, b.inner)
    elif b.order == Order.ROWS_FIRST:
        blend(rows, y, b.middle, width, source, source_step, width)
        _blend_columns(columns, band, b, target, target_step, b.middle, width, new_height)
    else:
        _blend_columns(columns, band, b, b.middle, new_width, source, source_step, height)
        blend(rows, y, target, target_step, b.middle, new_width, new_width)
    if not b.target_in_place:
        move(b.target, outer, y[0], new_height, x[0] * b.inner, new_width, target, new_width, 1)
