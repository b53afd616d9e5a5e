"""The sampler's kernels. Each walks tiles of positions: it places them, locates their taps and visits those.

One source serves every rank, mode and dtype, which are traits of the compiled variant.
"""

from collections.abc import Iterator
from typing import Any

from subpixel.cpu.kernels.bridge import kernel, primitive
from subpixel.cpu.kernels.move import call_mover
from subpixel.cpu.kernels.vector import (
    F64,
    I8,
    I32,
    Cell,
    Pointer,
    Value,
    build,
    cases,
    constant,
    joined,
    loop,
    minimum,
    select,
    shuffle,
    size_of,
    when,
)
from subpixel.ops.sample.cpu import adding, nearest, non_finite, positions, reading
from subpixel.ops.sample.cpu.reading import Ahead, Block, Values
from subpixel.ops.sample.cpu.records import PLANE, Source
from subpixel.ops.sample.cpu.table import Slab, Table, axis_counts


def _blocks(length: Value, block: Value) -> Value:
    return (length + block - 1) // block


def _tiles(rows: Any, task: Value) -> Iterator[tuple[Value, Value, Value]]:
    """A task's tiles: the item, the first position and how many."""
    length = rows.tile * rows.tiles
    item, start = task // _blocks(rows.length, length), task % _blocks(rows.length, length) * length
    for first in loop(start, minimum(start + length, rows.length), rows.tile):
        yield item, first, minimum(rows.tile, rows.length - first)


class _Tile:
    """Some channels of a tile of ``rows``: in the array itself if it can be, else in a buffer."""

    def __init__(self, table: Table, pixels: Any, rows: Any, *where: Value) -> None:
        item, channel, channels, first, count = where
        array, size, by_positions = rows.array, size_of(build.real), pixels.run > 0
        self._direct = (rows.in_place > 0) & (~by_positions | (count % table.lanes).equals(0))
        step = select(by_positions, constant(PLANE), rows.block)
        steps = select(by_positions, step, 1), select(by_positions, constant(1), step)
        self._move = (array, item // rows.sharing, channel, channels, first, count, table.own.values, *steps)
        address = (
            array.address + item // rows.sharing * array.image + channel * array.channel + first * array.pixel
        )
        self.address = address
        self.values = Values(
            Pointer.at(select(self._direct, address, table.own.values.address()), build.real),
            select(self._direct, select(by_positions, array.channel, array.pixel) // size, step),
        )

    def move(self) -> None:
        with when(~self._direct):
            call_mover(*self._move)


def _ahead(table: Table, rows: Any, item: Value, first: Value, values: Value) -> Ahead:
    view = table.geometry.positions
    step = select(table.geometry.source > Source.FLOW, constant(0), view.pixel)
    upcoming = view.address + item // table.geometry.sharing * view.image + (first + rows.tile) * step
    apart = select(view.channel < view.pixel, constant(32), view.channel)
    return Ahead(values, rows.array.pixel, [upcoming + axis * apart for axis in range(table.rank)], step)


def _locate(table: Table, count: Value, slab: Slab | None = None) -> None:
    (nearest.locate if build.traits.direct else Table.locate)(table, count, slab)


def _read(table: Table, pixels: Any, rows: Any, item: Value, first: Value, count: Value) -> None:
    positions.place(table, item, first, count)
    needs_table = Cell(pixels.run.equals(0) if build.traits.direct else count > 0)
    for channel in loop(0, pixels.channels, rows.block):
        with when(needs_table.value):
            _locate(table, count)
        needs_table.value = constant(0) > 0
        start = pixels.address + item // pixels.sharing * pixels.item_step + channel * pixels.channel_step
        block = Block(start, minimum(rows.block, pixels.channels - channel), pixels.channel_step)
        tile = _Tile(table, pixels, rows, item, channel, block.channels, first, count)
        if build.traits.verb == "dot":
            tile.move()
        for by_positions in cases((True, pixels.run > 0), (False, None)):
            ahead = _ahead(table, rows, item, first, tile.address)
            if not by_positions:
                read = nearest.across_channels if build.traits.direct else reading.across_channels
                read(table, block, count, tile.values)
            elif build.traits.direct:
                nearest.across_positions(table, block, count, tile.values, ahead)
            else:
                reading.across_positions(table, block, pixels.run, tile.values, ahead)
        if build.traits.verb == "gather":
            if table.taps > 1:
                needs_table.value = non_finite.sum_again(table, block, count, tile.values, pixels.run > 0)
            tile.move()


@primitive
def _gather(geometry: Any, pixels: Any, rows: Any, own: Any, task: Value) -> None:
    table = Table(geometry, own)
    for where in _tiles(rows, task):
        _read(table, pixels, rows, *where)


@primitive
def _dot(geometry: Any, pixels: Any, rows: Any, own: Any, slopes: Any, task: Value) -> None:
    table = Table(geometry, own)
    lanes, entries = table.lanes, (table.rank + 1) ** 2
    with when(slopes.array.address.equals(0)):
        (slopes.sums + task * entries).clear(constant(8 * entries))
    for item, first, count in _tiles(rows, task):
        own.dots.clear(constant(table.rank * PLANE * size_of(build.real)))
        if table.taps > 1:
            _read(table, pixels, rows, item, first, count)
        else:  # the nearest pixel has no slope, but a position may be NaN
            positions.place(table, item, first, count)
            _locate(table, count)
        for at in table.vectors(False):
            absent, instead = (table.absent + at).load(lanes) > 0, (own.instead + at).load(lanes)
            for dots in (own.dots + axis * PLANE + at for axis in range(table.rank)):
                dots.store(select(absent, instead, dots.load(lanes)))
        positions.deliver(table, slopes, item, first, count, slopes.sums + task * entries)


def _span(rows: Any, slabs: Any, item: Value, first: Value) -> Pointer:
    return slabs.spans + 2 * (item * _blocks(rows.length, rows.tile) + first // rows.tile)


@primitive
def _survey(geometry: Any, rows: Any, own: Any, slabs: Any, task: Value) -> None:
    table = Table(geometry, own)
    for item, first, count in _tiles(rows, task):
        positions.place(table, item, first, count)
        for index, end in enumerate(adding.span_of(table, count)):
            (_span(rows, slabs, item, first) + index).store(end)


@primitive
def _scatter(geometry: Any, pixels: Any, rows: Any, own: Any, slabs: Any, task: Value) -> None:
    table, size, axis = Table(geometry, own), size_of(build.real), axis_counts(geometry, 0)
    number, part, image = (
        task % slabs.number,
        task // slabs.number % slabs.parts,
        task // slabs.number // slabs.parts,
    )
    slab = Slab(number * axis.n // slabs.number, (number + 1) * axis.n // slabs.number)
    share = _blocks(pixels.channels, slabs.parts)
    low, high = part * share, minimum((part + 1) * share, pixels.channels)
    in_place, by_planes = pixels.address > 0, pixels.run > 0
    own_start = pixels.address + image * pixels.item_step + low * pixels.channel_step + slab.start * axis.step
    window = select(in_place, own_start, slabs.window.address())
    for plane in loop(0, select(by_planes, high - low, 1)):
        Pointer.at(window + plane * pixels.channel_step, I8).clear((slab.stop - slab.start) * axis.step)

    for at in loop(0, PLANE):
        (slabs.picks + at).store(at)
    reaches = adding.reaching(table, slab, F64)
    for item in loop(image * pixels.sharing, (image + 1) * pixels.sharing):
        for first in loop(0, rows.length, rows.tile):
            count, span = minimum(rows.tile, rows.length - first), _span(rows, slabs, item, first)
            kept, all_kept = Cell(count), Cell(slabs.number.equals(1))
            with when(slabs.number > 1):
                kept.value = select(reaches(span[0], span[1]), count, 0)
                all_kept.value = (span[0] >= slab.start.to(F64) - 1) & (span[1] <= slab.stop.to(F64))
            with when(kept.value > 0):
                positions.place(table, item, first, count)
                with when(~all_kept.value):
                    kept.value = adding.pick(table, slab, count, slabs.picks + PLANE)
            picks = slabs.picks + select(all_kept.value, constant(0), PLANE)
            with when(kept.value > 0):
                _locate(table, kept.value, slab)
                for channel in loop(low, high, rows.block):
                    start = window + (channel - low) * pixels.channel_step - slab.start * axis.step
                    block = Block(start, minimum(rows.block, high - channel), pixels.channel_step)
                    tile = _Tile(table, pixels, rows, item, channel, block.channels, first, count)
                    tile.move()
                    ahead = _ahead(table, rows, item, first, tile.address + rows.tile * rows.array.pixel)
                    for is_planar in cases((True, by_planes), (False, None)):
                        if build.traits.direct:
                            add = nearest.to_planes if is_planar else nearest.to_pixels
                            add(table, block, kept.value, tile.values, picks)
                        elif is_planar:
                            adding.to_planes(table, block, kept.value, tile.values, picks, ahead)
                        else:
                            adding.to_pixels(table, block, kept.value, tile.values, picks)

    with when(~in_place):
        steps = pixels.channel_step // size, table.steps[-1] // size
        start, length = slab.start * slabs.plane, (slab.stop - slab.start) * slabs.plane
        for done in loop(0, length, 512):
            source, count = slabs.window + done * steps[1], minimum(length - done, 512)
            call_mover(slabs.array, image, low, high - low, start + done, count, source, *steps)


@primitive
def _interleave(job: Any, task: Value) -> None:
    image, first = task // _blocks(job.pixels, job.share), task % _blocks(job.pixels, job.share) * job.share
    forms = ((I8, 3), job.itemsize < 2), ((I32, 2), job.channels < 3), ((I32, 3), None)
    for kind, count in cases(*forms):
        planes, pixels = (
            Pointer.at(at, kind) + image * count * job.pixels for at in (job.source, job.target)
        )
        for start in loop(first, minimum(first + job.share, job.pixels), 16):
            at = minimum(start, job.pixels - 16)
            lines = [(planes + plane * job.pixels + at).load(16) for plane in range(count)]
            picks = [lane + 16 * plane for lane in range(16) for plane in range(count)]
            (pixels + count * at).store(shuffle(joined(lines[:2]), lines[-1].widened(32), picks))


@kernel
def interleave(job: Any, task: int) -> None:
    """Three planes of bytes, or two or three of float32, to channels-last: a row of taps is then one load."""
    _interleave(job, task)


@kernel
def gather(geometry: Any, pixels: Any, rows: Any, own: Any, task: int) -> None:
    _gather(geometry, pixels, rows, own, task)


@kernel
def dot(geometry: Any, pixels: Any, rows: Any, own: Any, slopes: Any, task: int) -> None:
    _dot(geometry, pixels, rows, own, slopes, task)


@kernel
def survey(geometry: Any, rows: Any, own: Any, slabs: Any, task: int) -> None:
    """Note how far each tile reaches, so that a slab can pass over most."""
    _survey(geometry, rows, own, slabs, task)


@kernel
def scatter(geometry: Any, pixels: Any, rows: Any, own: Any, slabs: Any, task: int) -> None:
    _scatter(geometry, pixels, rows, own, slabs, task)
