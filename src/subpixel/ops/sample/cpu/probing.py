"""Antialiasing: a tile is visited once for each of the probes that ``ops.sample.probes`` describes."""

import math
from collections.abc import Iterator, Sequence

from subpixel.cpu.kernels.vector import (
    F64,
    I64,
    Cell,
    Pointer,
    Value,
    absolute,
    build,
    cases,
    constant,
    floor,
    fma,
    folded,
    intrinsic,
    loop,
    maximum,
    select,
    size_of,
)
from subpixel.ops.sample import probes
from subpixel.ops.sample.cpu.reading import Channels, SampleTile
from subpixel.ops.sample.cpu.records import PLANE
from subpixel.ops.sample.cpu.table import TapTable, every, is_finite

_USE = probes.Functions(select, floor, lambda value: intrinsic("sqrt", value))
_CENTRE, _WIDTH, _INSET, _STEP = range(4)  # the rows of `Buffers.footprints` for an axis


def _plane(table: TapTable, axis: int, row: int) -> Pointer:
    return table.own.footprints + (axis * (_STEP + table.rank) + row) * PLANE


def _share(table: TapTable, row: int) -> Pointer:
    """Row 0 has the present probe's share of each output, and the next rows that of each slope."""
    return table.own.shares + row * PLANE


def note_footprints(table: TapTable, at: Value, columns: Sequence[Sequence[Value]]) -> None:
    """Keep the footprints of a vector of positions, from their derivative along each axis of the result."""
    for axis, column in enumerate(columns):
        width, inset, step = probes.footprint(column, table.counts(axis, F64).widest, table.taps == 2, _USE)
        for row, value in enumerate((width, inset, *step), _WIDTH):
            (_plane(table, axis, row) + at).store(value.spread(table.lanes))


class Probes:
    """The probes of a tile whose positions have just been placed."""

    def __init__(self, table: TapTable, count: Value) -> None:
        self.table, self.count, self.axes, self.is_linear = table, count, range(table.rank), table.taps == 2
        self.scales = _share(table, 1 + table.rank)  # by which each output's weights add up to 1
        self.edges = []
        for axis in self.axes:  # only a constant border has any
            numbers, is_blank = table.numbers(axis), table.counts(axis).blank > 0
            last = select(is_blank, numbers.highest + numbers.lowest, math.inf)
            self.edges.append((select(is_blank, constant(0, F64), -math.inf), last))
        self.reaches, self.is_clear = self._survey()
        for at in self._vectors():
            total = constant(1, build.real, table.lanes)
            for axis, reach in enumerate(self.reaches):
                own = Cell(self._weight(axis, at, constant(0)))
                for distance in loop(1, reach + 1):
                    own.value = own.value + 2 * self._weight(axis, at, distance)
                total = total * own.value
            (self.scales + at).store(constant(1, build.real) / total)

    def _vectors(self) -> Iterator[Value]:
        return loop(0, self.count, self.table.lanes)

    def _load(self, axis: int, row: int, at: Value) -> Value:
        return (_plane(self.table, axis, row) + at).load(self.table.lanes)

    def _weight(self, axis: int, at: Value, index: Value) -> Value:
        width = self._load(axis, _WIDTH, at).to(build.real)
        return probes.weight(absolute(index.to(build.real)), width, self.is_linear, _USE)

    def _survey(self) -> tuple[list[Value], Value]:
        """Return the longest reach on each axis, and whether all probes are clear of the edges.

        An output whose probes are all outside keeps only one.
        """
        table, lanes = self.table, self.table.lanes
        longest, is_clear = [Cell(constant(0, F64, lanes)) for _ in self.axes], Cell(constant(0).equals(0))
        for at in self._vectors():
            widths = [self._load(axis, _WIDTH, at) for axis in self.axes]
            reaches = [probes.reach(width, self.is_linear, _USE) for width in widths]
            touches, clears = [table.counting() < (self.count - at).to(F64)], []
            for axis, (first, last) in enumerate(self.edges):
                p, numbers = (table.positions + axis * PLANE + at).load(lanes), table.numbers(axis)
                (_plane(table, axis, _CENTRE) + at).store(p)
                spans = [x * absolute(self._load(own, _STEP + axis, at)) for own, x in enumerate(reaches)]
                span = sum(spans[1:], spans[0])
                touches += [p + span >= numbers.lowest, p - span <= numbers.highest]
                clears += [p - span >= first, p + span < last]
            is_clear.value = is_clear.value & (every(clears) | ~every(touches)).all()
            for axis, cell in enumerate(longest):
                (_plane(table, axis, _WIDTH) + at).store(select(every(touches), widths[axis], 1))
                cell.value = maximum(cell.value, select(every(touches), reaches[axis], 0))
        return [folded(cell.value, 1, maximum).to(I64) for cell in longest], is_clear.value

    def each(self) -> Iterator[Value]:
        """Put each probe's positions into the table, the central one's first. Yield whether it is that."""
        table, sides = self.table, [2 * reach + 1 for reach in self.reaches]
        total = math.prod(sides[1:], start=sides[0])
        for number in loop(0, total):
            rest, indices = number + total // 2, list[Value]()
            for side, reach in zip(sides[::-1], self.reaches[::-1], strict=True):
                rest, indices = rest // side, [rest % side - reach, *indices]
            for is_clear in cases((True, self.is_clear), (False, None)):
                for at in self._vectors():
                    self._place(at, indices, is_clear)
                    if build.traits.kernel == "dot":
                        table.snap(at)
            yield number.equals(0)

    def _place(self, at: Value, indices: Sequence[Value], is_clear: bool) -> None:
        table, share, resting = self.table, (self.scales + at).load(self.table.lanes), []
        for axis, index in enumerate(indices):
            share = share * self._weight(axis, at, index)
        for axis, (first, last) in enumerate(self.edges):
            p, offset, inner = self._load(axis, _CENTRE, at), constant(-0.0, F64), constant(-0.0, F64)
            for own, index in enumerate(indices):
                step, inset = self._load(own, _STEP + axis, at), self._load(own, _INSET, at)
                offset, inner = fma(step, index.to(F64), offset), fma(step, inset * index.to(F64), inner)
            if not is_clear:  # a probe that rests on an edge has no derivative across it
                offset, rests = probes.at_the_edge(offset, inner, first - p, last - p, _USE)
                share = select(rests & (table.counts(axis).order > 0), 0, share)
                resting.append(rests)
            (table.positions + axis * PLANE + at).store(p + offset)
        (_share(table, 0) + at).store(share)
        for axis in self.axes if build.traits.kernel == "dot" else ():
            (_share(table, 1 + axis) + at).store(share if is_clear else select(resting[axis], 0, share))

    def _weighted(self, values: Value, row: int, at: Value) -> Value:
        share = (_share(self.table, row) + at).load(self.table.lanes)
        return select(share.equals(0), 0, values) * share

    def _places(self, block: Channels, values: SampleTile) -> Iterator[tuple[Value, Pointer, Pointer]]:
        """Yield each vector of each channel, where its values are, and where there is room for two more."""
        for channel in loop(0, block.channels):
            for at in self._vectors():
                place = values.start + channel * values.step + at
                yield at, place, self.table.own.sums + 2 * channel * PLANE + at

    def averaging(self, block: Channels, values: SampleTile) -> Iterator[None]:
        """Have the loop's body write each probe's ``values``, and then leave their mean there.

        It is the central probe plus the weighted differences from that, which keeps a flat region exact.
        """
        lanes = self.table.lanes
        for is_central in self.each():
            yield
            for starts in cases((True, is_central), (False, None)):
                for at, place, total in self._places(block, values):
                    value, zero = place.load(lanes), constant(0, build.real, lanes)
                    if starts:
                        (total + PLANE).store(
                            select(is_finite(value), value, 0) if build.traits.keeps_flat else zero
                        )
                    term = self._weighted(value - (total + PLANE).load(lanes), 0, at)
                    total.store(term if starts else term + total.load(lanes))
        for _, place, total in self._places(block, values):
            place.store(total.load(lanes) + (total + PLANE).load(lanes))

    def averaging_slopes(self) -> Iterator[None]:
        """Have the loop's body write each probe's ``dots``, and then leave their mean there."""
        own, lanes = self.table.own, self.table.lanes
        own.sums.clear(size := constant(self.table.rank * PLANE * size_of(build.real)))
        for _ in self.each():
            yield
            for at in self._vectors():
                for axis in self.axes:
                    total, slope = own.sums + axis * PLANE + at, (own.dots + axis * PLANE + at).load(lanes)
                    total.store(total.load(lanes) + self._weighted(slope, 1 + axis, at))
        own.dots.copy_from(own.sums, size)

    def shares_of(self, block: Channels, values: SampleTile) -> SampleTile:
        """Return the present probe's share of ``values``."""
        for at, place, target in self._places(block, values):
            target.store(self._weighted(place.load(self.table.lanes), 0, at))
        return SampleTile(self.table.own.sums, constant(2 * PLANE))
