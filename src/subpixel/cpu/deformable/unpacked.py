"""The product of large weights with the columns of a few pixels, which would not repay packing them."""

from typing import Any

from subpixel.cpu.kernels.bridge import kernel, pointer_at
from subpixel.cpu.kernels.copy import clear, real_size
from subpixel.cpu.kernels.move import move
from subpixel.cpu.kernels.product import Lines, add_dots, dot_rows


@kernel
def multiply(m: Any, task: int) -> None:
    """A share of the rows, for a tile of pixels."""
    tiles = (m.total + m.tile - 1) // m.tile
    first, row = task % tiles * m.tile, task // tiles * m.share
    count, rows, weight = min(m.tile, m.total - first), min(m.share, m.rows - row), m.weight
    if m.bias.address:
        move(m.bias, 0, row, rows, 0, count, m.sums, m.tile, 1)
    else:
        clear(m.sums, rows * m.tile)
    for chunk in range((m.depth + m.chunk - 1) // m.chunk):
        term, terms = chunk * m.chunk, min(m.chunk, m.depth - chunk * m.chunk)
        columns, lanes = Lines(m.columns + term, m.offsets + first, count), m.spots[1]
        in_place = m.in_place and terms % lanes == 0
        height = rows if in_place else dot_rows()
        for block in range((rows + height - 1) // height):
            low, some = block * height, min(height, rows - block * height)
            left, step = m.spare, m.chunk
            if in_place:
                left = pointer_at(weight.address + row * weight.channel, left) + term
                step = weight.channel // real_size()
            else:
                if terms % lanes:
                    clear(left, some * step)
                move(weight, 0, row + low, some, term, terms, left, step, 1)
            vectors = (terms + lanes - 1) // lanes
            add_dots(m.sums + low * m.tile, m.tile, left, step, some, columns, m.spots, vectors)
    for image in range(first // m.pixels, (first + count - 1) // m.pixels + 1):
        low, high = max(first, image * m.pixels), min(first + count, (image + 1) * m.pixels)
        move(
            m.result, image, row, rows, low - image * m.pixels, high - low, m.sums + (low - first), m.tile, 1
        )
