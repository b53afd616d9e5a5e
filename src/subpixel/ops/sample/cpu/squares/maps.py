"""Sample float32 planes at given positions. One kernel finds both gradients."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from subpixel.core.taps import FAR
from subpixel.cpu.kernels.bridge import kernel, primitive
from subpixel.cpu.kernels.move import call_mover
from subpixel.cpu.kernels.vector import (
    F32,
    I8,
    I32,
    I64,
    Cell,
    Pointer,
    Value,
    absolute,
    as_value,
    build,
    cases,
    constant,
    floor,
    fma,
    joined,
    lanes_of,
    loop,
    maximum,
    minimum,
    pieces,
    select,
    shuffle,
    transposed,
    when,
)
from subpixel.ops.sample.cpu.reading import pairs
from subpixel.ops.sample.cpu.records import PLANE, TILE, Constant
from subpixel.ops.sample.cpu.squares.records import MapBuffers, Maps
from subpixel.ops.sample.cpu.squares.sides import Side, first_pixel, width
from subpixel.ops.sample.cpu.table import every, fold, is_finite, numbers_of

_STREAMS = 4  # positions that are far apart, and add to the gradient by turns
_TOGETHER = 4  # channels that share the work on a position


class _Tile(NamedTuple):
    """Holds some positions of one map, or all those of a pack."""

    maps: Maps
    own: MapBuffers
    item: Value
    members: Value  # maps
    first: Value
    length: Value  # positions of each map

    @property
    def positions(self) -> Value:
        return self.members * self.length

    def components(self) -> Iterator[tuple[Value, list[Value]]]:
        """Yield each vector's first position and its components, which follow each other through a pack."""
        maps, view, lanes = self.maps, self.maps.positions, width()
        given = Pointer.at(view.address + self.item * view.image + self.first * view.pixel, F32)
        left = (maps.items - self.item) * maps.length - self.first - self.positions
        in_place = (maps.has_pairs > 0) & ((left >= lanes) | (self.positions % lanes).equals(0))
        with when(~in_place):
            sizes = constant(0), constant(2), self.first, self.positions
            call_mover(view, self.item, *sizes, self.own.parts, constant(1), constant(2))
        start = Pointer.at(select(in_place, given.address(), self.own.parts.address()), F32)
        for at in loop(0, self.positions, lanes):
            for lane in range(0, lanes, 8):
                (given + 2 * (TILE + at + lane)).prefetch()
            both = (start + 2 * at).load(2 * lanes)
            yield at, [shuffle(both, both, range(component, 2 * lanes, 2)) for component in range(2)]

    def move_slopes(self) -> None:
        """Write the slopes to their array. A grid has x first."""
        start = select(self.maps.is_grid > 0, constant(PLANE), 0)
        sizes = constant(0), constant(2), self.first, self.positions
        call_mover(
            self.maps.slopes, self.item, *sizes, self.own.signs + start, PLANE - 2 * start, constant(1)
        )

    def move_samples(self) -> None:
        view, zero, one = self.maps.samples, constant(0), constant(1)
        for channel in loop(0, self.maps.channels):
            start: Any = view.address + self.item * view.image + channel * view.channel
            plane = view._replace(address=start, channel=view.image)
            values = self.own.values + channel * PLANE
            call_mover(plane, zero, zero, self.members, self.first, self.length, values, self.length, one)

    def prefetch_samples(self, channel: Value, at: Value) -> None:
        view = self.maps.samples
        start = Pointer.at(view.address + self.item * view.image + channel * view.channel, F32)
        (start + self.first + at).prefetch()

    def locate(self) -> None:
        """Apply the border's rule to the positions, and find their squares or their nearest pixels."""
        maps, own, lanes = self.maps, self.own, width()
        rules = [numbers_of(maps.numbers, axis, F32) for axis in range(2)]
        outside, unknown = maps.constants[Constant.OUTSIDE], maps.constants[Constant.UNKNOWN]
        lengths = maps.height.to(F32), maps.width.to(F32)
        steps = maps.row_step.to(F32), maps.column_step.to(F32)  # An offset within a map is exact in float32.
        folds = (rules[0].period > 0) | (rules[1].period > 0)
        for way in cases(("folded grid", folds), ("grid", maps.is_grid > 0), ("points", None)):
            for at, components in self.components():
                given = components if way == "points" else components[::-1]
                pixels, inside = [], []
                for axis, (p, rule, n) in enumerate(zip(given, rules, lengths, strict=True)):
                    p, sign = p if way == "points" else fma(p + 1, rule.scale, rule.shift), constant(1, F32)
                    if way == "folded grid":
                        p, sign = fold(p - rule.base + rule.base, rule, n)
                    if build.traits.taps == 1:
                        whole = _rounded(p, to_even=way != "points")
                        pixels.append(minimum(maximum(whole, 0), n - 1))
                        inside.append(
                            absolute(whole - pixels[-1]) <= select(rule.lowest < -FAR, n * math.inf, 0)
                        )
                    else:
                        inside.append((p >= rule.lowest) & (p <= rule.highest))
                        sign = select((p > rule.floor) & (p < rule.ceiling), sign, 0)
                        pixels.append(first_pixel(p := minimum(maximum(p, rule.floor), rule.ceiling), n))
                        (own.positions + axis * PLANE + at).store(p)
                        (own.signs + axis * PLANE + at).store(sign)
                known = given[0].equals(given[0]) & given[1].equals(given[1])
                start = fma(pixels[0], steps[0], pixels[1] * steps[1]).to(I32)
                (own.starts.of(I32) + at).store(start + (maps.map_starts.of(I32) + at).load(lanes))
                (own.substitutes + at).store(select(known, outside, unknown))
                (own.present.of(I32) + at).store((every(inside) & known).to(I32))
        # The lanes beyond a short pack must not reach for the maps that it lacks.
        for table in own.starts, own.present:
            (table.of(I32) + self.positions).store(constant(0, I32, lanes))

    def vectors(self) -> Iterator[tuple[Value, Value, Value]]:
        """Yield each vector's first position, which of its lanes have no sample, and what stands in."""
        lanes, own = width(), self.own
        for at in loop(0, self.positions, lanes):
            yield at, (own.present.of(I32) + at).load(lanes) >= 0, (own.substitutes + at).load(lanes)

    def sides(self, at: Value) -> list[Side]:
        return [
            Side.of((self.own.positions + axis * PLANE + at).load(width()), n.to(F32), self.maps.is_blank > 0)
            for axis, n in enumerate((self.maps.height, self.maps.width))
        ]

    def pixels(self, image: int, channel: Value, positions: Sequence[Value], row: int = 0) -> list[Pointer]:
        """Point to the first pixel in one row of the square of each position."""
        maps = self.maps
        start = Pointer.at(image + self.item * maps.item_step + channel * maps.channel_step, I8)
        return [
            (start + row * maps.row_step + self.own.starts.of(I32)[at].to(I64)).of(F32) for at in positions
        ]

    def rows(self, at: Value, channel: Value, across: Side) -> list[tuple[Value, Value]]:
        """Return the low and the high tap of a vector of positions, in each row of their squares."""
        maps, positions = self.maps, [at + lane for lane in range(width())]
        loaded = [pairs(self.pixels(maps.image, channel, positions, row)) for row in range(2)]
        return [across.taps(pixels, maps.constants[Constant.FILL]) for pixels in loaded]


def _rounded(p: Value, to_even: bool) -> Value:
    large, whole = 2.0**23 + 2, floor(p)  # A sum with the first is rounded to even.
    return (p + large) - large if to_even else select(p - whole >= 0.5, whole + 1, whole)


def _tiles(maps: Maps, own: MapBuffers, task: Value) -> Iterator[_Tile]:
    stretches, items = (maps.length + maps.stretch - 1) // maps.stretch, maps.packs * maps.pack
    first_item, start = task // stretches * items, task % stretches * maps.stretch
    for item in loop(first_item, minimum(first_item + items, maps.items), maps.pack):
        for first in loop(start, minimum(start + maps.stretch, maps.length), TILE):
            members, length = minimum(maps.items - item, maps.pack), minimum(maps.length - first, TILE)
            yield _Tile(maps, own, item, members, first, length)


def _between(low: Value, high: Value, share: Value) -> Value:
    """Blend two taps, so that equal ones give exactly their value."""
    return fma(high - low, share, low)


def _between_gaps(low: Value, high: Value, share: Value) -> Value:
    """Blend two taps that may not be finite. One whose weight is 0 does not count."""
    flat = _between(low, high, share)
    plain = select(share < 1, low * (1 - share), 0) + select(share > 0, high * share, 0)
    return select(is_finite(flat), flat, plain)


def _blend(tile: _Tile) -> None:
    def blended(between: Callable[[Value, Value, Value], Value]) -> Value:
        each = [between(*taps, across.share) for taps in rows]
        return between(*down.taps(each, tile.maps.constants[Constant.FILL]), down.share)

    for at, absent, substitutes in tile.vectors():
        down, across = tile.sides(at)
        for channel in loop(0, tile.maps.channels):
            rows = tile.rows(at, channel, across)
            found = Cell(blended(_between))
            with when(~(is_finite(found.value) | absent).all()):
                found.value = blended(_between_gaps)
            (tile.own.values + channel * PLANE + at).store(select(absent, substitutes, found.value))


def _pick(tile: _Tile) -> None:
    maps = tile.maps
    for first, count in pieces(as_value(maps.channels), _TOGETHER):
        for at, absent, substitutes in tile.vectors():
            pixels = tile.pixels(maps.image, first, [at + lane for lane in range(width())])
            for index in range(count):
                tile.prefetch_samples(first + index, at)
                found = lanes_of([(pixel.of(I8) + index * maps.channel_step).of(F32)[0] for pixel in pixels])
                (tile.own.values + (first + index) * PLANE + at).store(select(absent, substitutes, found))


@primitive
def _gather(maps: Maps, own: MapBuffers, task: Value) -> None:
    for tile in _tiles(maps, own, task):
        tile.locate()
        _pick(tile) if build.traits.taps == 1 else _blend(tile)
        tile.move_samples()


def _find_slopes(tile: _Tile) -> None:
    maps, own, lanes = tile.maps, tile.own, width()
    fill, scales = maps.constants[Constant.FILL], [numbers_of(maps.numbers, i, F32).scale for i in range(2)]
    for at, absent, substitutes in tile.vectors():
        totals, (down, across) = [Cell(constant(0, F32, lanes)) for _ in range(2)], tile.sides(at)
        for channel in loop(0, maps.channels) if build.traits.taps > 1 else ():
            rows, grad = tile.rows(at, channel, across), (own.values + channel * PLANE + at).load(lanes)
            blends = [fma(high, across.share, low * (1 - across.share)) for low, high in rows]
            values = down.taps(blends, fill)
            rises = down.taps([high - low for low, high in rows], fill - fill)
            slopes = values[1] - values[0], fma(rises[1], down.share, rises[0] * (1 - down.share))
            for total, slope in zip(totals, slopes, strict=True):
                total.value = fma(slope, grad, total.value)
        for axis, (total, scale) in enumerate(zip(totals, scales, strict=True)):
            signs = own.signs + axis * PLANE + at
            slope = total.value * (signs.load(lanes) * scale) if build.traits.taps > 1 else total.value
            signs.store(select(absent, substitutes, slope))
    tile.move_slopes()


def _in_turns(tile: _Tile) -> Iterator[Value]:
    """Yield each position. A load that meets a pending store in part stalls, so neighbours come far apart."""
    apart = (tile.positions + _STREAMS - 1) // _STREAMS
    for first in loop(0, apart):
        yield from (first + stream * apart for stream in range(_STREAMS))


def _add_picks_to_gradient(tile: _Tile) -> None:
    maps = tile.maps
    for first, count in pieces(as_value(maps.channels), _TOGETHER):
        for at, absent, _ in tile.vectors():
            for index in range(count):
                tile.prefetch_samples(first + index, TILE + at)
                grad = (tile.own.values + (first + index) * PLANE + at).load(width())
                (tile.own.parts + index * PLANE + at).store(select(absent, 0, grad))
        for at in _in_turns(tile):
            (pixel,) = tile.pixels(maps.gradient, first, [at])
            for index in range(count):
                total = (pixel.of(I8) + index * maps.channel_step).of(F32)
                total.store(total[0] + tile.own.parts[index * PLANE + at])


def _add_blends_to_gradient(tile: _Tile) -> None:
    maps, own, lanes = tile.maps, tile.own, width()
    for at, absent, _ in tile.vectors():  # Each position's four weights go side by side into ``parts``.
        for channel in loop(0, maps.channels):
            tile.prefetch_samples(channel, TILE + at)
        down, across = (side.weights() for side in tile.sides(at))
        squares = transposed([select(absent, 0, row * column) for row in down for column in across])
        for row, parts in enumerate(squares):
            for lane in range(0, lanes, 4):
                (own.parts + 4 * (at + row + lane)).store(shuffle(parts, parts, range(lane, lane + 4)))
    for first, count in pieces(as_value(maps.channels), _TOGETHER):
        for at in _in_turns(tile):
            weights = (own.parts + 4 * at).load(4)
            rows = [tile.pixels(maps.gradient, first, [at], row)[0].of(I8) for row in range(2)]
            for index in range(count):
                pixels = [(row + index * maps.channel_step).of(F32) for row in rows]
                # A pixel of weight 0 gets nothing, even of a NaN.
                parts = select(weights.equals(0), 0, weights * own.values[(first + index) * PLANE + at])
                totals = joined([pixel.load(2) for pixel in pixels]) + parts
                for row, pixel in enumerate(pixels):
                    pixel.store(shuffle(totals, totals, range(2 * row, 2 * row + 2)))


@primitive
def _backward(maps: Maps, own: MapBuffers, task: Value) -> None:
    for tile in _tiles(maps, own, task):
        tile.locate()
        tile.move_samples()
        with when(as_value(maps.gradient) > 0):
            with when(tile.first.equals(0)):
                Pointer.at(maps.gradient + tile.item * maps.item_step, I8).clear(
                    tile.members * maps.item_step
                )
            _add_picks_to_gradient(tile) if build.traits.taps == 1 else _add_blends_to_gradient(tile)
        with when(as_value(maps.slopes.address) > 0):
            _find_slopes(tile)


@kernel
def gather(maps: Maps, own: MapBuffers, task: int) -> None:
    """Compute ``samples[c, p] = sum(weight * image[c, pixel] for each tap of p)``, for some tiles."""
    _gather(maps, own, task)


@kernel
def backward(maps: Maps, own: MapBuffers, task: int) -> None:
    """Compute the gradients of some whole maps, and of their positions."""
    _backward(maps, own, task)
