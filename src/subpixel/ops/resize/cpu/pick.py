"""Nearest resizing. It copies bits, so it serves every dtype."""

from subpixel.cpu.kernels.bridge import inlined, kernel
from subpixel.cpu.kernels.vector import (
    I8,
    I16,
    I32,
    I64,
    Pointer,
    Value,
    as_value,
    build,
    cases,
    loop,
    minimum,
    permuted,
    shuffle,
    size_of,
    when,
)
from subpixel.ops.resize.cpu.records import DOUBLED_SIZES, Picking, Placing

_LINE, _AHEAD = 64, 2048


@inlined
def _pick_rows(job: Picking, target: Pointer, source: Pointer, rows: Value) -> None:
    """Write one or two equal rows."""
    count, item, lanes = as_value(job.target_columns), as_value(job.pixel_bytes), build.lanes
    line, shuffles = count * item, job.shuffles

    def store(at: Value, value: Value, copies: int) -> None:
        for row in range(copies):
            with when((as_value(job.is_zen) < 1) | (build.isa.vector_bytes < _LINE)):
                (target + row * line + at + _AHEAD).prefetch()
            (target + row * line + at).store(value)

    doubles, has_shuffles = as_value(job.doubles) > 0, as_value(shuffles.chunks) > 0
    for way in cases(("twice", doubles), ("shuffle", has_shuffles), ("lines", item >= _LINE), ("each", None)):
        if way == "each":
            _pick_items(job, target, source)
            with when(rows > 1):
                (target + line).copy_from(target, line)
            continue
        for copies in cases((2, rows > 1), (1, None)):
            if way == "twice":
                for size in cases(*[(size, item.equals(size)) for size in DOUBLED_SIZES]):
                    step = _LINE if _LINE % size == 0 else 3 * _LINE // 2
                    picks = [at // (2 * size) * size + at % size for at in range(step)]
                    for start in loop(0, line, step):
                        at = minimum(start, line - step)
                        half = (source + (at >> 1)).load(step // 2)
                        store(at, shuffle(half, half, picks), copies)
            elif way == "shuffle":
                for kind in cases(*[(kind, item.equals(size_of(kind))) for kind in (I32, I8, I16)]):
                    for chunk in loop(0, shuffles.chunks):
                        window = (source.of(kind) + shuffles.places[2 * chunk + 1]).load(lanes).to(I32, False)
                        places = (shuffles.lanes.of(I32) + chunk * lanes).load(lanes)
                        picked = permuted(window.bits_as(build.real), places).bits_as(I32).to(kind)
                        store(shuffles.places[2 * chunk] * size_of(kind), picked, copies)
            else:
                for column in loop(0, count):
                    pixel = source + job.columns[column] * item
                    for start in loop(0, item, _LINE):
                        at = minimum(start, item - _LINE)
                        store(column * item + at, (pixel + at).load(_LINE), copies)


def _pick_items(job: Picking, target: Pointer, source: Pointer) -> None:
    count, item, inner = map(as_value, (job.target_columns, job.pixel_bytes, job.inner_columns))
    for kind in cases(*[(kind, item.equals(size_of(kind))) for kind in (I32, I8, I16, I64)], (None, None)):
        if kind is None:  # copy a power of two of bytes, of which the next pixel overwrites the rest
            sizes: list[tuple[tuple[int, int | Value], Value]] = [((4, 3), item.equals(3))]
            for size, known in cases(*sizes, *[((n, item), item <= n) for n in (8, 16, 32, _LINE)]):
                for first, last, step in ((0, inner & -4, 4), (inner & -4, inner, 1)):
                    for column in loop(first, last, step):
                        for at in (column + i for i in range(step)):
                            (target + at * known).store((source + job.columns[at] * known).load(size))
            for column in loop(inner, count):
                (target + column * item).copy_from(source + job.columns[column] * item, item)
            continue
        for first, last, step in ((0, count & -4, 4), (count & -4, count, 1)):
            for column in loop(first, last, step):
                for i in range(step):
                    (target.of(kind) + column + i).store(source.of(kind)[job.columns[column + i]])


@kernel
def pick(job: Picking, task: int) -> None:
    """Copy some rows: ``target[plane, y, x] = source[plane, rows[y], columns[x]]``."""
    line, height, picks = job.target_columns * job.pixel_bytes, job.target_rows, job.rows
    index, last = task * job.task_rows, min((task + 1) * job.task_rows, job.total_rows)
    outer, row = index // height, index % height
    pairs = line >= 4096 or not job.doubles  # short rows are written quickest in order
    while index < last:
        rows = 2 if pairs and index + 1 < last and row + 1 < height and picks[row + 1] == picks[row] else 1
        source = job.source + (outer * job.source_plane + picks[row] * job.source_row)
        _pick_rows(job, job.target + index * line, source, rows)
        index, row = index + rows, row + rows
        if row == height:
            outer, row = outer + 1, 0


@inlined
def _place_row(job: Placing, target: Pointer, source: Pointer, is_read: Value) -> None:
    target.clear(as_value(job.row_bytes))
    item, count = as_value(job.pixel_bytes), is_read * job.placed
    ways = [((size, True), item.equals(size)) for size in (4, 8, 32)]
    for size, is_whole in cases(*ways, *[((size, False), item >= size) for size in (32, 8, 2)]):
        for column in loop(0, count):
            pixel, place = source + job.columns[2 * column], target + job.columns[2 * column + 1]
            for at in [0] if is_whole else (minimum(start, item - size) for start in loop(0, item, size)):
                (place + at).store((pixel + at).load(size))


@kernel
def place(job: Placing, task: int) -> None:
    """Fill some rows with zeros, and copy the pixels of the source to where they were picked."""
    index, last = task * job.task_rows, min((task + 1) * job.task_rows, job.total_rows)
    outer, row = index // job.target_rows, index % job.target_rows
    while index < last:
        source = job.source + (outer * job.source_plane + job.rows[row] * job.source_row)
        _place_row(job, job.target + index * job.row_bytes, source, 1 if job.rows[row] >= 0 else 0)
        index, row = index + 1, row + 1
        if row == job.target_rows:
            outer, row = outer + 1, 0
