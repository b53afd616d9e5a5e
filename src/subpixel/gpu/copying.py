"""Copying between layouts and dtypes. A transposition goes through tiles, so both sides move whole lines."""

from typing import NamedTuple

import triton.language as tl
from torch import Tensor

from subpixel.core.program import ceil_div
from subpixel.gpu import program
from subpixel.gpu.launch import kernel, launch
from subpixel.gpu.plans import Grid, Tile
from subpixel.gpu.tiles import rounded

_SQUARE = Tile(32, 32)


class _Steps(NamedTuple):
    length: int
    to: int  # its stride in the destination,
    of: int  # and in the source


def copy(destination: Tensor, source: Tensor) -> None:
    """Add a step that copies ``source`` to a tensor of the same shape."""
    axes: list[_Steps] = []
    every = map(_Steps, source.shape, destination.stride(), source.stride())
    for axis in sorted([axis for axis in every if axis.length > 1], key=lambda axis: axis.to):
        if axes and axis[1:] == (axes[-1].length * axes[-1].to, axes[-1].length * axes[-1].of):
            axes[-1] = axes[-1]._replace(length=axis.length * axes[-1].length)
        else:
            axes.append(axis)
    if not (source.is_floating_point() and len(axes) in (2, 3) and axes[0].to == axes[1].of == 1):
        return program.call(Tensor.copy_, destination, source)
    columns, rows, batch = [*axes, _Steps(1, 0, 0)][:3]
    tiles = ceil_div(rows.length, _SQUARE.rows) * ceil_div(columns.length, _SQUARE.channels)
    launch(_transpose, Grid(batch.length * tiles, _SQUARE), destination, source, batch, rows, columns)


@kernel
def _transpose(
    first: tl.tensor,
    destination: tl.tensor,
    source: tl.tensor,
    batch: _Steps,
    rows: _Steps,
    columns: _Steps,
    TILE: tl.constexpr,
) -> None:
    program = first + tl.program_id(0)
    down, across = (rows.length + (TILE[0] - 1)) // TILE[0], (columns.length + (TILE[1] - 1)) // TILE[1]
    column = program % across * TILE[1] + tl.arange(0, TILE[1])[None, :]
    row = program // across % down * TILE[0] + tl.arange(0, TILE[0])[:, None]
    item, live = program // across // down, (row < rows.length) & (column < columns.length)
    values = tl.load(source + (item * batch.of + column * columns.of + row), live)
    place = destination + (item * batch.to + row * rows.to + column)
    tl.store(place, rounded(values, destination.dtype.element_ty), live)
