"""A tile's positions, from points, a grid, a flow or a matrix; and their gradient, back to that."""

from collections.abc import Iterator

from subpixel.cpu.kernels.move import call_mover
from subpixel.cpu.kernels.vector import (
    F64,
    Cell,
    Pointer,
    Value,
    as_value,
    build,
    cases,
    constant,
    fma,
    folded,
    loop,
    minimum,
    select,
    when,
)
from subpixel.cpu.records import View
from subpixel.ops.sample.cpu import probing
from subpixel.ops.sample.cpu.records import PLANE, Numbers, Slopes, Source
from subpixel.ops.sample.cpu.table import TapTable, position_kind

_ZERO, _ONE = constant(0), constant(1)


def _move_planes(
    table: TapTable, view: View, item: Value, first: Value, count: Value, planes: Pointer
) -> None:
    backwards, rank = table.geometry.source.equals(Source.GRID), table.rank
    start = select(backwards, constant((rank - 1) * PLANE), 0)
    step = select(backwards, constant(-PLANE), PLANE)
    call_mover(view, item, _ZERO, constant(rank), first, count, planes + start, step, _ONE)


def _lines(table: TapTable, first: Value, count: Value) -> Iterator[tuple[Value, Value, list[Value]]]:
    """Yield the start, the stop and the first index of each piece of a result's row that a tile covers."""
    kind, rank = position_kind(), table.rank
    sizes = [table.counts(axis).size for axis in range(rank)]
    origins = [table.numbers(axis).origin for axis in range(rank)]
    row, column = first // sizes[-1], first % sizes[-1]
    for start in loop(0 - column, count, sizes[-1]):
        rest, begin = row + (start + column) // sizes[-1], select(start < 0, 0, start)
        index = [begin - start]
        for size in sizes[-2::-1]:
            rest, index = rest // size, [rest % size, *index]
        stop = minimum(start + sizes[-1], count)
        yield begin, stop, [whole.to(kind) + origin for whole, origin in zip(index, origins, strict=True)]


def _indices(table: TapTable, start: Value, stop: Value, column: Value) -> Iterator[tuple[Value, Value]]:
    """Yield vectors of the last axis's index. The last runs over, into what the next piece writes again."""
    columns = Cell(table.counting() + column)
    for at in loop(start, stop, table.lanes):
        yield at, columns.value
        columns.value = columns.value + table.lanes


def _matrix_rows(table: TapTable) -> Iterator[int]:
    source, rank = table.geometry.source, table.rank
    return cases((rank, source.equals(Source.AFFINE)), (rank + 1, source.equals(Source.PROJECTIVE)))


def _line_starts(table: TapTable, rows: int, index: list[Value]) -> list[tuple[Value, Value]]:
    """For each row of the matrix, return its sum without the last index, and that index's factor."""
    found, matrix = [], table.own.matrix.of(position_kind())
    for row in (matrix + number * (table.rank + 1) for number in range(rows)):
        total = row[table.rank]
        for axis in range(table.rank - 1):
            total = total + index[axis] * row[axis]
        found.append((total, row[table.rank - 1]))
    return found


def place(table: TapTable, item: Value, first: Value, count: Value) -> None:
    """Compute a tile's positions in pixels, into ``table.positions``."""
    geometry, rank, lanes = table.geometry, table.rank, table.lanes
    source, given = geometry.source, table.own.given.of(position_kind())
    if build.traits.adds_flow:
        _move_planes(table, geometry.flow, item // geometry.flow_sharing, first, count, given)
    item = item // geometry.sharing
    with when(source <= Source.FLOW):
        address = select(source.equals(Source.FLOW), given.address(), table.positions.address())
        _move_planes(table, geometry.positions, item, first, count, Pointer.at(address, given.kind))
    with when(source.equals(Source.GRID)):
        for each in loop(0, rank):
            _grid_to_pixels(table, table.numbers(each), table.positions + each * PLANE, count)
    with when(source > Source.FLOW):
        rows, columns = select(source.equals(Source.AFFINE), constant(rank), rank + 1), constant(rank + 1)
        matrix = table.own.matrix.of(position_kind())
        call_mover(geometry.positions, item, _ZERO, rows, _ZERO, columns, matrix, columns, _ONE)
    with when(source >= Source.FLOW):
        for start, stop, index in _lines(table, first, count):
            with when(source.equals(Source.FLOW)):
                for at, column in _indices(table, start, stop, index[-1]):
                    for axis, whole in enumerate([*index[:-1], column]):
                        moved = (given + axis * PLANE + at).load(lanes) + whole
                        (table.positions + axis * PLANE + at).store(moved)
            for height in _matrix_rows(table):
                starts = _line_starts(table, height, index)
                for at, column in _indices(table, start, stop, index[-1]):
                    sums = [total + column * factor for total, factor in starts]
                    for axis in range(rank):
                        p = divided(sums[axis], sums[rank]) if height > rank else sums[axis]
                        if build.traits.adds_flow:
                            p = p + (given + axis * PLANE + at).load(lanes)
                        (table.positions + axis * PLANE + at).store(p)
                    if build.traits.antialiases:
                        probing.note_footprints(table, at, _derivatives(table, sums))
    if build.traits.kernel == "dot":  # slopes jump at whole numbers. Values differ only at a border or a NaN
        with when(source > Source.FLOW):
            for at in loop(0, count, lanes):
                table.snap(at)


def _derivatives(table: TapTable, sums: list[Value]) -> list[list[Value]]:
    """Return the derivative of a matrix's positions along each axis of the result, from its rows' sums."""
    rank, found = table.rank, []
    for axis in range(rank):
        column = [table.own.matrix[row * (rank + 1) + axis] for row in range(len(sums))]
        if len(sums) > rank:
            column = [(column[i] - sums[i] / sums[rank] * column[rank]) / sums[rank] for i in range(rank)]
        found.append(column)
    return found


def _grid_to_pixels(table: TapTable, numbers: Numbers, plane: Pointer, count: Value) -> None:
    for fuses in cases((True, table.geometry.fuses > 0), (False, None)):
        for at in loop(0, count, table.lanes):
            p = (plane + at).load(table.lanes) + numbers.origin
            if fuses:
                p = fma(p, numbers.scale, numbers.shift) - numbers.base + numbers.base
            else:
                p = p * numbers.scale + numbers.shift
            (plane + at).store(p)


def divided(total: Value, depth: Value) -> Value:
    """At a depth of 0 every position is infinite, 0/0 included."""
    return select(total.equals(0) & depth.equals(0), 1, total) / depth


def write_slopes(
    table: TapTable, slopes: Slopes, item: Value, first: Value, count: Value, sums: Pointer
) -> None:
    """Write the slopes of the positions, and add what they give a matrix to ``sums``."""
    rank, lanes = table.rank, table.lanes
    with when(as_value(slopes.array.address) > 0):
        _move_planes(table, slopes.array, item, first, count, table.own.dots)
    with when(slopes.sums.address() > 0):
        for start, stop, index in _lines(table, first, count):
            for height in _matrix_rows(table):
                starts = _line_starts(table, height, index)
                cells = [[Cell(constant(0, build.real, lanes)) for _ in range(2)] for _ in range(height)]
                for at, column in _indices(table, start, stop, index[-1]):
                    live = table.counting() < (stop - at).to(position_kind())
                    planes = (table.own.dots + axis * PLANE for axis in range(rank))
                    dots = [select(live, (plane + at).load(lanes), 0) for plane in planes]
                    if height > rank:
                        dots = _projected(
                            table, at, dots, [total + column * factor for total, factor in starts]
                        )
                    for dot, (plain, weighted) in zip(dots, cells, strict=True):
                        plain.value += dot
                        weighted.value = fma(dot, column.to(build.real), weighted.value)
                for row, pair in enumerate(cells):
                    plain_sum, weighted_sum = (folded(cell.value, 1, Value.__add__).to(F64) for cell in pair)
                    terms = [*[plain_sum * whole.to(F64) for whole in index[:-1]], weighted_sum, plain_sum]
                    for entry, term in enumerate(terms, row * (rank + 1)):
                        (sums + entry).store(sums[entry] + term)


def _projected(table: TapTable, at: Value, dots: list[Value], sums: list[Value]) -> list[Value]:
    """Return the slopes of each matrix row's sum. A position without a slope may be infinite."""
    found, last, depth = [], constant(0, build.real, table.lanes), sums[-1].to(build.real)
    is_moved = build.traits.adds_flow or build.traits.antialiases  # from where the matrix puts it
    for axis, dot in enumerate(dots):
        p = (
            divided(sums[axis], sums[-1])
            if is_moved
            else (table.positions + axis * PLANE + at).load(table.lanes)
        )
        found.append(select(dot.equals(0), 0, dot / depth))
        last = last - select(dot.equals(0), 0, found[-1] * p.to(build.real))
    return [*found, last]
