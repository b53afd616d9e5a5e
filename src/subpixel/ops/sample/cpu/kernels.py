"""The sampler's kernels. Each walks tiles of positions: it places them, locates their taps and visits those.

One source serves every rank, mode and dtype, which are traits of the compiled variant.
"""

from collections.abc import Iterable, Iterator

from subpixel.cpu.kernels.bridge import kernel, primitive
from subpixel.cpu.kernels.move import call_mover
from subpixel.cpu.kernels.vector import (
    F64,
    I8,
    I32,
    Cell,
    Pointer,
    Value,
    as_value,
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
from subpixel.ops.sample.cpu import adding, nearest, positions, reading, voting
from subpixel.ops.sample.cpu.non_finite import sum_again
from subpixel.ops.sample.cpu.probing import Probes
from subpixel.ops.sample.cpu.reading import Channels, Prefetches, SampleTile
from subpixel.ops.sample.cpu.records import (
    PLANE,
    Buffers,
    Geometry,
    Interleaving,
    Pixels,
    Samples,
    Slabs,
    Slopes,
    Source,
)
from subpixel.ops.sample.cpu.table import Slab, TapTable


def _blocks(length: Value, block: Value) -> Value:
    return (length + block - 1) // block


def _tiles(samples: Samples, task: Value) -> Iterator[tuple[Value, Value, Value]]:
    """Yield a task's tiles, each as its item, its first position and its number of positions."""
    length = samples.tile * samples.tiles
    item, start = task // _blocks(samples.length, length), task % _blocks(samples.length, length) * length
    for first in loop(start, minimum(start + length, samples.length), samples.tile):
        yield item, first, minimum(samples.tile, samples.length - first)


class _Transfer:
    """Holds some channels of a tile of samples: in their array itself if it can, else in a buffer."""

    def __init__(self, table: TapTable, pixels: Pixels, samples: Samples, *where: Value) -> None:
        item, channel, channels, first, count = where
        array, size, by_positions = samples.array, size_of(build.real), pixels.interleaved > 0
        self._in_place = (samples.in_place > 0) & (~by_positions | (count % table.lanes).equals(0))
        step = select(by_positions, constant(PLANE), samples.block)
        steps = select(by_positions, step, 1), select(by_positions, constant(1), step)
        image = item // samples.sharing
        self._move = (array, image, channel, channels, first, count, table.own.values, *steps)
        self.address = array.address + image * array.image + channel * array.channel + first * array.pixel
        self.values = SampleTile(
            Pointer.at(select(self._in_place, self.address, table.own.values.address()), build.real),
            select(self._in_place, select(by_positions, array.channel, array.pixel) // size, step),
        )

    def move(self) -> None:
        with when(~self._in_place):
            call_mover(*self._move)


def _ahead(table: TapTable, samples: Samples, item: Value, first: Value, values: Value) -> Prefetches:
    view = table.geometry.positions
    step = select(table.geometry.source > Source.FLOW, constant(0), view.pixel)
    upcoming = view.address + item // table.geometry.sharing * view.image + (first + samples.tile) * step
    apart = select(as_value(view.channel) < view.pixel, constant(32), view.channel)
    components = [upcoming + axis * apart for axis in range(table.rank)]
    return Prefetches(values, as_value(samples.array.pixel), components, step)


def _locate(table: TapTable, count: Value) -> None:
    (nearest.locate if build.traits.unweighted else TapTable.locate)(table, count)


def _layouts(pixels: Pixels) -> Iterable[bool]:
    """Yield whether vectors run across positions, for each way that the planner may choose."""
    if build.traits.votes or build.traits.antialiases:
        return [True]
    return cases((True, pixels.interleaved > 0), (False, None))


def _read(table: TapTable, pixels: Pixels, samples: Samples, item: Value, first: Value, count: Value) -> None:
    """Visit the taps of a tile whose positions have been placed."""
    gathers = build.traits.kernel == "gather"
    probes = Probes(table, count) if build.traits.antialiases and gathers else None
    needs_table = Cell(pixels.interleaved.equals(0) if build.traits.unweighted else count > 0)
    for channel in loop(0, pixels.channels, samples.block):
        if probes is None:
            with when(needs_table.value):
                _locate(table, count)
            needs_table.value = constant(0) > 0
        start = pixels.address + item // pixels.sharing * pixels.item_step + channel * pixels.channel_step
        channels = minimum(samples.block, pixels.channels - channel)
        block = Channels(start, channels, pixels.channel_step, channel)
        tile = _Transfer(table, pixels, samples, item, channel, channels, first, count)
        if not gathers:
            tile.move()
        for _ in [None] if probes is None else probes.averaging(block, tile.values):
            if probes is not None:
                _locate(table, count)
            for by_positions in _layouts(pixels):
                ahead = _ahead(table, samples, item, first, tile.address)
                if not by_positions:
                    read = nearest.across_channels if build.traits.unweighted else reading.across_channels
                    read(table, block, count, tile.values)
                elif build.traits.unweighted:
                    nearest.across_positions(table, block, count, tile.values, ahead)
                elif build.traits.votes:
                    voting.across_positions(table, block, tile.values, ahead)
                else:
                    reading.across_positions(table, block, pixels.interleaved, tile.values, ahead)
            if gathers and table.taps > 1 and not build.traits.votes:
                needs_table.value = sum_again(table, block, count, tile.values, pixels.interleaved > 0)
        if gathers:
            tile.move()


@primitive
def _gather(geometry: Geometry, pixels: Pixels, samples: Samples, own: Buffers, task: Value) -> None:
    table = TapTable(geometry, own)
    for where in _tiles(samples, task):
        positions.place(table, *where)
        _read(table, pixels, samples, *where)


@primitive
def _dot(
    geometry: Geometry, pixels: Pixels, samples: Samples, own: Buffers, slopes: Slopes, task: Value
) -> None:
    table = TapTable(geometry, own)
    lanes, entries = table.lanes, (table.rank + 1) ** 2
    with when(slopes.sums.address() > 0):
        (slopes.sums + task * entries).clear(constant(8 * entries))
    for item, first, count in _tiles(samples, task):
        positions.place(table, item, first, count)
        for _ in Probes(table, count).averaging_slopes() if build.traits.antialiases else [None]:
            own.dots.clear(constant(table.rank * PLANE * size_of(build.real)))
            if table.taps > 1:
                _read(table, pixels, samples, item, first, count)
            else:  # the nearest pixel has no slope, but a position may be NaN
                _locate(table, count)
            for at in table.vectors(False):
                absent, substitutes = table.absences(at)
                for dots in (own.dots + axis * PLANE + at for axis in range(table.rank)):
                    dots.store(select(absent, substitutes, dots.load(lanes)))
        positions.write_slopes(table, slopes, item, first, count, slopes.sums + task * entries)


def _extent(samples: Samples, slabs: Slabs, item: Value, first: Value) -> Pointer:
    return slabs.extents + 2 * (item * _blocks(samples.length, samples.tile) + first // samples.tile)


@primitive
def _survey(geometry: Geometry, samples: Samples, own: Buffers, slabs: Slabs, task: Value) -> None:
    table = TapTable(geometry, own)
    for item, first, count in _tiles(samples, task):
        positions.place(table, item, first, count)
        for index, end in enumerate(adding.extent_of(table, count)):
            (_extent(samples, slabs, item, first) + index).store(end)


@primitive
def _scatter(
    geometry: Geometry, pixels: Pixels, samples: Samples, own: Buffers, slabs: Slabs, task: Value
) -> None:
    table, size = TapTable(geometry, own), size_of(build.real)
    axis, number, part = table.counts(0), task % slabs.number, task // slabs.number % slabs.parts
    image = task // slabs.number // slabs.parts
    slab = Slab(number * axis.n // slabs.number, (number + 1) * axis.n // slabs.number)
    share = _blocks(pixels.channels, slabs.parts)
    low, high = part * share, minimum((part + 1) * share, pixels.channels)
    in_place, by_planes = as_value(pixels.address) > 0, pixels.interleaved > 0
    own_start = pixels.address + image * pixels.item_step + low * pixels.channel_step + slab.start * axis.step
    window = select(in_place, own_start, slabs.window.address())
    for plane in loop(0, select(by_planes, high - low, 1)):
        Pointer.at(window + plane * pixels.channel_step, I8).clear((slab.stop - slab.start) * axis.step)

    for item, first, count, kept, picks, probes in _tiles_in_slab(table, pixels, samples, slabs, slab, image):
        for channel in loop(low, high, samples.block):
            start = window + (channel - low) * pixels.channel_step - slab.start * axis.step
            block = Channels(start, minimum(samples.block, high - channel), pixels.channel_step, channel)
            tile = _Transfer(table, pixels, samples, item, channel, block.channels, first, count)
            tile.move()
            ahead = _ahead(table, samples, item, first, tile.address + samples.tile * samples.array.pixel)
            values = tile.values if probes is None else probes.shares_of(block, tile.values)
            if build.traits.unweighted:
                with when(channel.equals(low)):
                    nearest.locate(table, kept, slab)
            else:
                are_finite = adding.are_finite(table, block, count, values, by_planes)
                with when(channel.equals(low) | ~are_finite):
                    table.locate(kept, slab, has_interior=are_finite)
            for is_planar in _layouts(pixels):
                if build.traits.unweighted:
                    add = nearest.to_planes if is_planar else nearest.to_pixels
                    add(table, block, kept, values, picks)
                elif is_planar:
                    adding.to_planes(table, block, kept, values, picks, ahead)
                else:
                    adding.to_pixels(table, block, kept, values, picks)

    with when(~in_place):
        steps = pixels.channel_step // size, table.steps[-1] // size
        start, length = slab.start * slabs.plane, (slab.stop - slab.start) * slabs.plane
        for done in loop(0, length, 512):
            source, count = slabs.window + done * steps[1], minimum(length - done, 512)
            call_mover(slabs.array, image, low, high - low, start + done, count, source, *steps)


def _tiles_in_slab(
    table: TapTable, pixels: Pixels, samples: Samples, slabs: Slabs, slab: Slab, image: Value
) -> Iterator[tuple[Value, Value, Value, Value, Pointer, Probes | None]]:
    """Place each tile that reaches the slab. Yield it, with how many of its positions do so, and which.

    With antialiasing there is one slab, and a tile comes once for each of its probes.
    """
    for at in loop(0, PLANE):
        (slabs.picks + at).store(at)
    reaches = adding.reaching(table, slab, F64)
    for item in loop(image * pixels.sharing, (image + 1) * pixels.sharing):
        for first in loop(0, samples.length, samples.tile):
            count, ends = minimum(samples.tile, samples.length - first), _extent(samples, slabs, item, first)
            kept, all_kept = Cell(count), Cell(slabs.number.equals(1))
            with when(slabs.number > 1):
                kept.value = select(reaches(ends[0], ends[1]), count, 0)
                all_kept.value = (ends[0] >= slab.start.to(F64) - 1) & (ends[1] <= slab.stop.to(F64))
            with when(kept.value > 0):
                positions.place(table, item, first, count)
                with when(~all_kept.value):
                    kept.value = adding.pick(table, slab, count, slabs.picks + PLANE)
            picks = slabs.picks + select(all_kept.value, constant(0), PLANE)
            with when(kept.value > 0):
                probes = Probes(table, count) if build.traits.antialiases else None
                for _ in [None] if probes is None else probes.each():
                    yield item, first, count, kept.value, picks, probes


@primitive
def _interleave(job: Interleaving, task: Value) -> None:
    image, first = task // _blocks(job.pixels, job.share), task % _blocks(job.pixels, job.share) * job.share
    forms = ((I8, 3), job.itemsize < 2), ((I32, 2), job.channels < 3), ((I32, 3), None)
    addresses = as_value(job.source), as_value(job.target)
    for kind, count in cases(*forms):
        planes, pixels = (Pointer.at(at, kind) + image * count * job.pixels for at in addresses)
        for start in loop(first, minimum(first + job.share, job.pixels), 16):
            at = minimum(start, job.pixels - 16)
            lines = [(planes + plane * job.pixels + at).load(16) for plane in range(count)]
            picks = [lane + 16 * plane for lane in range(16) for plane in range(count)]
            (pixels + count * at).store(shuffle(joined(lines[:2]), lines[-1].widened(32), picks))


@kernel
def interleave(job: Interleaving, task: int) -> None:
    """Copy two or three planes to channels-last, where a row of taps is one load."""
    _interleave(job, task)


@kernel
def gather(geometry: Geometry, pixels: Pixels, samples: Samples, own: Buffers, task: int) -> None:
    """Compute ``samples[c, p] = sum(weight * image[c, pixel] for each tap of p)``, for some tiles."""
    _gather(geometry, pixels, samples, own, task)


@kernel
def dot(
    geometry: Geometry, pixels: Pixels, samples: Samples, own: Buffers, slopes: Slopes, task: int
) -> None:
    """Compute ``slopes[axis, p] = sum(d_weight[axis] * image[c, pixel] * samples[c, p] for each tap, c)``.

    For a matrix, each task sums what the slopes of its positions give each entry.
    """
    _dot(geometry, pixels, samples, own, slopes, task)


@kernel
def survey(geometry: Geometry, samples: Samples, own: Buffers, slabs: Slabs, task: int) -> None:
    """Note how far each tile reaches, so that a slab can pass over most."""
    _survey(geometry, samples, own, slabs, task)


@kernel
def scatter(
    geometry: Geometry, pixels: Pixels, samples: Samples, own: Buffers, slabs: Slabs, task: int
) -> None:
    """Compute ``image[c, pixel] += weight * samples[c, p]`` for the taps of all p that lie in one slab."""
    _scatter(geometry, pixels, samples, own, slabs, task)
