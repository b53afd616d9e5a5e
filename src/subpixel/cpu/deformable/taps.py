"""The tap table of a tile: where each sample's corners are, and the coefficient of each.

This is the only place where data decides an address. A corner outside the map, or of a sample whose
position is not a number, gets the address of a spare pixel. The table is laid out as
[vector of pixels][tap][corner][lane].

Corners are in row-major order, so each axis is a bit of a corner's number. The same bits number the terms
of a jet here: a term is differentiated along the axes whose bits are set.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

from subpixel.core.borders import SNAP
from subpixel.cpu.deformable.records import Sampling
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
    as_value,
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


def entry(plan: Sampling, pixel: Value, tap: Value | int) -> Value:
    """Return the index of a sample's first corner in the table. The others follow a vector apart."""
    lanes = build.lanes
    return ((pixel // lanes) * plan.geometry.taps + tap) * (build.traits.corners * lanes) + pixel % lanes


def tables(plan: Sampling) -> tuple[Pointer, Pointer]:
    """Return the tables for the image and the accumulator. In slices, one of 32-bit offsets serves both."""
    return (plan.own.sources.of(I32),) * 2 if build.traits.sliced else (plan.own.sources, plan.own.targets)


class ImageAddresses(NamedTuple):
    """Where channel 0 of an image or an accumulator is. Each run adds its own offset to these addresses."""

    start: int  # 0 if its table is not needed
    stride: int  # bytes from pixel to pixel
    spare: int  # the pixel that stands in for missing corners


class _Coordinate(NamedTuple):
    """Where a vector of samples lies on one axis."""

    inside: Value
    low: Value  # the lower of the two pixels
    fraction: Value


def _bits() -> list[int]:
    """Return each axis's bit in the number of a corner."""
    return [1 << shift for shift in reversed(range(build.traits.rank))]


class _Tap:
    """Reads one tap of one group from a tile's positions and mask."""

    def __init__(self, plan: Sampling, group: Value, tap: Value) -> None:
        geometry, rank = plan.geometry, build.traits.rank
        self.plan, plane, count = plan, group * geometry.taps + tap, geometry.groups * geometry.taps
        *reals, self.lowest = (geometry.tap_reals[(3 * rank + 1) * tap + i] for i in range(3 * rank + 1))
        self.starts, self.rests, self.scales = reals[:rank], reals[rank : 2 * rank], reals[2 * rank :]
        *self.lengths, self.first = (geometry.tap_ints[(rank + 1) * tap + i] for i in range(rank + 1))

        def stored(start: Value, x_first: int, x_last: int, step: int = 1) -> Pointer:
            index = select(as_value(geometry.x_first) > 0, constant(x_first), x_last)
            return plan.own.planes + (start + index * step) * plan.tiling.plane_step

        self.offsets = [stored(rank * plane, rank - 1 - axis, axis) for axis in range(rank)]
        self.mask = [  # a stored jet has its bits in the order of a position's numbers
            stored(rank * count + plane, term, int(f"{term:0{rank}b}"[::-1], 2), count)
            for term in range(1 << rank)
        ]

    def axes(self, pixel: Value) -> list[_Coordinate]:
        """Locate a vector of samples on each axis.

        The rounded position only finds the pixel. The fraction comes from the offset, and so loses no bits.
        Sums of whole numbers are exact: the planner computes in float64 where float32 would not hold them.
        """
        found = []
        for axis, length in enumerate(self.lengths):
            origins = self.plan.own.origins + axis * self.plan.tiling.plane_step
            low = rounded = (origins + pixel).load(build.lanes) + self.starts[axis]
            fraction = constant(0, build.real, build.lanes)
            if build.traits.corners > 1:
                offset = (self.offsets[axis] + pixel).load(build.lanes)
                rounded, low, fraction = self._moved(low, axis, offset)
            inside = (rounded >= self.lowest) & (low < length.to(build.real))
            fraction = select(inside | rounded.is_nan(), fraction, 0)
            found.append(_Coordinate(inside, select(inside, low, 0).to(I32), fraction))
        return found

    def _moved(self, start: Value, axis: int, offset: Value) -> tuple[Value, Value, Value]:
        """Return the rounded position of samples, the pixel below each, and how far beyond that it lies."""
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
        """Multiply each term by the scales of its axes."""
        return [
            value * math.prod([scale for scale, bit in zip(self.scales, _bits(), strict=True) if term & bit])
            for term, value in enumerate(jet)
        ]


def _terms(plan: Sampling) -> Iterator[int]:
    """Write the body for each number of terms that a mask can have."""
    terms = as_value(plan.geometry.terms)
    return cases(*[(count, terms.equals(count)) for count in (1, build.traits.corners)], (0, None))


def _pairs(bit: int) -> list[tuple[int, int]]:
    """List the corners, or the terms, that differ in this bit alone."""
    return [(index, index | bit) for index in range(build.traits.corners) if not index & bit]


def _coefficients(tap: _Tap, pixel: Value, axes: list[_Coordinate]) -> list[Value]:
    """Return what each corner is multiplied by: its linear weight times the mask, or its part in a jet."""
    cells = [Cell(axes[0].fraction) for _ in range(build.traits.corners)]
    for terms in _terms(tap.plan):
        if terms > 1:
            factors = tap.scaled(tap.jet(pixel))
            for axis, bit in zip(axes, _bits(), strict=True):
                for low, high in _pairs(bit):
                    level, slope = factors[low], factors[high]
                    factors[low] = level * (1 - axis.fraction) - slope
                    factors[high] = level * axis.fraction + slope
        else:
            factors = [(tap.mask[0] + pixel).load(build.lanes) if terms else constant(1, build.real)]
            for axis in axes:
                factors = [factor * side for factor in factors for side in (1 - axis.fraction, axis.fraction)]
        for cell, factor in zip(cells, factors, strict=True):
            cell.value = factor
    return [cell.value for cell in cells]


def _store_addresses(table: Pointer, image: ImageAddresses, tap: _Tap, axes: list[_Coordinate]) -> None:
    """Store each corner's address, or that of the spare pixel for a corner that is missing."""
    kind = table.kind
    start, stride, spare = (as_value(field).to(kind) for field in image)
    lengths = [length.to(I32).to(kind) for length in tap.lengths]
    inside, index = axes[0].inside, axes[0].low.to(kind)
    for axis, length in zip(axes[1:], lengths[1:], strict=True):
        inside, index = inside & axis.inside, index * length + axis.low.to(kind)
    first = index * stride + (start + tap.first.to(kind) * stride)
    if build.traits.corners == 1:
        table.store(select(inside, first, spare))
        return
    # The border's rule only moves limits. Across a branch, LLVM would pack and unpack every comparison.
    clamps, corners = as_value(tap.plan.geometry.clamps) > 0, [(inside, first)]
    never = constant(2**31 - 1, I32)
    for number, axis in enumerate(axes):
        last = (tap.lengths[number] - 1).to(I32)
        has_low, has_high = axis.low >= select(clamps, 0 - never, 0), axis.low < select(clamps, never, last)
        step = select(
            axis.low < select(clamps, last, never), math.prod(lengths[number + 1 :], start=stride), 0
        )
        corners = [
            side
            for present, address in corners
            for side in ((present & has_low, address), (present & has_high, address + step))
        ]
    for corner, (present, address) in enumerate(corners):
        (table + corner * build.lanes).store(select(present, address, spare))


def _store_coefficients(tap: _Tap, at: Value, pixel: Value, axes: list[_Coordinate]) -> None:
    if build.traits.corners > 1:
        for corner, factor in enumerate(_coefficients(tap, pixel, axes)):
            (tap.plan.own.coefficients + at + corner * build.lanes).store(factor)


def _tables_to_fill(plan: Sampling, *images: ImageAddresses) -> list[tuple[Pointer, ImageAddresses, Value]]:
    """List the tables of addresses, each with its image and whether it is needed."""
    if not build.traits.sliced:
        pairs = zip(tables(plan), images, strict=False)
        return [(table, image, ~as_value(image.start).equals(0)) for table, image in pairs]
    for index, image in enumerate(images):
        (plan.own.bases + index).store(image.start)
    stride = plan.tiling.slice * size_of(build.real)
    return [
        (tables(plan)[0], ImageAddresses(0, stride, (plan.tiling.channel_step - 1) * stride), constant(1, I1))
    ]


@inlined
def lane_count() -> Value:
    return constant(build.lanes)


class Prefetch(NamedTuple):
    """A tile of an array, of which one cache line is fetched for each plane and vector of pixels."""

    start: int
    plane: int  # bytes from plane to plane,
    pixel: int  # and from pixel to pixel


@primitive
def locate(
    plan: Sampling, group: Value, pixels: Value, source: ImageAddresses, positions: Prefetch, mask: Prefetch
) -> None:
    """Fill the table for reading ``source``, and fetch the next tile's positions and mask:

    for tap, pixel:
        position = origin[pixel] + start[tap] + scale[tap] * offset[tap, pixel]
        for corner in the pixels around position:
            sources[pixel, tap, corner] = address of corner, or of the spare pixel
            coefficients[pixel, tap, corner] = mask[tap, pixel] * prod(1 - abs(position - corner))
    """
    ((table, source, _),) = _tables_to_fill(plan, source)
    for index in loop(0, plan.geometry.taps):
        tap, plane, rank = _Tap(plan, group, index), group * plan.geometry.taps + index, build.traits.rank
        for pixel in loop(0, pixels, build.lanes):
            for array, line in [*[(positions, rank * plane + axis) for axis in range(rank)], (mask, plane)]:
                Pointer.at(array.start + line * array.plane + pixel * array.pixel, I8).prefetch(far=True)
            axes = tap.axes(pixel)
            at = entry(plan, pixel, index)
            _store_addresses(table + at, source, tap, axes)
            _store_coefficients(tap, at, pixel, axes)


@primitive
def locate_both(
    plan: Sampling, group: Value, pixels: Value, source: ImageAddresses, target: ImageAddresses
) -> None:
    """Fill the table as ``locate`` does, for ``target`` too, and widen ``own.touched`` to its corners."""
    to_fill = _tables_to_fill(plan, source, target)
    for index in loop(0, plan.geometry.taps):
        tap = _Tap(plan, group, index)
        top, bottom = Cell(constant(2**31 - 1, I32, build.lanes)), Cell(constant(-2, I32, build.lanes))
        for pixel in loop(0, pixels, build.lanes):
            axes = tap.axes(pixel)
            at = entry(plan, pixel, index)
            for table, image, needed in to_fill:
                with when(needed):
                    _store_addresses(table + at, image, tap, axes)
            _store_coefficients(tap, at, pixel, axes)
            outer = axes[0]
            top.value = select(outer.inside, minimum(top.value, outer.low), top.value)
            bottom.value = select(outer.inside, maximum(bottom.value, outer.low), bottom.value)
        first, last = folded(top.value, 1, minimum).to(I64), folded(bottom.value, 1, maximum).to(I64)
        with when(first <= last):
            end = minimum(last + (2 if build.traits.corners > 1 else 1), tap.lengths[0])
            row = math.prod(tap.lengths[1:])
            touched = plan.own.touched
            touched.store(minimum(touched[0], tap.first + maximum(first, 0) * row))
            (touched + 1).store(maximum(touched[1], tap.first + end * row))


@primitive
def differentiate(plan: Sampling, group: Value, pixels: Value) -> None:
    """Replace a group's positions and mask by their gradients, using up ``own.dots``:

    for tap, pixel:
        value, slopes = the linear blend of dots[tap, pixel, :] at the sample's position
        d_mask[tap, pixel] = value
        d_offset[tap, pixel] = mask[tap, pixel] * scale[tap] * slopes
    """
    if build.traits.corners == 1:
        return
    for terms in _terms(plan):
        for index in loop(0, plan.geometry.taps):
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
    """Transpose [pixel][corner] numbers into a vector for each corner, and leave zeros behind."""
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
