"""Matrix products in blocks of registers."""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

from subpixel.cpu.kernels import vector
from subpixel.cpu.kernels.bridge import inlined, primitive
from subpixel.cpu.kernels.vector import I8, Cell, Operand, Pointer, Value, build, constant, fma, loop, up_to
from subpixel.cpu.records import Ints, Reals

_AHEAD = 512  # reals


@inlined
def panel_width() -> Value:
    return constant(build.isa.block_vectors * build.lanes)


@inlined
def whole_blocks(rows: Value) -> Value:
    """Round ``rows`` up to a multiple of the register block's."""
    return (rows + (build.isa.block_rows - 1)) // build.isa.block_rows * build.isa.block_rows


class Matrix(NamedTuple):
    """A matrix whose columns come in panels of the register block's width."""

    start: Reals
    row: int  # the step from row to row within a panel,
    panel: int  # and from panel to panel


class _Left(NamedTuple):
    """The left factor of a product, which is read one number at a time, and so may have any steps."""

    start: Pointer
    row: Operand
    column: Operand


@primitive
def multiply(
    c: Matrix, a: Pointer, a_row: Value, b: Matrix, rows: Value, columns: Value, depth: Value, add: Value
) -> None:
    """Compute ``c = a·b``, or with ``add`` ``c += a·b``, on operands that are in cache.

    Rows are rounded up to whole blocks and columns to whole vectors: buffers must have that room.
    """
    _multiply(c, _Left(a, row=a_row, column=1), b, rows, columns, depth, add)


@primitive
def add_transposed_product(
    c: Matrix, a: Pointer, a_row: Value, b: Matrix, rows: Value, columns: Value, depth: Value
) -> None:
    """Compute ``c += aᵀ·b``, with sizes rounded up in the same way."""
    _multiply(c, _Left(a, row=1, column=a_row), b, rows, columns, depth, constant(1))


def _multiply(c: Matrix, a: _Left, b: Matrix, rows: Value, columns: Value, depth: Value, add: Value) -> None:
    block_rows, widest, lanes = build.isa.block_rows, build.isa.block_vectors, build.lanes
    for panel in loop(0, (columns + (widest * lanes - 1)) // (widest * lanes)):
        for vectors in up_to((columns + (lanes - 1)) // lanes - panel * widest, widest):
            for row in loop(0, rows, block_rows):
                out = c._replace(start=c.start + panel * c.panel + row * c.row)
                right = b._replace(start=b.start + panel * b.panel)
                left = a._replace(start=a.start + row * a.row)
                _block(out, left, right, (block_rows, vectors), depth, add)


@primitive
def multiply_panel(
    c: Matrix, a: Pointer, a_row: Value, b: Matrix, rows: Value, columns: Value, depth: Value, add: Value,
    ahead: Matrix,
) -> None:  # fmt: skip
    """Do as ``multiply`` for one panel and exactly ``rows``, while the panel ``ahead`` is fetched."""
    block_rows, widest, lanes = build.isa.block_rows, build.isa.block_vectors, build.lanes
    lines, blocks = max(widest * build.isa.vector_bytes // 64, 1), (rows + (block_rows - 1)) // block_rows
    for block in loop(0, blocks):
        row, first = block * rows // blocks, 2 * block
        out, left = c._replace(start=c.start + row * c.row), _Left(a + row * a_row, row=a_row, column=1)
        asked = [vector.minimum(first + i, lines - 1) for i in range(min(lines, 2))]
        fetched = [ahead.start.of(I8) + 64 * line for line in asked]
        for vectors in up_to((columns + (lanes - 1)) // lanes, widest):
            for height in up_to((block + 1) * rows // blocks - row, block_rows):
                _block(out, left, b, (height, vectors), depth, add, fetched, ahead.row)


@primitive
def multiply_rows(c: Matrix, a: Pointer, a_row: Value, b: Matrix, columns: Value, depth: Value) -> None:
    """Compute ``c += a·b`` for one block of rows, while a later part of those rows of ``a`` is fetched."""
    rows, widest, lanes = build.isa.block_rows, build.isa.block_vectors, build.lanes
    left, fetched = _Left(a, row=a_row, column=1), [a + row * a_row + _AHEAD for row in range(rows)]
    for panel in loop(0, (columns + (widest * lanes - 1)) // (widest * lanes)):
        out = c._replace(start=c.start + panel * c.panel)
        right = b._replace(start=b.start + panel * b.panel, row=widest * lanes)
        for vectors in up_to(columns // lanes - panel * widest, widest):
            _block(out, left, right, (rows, vectors), depth, constant(1), fetched, 1)


def _block(
    c: Matrix, a: _Left, b: Matrix, size: tuple[int, int], depth: Value, add: Value,
    fetched: Sequence[Pointer] = (), fetched_row: Operand = 0,
) -> None:  # fmt: skip
    """Compute one block of (rows, vectors), and fetch what lies ``fetched_row`` a step along ``fetched``."""
    (rows, vectors), lanes = size, build.lanes
    unroll = build.isa.unroll if isinstance(fetched_row, int) else 1  # a step may need a line of its own
    sums = _zeros(rows, vectors)
    for row in range(rows):
        for line in range(0, vectors * build.isa.vector_bytes, 64):
            ((c.start + row * c.row).of(I8) + line).prefetch()
    unrolled = depth & -unroll
    for start, stop, steps in ((0, unrolled, unroll), (unrolled, depth, 1))[: 1 + (unroll > 1)]:
        for k in loop(start, stop, steps):
            for pointer in fetched:
                (pointer + k * fetched_row).prefetch(far=True)
            for step in range(steps):
                right = b.start + k * b.row + step * b.row
                factors = [(right + v * lanes).load(lanes) for v in range(vectors)]
                for row, cells in enumerate(sums):
                    value = (a.start + row * a.row + k * a.column)[step * a.column]
                    for cell, factor in zip(cells, factors, strict=True):
                        cell.value = fma(value, factor, cell.value)
    for adding in vector.cases((True, add > 0), (False, None)):
        for row, cells in enumerate(sums):
            for v, cell in enumerate(cells):
                place = c.start + row * c.row + v * lanes
                place.store(cell.value + place.load(lanes) if adding else cell.value)


def _zeros(rows: int, columns: int) -> list[list[Cell]]:
    return [[Cell(constant(0, build.real, build.lanes)) for _ in range(columns)] for _ in range(rows)]


class Lines(NamedTuple):
    """The rows of a matrix that lie at any offsets from a base."""

    base: Reals
    offsets: Ints
    number: int


@primitive
def add_dots(
    c: Pointer, c_row: Value, a: Pointer, a_row: Value, rows: Value, b: Lines, starts: Pointer, vectors: Value
) -> None:
    """Add to ``c[i][j]`` the product of row i of ``a`` and line j of ``b``, over vectors at ``starts``.

    Neither operand needs packing. Meanwhile the rows that follow are fetched from memory.
    """
    lanes, most = build.lanes, build.isa.block_rows * build.isa.block_vectors // 4
    for row, height in vector.pieces(rows, most):
        for column, width in vector.pieces(vector.as_value(b.number), 4):
            sums, lines = _zeros(height, width), [b.base + b.offsets[column + j] for j in range(width)]
            ahead = a + (row + most + column // 4 % most) * a_row
            for index in loop(0, vectors):
                at = starts[index]
                (ahead + at).prefetch(far=True)
                lefts = [(a + (row + i) * a_row + at).load(lanes) for i in range(height)]
                rights = [(line + at).load(lanes) for line in lines]
                pairs = itertools.product(range(height), range(width))  # the fewer stay in registers
                for i, j in sorted(pairs, key=lambda pair: pair[height < width]):
                    sums[i][j].value = fma(lefts[i], rights[j], sums[i][j].value)
            for i, cells in enumerate(sums):
                four = [cells[min(j, width - 1)].value.widened(max(lanes, 4)) for j in range(4)]
                found, place = vector.totals(four), c + (row + i) * c_row + column
                place.store(place.load(width) + vector.shuffle(found, found, range(width)))
