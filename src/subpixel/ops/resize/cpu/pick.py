"""Nearest resizing. It copies bits, so it serves every dtype."""

from typing import Any

from subpixel.cpu.kernels.bridge import inlined, kernel
from subpixel.cpu.kernels.vector import (
    I8,
    I16,
    I32,
    I64,
    Pointer,
    Value,
    build,
    cases,
    loop,
    minimum,
    permuted,
    shuffle,
    size_of,
    when,
)

_LINE, _AHEAD = 64, 2048


@inlined
def _pick_rows(a: Any, target: Pointer, source: Pointer, rows: Value) -> None:
    """Write one or two equal rows."""
    count, item, lanes = a.target_columns, a.item, build.lanes
    line = count * item

    def store(at: Value, value: Value, copies: int) -> None:
        for row in range(copies):
            # Zen does not wait for a line that one store fills.
            if build.isa.vector_bytes < _LINE or not build.isa.is_zen:
                (target + row * line + at + _AHEAD).prefetch()
            (target + row * line + at).store(value)

    for way in cases(
        ("twice", a.doubles > 0),
        ("shuffle", a.shuffles.chunks > 0),
        ("lines", item >= _LINE),
        ("items", None),
    ):
        if way == "items":
            _pick_items(a, target, source)
            with when(rows > 1):
                (target + line).copy_from(target, line)
            continue
        for copies in cases((2, rows > 1), (1, None)):
            if way == "twice":
                for kind in cases(*[(kind, item.equals(size_of(kind))) for kind in (I32, I8, I16, I64)]):
                    length = _LINE // 2 // size_of(kind)
                    for start in loop(0, line, _LINE):
                        at = minimum(start, line - _LINE)
                        half = (source + (at >> 1)).of(kind).load(length)
                        store(at, shuffle(half, half, [lane // 2 for lane in range(2 * length)]), copies)
            elif way == "shuffle":
                for kind in cases(*[(kind, item.equals(size_of(kind))) for kind in (I32, I8, I16)]):
                    for chunk in loop(0, a.shuffles.chunks):
                        window = (
                            (source.of(kind) + a.shuffles.places[2 * chunk + 1]).load(lanes).to(I32, False)
                        )
                        picks = (a.shuffles.lanes.of(I32) + chunk * lanes).load(lanes)
                        picked = permuted(window.bits_as(build.real), picks).bits_as(I32).to(kind)
                        store(a.shuffles.places[2 * chunk] * size_of(kind), picked, copies)
            else:
                for column in loop(0, count):
                    pixel = source + a.columns[column] * item
                    for start in loop(0, item, _LINE):
                        at = minimum(start, item - _LINE)
                        store(column * item + at, (pixel + at).load(_LINE), copies)


def _pick_items(a: Any, target: Pointer, source: Pointer) -> None:
    count, item = a.target_columns, a.item
    for kind in cases(*[(kind, item.equals(size_of(kind))) for kind in (I32, I8, I16, I64)], (None, None)):
        if kind is None:  # copy a power of two of bytes, of which the next pixel overwrites the rest
            for size, known in cases(
                ((4, 3), item.equals(3)), *[((n, item), item <= n) for n in (8, 16, 32, _LINE)]
            ):
                for first, last, step in ((0, a.roomy & -4, 4), (a.roomy & -4, a.roomy, 1)):
                    for column in loop(first, last, step):
                        for at in (column + i for i in range(step)):
                            (target + at * known).store((source + a.columns[at] * known).load(size))
            for column in loop(a.roomy, count):
                (target + column * item).copy_from(source + a.columns[column] * item, item)
            continue
        for first, last, step in ((0, count & -4, 4), (count & -4, count, 1)):
            for column in loop(first, last, step):
                for i in range(step):
                    (target.of(kind) + column + i).store(source.of(kind)[a.columns[column + i]])


@kernel
def pick(a: Any, task: int) -> None:
    line = a.target_columns * a.item
    index, last = task * a.band, min((task + 1) * a.band, a.total)
    outer, row = index // a.target_rows, index % a.target_rows
    pairs = line >= 4096 or not a.doubles  # short rows are written quickest in order
    while index < last:
        rows = (
            2
            if pairs and index + 1 < last and row + 1 < a.target_rows and a.rows[row + 1] == a.rows[row]
            else 1
        )
        source = a.source + (outer * a.source_plane + a.rows[row] * a.source_row)
        _pick_rows(a, a.target + index * line, source, rows)
        index, row = index + rows, row + rows
        if row == a.target_rows:
            outer, row = outer + 1, 0
