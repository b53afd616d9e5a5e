"""Gather and dot: the sum over a sample's taps, one axis inside another.

Vectors run across positions where there are few channels, and else across channels. Across plain positions,
each row of taps is one load a position, and shuffles sort those into a vector for each tap and channel.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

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
from subpixel.ops.sample.cpu.records import PLANE, TILE, Constant
from subpixel.ops.sample.cpu.table import Table, missing

_UNROLLED = 16  # the most taps that are written out


class Values(NamedTuple):
    """A tile of results, or of their gradient. Either its channels or its positions lie together."""

    start: Pointer
    step: Value


class Block(NamedTuple):
    """Some channels of one image."""

    start: Value  # an address
    channels: Value
    channel_step: Value


class Ahead(NamedTuple):
    """Memory that a mover will soon need in one burst, to be fetched while the arithmetic runs."""

    rows: Value
    row_step: Value
    positions: Sequence[Value]  # each component's, for the next tile
    position_step: Value

    def fetch(self, at: Value, row_bytes: int) -> None:
        for line in range(0, row_bytes, 64):
            pixels_at(self.rows + line, at * self.row_step).prefetch()
        for start in self.positions:
            pixels_at(start, at * self.position_step).prefetch()


class Place(NamedTuple):
    """Where the taps chosen so far lead."""

    offset: Any
    exists: Value | None = None


def stepped(table: Table, place: Place, axis: int, tap: Any, at: Value, lanes: int, plain: bool) -> Place:
    if plain:
        return Place(place.offset + tap * table.steps[axis])
    offset = (table.offset(axis, tap) + at).load(lanes)
    offset = offset.to(I64) if lanes == 1 else offset
    exists = offset > missing()
    return Place(offset + place.offset, exists if place.exists is None else place.exists & exists)


def taps_of(table: Table, axis: int, most: int = _UNROLLED) -> Iterator[Any]:
    """The last axis is always written out."""
    unrolled = axis == table.rank - 1 or table.taps ** (table.rank - axis) <= most
    return iter(range(table.taps)) if unrolled else loop(0, table.taps)


class _Sum(NamedTuple):
    """``row`` gives, for each tap of the last axis, some vectors of these ``widths``."""

    table: Table
    at: Value
    lanes: int  # of positions
    plain: bool
    widths: Sequence[int]
    row: Callable[[Place], list[list[Value]]]
    most: int = _UNROLLED

    def total(self) -> list[Value]:
        """The weighted sum of each vector; for dot, that of the one and then its slopes, last axis first.

        To keep a flat region exactly flat, it is the central tap plus the weighted differences from that.
        """
        table, place = self.table, Place(0)
        if not build.traits.level:
            return self.over(place)
        if table.taps <= 2:
            return self.between_pairs(place)
        for axis in range(table.rank - 1):
            place = self.step(place, axis, (table.taps - 1) // 2)
        centres = self.row(place)[(table.taps - 1) // 2]

        def differences(place: Place) -> list[list[Value]]:
            return [[x - centre for x, centre in zip(tap, centres, strict=True)] for tap in self.row(place)]

        sums = self._replace(row=differences).over(Place(0))
        return [centre + total for centre, total in zip(centres, sums, strict=True)]

    def between_pairs(self, place: Place, axis: int = 0) -> list[Value]:
        """With at most two taps an axis, the first plus a share of the way to the second."""
        table = self.table
        if axis == table.rank - 1:
            first, *others = self.row(place)
        else:
            first, *others = (
                self.between_pairs(self.step(place, axis, tap), axis + 1) for tap in range(table.taps)
            )
        for second in others:
            share = (table.weight(axis, 0, 1) + self.at).load(self.lanes)
            first = [fma(high - low, share, low) for low, high in zip(first, second, strict=True)]
        return first

    def over(self, place: Place, axis: int = 0) -> list[Value]:
        """The plain sums over the axes from ``axis`` on."""
        table, is_dot = self.table, build.traits.verb == "dot"
        widths = [*self.widths, *self.widths * is_dot * (table.rank - axis)]
        cells = [Cell(constant(-0.0, build.real, lanes)) for lanes in widths]
        row = self.row(place) if axis == table.rank - 1 else []
        for tap in taps_of(table, axis, self.most):
            inner = row[tap] if row else self.over(self.step(place, axis, tap), axis + 1)
            weights = [
                (table.weight(axis, term, tap) + self.at).load(self.lanes) for term in range(table.terms)
            ]
            terms = [*[(value, weights[0]) for value in inner], *[(inner[0], slope) for slope in weights[1:]]]
            for cell, (value, weight) in zip(cells, terms, strict=True):
                cell.value = fma(value, weight, cell.value)
        return [cell.value for cell in cells]

    def step(self, place: Place, axis: int, tap: Any) -> Place:
        return stepped(self.table, place, axis, tap, self.at, self.lanes, self.plain)


def _dotted(values: Sequence[Value], grads: Sequence[Value]) -> list[Value]:
    """For gather, ``grads`` is empty and the values stay apart."""
    total = None
    for value, grad in zip(values, grads, strict=False):
        total = fma(value, grad, total)
    return list(values) if total is None else [total]


def _add_slopes(table: Table, at: Value, slopes: Sequence[Value]) -> None:
    for axis, slope in enumerate(reversed(slopes)):
        dots = table.own.dots + axis * PLANE + at
        dots.store(dots.load(slope.lanes) + slope)


def pixels_at(address: Value, offset: Any = 0) -> Pointer:
    return (Pointer.at(address, I8) + offset).of(HELD_AS[build.traits.stored])


def across_positions(table: Table, block: Block, run: Value, values: Values, ahead: Ahead) -> None:
    size = size_of(HELD_AS[build.traits.stored])
    # Planes share the addresses of a vector of positions. More than three would crowd the same cache sets.
    several = (3, 2) if table.taps**table.rank <= 4 else ()
    for channel in loop(0, block.channels, select(run > 1, run, max(several, default=1))):
        for apart, together in cases(
            *[((1, count), run.equals(count)) for count in (2, 3, 4)],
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
                _plain_vector(table, images, at, planes)
    for at in table.vectors(False):
        absent, instead = (
            (table.absent + at).load(table.lanes) > 0,
            (table.own.instead + at).load(table.lanes),
        )
        for reads in cases((False, absent.all()), (True, None)):
            for channel in loop(0, block.channels):
                plane = values.start + channel * values.step + at
                found = (
                    _border_vector(table, block.start + channel * block.channel_step, at, plane)
                    if reads
                    else []
                )
                if build.traits.verb == "gather":
                    plane.store(select(absent, instead, found[0]) if reads else instead)
                    if reads:
                        table.note([select(absent, 0, found[0])])
                else:
                    _add_slopes(table, at, found[1:])


def _plain_vector(table: Table, images: Sequence[Value], at: Value, planes: Sequence[Pointer]) -> None:
    lanes, channels, is_dot = table.lanes, len(planes), build.traits.verb == "dot"
    starts = [table.starts[at + lane].to(I64) for lane in range(lanes)]
    grads = [(plane + at).load(lanes) for plane in planes] if is_dot else []

    def row(place: Place) -> list[list[Value]]:
        rows = [[pixels_at(image + place.offset, start) for start in starts] for image in images]
        runs = [_runs(each, table.taps * channels // len(images)) for each in rows]
        found = [value for values in zip(*runs, strict=True) for value in values]
        return [_dotted(found[first : first + channels], grads) for first in range(0, len(found), channels)]

    widths, most = [lanes] * (1 if is_dot else channels), _UNROLLED if channels == 1 else 4
    found = _Sum(table, at, lanes, True, widths, row, most).total()
    if is_dot:
        _add_slopes(table, at, found[1:])
        return
    for plane, value in zip(planes, found, strict=True):
        (plane + at).store(value)
    if "float" in build.traits.stored:
        table.note(found)


def _runs(rows: Sequence[Pointer], count: int) -> list[Value]:
    """Element i of every row, for each i below ``count``. Rows are read in whole words: see ``overrun``."""
    kind, stored = rows[0].kind, build.traits.stored
    if count == 1:
        return [decoded(lanes_of([row[0] for row in rows]), stored)]
    size = size_of(kind)
    word, each = (F64, 1) if size == 8 else (F32, 4 // size)
    words: list[Value] = []
    while left := -(-count // each) - len(words):
        starts = [row.of(word) + len(words) for row in rows]
        if left >= 4 or (left == 3 and words):
            back = max(4 - left, 0)
            words += transposed(
                [joined([(start + -back).load(4) for start in starts[i::4]]) for i in range(4)]
            )[back:]
        elif left >= 2:
            words += _pairs(starts)
        else:
            words.append(lanes_of([start[0] for start in starts]))
    if each == 1:
        return [decoded(value.bits_as(kind), stored) for value in words]
    parts = [value.bits_as(I32) >> 8 * size * part for value in words for part in range(each)]
    return [decoded(part.to(I8 if size == 1 else I16), stored) for part in parts[:count]]


def _pairs(starts: Sequence[Pointer]) -> list[Value]:
    """Two words of each row. The order of the loads leaves only shuffles within 128-bit groups."""
    lanes = len(starts)
    halves = [
        joined([starts[first + half + i].load(2) for first in range(0, lanes, 4) for i in (0, 1)])
        for half in (0, 2)
    ]
    picks = [first + side + i for first in range(0, lanes, 4) for side in (0, lanes) for i in (0, 2)]
    return [shuffle(halves[0], halves[1], [pick + part for pick in picks]) for part in (0, 1)]


def _border_vector(table: Table, image: Value, at: Value, plane: Pointer) -> list[Value]:
    lanes, fill = table.lanes, table.geometry.constants[Constant.FILL]
    grads = [plane.load(lanes)] if build.traits.verb == "dot" else []

    def row(place: Place) -> list[list[Value]]:
        found = []
        for tap in range(table.taps):
            offset, exists = stepped(table, place, table.rank - 1, tap, at, lanes, False)
            assert exists is not None
            pixels = pixels_at(image).gathered(select(exists, offset, 0))
            found.append(_dotted([select(exists, decoded(pixels, build.traits.stored), fill)], grads))
        return found

    return _Sum(table, at, lanes, False, [lanes], row, 4).total()


def positions_of(table: Table, plain: bool, count: Value) -> Iterator[Value]:
    for first in table.vectors(plain):
        yield from loop(first, select(first + table.lanes < count, first + table.lanes, count))


def across_channels(table: Table, block: Block, count: Value, values: Values) -> None:
    for span in spans(block.channels, 4):
        for at in positions_of(table, True, count):
            _position(table, block.start + table.starts[at].to(I64), at, span, values, True)
        for at in positions_of(table, False, count):
            for reads in cases((True, table.absent[at].equals(0)), (False, None)):
                if reads:
                    _position(table, block.start, at, span, values, False)
                elif build.traits.verb == "gather":
                    for channel, lanes in span:
                        (values.start + at * values.step + channel).store(table.own.instead[at].spread(lanes))


def _position(
    table: Table, image: Value, at: Value, span: Sequence[Any], values: Values, plain: bool
) -> None:
    is_dot, fill = build.traits.verb == "dot", table.geometry.constants[Constant.FILL]
    places = [(values.start + at * values.step + channel, lanes) for channel, lanes in span]
    grads = [place.load(lanes) for place, lanes in places] if is_dot else []

    def row(place: Place) -> list[list[Value]]:
        found = []
        for tap in range(table.taps):
            offset, exists = stepped(table, place, table.rank - 1, tap, at, 1, plain)
            pixel = pixels_at(image, offset if exists is None else select(exists, offset, 0))
            read = [decoded((pixel + channel).load(lanes), build.traits.stored) for channel, lanes in span]
            found.append(_dotted(read if exists is None else [select(exists, x, fill) for x in read], grads))
        return found

    widths = [lanes for _, lanes in span[: 1 if is_dot else None]]
    found = _Sum(table, at, 1, plain, widths, row, 8 if plain else 0).total()
    if is_dot:
        _add_slopes(table, at, [folded(slope, 1, Value.__add__) for slope in found[1:]])
        return
    for (place, _), value in zip(places, found, strict=True):
        place.store(value)
    if "float" in build.traits.stored or not plain:
        table.note(found)
