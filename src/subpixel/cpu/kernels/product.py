"""The tile product: a matrix product on operands that are already in cache."""

from subpixel.cpu.kernels.bridge import inlined, primitive
from subpixel.cpu.kernels.vector import Cell, Pointer, Value, build, cases, constant, fma, loop, minimum


@inlined
def panel_width() -> Value:
    return constant(build.isa.block_vectors * build.lanes)


@inlined
def whole_blocks(rows: Value) -> Value:
    """``rows`` rounded up to the register block's."""
    return (rows + (build.isa.block_rows - 1)) // build.isa.block_rows * build.isa.block_rows


@primitive
def multiply(
    c: Pointer,
    c_row: Value,
    c_panel: Value,
    a: Pointer,
    a_row: Value,
    a_step: Value,
    b: Pointer,
    b_step: Value,
    b_panel: Value,
    rows: Value,
    columns: Value,
    depth: Value,
    add: Value,
) -> None:
    """``c = a·b``, or ``c += a·b``. The columns of b and c come in panels of the block's width.

    Rows are rounded up to whole blocks and columns to whole vectors: buffers must have that room.
    """
    block_rows, widest, lanes = build.isa.block_rows, build.isa.block_vectors, build.lanes

    def block(c: Pointer, a: Pointer, b: Pointer, vectors: int) -> None:
        sums = [[Cell(constant(0, build.real, lanes)) for _ in range(vectors)] for _ in range(block_rows)]
        lines = [a + row * a_row for row in range(block_rows)]
        for row in range(block_rows):
            (c + row * c_row).prefetch()

        def step(k: Value) -> None:
            factors = [(b + k * b_step + v * lanes).load(lanes) for v in range(vectors)]
            for line, cells in zip(lines, sums, strict=True):
                value = line[k * a_step].spread(lanes)
                for cell, factor in zip(cells, factors, strict=True):
                    cell.value = fma(value, factor, cell.value)

        for k in loop(0, depth):
            step(k)
        for adding in cases((True, add > 0), (False, None)):
            for row, cells in enumerate(sums):
                for v, cell in enumerate(cells):
                    place = c + row * c_row + v * lanes
                    place.store(cell.value + place.load(lanes) if adding else cell.value)

    for panel in loop(0, (columns + (widest * lanes - 1)) // (widest * lanes)):
        left = minimum((columns + (lanes - 1)) // lanes - panel * widest, widest)
        for vectors in cases(*[(count, left.equals(count)) for count in range(widest, 0, -1)]):
            for row in loop(0, rows, block_rows):
                block(c + panel * c_panel + row * c_row, a + row * a_row, b + panel * b_panel, vectors)
