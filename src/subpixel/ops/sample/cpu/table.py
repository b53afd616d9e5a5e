"""A tile's tap table: from positions to the offsets and weights of their taps.

This is the only place where data decides an address. A vector of positions is *interior* if all its taps
are pixels and no rule of the border applies: one offset then locates them all. For any other, each tap of
each axis has an offset of its own, from an index that is clamped last of all.
"""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

from llvmlite import ir

from subpixel.core.taps import FAR
from subpixel.cpu.kernels.vector import (
    F32,
    F64,
    I32,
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
    lanes_of,
    loop,
    maximum,
    minimum,
    select,
    when,
)
from subpixel.ops.sample import labels
from subpixel.ops.sample.cpu.records import OWN_FILL, PLANE, Buffers, Constant, Counts, Geometry, Numbers

_LISTED = PLANE // 4  # the most vectors of a tile


def width() -> int:
    """Count the positions of a vector. With several taps each needs an address in a register, so eight."""
    return min(
        max(build.lanes, 8 if build.traits.votes and build.lanes > 2 else 4),
        16 if build.traits.unweighted else 8,
    )


def position_kind() -> ir.Type:
    return F64 if build.traits.float64_positions else F32


def offset_kind() -> ir.Type:
    return I64 if build.traits.wide_offsets else I32


def missing() -> int:
    """Return the offset that marks a tap without a pixel. Real offsets may be negative, but less so."""
    return -(2 ** (offset_kind().width - 2))


def is_finite(value: Value) -> Value:
    return (value - value).equals(0)


class Slab(NamedTuple):
    """Limits a task to the pixels from ``start`` to ``stop`` on the first axis."""

    start: Value
    stop: Value


class TapTable:
    """Writes the code that fills a worker's table, and that loops over it."""

    def __init__(self, geometry: Geometry, own: Buffers) -> None:
        self.geometry, self.own = geometry, own
        self.rank, self.taps, self.lanes = build.traits.rank, build.traits.taps, width()
        self.positions = own.positions.of(position_kind())
        self.starts, self.offsets = own.starts.of(offset_kind()), own.offsets.of(offset_kind())
        self.absent = own.absent.of(I32)
        self.terms = 2 if build.traits.kernel == "dot" else 1
        self.steps = [self.counts(axis).step for axis in range(self.rank)]
        # The sum of the results so far, which shows whether any of them is not finite.
        self.checksum = Cell(constant(0, build.real, max(build.lanes, self.lanes)))
        self._listed = {interior: Cell(constant(0)) for interior in (True, False)}

    def numbers(self, axis: Value | int, kind: ir.Type = None) -> Numbers:
        return numbers_of(self.geometry.numbers, axis, kind or position_kind())

    def counts(self, axis: Value | int, kind: ir.Type = I64) -> Counts:
        return Counts._make(_row(self.geometry.counts, len(Counts._fields), axis, kind))

    def counting(self) -> Value:
        return lanes_of([constant(lane, position_kind()) for lane in range(self.lanes)])

    def fill(self, channel: Value | int, lanes: int = 1) -> Value:
        """Return the value of a missing pixel in so many channels from ``channel`` on."""
        if not build.traits.has_fills:
            return self.geometry.constants[Constant.FILL]
        return (self.geometry.constants + Constant.FILLS + channel).load(lanes)

    def substituted(self, substitutes: Value, channel: Value, lanes: int = 1) -> Value:
        """Return the results that ``substitutes`` stand for, in so many channels from ``channel`` on."""
        if not build.traits.has_fills:
            return substitutes
        return select(substitutes.equals(OWN_FILL), self.fill(channel, lanes), substitutes)

    def add_to_checksum(self, results: Sequence[Value]) -> None:
        total = sum(results[1:], results[0])
        self.checksum.value = self.checksum.value + total.widened(self.checksum.value.lanes)

    def weight(self, axis: Value | int, term: int, tap: Value | int) -> Pointer:
        """Term 0 is the weight, and term 1 its slope."""
        return self.own.weights + ((axis * self.terms + term) * self.taps + tap) * PLANE

    def fractions(self, axis: Value | int) -> Pointer:
        """In the label mode, these integers take the place of the weights."""
        return self.weight(axis, 0, 0).of(I32)

    def offset(self, axis: Value | int, tap: Value | int) -> Pointer:
        return self.offsets + (axis * self.taps + tap) * PLANE

    def absences(self, at: Value) -> tuple[Value, Value]:
        """Return which positions of a vector have no sample, and the results that stand in for those."""
        return (self.absent + at).load(self.lanes) > 0, (self.own.substitutes + at).load(self.lanes)

    def vectors(self, interior: bool) -> Iterator[Value]:
        """Yield the first position of each interior vector, or of each other one."""
        for index in loop(0, self._listed[interior].value):
            yield self.own.lists[index + (0 if interior else _LISTED)]

    def batches(self, size: int) -> Iterator[list[Value]]:
        """Yield the interior vectors, ``size`` at a time and then the rest singly."""
        listed = self._listed[True].value
        for index in loop(0, listed - (size - 1), size):
            yield [self.own.lists[index + more] for more in range(size)]
        for index in loop(listed - listed % size, listed) if size > 1 else ():
            yield [self.own.lists[index]]

    def locate(self, count: Value, slab: Slab | None = None, has_interior: Value | None = None) -> None:
        """Fill the table for the first ``count`` positions, and for the copies that round them up.

        Unless ``has_interior`` holds, each of them is treated like one near the border.
        """
        kind, lanes = position_kind(), self.lanes
        numbers = [self.numbers(axis) for axis in range(self.rank)]
        counts = [self.counts(axis, offset_kind()) for axis in range(self.rank)]
        bounds = [(each.interior_from, each.interior_to) for each in numbers]
        if slab is not None:
            first, half = counts[0].first.to(I64), 0.5 * (self.taps % 2)
            low, high = (slab.start - first).to(kind), (slab.stop - first - (self.taps - 1)).to(kind)
            bounds[0] = maximum(bounds[0][0], low - 0.99 * half), minimum(bounds[0][1], high - 1.01 * half)
        if has_interior is not None:
            bounds[0] = select(has_interior, bounds[0][0], math.inf), bounds[0][1]
        for axis in range(self.rank):
            plane = self.positions + axis * PLANE
            (plane + count).store(plane[count - 1].spread(lanes))
        for cell in self._listed.values():
            cell.value = constant(0)
        for at in loop(0, count, lanes):
            p = [(self.positions + axis * PLANE + at).load(lanes) for axis in range(self.rank)]
            tests = [(value > low) & (value < high) for value, (low, high) in zip(p, bounds, strict=True)]
            is_interior = every(tests).all() if slab is None else every(tests).all() & (at + lanes <= count)
            for interior, holds in (True, is_interior), (False, ~is_interior):  # A branch would be a guess.
                listed = self._listed[interior]
                (self.own.lists + listed.value + (0 if interior else _LISTED)).store(at)
                listed.value = listed.value + holds.to(I64, signed=False)
            start = constant(0, offset_kind(), lanes)  # This and the weights serve only an interior vector.
            for axis, each in enumerate(counts):
                whole, fraction = self.split(p[axis])
                start = start + (whole.to(I32).to(offset_kind()) + each.first) * each.step
                self._weigh(axis, at, fraction, (None, None))
            (self.starts + at).store(start)
        self.locate_each_tap(lambda: self.vectors(False), slab)

    def locate_each_tap(self, vectors: Callable[[], Iterable[Value]], slab: Slab | None = None) -> None:
        """Give each tap of some vectors of positions an offset of its own, as near the border."""
        geometry, lanes = self.geometry, self.lanes
        limits = [self.numbers(axis) for axis in range(self.rank)]
        outside, unknown = geometry.constants[Constant.OUTSIDE], geometry.constants[Constant.UNKNOWN]
        for at in vectors():
            self.snap(at)
            p = [(self.positions + axis * PLANE + at).load(lanes) for axis in range(self.rank)]
            inside = every([(x >= own.lowest) & (x <= own.highest) for x, own in zip(p, limits, strict=True)])
            known = every([x.equals(x) for x in p]) | (geometry.drops_nan > 0)
            (self.own.substitutes + at).store(select(known, outside, unknown))
            (self.absent + at).store(select(inside, constant(0, I32), 1))
        for axis in loop(0, self.rank):
            numbers, counts = self.numbers(axis), self.counts(axis, offset_kind())
            for at in vectors():
                with when(~self.absences(at)[0].all()):
                    self._locate_near_border(axis, numbers, counts, at, slab)

    def snap(self, at: Value) -> None:
        """Move each position of a vector that is a whole number but for rounding errors onto that number."""
        for axis in range(self.rank * build.traits.float64_positions):
            p = (plane := self.positions + axis * PLANE + at).load(self.lanes)
            whole = (p + 1.5 * 2.0**52) - 1.5 * 2.0**52
            plane.store(select(absolute(p - whole) <= self.numbers(0).slack, whole, p))

    def split(self, p: Value) -> tuple[Value, Value]:
        """Return the whole number that places the taps, and the fraction beyond it."""
        whole = floor(p)
        if self.taps % 2:
            # Adding a half in float32 would round some positions up that float64 leaves below.
            up = floor(p + 0.5) if p.kind == F64 else select(p - whole >= 0.5, whole + 1, whole)
            if self.taps == 1:
                odd_tie = (up - p).equals(0.5) & (floor(up * 0.5) * 2 < up)
                up = select(odd_tie & (self.geometry.to_even > 0), up - 1, up)
            whole = up
        return whole, p - whole if build.traits.votes else (p - whole).to(build.real)

    def _weigh(self, axis: Value | int, at: Value, fraction: Value, factors: Sequence[Value | None]) -> None:
        if build.traits.votes:
            (self.fractions(axis) + at).store((fraction * labels.ONE).to(I32))
            return
        for term in range(self.terms):
            for tap in range(self.taps):
                row = self.geometry.polynomials + ((axis * 2 + term) * self.taps + tap) * self.taps
                powers = range(max(self.taps - 1 - term, 0), -1, -1)
                weight = row[powers[0]].spread(self.lanes)
                for power in powers[1:]:
                    weight = fma(weight, fraction, row[power])
                factor = factors[term]
                (self.weight(axis, term, tap) + at).store(weight if factor is None else weight * factor)

    def _locate_near_border(
        self, axis: Value, numbers: Numbers, counts: Counts, at: Value, slab: Slab | None
    ) -> None:
        kind, p = offset_kind(), (self.positions + axis * PLANE + at).load(self.lanes)
        p, sign = fold(select((p >= numbers.lowest) & (p <= numbers.highest), p, 0), numbers, counts.n)
        sign = select((p > numbers.floor) & (p < numbers.ceiling), sign, 0).to(build.real)
        whole, fraction = self.split(minimum(maximum(p, numbers.floor), numbers.ceiling))
        factor = select(counts.order.equals(0), 1, select((counts.order & 1) > 0, sign, sign * sign))
        self._weigh(axis, at, fraction, (factor, factor * sign))

        low, high = constant(0, kind), counts.n
        if slab is not None:
            low = select(axis.equals(0), slab.start.to(kind), low)
            high = select(axis.equals(0), slab.stop.to(kind), high)
        for repeats in cases((True, counts.period > 0), (False, None)):
            j = whole.to(kind) + counts.first  # without a period, it has been clamped
            if repeats:
                j = _remainder(whole.to(F64) + counts.first.to(F64), counts.period.to(F64)).to(kind)
            for tap in range(self.taps):
                turned = select(j >= counts.n, counts.turn - j, j) if repeats else j
                pixel = minimum(maximum(turned, 0), counts.n - 1)
                exists = pixel.equals(j) | counts.blank.equals(0)
                exists = exists if slab is None else exists & (pixel >= low) & (pixel < high)
                (self.offset(axis, tap) + at).store(select(exists, pixel * counts.step, missing()))
                j = select((j + 1).equals(counts.period), 0, j + 1) if repeats else j + 1


def numbers_of(table: Pointer, axis: Value | int, kind: ir.Type) -> Numbers:
    return Numbers._make(_row(table, len(Numbers._fields), axis, kind))


def _row(table: Pointer, columns: int, index: Value | int, kind: ir.Type) -> list[Value]:
    row = table + index * columns
    return [row[column].to(kind) for column in range(columns)]


def every(tests: Sequence[Value]) -> Value:
    return tests[0] if len(tests) == 1 else tests[0] & every(tests[1:])


def _remainder(value: Value, period: Value) -> Value:
    """Return the remainder, which is exact in float64 for positions up to ``FAR``."""
    rest = value - floor(value / period) * period
    return select(rest < 0, rest + period, rest)


def fold(p: Value, numbers: Numbers, n: Value) -> tuple[Value, Value]:
    """Return the position after its fold, and the slope of that."""
    moved, sign = Cell(p), Cell(constant(1, p.kind, p.lanes))
    with when(numbers.period > 0):
        distance = minimum(absolute(p - numbers.base), FAR)
        remainder = Cell(distance)
        with when(~(distance < numbers.period).all()):
            remainder.value = _remainder(distance.to(F64), numbers.period.to(F64)).to(p.kind)
        rest = remainder.value
        below, beyond = p < numbers.base, (p < 0) | (p > (n - 1).to(p.kind))
        back = rest >= select(below, numbers.turn_down, numbers.turn_up)
        moved.value = select(beyond, select(back, numbers.period - rest, rest) + numbers.base, p)
        sign.value = select(beyond & ~below.equals(back), -1, sign.value)
        sign.value = select(distance < FAR, sign.value, 0)
    return moved.value, sign.value
