"""The tile product: a matrix product on operands that are already in cache."""

from typing import Any, NamedTuple

from subpixel.cpu.kernels.bridge import inlined, primitive
from subpixel.cpu.kernels.vector import I8, Cell, Pointer, Value, build, cases, constant, fma, loop, minimum


@inlined
def panel_width() -> Value:
    return constant(build.isa.block_vectors * build.lanes)


@inlined
def whole_blocks(rows: Value) -> Value:
    """``rows`` rounded up to the register block's."""
    return (rows + (build.isa.block_rows - 1)) // build.isa.block_rows * build.isa.block_rows


class Matrix(NamedTuple):
    """Its columns come in panels of the register block's width."""

    start: Any
    row: Any  # the step from row to row within a panel,
    panel: Any  # and from panel to panel


@primitive
def multiply(
    c: Matrix, a: Pointer, a_row: Value, b: Matrix, rows: Value, columns: Value, depth: Value, add: Value
) -> None:
    """``c = a·b``, or ``c += a·b``.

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

    def block(out: Pointer, left: Pointer, right: Pointer, vectors: int) -> None:
        sums = [[Cell(constant(0, build.real, lanes)) for _ in range(vectors)] for _ in range(block_rows)]
        for row in range(block_rows):
            for line in range(0, vectors * build.isa.vector_bytes, 64):
                ((out + row * c.row).of(I8) + line).prefetch()
        unrolled = depth & -build.isa.unroll
        for start, stop, steps in ((0, unrolled, build.isa.unroll), (unrolled, depth, 1)):
            for k in loop(start, stop, steps):
                for step in range(steps):
                    factors = [
                        (right + k * b.row + step * b.row + v * lanes).load(lanes) for v in range(vectors)
                    ]
                    for row, cells in enumerate(sums):
                        value = (left + row * a_row + k * a_step)[step * a_step]
                        for cell, factor in zip(cells, factors, strict=True):
                            cell.value = fma(value, factor, cell.value)
        for adding in cases((True, add > 0), (False, None)):
            for row, cells in enumerate(sums):
                for v, cell in enumerate(cells):
                    place = out + row * c.row + v * lanes
                    place.store(cell.value + place.load(lanes) if adding else cell.value)

    for panel in loop(0, (columns + (widest * lanes - 1)) // (widest * lanes)):
        left = minimum((columns + (lanes - 1)) // lanes - panel * widest, widest)
        for vectors in cases(*[(count, left.equals(count)) for count in range(widest, 0, -1)]):
            for row in loop(0, rows, block_rows):
                block(
                    c.start + panel * c.panel + row * c.row,
                    a + row * a_row,
                    b.start + panel * b.panel,
                    vectors,
                )
