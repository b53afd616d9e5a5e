"""Plan the sampling engine's work: tiles of pixels, blocks of channels, and each thread's share.

Plans depend on shapes and the thread count alone, which is why results repeat bit for bit.
"""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from subpixel.core.borders import EDGE, OPEN, Border
from subpixel.core.cache import cached
from subpixel.cpu import isa, memory, views
from subpixel.cpu.records import Buffers, Geometry, Sampling, Split, Tiling, Traits
from subpixel.cpu.work import Private

# By rank. A sample in a volume has so many corners that wider runs and 32-bit tables always pay.
_COLUMNS = {1: 576, 2: 576, 3: 864}  # of a block: the depth of a tile product
_SLICES = {1: 4, 2: 4, 3: 1}  # the fewest that are worth a copy
_LONGEST = 2**31 - 8
_SLICE = 32
_TILE = 96
_TILE_BYTES = 320 << 10  # what a tile's buffers should fit in
_THREAD_BYTES = 12 << 20  # what each thread may add to the memory in use


class Tap(NamedTuple):
    """The first output pixel samples at ``start + scale·offset`` of a map that starts at pixel ``first``."""

    start: tuple[float, ...]
    scale: tuple[float, ...]
    size: tuple[int, ...]
    first: int = 0


class Problem(NamedTuple):
    traits: Traits
    images: int
    channels: int
    image_pixels: int
    size: tuple[int, ...]  # of the result
    stride: tuple[int, ...]
    taps: tuple[Tap, ...]
    groups: int = 1
    filters: int = 1
    outputs: int = 1  # of one filter
    terms: int = 0
    x_first: bool = False
    border: Border = OPEN


class Plan(NamedTuple):
    record: Sampling
    private: int
    workers: int
    packed_size: int
    transposed_size: int
    panel_size: int  # of the deepest product
    product_count: int
    cuts: tuple[tuple[int, int, int], ...]  # where parts may start or end: block, channel, packed offset
    tables: tuple[np.ndarray, ...]  # what the record points to


def extent(problem: Problem) -> float:
    """How far coordinates reach at zero offset. The kernels hold them in 32 bits."""
    longest = max(max(tap.size) for tap in problem.taps)
    if longest > _LONGEST:
        raise ValueError(f"input may be at most {_LONGEST} pixels long on each axis, got {longest}")
    steps = max(length * stride for length, stride in zip(problem.size, problem.stride, strict=True))
    return max(longest, steps, *[abs(start) for tap in problem.taps for start in tap.start])


@cached
def convolution(
    image: tuple[int, ...],
    weight: tuple[int, ...],
    size: tuple[int, ...],
    stride: tuple[int, ...],
    padding: tuple[int, ...],
    dilation: tuple[int, ...],
    corners: int,
    groups: int = 1,
    terms: int = 0,
    border: Border = EDGE,
) -> tuple[Problem, float]:
    """The engine's problem for these shapes, and how far its coordinates reach."""
    (images, channels), filters = image[:2], image[1] // weight[1]
    starts = [
        [i * step - low for i in range(count)]
        for count, step, low in zip(weight[2:], dilation, padding[::2], strict=True)
    ]
    taps = tuple(Tap(start, (1,) * len(size), image[2:]) for start in itertools.product(*starts))
    traits = Traits("depthwise" if weight[0] == channels == filters else "matrix", corners)
    problem = Problem(
        traits, images, channels, math.prod(image[2:]), size, stride, taps,
        groups, filters, weight[0] // filters, terms, border=border,
    )  # fmt: skip
    return problem, extent(problem)


def _round_up(value: int, unit: int) -> int:
    return -(-value // unit) * unit


def unaliased(count: int) -> int:
    """A row length of an odd number of cache lines, so that a column spreads over the cache's sets."""
    return _round_up(count, 16) | 16


def _slices(start: int, stop: int, most: int) -> Iterator[tuple[int, int]]:
    """Cut a range into about equal pieces of whole cache lines."""
    size = _round_up(-(-(stop - start) // -(-(stop - start) // most)), 16)
    return ((first, min(first + size, stop)) for first in range(start, stop, size))


def _blocks(problem: Problem) -> list[tuple[int, int]]:
    """Ranges of channels: part of one filter or group, or several whole filters."""
    channels, taps = problem.channels, len(problem.taps)
    if problem.traits.mixing != "matrix":
        unit, most = channels // problem.groups, 128
    else:
        unit, most = channels // problem.filters, max(_COLUMNS[problem.traits.rank] // taps // 16 * 16, 16)
        unit *= max(most // unit, 1)
    return [
        cut for first in range(0, channels, unit) for cut in _slices(first, min(first + unit, channels), most)
    ]


def _pieces(start: int, stop: int, unit: int) -> Iterator[tuple[int, int, int]]:
    """Cut a range at the multiples of ``unit``, as (multiple, start, stop)."""
    for index in range(start // unit, (stop - 1) // unit + 1):
        yield index, max(start, index * unit), min(stop, (index + 1) * unit)


def _slice(problem: Problem, runs: Sequence[tuple[int, ...]]) -> int:
    """The width of narrow runs, if copying the image into one slice a run pays; else 0.

    A narrow run reads a small part of each pixel, and so uses a small part of the cache's sets.
    """
    width, samples = runs[0][2], math.prod(problem.size) * len(problem.taps)
    regular = all(run[2] == width for run in runs) and 4 <= width <= _SLICE
    regular = regular and len(runs) >= _SLICES[problem.traits.rank]
    regular = regular and (problem.image_pixels + 1) * width * 8 < 2**31  # offsets are 32-bit
    return width if regular and problem.traits.corners > 1 and samples >= 8 * problem.image_pixels else 0


def _tile(problem: Problem, pixel_bytes: int, threads: int) -> int:
    """Equal tiles that fit the cache, and enough of them to go round the threads evenly."""
    pixels, rows = math.prod(problem.size), isa.current().block_rows
    heavy = problem.traits.mixing == "matrix" and problem.outputs >= 128  # weights stream once a tile
    most = _TILE if heavy or pixel_bytes * _TILE <= _TILE_BYTES else _TILE // 2
    if problem.traits.rank == 3:  # its corners crowd out the buffers anyway, and more rows share more of them
        most = 3 * _TILE // 2
    most = max(min(most, _THREAD_BYTES // 4 // pixel_bytes), rows)
    tiles = -(-pixels // most)
    if problem.images * tiles >= 8 * threads:
        return _round_up(most, rows)
    tiles = -(-_round_up(problem.images * tiles, threads) // problem.images)
    return _round_up(-(-pixels // tiles), rows)


@cached
def plan(problem: Problem, real: np.dtype, threads: int, backward: bool) -> Plan:
    target, size, taps = isa.current(), real.itemsize, len(problem.taps)
    lanes, matrix = target.lanes(size), problem.traits.mixing == "matrix"
    wide = target.block_vectors * lanes
    padded = _round_up(problem.outputs, lanes) if matrix else 1
    panel, output_step = min(padded, wide), unaliased(problem.filters * padded)
    filter_channels, group_channels = problem.channels // problem.filters, problem.channels // problem.groups

    runs: list[tuple[int, ...]] = []
    blocks, products, cuts = [(0, 0)], [], []
    packed = transposed = columns = deepest = 0
    for start, stop in _blocks(problem):
        if problem.groups == 1 or start % group_channels == 0:
            cuts.append((len(blocks) - 1, start, packed))
        for index, low, high in _pieces(start, stop, filter_channels if matrix else problem.channels):
            column, depth = (low - start) * taps, (high - low) * taps
            for group, first, last in _pieces(low, high, group_channels):
                if taps == 1 and len(runs) > blocks[-1][0] and runs[-1][0] == group:  # its columns go on
                    runs[-1] = group, runs[-1][1], last - runs[-1][1], *runs[-1][3:]
                else:
                    runs.append((group, first, last - first, column + first - low, high - low))
            if matrix:
                products.append((index, low % filter_channels, high - low, column, packed, transposed))
                deepest = max(deepest, _round_up(depth, target.block_rows))
                packed += _round_up(depth, target.block_rows) * _round_up(padded, panel)
                transposed += _round_up(depth, wide) * problem.outputs
                columns = max(columns, column + depth)
        blocks.append((len(runs), len(products)))
    cuts.append((len(blocks) - 1, problem.channels, packed))
    if problem.traits.mixing == "depthwise":
        packed = taps * output_step

    corners, pixels = problem.traits.corners, math.prod(problem.size)
    planes = (problem.traits.rank + problem.terms) * problem.groups * taps if corners > 1 else 0
    column_step = unaliased(columns + 16) if matrix else 0  # products run over by less than a vector
    useful = (
        lanes if matrix else min(lanes, 8)
    )  # gathering is bound by its loads, which wider vectors hardly help
    work = problem.images * pixels * taps * problem.channels * (corners + matrix * padded) // useful
    workers = views.workers(
        threads, work + backward * problem.images * problem.image_pixels * problem.channels // 4
    )
    tile = _tile(problem, (planes + column_step + output_step) * size + taps * corners * (8 + size), workers)
    plane_step = _round_up(tile, 16)
    table = taps * corners * plane_step

    border = problem.border
    lowest = border.low if border.includes_low else np.nextafter(real.type(border.low), real.type(np.inf))
    tables = (
        np.array([(*tap.start, *tap.scale, lowest) for tap in problem.taps], real),
        np.array([(*tap.size, tap.first) for tap in problem.taps], np.int64),
        np.array([*zip(problem.size, problem.stride, strict=True)], np.int64),
        *[np.array(rows, np.int64) for rows in (blocks, runs, products)],
    )
    tap_reals, tap_ints, axes, block_table, run_table, product_table = map(memory.address, tables)
    width, own = _slice(problem, runs), Private()
    geometry = Geometry(
        pixels=pixels,
        axes=axes,
        taps=taps,
        groups=problem.groups,
        terms=problem.terms,
        x_first=int(problem.x_first),
        edge=int(border.clamps),
        tap_reals=tap_reals,
        tap_ints=tap_ints,
        filters=problem.filters,
        outputs=problem.outputs,
    )
    tiling = Tiling(
        tile=tile,
        tiles=-(-pixels // tile),
        blocks=block_table,
        block_count=len(blocks) - 1,
        runs=run_table,
        products=product_table,
        padded=padded,
        panel=panel,
        slice=width,
        channel_step=problem.image_pixels + 1 if width else 1,
        plane_step=plane_step,
        column_step=column_step,
        output_step=output_step,
    )
    buffers = Buffers(
        origins=own.take(problem.traits.rank * plane_step * size),
        planes=own.take(planes * plane_step * size),
        sources=own.take(table * 8),
        targets=own.take(backward * (not width) * table * 8),
        shares=own.take(table * size),
        dots=own.take(backward * table * size),
        columns=own.take((tile * column_step if matrix else backward * packed) * size),
        rows=own.take(tile * output_step * size),
        zeros=own.take(problem.channels * size),
        dump=own.take(problem.channels * size),
        starts=own.take(16),
        span=own.take(16),
    )
    record = Sampling(geometry, tiling, buffers)
    return Plan(
        record, own.size, workers, packed, transposed, deepest * panel, len(products), tuple(cuts), tables
    )


class Share(NamedTuple):
    record: Split
    windows: int  # reals in all windows
    table: np.ndarray


@cached
def share(
    problem: Problem, real: np.dtype, threads: int, image: bool, weights: bool, spare: int = 0
) -> Share:
    """Split a backward pass into bands of pixels and parts of the channels.

    Each band needs its own window of the image's gradient, and each team its own sum of the weights'
    gradient; parts need neither, but repeat the work on positions. The cheapest split that fits wins.
    It may take ``spare`` more bytes than the images and the threads allow.
    """
    whole = plan(problem, real, threads, True)
    record, workers, images = whole.record, whole.workers, problem.images
    matrix = problem.traits.mixing == "matrix"
    image_size, weight_size = image * problem.image_pixels * problem.channels, weights * whole.packed_size
    room = (workers * _THREAD_BYTES + spare) // real.itemsize + images * (
        image_size + record.problem.pixels * record.problem.outputs
    )
    shared_planes = (problem.groups == 1) * (problem.traits.rank + problem.terms) * record.problem.taps

    def cost(bands: int, parts: list[tuple[int, int, int]], teams: int) -> float:
        """The time that the slowest thread takes, roughly in cycles."""
        count, widest = len(parts) - 1, max(b[1] - a[1] for a, b in itertools.pairwise(parts))
        copies = images * record.problem.pixels * shared_planes * count * (count > 1)
        windows = (teams if bands == 1 else images * bands) * image_size * widest * count // problem.channels
        if windows + (teams - 1) * weight_size + copies > room and bands * teams * count > 1:
            return float("inf")
        pixel = (
            widest * record.problem.taps * (0.5 + matrix * record.tiling.padded / 8)
            + record.problem.outputs
            + 12 * shared_planes
        )
        busiest = -(-images * bands // teams) * -(-record.tiling.tiles // bands) * record.tiling.tile * pixel
        halos = (bands > 1) * images * image_size * (1 + bands * min(16 / problem.size[0], 1))
        return busiest + copies + (teams * weight_size + halos / 2) / workers

    options = []
    for wanted in range(1, min(workers, len(whole.cuts) - 1) + 1):
        parts = [whole.cuts[index * (len(whole.cuts) - 1) // wanted] for index in range(wanted + 1)]
        most = workers // wanted
        for bands in sorted({1, 2, 3, 4, most, -(-most // images), most // np.gcd(most, images).item()}):
            if bands <= record.tiling.tiles:
                for teams in {min(most, images * bands), min(most, images * bands, 2), 1}:
                    options.append((cost(bands, parts, teams), bands, teams, parts))
    _, bands, teams, parts = min(options)

    table, count = np.array(parts, np.int64), len(parts) - 1
    step = max(b[1] - a[1] for a, b in itertools.pairwise(parts))
    split = Split(
        images=images,
        bands=bands,
        teams=teams,
        parts=memory.address(table),
        part_count=count,
        channels=problem.channels,
        filter_channels=problem.channels // problem.filters,
        group_channels=problem.channels // problem.groups,
        pixels=problem.image_pixels,
        widest=step,
        slice=record.tiling.slice,
        packed_size=whole.packed_size,
    )
    return Share(
        split,
        image * (teams if bands == 1 else images * bands) * count * (problem.image_pixels + 1) * step,
        table,
    )
