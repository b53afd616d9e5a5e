"""The tap table of a tile: where each sample's corners are, and what share each has.

This is the only place where data decides an address. A corner outside the map, or of a sample whose
position is not a number, gets the address of a spare pixel. The table is laid out as
[vector of pixels][tap][corner][lane].

Corners are in row-major order, so each axis is a bit of a corner's number. The same bits number the terms
of a jet here: a term is differentiated along the axes whose bits are set.
"""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

from subpixel.core.borders import SNAP
from subpixel.cpu.kernels.bridge import inlined, primitive
from subpixel.cpu.kernels.vector import (
    F64,
    I1,
    I8,
    I32,
    I64,
    Cell,
    Pointer,
    Value,
    build,
    cases,
    constant,
    floor,
    fma,
    folded,
    joined,
    loop,
    maximum,
    minimum,
    select,
    shuffle,
    size_of,
    transposed,
    when,
)


def entry(plan: Any, pixel: Value, tap: Any) -> Value:
    """The index of a sample's first corner; the others follow a vector apart."""
    lanes = build.lanes
    return ((pixel // lanes) * plan.problem.taps + tap) * (build.traits.corners * lanes) + pixel % lanes


def tables(plan: Any) -> tuple[Pointer, Pointer]:
    """The addresses in the image and in its gradient. In slices, one table of 32-bit offsets serves both."""
    return (plan.own.sources.of(I32),) * 2 if build.traits.sliced else (plan.own.sources, plan.own.targets)


class Image(NamedTuple):
    """Addresses for channel 0; each run of channels adds its own offset to them."""

    start: Any  # 0: not needed
    stride: Any  # bytes from pixel to pixel
    spare: Any


class _Axis(NamedTuple):
    inside: Value
    low: Value  # the lower of the two pixels
    fraction: Value


def _bits() -> list[int]:
    """Each axis's bit."""
    return [1 << shift for shift in reversed(range(build.traits.rank))]


class _Tap:
    """One tap of one group, for a tile."""

    def __init__(self, plan: Any, group: Value, tap: Value) -> None:
        problem, rank = plan.problem, build.traits.rank
        self.plan, plane, count = plan, group * problem.taps + tap, problem.groups * problem.taps
        *reals, self.lowest = (problem.tap_reals[(3 * rank + 1) * tap + i] for i in range(3 * rank + 1))
        self.starts, self.rests, self.scales = reals[:rank], reals[rank : 2 * rank], reals[2 * rank :]
        *self.lengths, self.first = (problem.tap_ints[(rank + 1) * tap + i] for i in range(rank + 1))

        def stored(start: Value, x_first: int, x_last: int, step: Any = 1) -> Pointer:
            index = select(problem.x_first > 0, constant(x_first), x_last)
            return plan.own.planes + (start + index * step) * plan.tiling.plane_step

        self.offsets = [stored(rank * plane, rank - 1 - axis, axis) for axis in range(rank)]
        self.mask = [  # a stored jet has its bits in the order of a position's numbers
            stored(rank * count + plane, term, int(f"{term:0{rank}b}"[::-1], 2), count)
            for term in range(1 << rank)
        ]

    def axes(self, pixel: Value) -> list[_Axis]:
        """The rounded position only finds the pixel. The fraction comes from the offset, and so stays whole.

        Sums of whole numbers are exact: the planner computes in float64 where float32 would not hold them.
        """
        found = []
        for axis, length in enumerate(self.lengths):
            origins = self.plan.own.origins + axis * self.plan.tiling.plane_step
            low = rounded = (origins + pixel).load(build.lanes) + self.starts[axis]
            fraction = constant(0, build.real, build.lanes)
            if build.traits.corners > 1:
                rounded, low, fraction = self._moved(
                    low, axis, (self.offsets[axis] + pixel).load(build.lanes)
                )
            inside = (rounded >= self.lowest) & (low < length.to(build.real))
            fraction = select(inside | rounded.is_nan(), fraction, 0)
            found.append(_Axis(inside, select(inside, low, 0).to(I32), fraction))
        return found

    def _moved(self, start: Value, axis: int, offset: Value) -> tuple[Value, Value, Value]:
        """The rounded position of samples, the pixel below each, and how far beyond that it lies."""
        scale, rest = self.scales[axis], self.rests[axis]
        is_scaled = build.traits.mixing == "sum"  # a convolution has neither scales nor rests
        rounded = start + (offset * scale + rest if is_scaled else offset)
        low = floor(rounded)
        if is_scaled:
            kind = F64 if build.isa.name == "sse2" else build.real  # the product must not be rounded
            fraction = fma(offset.to(kind), scale.to(kind), (start - low + rest).to(kind)).to(build.real)
        else:
            fraction = offset + (start - low)
        is_before = (fraction < -SNAP) & (low > 0)
        fraction = select(is_before, fraction + 1, select(fraction < 0, 0, fraction))
        return rounded, select(is_before, low - 1, low), fraction

    def jet(self, pixel: Value) -> list[Value]:
        return [(plane + pixel).load(build.lanes) for plane in self.mask]

    def scaled(self, jet: list[Value]) -> list[Value]:
        """Each term times the scales of its axes."""
        return [
            value * math.prod([scale for scale, bit in zip(self.scales, _bits(), strict=True) if term & bit])
            for term, value in enumerate(jet)
        ]


def _terms(plan: Any) -> Iterator[int]:
    return cases(
        *[(count, plan.problem.terms.equals(count)) for count in (1, build.traits.corners)], (0, None)
    )


def _pairs(bit: int) -> list[tuple[int, int]]:
    """The corners, or the terms, that differ in this bit alone."""
    return [(index, index | bit) for index in range(build.traits.corners) if not index & bit]


def _shares(tap: _Tap, pixel: Value, axes: list[_Axis]) -> list[Value]:
    cells = [Cell(axes[0].fraction) for _ in range(build.traits.corners)]
    for terms in _terms(tap.plan):
        if terms > 1:
            shares = tap.scaled(tap.jet(pixel))
            for axis, bit in zip(axes, _bits(), strict=True):
                for low, high in _pairs(bit):
                    level, slope = shares[low], shares[high]
                    shares[low] = level * (1 - axis.fraction) - slope
                    shares[high] = level * axis.fraction + slope
        else:
            shares = [(tap.mask[0] + pixel).load(build.lanes) if terms else constant(1, build.real)]
            for axis in axes:
                shares = [share * side for share in shares for side in (1 - axis.fraction, axis.fraction)]
        for cell, share in zip(cells, shares, strict=True):
            cell.value = share
    return [cell.value for cell in cells]


def _store_addresses(table: Pointer, image: Image, tap: _Tap, axes: list[_Axis]) -> None:
    kind = table.kind
    start, stride, spare = (field.to(kind) for field in image)
    lengths = [length.to(I32).to(kind) for length in tap.lengths]
    inside, index = axes[0].inside, axes[0].low.to(kind)
    for axis, length in zip(axes[1:], lengths[1:], strict=True):
        inside, index = inside & axis.inside, index * length + axis.low.to(kind)
    first = index * stride + (start + tap.first.to(kind) * stride)
    if build.traits.corners == 1:
        table.store(select(inside, first, spare))
        return
    for edge in cases((True, tap.plan.problem.edge > 0), (False, None)):
        corners = [(inside, first)]
        for number, axis in enumerate(axes):
            step = math.prod(lengths[number + 1 :], start=stride)
            has_low, has_high = axis.low >= 0, axis.low < (tap.lengths[number] - 1).to(I32)
            if edge:
                step, has_low, has_high = select(has_high, step, 0), inside, inside
            corners = [
                side
                for present, address in corners
                for side in ((present & has_low, address), (present & has_high, address + step))
            ]
        for corner, (present, address) in enumerate(corners):
            (table + corner * build.lanes).store(select(present, address, spare))


def _store_shares(tap: _Tap, at: Value, pixel: Value, axes: list[_Axis]) -> None:
    if build.traits.corners > 1:
        for corner, share in enumerate(_shares(tap, pixel, axes)):
            (tap.plan.own.shares + at + corner * build.lanes).store(share)


def _addressed(plan: Any, *images: Image) -> list[tuple[Pointer, Image, Value]]:
    """The tables to fill, each with its image and whether it is needed."""
    if not build.traits.sliced:
        return [
            (table, image, ~image.start.equals(0)) for table, image in zip(tables(plan), images, strict=False)
        ]
    for index, image in enumerate(images):
        (plan.own.starts + index).store(image.start)
    stride = plan.tiling.slice * size_of(build.real)
    return [
        (
            tables(plan)[0],
            Image(constant(0), stride, (plan.tiling.channel_step - 1) * stride),
            constant(1, I1),
        )
    ]


@inlined
def lane_count() -> Value:
    return constant(build.lanes)


class Upcoming(NamedTuple):
    """The next tile of an array, as cache lines for each plane and vector of pixels."""

    start: Any
    plane: Any
    pixel: Any


@primitive
def locate(
    plan: Any, group: Value, pixels: Value, source: Image, positions: Upcoming, mask: Upcoming
) -> None:
    """Fill the table for reading ``source``, and fetch what the next tile will need for that."""
    ((table, source, _),) = _addressed(plan, source)
    for index in loop(0, plan.problem.taps):
        tap, plane, rank = _Tap(plan, group, index), group * plan.problem.taps + index, build.traits.rank
        for pixel in loop(0, pixels, build.lanes):
            for array, line in [*[(positions, rank * plane + axis) for axis in range(rank)], (mask, plane)]:
                Pointer.at(array.start + line * array.plane + pixel * array.pixel, I8).prefetch(far=True)
            axes = tap.axes(pixel)
            at = entry(plan, pixel, index)
            _store_addresses(table + at, source, tap, axes)
            _store_shares(tap, at, pixel, axes)


@primitive
def locate_both(plan: Any, group: Value, pixels: Value, source: Image, target: Image) -> None:
    """Fill the table for reading ``source`` and adding to ``target``; widen ``plan.own.span`` to cover it."""
    addressed = _addressed(plan, source, target)
    for index in loop(0, plan.problem.taps):
        tap = _Tap(plan, group, index)
        top, bottom = Cell(constant(2**31 - 1, I32, build.lanes)), Cell(constant(-2, I32, build.lanes))
        for pixel in loop(0, pixels, build.lanes):
            axes = tap.axes(pixel)
            at = entry(plan, pixel, index)
            for table, image, needed in addressed:
                with when(needed):
                    _store_addresses(table + at, image, tap, axes)
            _store_shares(tap, at, pixel, axes)
            outer = axes[0]
            top.value = select(outer.inside, minimum(top.value, outer.low), top.value)
            bottom.value = select(outer.inside, maximum(bottom.value, outer.low), bottom.value)
        first, last = folded(top.value, 1, minimum).to(I64), folded(bottom.value, 1, maximum).to(I64)
        with when(first <= last):
            end = minimum(last + (2 if build.traits.corners > 1 else 1), tap.lengths[0])
            row = math.prod(tap.lengths[1:])
            plan.own.span.store(minimum(plan.own.span[0], tap.first + maximum(first, 0) * row))
            (plan.own.span + 1).store(maximum(plan.own.span[1], tap.first + end * row))


@primitive
def differentiate(plan: Any, group: Value, pixels: Value) -> None:
    """Replace a group's positions and mask by their gradients, using up the corners' dot products."""
    if build.traits.corners == 1:
        return
    for terms in _terms(plan):
        for index in loop(0, plan.problem.taps):
            tap = _Tap(plan, group, index)
            for pixel in loop(0, pixels, build.lanes):
                axes = tap.axes(pixel)
                at = (index * plan.tiling.plane_step + pixel) * build.traits.corners
                found = _take_dots(plan.own.dots + at)
                for axis, bit in reversed([*zip(axes, _bits(), strict=True)]):
                    for low, high in _pairs(bit):
                        rise = found[high] - found[low]
                        found[low] = fma(found[high], axis.fraction, found[low] * (1 - axis.fraction))
                        found[high] = rise
                found, jet = tap.scaled(found), tap.jet(pixel)[:terms]
                for plane, bit in zip(tap.offsets, _bits(), strict=True):
                    slope = found[bit] * jet[0] if terms else found[bit]
                    for low, high in _pairs(bit)[1:terms]:
                        slope = fma(jet[low], found[high], slope)
                    (plane + pixel).store(slope)
                for plane, value in zip(tap.mask[:terms], found, strict=False):
                    (plane + pixel).store(value)


def _take_dots(dots: Pointer) -> list[Value]:
    """A vector for each corner, from a number for each pixel and corner; zeros are left behind."""
    lanes, count = build.lanes, build.traits.corners
    if min(lanes, count) < 4:
        every = dots.load(count * lanes)
        corners = [shuffle(every, every, range(corner, count * lanes, count)) for corner in range(count)]
    else:
        corners = []
        for four in (dots + first for first in range(0, count, 4)):
            corners += transposed(
                [joined([(four + count * (at + i)).load(4) for at in range(0, lanes, 4)]) for i in range(4)]
            )
    dots.store(constant(0, build.real, count * lanes))
    return corners
