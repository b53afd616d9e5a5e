"""Resize's kernels. A task takes one tile of the result through both of its axes while it is in cache."""

from typing import Any

from subpixel.cpu.kernels.bridge import kernel, pointer_at, primitive
from subpixel.cpu.kernels.copy import address_of, real_size
from subpixel.cpu.kernels.move import move
from subpixel.cpu.kernels.vector import (
    I8,
    I16,
    I32,
    I64,
    Cell,
    Pointer,
    Value,
    build,
    cases,
    constant,
    fma,
    loop,
    size_of,
    spans,
)
from subpixel.cpu.records import View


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
    for output in loop(first, band[1]):
        out, begin, end = (
            target + (output - first) * target_step,
            axis.starts[output],
            axis.starts[output + 1],
        )
        for span in spans(count, 8):
            sums = [Cell(constant(0, build.real, lanes)) for _, lanes in span]
            for tap in loop(begin, end):
                line, weight = source + axis.index[tap] * source_step, axis.weight[tap]
                for cell, (at, lanes) in zip(sums, span, strict=True):
                    cell.value = fma((line + at).load(lanes), weight, cell.value)
            for cell, (at, _) in zip(sums, span, strict=True):
                (out + at).store(cell.value)


@kernel
def _blend_columns(
    columns: Any, band: Any, b: Any, target: Any, target_step: int, source: Any, source_step: int, rows: int
) -> None:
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
    for index in range((rows + b.turn - 1) // b.turn):
        row = min(index * turn, rows - turn)
        move(reader, 0, row, turn, 0, (band[3] - band[2]) * b.inner, b.turned, 1, turn)
        blend(columns, band, b.blended, line, b.turned, line, line)
        move(writer, 0, row, turn, 0, (band[1] - band[0]) * b.inner, b.blended, 1, turn)


@kernel
def resample(rows: Any, columns: Any, b: Any, task: int) -> None:
    x = columns.bands + 4 * (task % columns.band_count)
    y = rows.bands + 4 * (task // columns.band_count % rows.band_count)
    outer, size = task // columns.band_count // rows.band_count, real_size()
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
        _blend_columns(columns, x, b, target, target_step, source, source_step, height)
    elif b.rows_first:
        blend(rows, y, b.middle, width, source, source_step, width)
        _blend_columns(columns, x, b, target, target_step, b.middle, width, new_height)
    else:
        _blend_columns(columns, x, b, b.middle, new_width, source, source_step, height)
        blend(rows, y, target, target_step, b.middle, new_width, new_width)
    if not b.target_in_place:
        move(b.target, outer, y[0], new_height, x[0] * b.inner, new_width, target, new_width, 1)


@primitive
def _pick_columns(target: Pointer, source: Pointer, columns: Pointer, count: Value, item: Value) -> None:
    kinds = [(kind, item.equals(size_of(kind))) for kind in (I32, I8, I16, I64)]
    for kind in cases(*kinds, (None, None)):
        if kind is None:
            for column in loop(0, count):
                (target + column * item).copy_from(source + columns[column] * item, item)
            continue
        for start, stop, step in ((0, count & -4, 4), (count & -4, count, 1)):
            for column in loop(start, stop, step):
                for i in range(step):
                    (target.of(kind) + column + i).store(source.of(kind)[columns[column + i]])


@primitive
def _copy_bytes(target: Pointer, source: Pointer, size: Value) -> None:
    target.copy_from(source, size)


@kernel
def pick(a: Any, task: int) -> None:
    """Nearest resizing copies bits, so it serves every dtype."""
    line, previous = a.target_columns * a.item, -1
    outer, row = task * a.band // a.target_rows, task * a.band % a.target_rows
    for index in range(task * a.band, min((task + 1) * a.band, a.total)):
        origin = outer * a.source_rows + a.rows[row]
        target = a.target + index * line
        if origin == previous:
            _copy_bytes(target, target + -line, line)
        else:
            _pick_columns(
                target, a.source + origin * a.source_columns * a.item, a.columns, a.target_columns, a.item
            )
        previous, row = origin, row + 1
        if row == a.target_rows:
            outer, row = outer + 1, 0
