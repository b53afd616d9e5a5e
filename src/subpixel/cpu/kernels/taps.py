"""The tap table of a tile: where each sample's corners are, and what share each has.

This is the only place where data decides an address. A corner outside the map, or of a sample whose
position is not a number, gets the address of a spare pixel. The table is laid out as
[vector of pixels][tap][corner][lane].
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

from subpixel.cpu.kernels.bridge import primitive
from subpixel.cpu.kernels.vector import (
    I1,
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


class _Tap:
    """One tap of one group, for a tile."""

    def __init__(self, plan: Any, group: Value, tap: Value) -> None:
        self.plan, plane = plan, group * plan.problem.taps + tap
        self.start_y, self.start_x, self.scale_y, self.scale_x, self.lowest = (
            plan.problem.tap_reals[5 * tap + i] for i in range(5)
        )
        self.height, self.width, self.first = (plan.problem.tap_ints[3 * tap + i] for i in range(3))
        self.y = plan.own.planes + (2 * plane + plan.problem.y_plane) * plan.tiling.plane_step
        self.x = plan.own.planes + (2 * plane + 1 - plan.problem.y_plane) * plan.tiling.plane_step
        count = plan.problem.groups * plan.problem.taps
        terms = (
            0,
            1 + plan.problem.y_plane,
            2 - plan.problem.y_plane,
            3,
        )  # value, slope in y, slope in x, mixed
        self.mask = [
            plan.own.planes + ((2 + term) * count + plane) * plan.tiling.plane_step for term in terms
        ]

    def axes(self, pixel: Value) -> tuple[_Axis, _Axis]:
        origins, lanes = self.plan.own.origins + pixel, build.lanes
        y = origins.load(lanes) + self.start_y
        x = (origins + self.plan.tiling.plane_step).load(lanes) + self.start_x
        if build.traits.corners == 4:
            y = y + (self.y + pixel).load(lanes) * self.scale_y
            x = x + (self.x + pixel).load(lanes) * self.scale_x
        return self._axis(y, self.height), self._axis(x, self.width)

    def _axis(self, position: Value, length: Value) -> _Axis:
        inside = (position >= self.lowest) & (position < length.to(build.real))
        safe = select(inside, position, 0)
        low = safe.to(I32)
        low = low + (low.to(build.real) > safe).to(I32)  # true is −1: round down, not towards zero
        return _Axis(inside, low, select(position.is_nan(), position, safe - low.to(build.real)))

    def jet(self, pixel: Value) -> list[Value]:
        return [(plane + pixel).load(build.lanes) for plane in self.mask]


def _terms(plan: Any) -> Iterator[int]:
    return cases((1, plan.problem.terms.equals(1)), (4, plan.problem.terms.equals(4)), (0, None))


def _shares(tap: _Tap, pixel: Value, y: _Axis, x: _Axis) -> list[Value]:
    left, right = 1 - x.fraction, x.fraction
    top, bottom = 1 - y.fraction, y.fraction
    cells = [Cell(left) for _ in range(4)]
    for terms in _terms(tap.plan):
        if terms == 4:
            value, along_y, along_x, mixed = tap.jet(pixel)
            along_y, along_x = along_y * tap.scale_y, along_x * tap.scale_x
            mixed = mixed * (tap.scale_y * tap.scale_x)
            rows = [
                (value * top - along_y, along_x * top - mixed),
                (value * bottom + along_y, along_x * bottom + mixed),
            ]
            shares = [
                share for level, slope in rows for share in (level * left - slope, level * right + slope)
            ]
        else:
            mask = (tap.mask[0] + pixel).load(build.lanes) if terms else 1
            shares = [row * mask * column for row in (top, bottom) for column in (left, right)]
        for cell, share in zip(cells, shares, strict=True):
            cell.value = share
    return [cell.value for cell in cells]


def _store_addresses(table: Pointer, image: Image, tap: _Tap, y: _Axis, x: _Axis) -> None:
    kind, inside = table.kind, y.inside & x.inside
    image = Image(*[field.to(kind) for field in image])
    stride, width = image.stride, tap.width.to(I32).to(kind)
    first = (y.low.to(kind) * width + x.low.to(kind)) * stride + (image.start + tap.first.to(kind) * stride)
    if build.traits.corners == 1:
        table.store(select(inside, first, image.spare))
        return
    for edge in cases((True, tap.plan.problem.edge > 0), (False, None)):
        below, beside = y.low < (tap.height - 1).to(I32), x.low < (tap.width - 1).to(I32)
        if edge:
            rows, columns = [inside, inside], [inside, inside]
            down, across = select(below, width * stride, 0), select(beside, stride, 0)
        else:
            rows, columns = [inside & (y.low >= 0), inside & below], [x.low >= 0, beside]
            down, across = width * stride, stride
        for corner, address in enumerate((first, first + across, first + down, first + down + across)):
            present = rows[corner // 2] & columns[corner % 2]
            (table + corner * build.lanes).store(select(present, address, image.spare))


def _store_shares(tap: _Tap, at: Value, pixel: Value, y: _Axis, x: _Axis) -> None:
    if build.traits.corners == 4:
        for corner, share in enumerate(_shares(tap, pixel, y, x)):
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


@primitive
def locate(plan: Any, group: Value, pixels: Value, source: Image) -> None:
    """Fill the table for reading ``source``."""
    ((table, source, _),) = _addressed(plan, source)
    for index in loop(0, plan.problem.taps):
        tap = _Tap(plan, group, index)
        for pixel in loop(0, pixels, build.lanes):
            y, x = tap.axes(pixel)
            at = entry(plan, pixel, index)
            _store_addresses(table + at, source, tap, y, x)
            _store_shares(tap, at, pixel, y, x)


@primitive
def locate_both(plan: Any, group: Value, pixels: Value, source: Image, target: Image) -> None:
    """Fill the table for reading ``source`` and adding to ``target``; widen ``plan.own.span`` to cover it."""
    addressed = _addressed(plan, source, target)
    for index in loop(0, plan.problem.taps):
        tap = _Tap(plan, group, index)
        top, bottom = Cell(constant(2**31 - 1, I32, build.lanes)), Cell(constant(-2, I32, build.lanes))
        for pixel in loop(0, pixels, build.lanes):
            y, x = tap.axes(pixel)
            at = entry(plan, pixel, index)
            for table, image, needed in addressed:
                with when(needed):
                    _store_addresses(table + at, image, tap, y, x)
            _store_shares(tap, at, pixel, y, x)
            top.value = select(y.inside, minimum(top.value, y.low), top.value)
            bottom.value = select(y.inside, maximum(bottom.value, y.low), bottom.value)
        first, last = folded(top.value, 1, minimum).to(I64), folded(bottom.value, 1, maximum).to(I64)
        with when(first <= last):
            end = minimum(last + (2 if build.traits.corners == 4 else 1), tap.height)
            plan.own.span.store(minimum(plan.own.span[0], tap.first + maximum(first, 0) * tap.width))
            (plan.own.span + 1).store(maximum(plan.own.span[1], tap.first + end * tap.width))


@primitive
def differentiate(plan: Any, group: Value, pixels: Value) -> None:
    """Replace a group's positions and mask by their gradients, using up the corners' dot products."""
    for terms in _terms(plan):
        for index in loop(0, plan.problem.taps):
            tap = _Tap(plan, group, index)
            for pixel in loop(0, pixels, build.lanes):
                y, x = tap.axes(pixel)
                d00, d01, d10, d11 = _take_dots(plan.own.dots + (index * plan.tiling.plane_step + pixel) * 4)
                left, top = 1 - x.fraction, 1 - y.fraction
                upper, lower = fma(d01, x.fraction, d00 * left), fma(d11, x.fraction, d10 * left)
                found = [
                    fma(lower, y.fraction, upper * top),
                    (lower - upper) * tap.scale_y,
                    fma(d11 - d10, y.fraction, (d01 - d00) * top) * tap.scale_x,
                    ((d11 - d10) - (d01 - d00)) * (tap.scale_y * tap.scale_x),
                ]
                along_y, along_x = found[1:3]
                if terms:
                    jet = tap.jet(pixel)
                    along_y, along_x = along_y * jet[0], along_x * jet[0]
                if terms == 4:
                    along_y, along_x = fma(jet[2], found[3], along_y), fma(jet[1], found[3], along_x)
                for plane, value in zip(
                    [tap.y, tap.x, *tap.mask[:terms]], [along_y, along_x, *found], strict=False
                ):
                    (plane + pixel).store(value)


def _take_dots(dots: Pointer) -> list[Value]:
    """A vector for each corner, from four numbers a pixel; zeros are left behind."""
    lanes = build.lanes
    if lanes < 4:
        both = dots.load(4 * lanes)
        corners = [shuffle(both, both, range(corner, 4 * lanes, 4)) for corner in range(4)]
    else:
        corners = transposed(
            [joined([(dots + 4 * (at + i)).load(4) for at in range(0, lanes, 4)]) for i in range(4)]
        )
    dots.store(constant(0, build.real, 4 * lanes))
    return corners
