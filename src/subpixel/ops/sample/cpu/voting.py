"""The label mode. Vectors run across positions, and labels travel as bits, as the nearest pixels do."""

import itertools
from collections.abc import Sequence

from subpixel.cpu.kernels.move import HELD_AS, decoded
from subpixel.cpu.kernels.vector import (
    I32,
    I64,
    Cell,
    Value,
    as_value,
    build,
    cases,
    loop,
    select,
    size_of,
    when,
)
from subpixel.ops.sample import labels
from subpixel.ops.sample.cpu.reading import (
    Channels,
    Prefetches,
    SampleTile,
    TapPath,
    pixels_at,
    runs,
    stepped,
)
from subpixel.ops.sample.cpu.table import TapTable, every


def across_positions(table: TapTable, block: Channels, values: SampleTile, ahead: Prefetches) -> None:
    for channel in loop(0, block.channels):
        image, plane = block.start + channel * block.channel_step, values.start + channel * values.step
        for at in table.vectors(True):
            ahead.fetch(at, 0)
            pixels_at(image + table.geometry.below, table.starts[at].to(I64)).prefetch()
            (plane + at).store(_winner(table, at, _interior_corners(table, image, at)))
        for at in table.vectors(False):
            absent, substitutes = table.absences(at)
            result = Cell(table.substituted(substitutes, block.first + channel))
            with when(~absent.all()):
                corners = _border_corners(table, image, at, table.fill(block.first + channel))
                result.value = select(absent, result.value, _winner(table, at, corners))
            (plane + at).store(result.value)


def _interior_corners(table: TapTable, image: Value, at: Value) -> list[Value]:
    starts, step = [table.starts[at + lane].to(I64) for lane in range(table.lanes)], table.steps[-1]
    rows = [image]
    for outer in table.steps[:-1]:
        rows = [row + more for row in rows for more in (0, outer)]
    cells = [Cell(_as_key(table, table.fill(0).spread(table.lanes))) for _ in range(2**table.rank)]
    for together in cases((2, step.equals(size_of(HELD_AS[build.traits.stored]))), (1, None)):
        firsts = [row + tap * step for row in rows for tap in range(0, 2, together)]
        found = [x for first in firsts for x in runs([pixels_at(first, start) for start in starts], together)]
        for cell, value in zip(cells, found, strict=True):
            cell.value = _as_key(table, value)
    return [cell.value for cell in cells]


def _border_corners(table: TapTable, image: Value, at: Value, fill: Value) -> list[Value]:
    corners = []
    for taps in itertools.product(range(2), repeat=table.rank):
        path = TapPath(0)
        for axis, tap in enumerate(taps):
            path = stepped(table, path, axis, tap, at, table.lanes, False)
        assert path.exists is not None
        pixels = pixels_at(image).gathered(select(path.exists, path.offset, 0))
        keys = [_as_key(table, x) for x in (decoded(pixels, build.traits.stored), fill)]
        corners.append(select(path.exists, *keys))
    return corners


def _winner(table: TapTable, at: Value, corners: Sequence[Value]) -> Value:
    winner = Cell(corners[0])
    with when(~every([corners[0].equals(other) for other in corners[1:]]).all()):
        fractions = [(table.fractions(axis) + at).load(table.lanes) for axis in range(table.rank)]
        winner.value = labels.vote(corners, fractions, select, Value.equals)
    key = winner.value - as_value(table.geometry.label_bias).to(winner.value.kind)
    return (key >> _spare_bits()).to(build.real) if _spare_bits() else key.bits_as(build.real)


def _as_key(table: TapTable, carried: Value) -> Value:
    """Turn the real that carries a label into an integer whose signed order is that of the labels."""
    kind = I64 if size_of(build.real) == 8 else I32
    bits = carried.to(I32) << _spare_bits() if _spare_bits() else carried.bits_as(kind)
    return bits + as_value(table.geometry.label_bias).to(kind)


def _spare_bits() -> int:
    return 8 * (size_of(build.real) - size_of(HELD_AS[build.traits.stored]))
