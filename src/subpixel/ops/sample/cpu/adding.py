"""Scatter: add each position's values to its taps, within the slab that the task owns.

A tap of weight 0 must get nothing, even of a NaN. Only the path for the border asks about each weight, so it
also takes all of a tile whose values are not finite.
"""

import contextlib
import math
from collections.abc import Callable, Iterator, Sequence

from llvmlite import ir

from subpixel.cpu.kernels.vector import (
    F64,
    I8,
    I64,
    Cell,
    Pointer,
    Value,
    as_value,
    build,
    cases,
    constant,
    fma,
    folded,
    lanes_of,
    loop,
    maximum,
    minimum,
    select,
    set_lanes,
    spans,
    when,
)
from subpixel.ops.sample.cpu.reading import (
    Channels,
    Prefetches,
    SampleTile,
    Span,
    TapPath,
    positions_of,
    stepped,
    taps_of,
)
from subpixel.ops.sample.cpu.records import PLANE, TILE
from subpixel.ops.sample.cpu.table import Slab, TapTable, is_finite, position_kind

_BATCH = 4  # vectors of positions between two rounds of prefetching


def extent_of(table: TapTable, count: Value) -> tuple[Value, Value]:
    """Return the lowest and the highest of a tile's positions on the first axis, without NaN."""
    (table.positions + count).store(table.positions[0].spread(table.lanes))
    low, high = (Cell(constant(end, position_kind(), table.lanes)) for end in (math.inf, -math.inf))
    for at in loop(0, count, table.lanes):
        p = (table.positions + at).load(table.lanes)
        low.value, high.value = minimum(p, low.value), maximum(p, high.value)
    return folded(low.value, 1, minimum).to(F64), folded(high.value, 1, maximum).to(F64)


def reaching(table: TapTable, slab: Slab, kind: ir.Type) -> Callable[[Value, Value], Value]:
    """Return a test of whether positions between two on the first axis may have a tap in the slab."""
    numbers, counts = table.numbers(0, kind), table.counts(0)
    start = select(slab.start > 0, (slab.start - counts.first - table.taps).to(kind), -math.inf)
    stop = select(slab.stop < counts.n, (slab.stop - counts.first).to(kind), math.inf)
    repeats = (counts.period > 0) | (numbers.period > 0)  # then one near the border may land anywhere
    below, above = (select(repeats, end, math.nan) for end in (numbers.interior_from, numbers.interior_to))
    return lambda low, high: ((high >= start) & (low <= stop)) | (low <= below) | (high >= above)


def pick(table: TapTable, slab: Slab, count: Value, picks: Pointer) -> Value:
    """Keep the positions that may reach the slab. ``picks`` says which they were; returns how many."""
    kept, reaches, lanes = Cell(constant(0)), reaching(table, slab, position_kind()), table.lanes
    (table.positions + count).store(constant(math.nan, position_kind(), lanes))
    for at in loop(0, count, lanes):
        p = (table.positions + at).load(lanes)
        (table.absent + at).store(select(reaches(p, p), constant(1, table.absent.kind), 0))
        for lane in range(lanes):
            (picks + kept.value).store(at + lane)
            kept.value = kept.value + table.absent[at + lane].to(I64)
    with when(kept.value < count):
        for at in loop(0, kept.value):
            for plane in (table.positions + axis * PLANE for axis in range(table.rank)):
                (plane + at).store(plane[picks[at]])
    return kept.value


def are_finite(table: TapTable, block: Channels, count: Value, values: SampleTile, by_planes: Value) -> Value:
    """Say whether the sum of a tile's values is finite."""
    rows, length = select(by_planes, block.channels, count), select(by_planes, count, block.channels)
    is_dense = length.equals(values.step)
    table.checksum.value = constant(0, build.real, table.checksum.value.lanes)
    for row in loop(0, select(is_dense, 1, rows)):
        for span in spans(select(is_dense, rows * length, length), 4):
            table.add_to_checksum([(values.start + row * values.step + at).load(lanes) for at, lanes in span])
    return is_finite(table.checksum.value).all()


def _rows(
    table: TapTable, at: Value, interior: bool, path: TapPath, lanes: int = 1, weight: Value | None = None,
    axis: int = 0,
) -> Iterator[tuple[TapPath, Value | None]]:  # fmt: skip
    """Yield each row of a position's taps, with the product of its weights on all axes but the last."""
    if axis == table.rank - 1:
        yield path, weight
        return
    for tap in taps_of(table, axis, 8 if interior else 0):
        own = (table.weight(axis, 0, tap) + at).load(lanes)
        inner = stepped(table, path, axis, tap, at, lanes, interior)
        yield from _rows(table, at, interior, inner, lanes, own if weight is None else weight * own, axis + 1)


def _add(
    places: Sequence[tuple[Value, Value | int, Value | int]], weight: Value, values: list[Value]
) -> None:
    """Add to each (address, further bytes, further reals). All loads come first, as planes often alias."""
    pixels = [(Pointer.at(address, I8) + offset).of(build.real) + more for address, offset, more in places]
    sums = [
        fma(value, weight, pixel.load(max(value.lanes, weight.lanes)))
        for pixel, value in zip(pixels, values, strict=True)
    ]
    for pixel, total in zip(pixels, sums, strict=True):
        pixel.store(total)


def _position(
    table: TapTable, image: Value, at: Value, interior: bool, values: list[Value], span: Span
) -> None:
    """Add ``values``, which are the vectors of channels that ``span`` lists, to each tap of one position."""
    for path, weight in _rows(table, at, interior, TapPath(0)):
        for tap in range(table.taps):
            offset, exists = stepped(table, path, table.rank - 1, tap, at, 1, interior)
            own = table.weight(table.rank - 1, 0, tap)[at]
            own = own if weight is None else weight * own
            with contextlib.nullcontext() if exists is None else when(exists & ~own.equals(0)):
                _add([(image, offset, channel) for channel, _ in span], own, values)


def to_pixels(table: TapTable, block: Channels, count: Value, values: SampleTile, picks: Pointer) -> None:
    """Add a tile to an image whose channels lie together."""
    for span in spans(block.channels, 4):
        for interior in (True, False):
            for at in positions_of(table, interior, count):
                with when(constant(1) > 0 if interior else table.absent[at].equals(0)):
                    image = block.start + table.starts[at].to(I64) if interior else block.start
                    row = values.start + picks[at] * values.step
                    _position(table, image, at, interior, [(row + i).load(lanes) for i, lanes in span], span)


def to_planes(
    table: TapTable, block: Channels, count: Value, values: SampleTile, picks: Pointer, ahead: Prefetches
) -> None:
    """Add a tile to an image that has a plane for each channel, up to three planes at once."""
    for first in loop(0, block.channels, 3):
        left = block.channels - first
        for together in cases((1, left.equals(1)), (2, left.equals(2)), (3, None)):
            images = [block.start + (first + index) * block.channel_step for index in range(together)]
            planes = [values.start + (first + index) * values.step for index in range(together)]
            # A row of taps is one vector. Neighbours overlap in part, and a load that meets a pending store
            # in part stalls, so they take their turns far apart.
            for lane in loop(0, table.lanes):
                for firsts in table.batches(_BATCH if table.taps**table.rank <= 8 else 1):
                    _fetch_ahead(table, firsts[0], lane, images, planes, ahead)
                    for at in (each + lane for each in firsts):
                        start = table.starts[at].to(I64)
                        _interior_position(table, images, at, start, [plane[picks[at]] for plane in planes])
    for first in table.vectors(False):
        with when(~table.absences(first)[0].all()):
            _border_vector(table, block, count, first, values, picks)


def _border_vector(
    table: TapTable, block: Channels, count: Value, at: Value, values: SampleTile, picks: Pointer
) -> None:
    """Add a vector of positions to each tap in turn. Only the lanes that count are visited, by their bits."""
    lanes = table.lanes
    is_there = ~table.absences(at)[0] & (table.counting() < (count - at).to(position_kind()))
    offsets, weights = table.starts + at, table.own.dots
    for path, weight in _rows(table, at, False, TapPath(0, is_there), lanes):
        for tap in loop(0, table.taps):
            offset, exists = stepped(table, path, table.rank - 1, tap, at, lanes, False)
            own = (table.weight(table.rank - 1, 0, tap) + at).load(lanes)
            assert exists is not None
            weights.store(own := own if weight is None else weight * own)
            offsets.store(as_value(offset))
            for lane in set_lanes(exists & ~own.equals(0)):
                pixel, row = block.start + offsets[lane].to(I64), values.start + picks[at + lane]
                for channel in loop(0, block.channels):
                    place = Pointer.at(pixel + channel * block.channel_step, build.real)
                    place.store(fma(row[channel * values.step], weights[lane], place[0]))


def _fetch_ahead(
    table: TapTable, at: Value, lane: Value, images: list[Value], planes: list[Pointer], ahead: Prefetches
) -> None:
    """Prefetch a part of the next tile in each round, since only a first round would miss the cache."""
    part = (at // table.lanes + lane * (TILE // table.lanes)) & (TILE - 1)
    ahead.fetch(part, 1)
    for image, plane in zip(images, planes, strict=True):
        (plane + part + TILE).prefetch()
        (Pointer.at(image + table.geometry.below, I8) + table.starts[part].to(I64)).prefetch()


def _interior_position(
    table: TapTable, images: Sequence[Value], at: Value, start: Value, values: list[Value]
) -> None:
    pieces, first = [], 0
    while first < table.taps:
        length = min(1 << (table.taps - first).bit_length() - 1, 4)
        weights = [table.weight(table.rank - 1, 0, tap)[at] for tap in range(first, first + length)]
        pieces.append((first, lanes_of(weights) if length > 1 else weights[0]))
        first += length

    for path, weight in _rows(table, at, True, TapPath(start)):
        for tap, own in pieces:
            shares = own if weight is None else own * weight
            _add([(image, path.offset, tap) for image in images], shares, values)
