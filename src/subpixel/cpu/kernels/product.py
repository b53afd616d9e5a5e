"""Matrix products in blocks of registers."""

import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

from subpixel.cpu.kernels.bridge import inlined, primitive
from subpixel.cpu.kernels.vector import (
    I8,
    Cell,
    Pointer,
    Value,
    build,
    cases,
    constant,
    fma,
    loop,
    minimum,
    pieces,
    shuffle,
    totals,
    up_to,
)


@inlined
def panel_width() -> Value:
    return constant(build.isa.block_vectors * build.lanes)


@inlined
def whole_blocks(rows: Value) -> Value:
    """``rows`` rounded up to the register block's."""
    return (rows + (build.isa.block_rows - 1)) // build.isa.block_rows * build.isa.block_rows


class Matrix(NamedTuple):
    """A matrix whose columns come in panels of the register block's width."""

    start: Any
    row: Any  # the step from row to row within a panel,
    panel: Any  # and from panel to panel


@primitive
def multiply(
    c: Matrix, a: Pointer, a_row: Value, b: Matrix, rows: Value, columns: Value, depth: Value, add: Value
) -> None:
    """``c = a·b``, or ``c += a·b``, on operands that are in cache.

    Rows are rounded up to whole blocks and columns to whole vectors: buffers must have that room.
    """
    _multiply(c, a, a_row, 1, b, rows, columns, depth, add)


@primitive
def add_transposed_product(
    c: Matrix, a: Pointer, a_row: Value, b: Matrix, rows: Value, columns: Value, depth: Value
) -> None:
    """``c += aᵀ·b``, rounded up in the same way."""
    _multiply(c, a, 1, a_row, b, rows, columns, depth, constant(1))


def _multiply(
    c: Matrix,
    a: Pointer,
    a_row: Any,
    a_step: Any,
    b: Matrix,
    rows: Value,
    columns: Value,
    depth: Value,
    add: Value,
) -> None:
    block_rows, widest, lanes = build.isa.block_rows, build.isa.block_vectors, build.lanes
    for panel in loop(0, (columns + (widest * lanes - 1)) // (widest * lanes)):
        for vectors in up_to((columns + (lanes - 1)) // lanes - panel * widest, widest):
            for row in loop(0, rows, block_rows):
                out = c._replace(start=c.start + panel * c.panel + row * c.row)
                right = b._replace(start=b.start + panel * b.panel)
                _block(out, a + row * a_row, a_row, a_step, right, (block_rows, vectors), depth, add)


@primitive
def multiply_panel(
    c: Matrix,
    a: Pointer,
    a_row: Value,
    b: Matrix,
    rows: Value,
    columns: Value,
    depth: Value,
    add: Value,
    ahead: Matrix,
) -> None:
    """As ``multiply`` for one panel and exactly ``rows``, while the panel ``ahead`` is fetched."""
    block_rows, widest, lanes = build.isa.block_rows, build.isa.block_vectors, build.lanes
    lines, blocks = max(widest * build.isa.vector_bytes // 64, 1), (rows + (block_rows - 1)) // block_rows
    for block in loop(0, blocks):
        row, first = block * rows // blocks, 2 * block
        out, left = c._replace(start=c.start + row * c.row), a + row * a_row
        fetched = [(ahead.start.of(I8) + 64 * minimum(first + i, lines - 1)) for i in range(min(lines, 2))]
        for vectors in up_to((columns + (lanes - 1)) // lanes, widest):
            for height in up_to((block + 1) * rows // blocks - row, block_rows):
                _block(out, left, a_row, 1, b, (height, vectors), depth, add, fetched, ahead.row)


def _block(
    c: Matrix,
    a: Pointer,
    a_row: Any,
    a_step: Any,
    b: Matrix,
    size: tuple[int, int],
    depth: Value,
    add: Value,
    fetched: Sequence[Pointer] = (),
    fetched_row: Any = 0,
) -> None:
    """``size`` is in rows and vectors. Each step also asks for a cache line of each of ``fetched``."""
    (rows, vectors), lanes, unroll = size, build.lanes, 1 if fetched else build.isa.unroll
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
                    value = (a + row * a_row + k * a_step)[step * a_step]
                    for cell, factor in zip(cells, factors, strict=True):
                        cell.value = fma(value, factor, cell.value)
    for adding in cases((True, add > 0), (False, None)):
        for row, cells in enumerate(sums):
            for v, cell in enumerate(cells):
                place = c.start + row * c.row + v * lanes
                place.store(cell.value + place.load(lanes) if adding else cell.value)


def _zeros(rows: int, columns: int) -> list[list[Cell]]:
    return [[Cell(constant(0, build.real, build.lanes)) for _ in range(columns)] for _ in range(rows)]


@inlined
def dot_rows() -> Value:
    return constant(_dot_rows())


def _dot_rows() -> int:
    return build.isa.block_rows * build.isa.block_vectors // 4


class Lines(NamedTuple):
    """The rows of a matrix that lie at any offsets from a base."""

    base: Any
    offsets: Any
    number: Any


@primitive
def add_dots(
    c: Pointer, c_row: Value, a: Pointer, a_row: Value, rows: Value, b: Lines, starts: Pointer, vectors: Value
) -> None:
    """Add to ``c[i][j]`` the product of row i of ``a`` and line j of ``b``, over vectors at ``starts``.

    Neither operand needs packing. Meanwhile the rows that follow are fetched from memory.
    """
    lanes, most = build.lanes, _dot_rows()
    for row, height in pieces(rows, most):
        for column, width in pieces(b.number, 4):
            sums, lines = _zeros(height, width), [b.base + b.offsets[column + j] for j in range(width)]
            ahead = a + (row + most + column // 4 % most) * a_row
            for index in loop(0, vectors):
                at = starts[index]
                (ahead + at).prefetch(far=True)
                lefts = [(a + (row + i) * a_row + at).load(lanes) for i in range(height)]
                rights = [(line + at).load(lanes) for line in lines]
                pairs = itertools.product(range(height), range(width))
                for i, j in sorted(
                    pairs, key=lambda pair: pair[height < width]
                ):  # the fewer stay in registers
                    sums[i][j].value = fma(lefts[i], rights[j], sums[i][j].value)
            for i, cells in enumerate(sums):
                found = totals([cells[min(j, width - 1)].value.widened(max(lanes, 4)) for j in range(4)])
                place = c + (row + i) * c_row + column
                place.store(place.load(width) + shuffle(found, found, range(width)))
