"""Gather and dot: the sum over a sample's taps, one axis inside another.

Vectors run across positions where there are few channels, and else across channels. Across interior
positions, a row of taps is one load each, and shuffles sort those into a vector for each tap and channel.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from subpixel.core.program import ceil_div
from subpixel.cpu.kernels.move import HELD_AS, decoded
from subpixel.cpu.kernels.vector import (
    F32,
    F64,
    I8,
    I16,
    I32,
    I64,
    Cell,
    Pointer,
    Value,
    build,
    cases,
    constant,
    fma,
    folded,
    joined,
    lanes_of,
    loop,
    select,
    shuffle,
    size_of,
    spans,
    transposed,
)
from subpixel.ops.sample.cpu.records import PLANE, TILE
from subpixel.ops.sample.cpu.table import TapTable, missing

Span = Sequence[tuple[Value | int, int]]  # the first channel and the lanes of some vectors

_UNROLLED = 16  # the most taps that are written out


class SampleTile(NamedTuple):
    """Points to a tile of results, or of their gradient. Its channels or its positions lie together."""

    start: Pointer
    step: Value


class Channels(NamedTuple):
    """Points to some channels of one image."""

    start: Value  # an address
    channels: Value
    channel_step: Value
    first: Value  # the number of the first


class Prefetches(NamedTuple):
    """Names memory that a mover will soon need in one burst, to fetch while the arithmetic runs."""

    rows: Value
    row_step: Value
    positions: Sequence[Value]  # each component's, for the next tile
    position_step: Value

    def fetch(self, at: Value, row_bytes: int) -> None:
        for line in range(0, row_bytes, 64):
            pixels_at(self.rows + line, at * self.row_step).prefetch()
        for start in self.positions:
            pixels_at(start, at * self.position_step).prefetch()


class TapPath(NamedTuple):
    """Holds the offset that one tap on each axis so far leads to, and whether all of those exist."""

    offset: Value | int
    exists: Value | None = None


def stepped(
    table: TapTable, path: TapPath, axis: int, tap: Value | int, at: Value, lanes: int, interior: bool
) -> TapPath:
    if interior:
        return TapPath(path.offset + tap * table.steps[axis])
    offset = (table.offset(axis, tap) + at).load(lanes)
    offset = offset.to(I64) if lanes == 1 else offset
    exists = offset > missing()
    return TapPath(offset + path.offset, exists if path.exists is None else path.exists & exists)


def taps_of(table: TapTable, axis: int, most: int = _UNROLLED) -> Iterator[Value | int]:
    """Yield an axis's taps: unrolled on the last axis or up to ``most`` in all, else from a loop."""
    unrolled = axis == table.rank - 1 or table.taps ** (table.rank - axis) <= most
    return iter(range(table.taps)) if unrolled else loop(0, table.taps)


class _Sum(NamedTuple):
    """Sums over the taps. For each tap of the last axis, ``row`` gives vectors of these ``widths``."""

    table: TapTable
    at: Value
    lanes: int  # of positions
    interior: bool
    widths: Sequence[int]
    row: Callable[[TapPath], list[list[Value]]]
    most: int = _UNROLLED

    def total(self) -> list[Value]:
        """Return each vector's weighted sum. ``dot`` has one, followed by its slopes, last axis first.

        To keep a flat region exactly flat, it is the central tap plus the weighted differences from that.
        """
        table, path = self.table, TapPath(0)
        if not build.traits.keeps_flat:
            return self.over(path)
        if table.taps <= 2:
            return self.between_pairs(path)
        for axis in range(table.rank - 1):
            path = self.step(path, axis, (table.taps - 1) // 2)
        centres = self.row(path)[(table.taps - 1) // 2]

        def differences(path: TapPath) -> list[list[Value]]:
            return [[x - centre for x, centre in zip(tap, centres, strict=True)] for tap in self.row(path)]

        sums = self._replace(row=differences).over(TapPath(0))
        return [centre + total for centre, total in zip(centres, sums, strict=True)]

    def between_pairs(self, path: TapPath, axis: int = 0) -> list[Value]:
        """With at most two taps an axis, add to the first a share of the way to the second."""
        table = self.table
        if axis == table.rank - 1:
            first, *others = self.row(path)
        else:
            paths = (self.step(path, axis, tap) for tap in range(table.taps))
            first, *others = (self.between_pairs(each, axis + 1) for each in paths)
        for second in others:
            share = self.weight(axis, 0, 1)
            first = [fma(high - low, share, low) for low, high in zip(first, second, strict=True)]
        return first

    def over(self, path: TapPath, axis: int = 0) -> list[Value]:
        """Return the plain sums over the axes from ``axis`` on."""
        table, is_dot = self.table, build.traits.kernel == "dot"
        widths = [*self.widths, *self.widths * is_dot * (table.rank - axis)]
        cells = [Cell(constant(-0.0, build.real, lanes)) for lanes in widths]
        row = self.row(path) if axis == table.rank - 1 else []
        for number, tap in enumerate(taps_of(table, axis, self.most)):
            inner = row[number] if row else self.over(self.step(path, axis, tap), axis + 1)
            weight, *slopes = (self.weight(axis, term, tap) for term in range(table.terms))
            terms = [*[(value, weight) for value in inner], *[(inner[0], slope) for slope in slopes]]
            for cell, (value, weight) in zip(cells, terms, strict=True):
                cell.value = fma(value, weight, cell.value)
        return [cell.value for cell in cells]

    def weight(self, axis: int, term: int, tap: Value | int) -> Value:
        return (self.table.weight(axis, term, tap) + self.at).load(self.lanes)

    def step(self, path: TapPath, axis: int, tap: Value | int) -> TapPath:
        return stepped(self.table, path, axis, tap, self.at, self.lanes, self.interior)


def _dotted(values: Sequence[Value], grads: Sequence[Value]) -> list[Value]:
    """Return the dot product of the two. For ``gather``, ``grads`` is empty and the values stay apart."""
    total = None
    for value, grad in zip(values, grads, strict=False):
        total = fma(value, grad, total)
    return list(values) if total is None else [total]


def _add_slopes(table: TapTable, at: Value, slopes: Sequence[Value]) -> None:
    for axis, slope in enumerate(reversed(slopes)):
        dots = table.own.dots + axis * PLANE + at
        dots.store(dots.load(slope.lanes) + slope)


def pixels_at(address: Value, offset: Value | int = 0) -> Pointer:
    return (Pointer.at(address, I8) + offset).of(HELD_AS[build.traits.stored])


def across_positions(
    table: TapTable, block: Channels, interleaved: Value, values: SampleTile, ahead: Prefetches
) -> None:
    size = size_of(HELD_AS[build.traits.stored])
    # Planes share the addresses of a vector of positions. More than three would crowd the same cache sets.
    several = (3, 2) if table.taps**table.rank <= 4 else ()
    for channel in loop(0, block.channels, select(interleaved > 1, interleaved, max(several, default=1))):
        for apart, together in cases(
            *[((1, count), interleaved.equals(count)) for count in (2, 3, 4)],
            *[((count, 1), block.channels - channel >= count) for count in several],
            ((1, 1), None),
        ):
            planes = [values.start + (channel + index) * values.step for index in range(apart * together)]
            images = [block.start + (channel + index) * block.channel_step for index in range(apart)]
            for at in table.vectors(True):
                ahead.fetch(at, together * size * table.lanes)
                for lane in range(0, table.lanes * (table.rank > 1), 4 if together * size > 4 else 8):
                    for image in images:
                        pixels_at(image + table.geometry.below, table.starts[at + lane].to(I64)).prefetch()
                for plane in planes[1:apart]:
                    (plane + at + TILE // 2).prefetch()
                _interior_vector(table, images, at, planes)
    for at in table.vectors(False):
        absent, substitutes = table.absences(at)
        for reads in cases((False, absent.all()), (True, None)):
            for channel in loop(0, block.channels):
                plane = values.start + channel * values.step + at
                image = block.start + channel * block.channel_step
                found = _border_vector(table, image, at, plane, block.first + channel) if reads else []
                if build.traits.kernel == "gather":
                    instead = table.substituted(substitutes, block.first + channel)
                    plane.store(select(absent, instead, found[0]) if reads else instead)
                    if reads:
                        table.add_to_checksum([select(absent, 0, found[0])])
                else:
                    _add_slopes(table, at, found[1:])


def _interior_vector(table: TapTable, images: Sequence[Value], at: Value, planes: Sequence[Pointer]) -> None:
    lanes, channels, is_dot = table.lanes, len(planes), build.traits.kernel == "dot"
    starts = [table.starts[at + lane].to(I64) for lane in range(lanes)]
    grads = [(plane + at).load(lanes) for plane in planes] if is_dot else []

    def row(path: TapPath) -> list[list[Value]]:
        rows = [[pixels_at(image + path.offset, start) for start in starts] for image in images]
        loaded = [runs(each, table.taps * channels // len(images)) for each in rows]
        found = [value for values in zip(*loaded, strict=True) for value in values]
        return [_dotted(found[first : first + channels], grads) for first in range(0, len(found), channels)]

    widths, most = [lanes] * (1 if is_dot else channels), _UNROLLED if channels == 1 else 4
    found = _Sum(table, at, lanes, True, widths, row, most).total()
    if is_dot:
        _add_slopes(table, at, found[1:])
        return
    for plane, value in zip(planes, found, strict=True):
        (plane + at).store(value)
    if "float" in build.traits.stored:
        table.add_to_checksum(found)


def runs(rows: Sequence[Pointer], count: int) -> list[Value]:
    """Return a vector of element i of every row, for each i below ``count``. It reads whole words."""
    kind, stored = rows[0].kind, build.traits.stored
    if count == 1:
        return [decoded(lanes_of([row[0] for row in rows]), stored)]
    size = size_of(kind)
    word, each = (F64, 1) if size == 8 else (F32, 4 // size)
    words: list[Value] = []
    while left := ceil_div(count, each) - len(words):
        starts = [row.of(word) + len(words) for row in rows]
        if left >= 4 or (left == 3 and words):
            back = max(4 - left, 0)
            loaded = [joined([(start + -back).load(4) for start in starts[i::4]]) for i in range(4)]
            words += transposed(loaded)[back:]
        elif left >= 2:
            words += pairs(starts)
        else:
            words.append(lanes_of([start[0] for start in starts]))
    if each == 1:
        return [decoded(value.bits_as(kind), stored) for value in words]
    parts = [value.bits_as(I32) >> 8 * size * part for value in words for part in range(each)]
    return [decoded(part.to(I8 if size == 1 else I16), stored) for part in parts[:count]]


def pairs(starts: Sequence[Pointer]) -> list[Value]:
    """Load two words of each row. The order of the loads leaves only shuffles within 128-bit groups."""
    lanes = len(starts)
    halves = [
        joined([starts[first + half + i].load(2) for first in range(0, lanes, 4) for i in (0, 1)])
        for half in (0, 2)
    ]
    picks = [first + side + i for first in range(0, lanes, 4) for side in (0, lanes) for i in (0, 2)]
    return [shuffle(halves[0], halves[1], [pick + part for pick in picks]) for part in (0, 1)]


def _border_vector(table: TapTable, image: Value, at: Value, plane: Pointer, channel: Value) -> list[Value]:
    lanes, fill = table.lanes, table.fill(channel)
    grads = [plane.load(lanes)] if build.traits.kernel == "dot" else []

    def row(path: TapPath) -> list[list[Value]]:
        found = []
        for tap in range(table.taps):
            offset, exists = stepped(table, path, table.rank - 1, tap, at, lanes, False)
            assert exists is not None
            pixels = pixels_at(image).gathered(select(exists, offset, 0))
            found.append(_dotted([select(exists, decoded(pixels, build.traits.stored), fill)], grads))
        return found

    return _Sum(table, at, lanes, False, [lanes], row, 4).total()


def positions_of(table: TapTable, interior: bool, count: Value) -> Iterator[Value]:
    for first in table.vectors(interior):
        yield from loop(first, select(first + table.lanes < count, first + table.lanes, count))


def across_channels(table: TapTable, block: Channels, count: Value, values: SampleTile) -> None:
    for span in spans(block.channels, 4):
        for at in positions_of(table, True, count):
            moved = block._replace(start=block.start + table.starts[at].to(I64))
            _position(table, moved, at, span, values, True)
        for at in positions_of(table, False, count):
            for reads in cases((True, table.absent[at].equals(0)), (False, None)):
                if reads:
                    _position(table, block, at, span, values, False)
                elif build.traits.kernel == "gather":
                    for channel, lanes in span:
                        out = values.start + at * values.step + channel
                        instead = table.substituted(table.own.substitutes[at], block.first + channel, lanes)
                        out.store(instead.spread(lanes))


def _position(
    table: TapTable, block: Channels, at: Value, span: Span, values: SampleTile, interior: bool
) -> None:
    is_dot = build.traits.kernel == "dot"
    fills = [table.fill(block.first + channel, lanes) for channel, lanes in span]
    places = [(values.start + at * values.step + channel, lanes) for channel, lanes in span]
    grads = [place.load(lanes) for place, lanes in places] if is_dot else []

    def row(path: TapPath) -> list[list[Value]]:
        found = []
        for tap in range(table.taps):
            offset, exists = stepped(table, path, table.rank - 1, tap, at, 1, interior)
            pixel = pixels_at(block.start, offset if exists is None else select(exists, offset, 0))
            read = [decoded((pixel + channel).load(lanes), build.traits.stored) for channel, lanes in span]
            if exists is not None:
                read = [select(exists, x, fill) for x, fill in zip(read, fills, strict=True)]
            found.append(_dotted(read, grads))
        return found

    widths = [lanes for _, lanes in span[: 1 if is_dot else None]]
    found = _Sum(table, at, 1, interior, widths, row, 8 if interior else 0).total()
    if is_dot:
        _add_slopes(table, at, [folded(slope, 1, Value.__add__) for slope in found[1:]])
        return
    for (place, _), value in zip(places, found, strict=True):
        place.store(value)
    if "float" in build.traits.stored or not interior:
        table.add_to_checksum(found)
