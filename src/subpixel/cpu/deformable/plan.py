"""Plan the deformable engine's work: tiles of pixels, blocks of channels, and each thread's share.

Plans depend on shapes and the thread count alone, which is why results repeat bit for bit.
"""

import itertools
import math
from typing import NamedTuple, TypeVar

import numpy as np

from subpixel.core.borders import EDGE, OPEN, Bounds
from subpixel.core.cache import cached
from subpixel.core.program import ceil_div
from subpixel.cpu import isa, memory, views
from subpixel.cpu.deformable.records import Buffers, Geometry, Product, Run, Sampling, Split, Tiling, Traits
from subpixel.cpu.work import Private

# By rank. A sample in a volume has so many corners that wider runs and 32-bit tables always pay.
_COLUMNS = {1: 576, 2: 576, 3: 864}  # of a block: the depth of a tile product
_NARROW_COLUMNS = 144
_SLICES = {1: 4, 2: 4, 3: 1}  # the fewest that are worth a copy
_LONGEST = 2**31 - 8
_SLICE = 32
_TILE = 96
_TILE_BYTES = 320 << 10  # what a tile's buffers should fit in
_THREAD_BYTES = 12 << 20  # what each thread may add to the memory in use

_Sizes = TypeVar("_Sizes", int, np.ndarray)


class Window(NamedTuple):
    """Taps on a grid over one map.

    On an axis, the first output's tap i is at ``centre − padding + scale·(i·dilation − centre + offset)``.
    """

    size: tuple[int, ...]  # of the map
    kernel: tuple[int, ...]
    dilation: tuple[int, ...]
    padding: tuple[int, ...]  # at the low ends
    centre: tuple[int, ...]
    scale: float = 1
    by_columns: bool = False  # whether the first axis counts fastest
    skipped: tuple[int, ...] = ()  # places in the grid that have no tap

    @property
    def number(self) -> int:
        return math.prod(self.kernel) - len(self.skipped)

    @property
    def longest(self) -> int:
        return max(self.size)

    @property
    def reach(self) -> float:
        axes = zip(self.kernel, self.dilation, self.padding, self.centre, strict=True)
        return max(abs(c - p + self.scale * (i * d - c)) for k, d, p, c in axes for i in (0, k - 1))

    @np.errstate(over="ignore")
    def fill(self, reals: np.ndarray, ints: np.ndarray) -> None:
        """Write ``Geometry.tap_reals`` as [tap][field][axis], and ``Geometry.tap_ints``."""
        places = np.delete(np.arange(math.prod(self.kernel)), self.skipped)
        indices = np.stack(np.unravel_index(places, self.kernel, "F" if self.by_columns else "C"), 1)
        spread = float(self.scale) * (indices * self.dilation - self.centre)
        reals[:, 1], reals[:, 0] = np.modf(np.subtract(self.centre, self.padding) + spread)
        reals[:, 2], ints[:] = self.scale, (*self.size, 0)


class Pyramid(NamedTuple):
    """Some taps on each of several maps, whose outer edges are at offsets of 0 and 1."""

    levels: tuple[tuple[int, int], ...]
    points: int

    @property
    def number(self) -> int:
        return len(self.levels) * self.points

    @property
    def longest(self) -> int:
        return max(map(max, self.levels))

    @property
    def reach(self) -> float:
        return 0.5

    def fill(self, reals: np.ndarray, ints: np.ndarray) -> None:
        """Do as :meth:`Window.fill` does."""
        sizes = np.array(self.levels, np.int64)
        firsts = np.cumsum(areas := sizes.prod(1)) - areas
        ints[:] = np.column_stack([sizes, firsts]).repeat(self.points, 0)
        reals[:, 0], reals[:, 1], reals[:, 2] = 0, -0.5, ints[:, :2]


class Problem(NamedTuple):
    """The sizes that decide a plan."""

    traits: Traits
    images: int
    channels: int
    image_pixels: int
    size: tuple[int, ...]  # of the result
    stride: tuple[int, ...]
    taps: Window | Pyramid
    groups: int = 1
    filters: int = 1
    outputs: int = 1  # of one filter
    terms: int = 0
    x_first: bool = False
    border: Bounds = OPEN

    def real_type(self, *arrays: np.ndarray | None) -> np.dtype:
        """Choose the type to compute in, by the arrays and by how far coordinates reach at zero offset."""
        longest = self.taps.longest
        if longest > _LONGEST:  # the kernels hold coordinates in 32 bits
            raise ValueError(f"input may be at most {_LONGEST} pixels long on each axis, got {longest}")
        steps = max(length * stride for length, stride in zip(self.size, self.stride, strict=True))
        return views.real_type(arrays, max(longest, steps, self.taps.reach))


class TilePlan(NamedTuple):
    """How a pass is cut into tiles and blocks, and the memory which that takes."""

    record: Sampling
    private: int
    workers: int
    packed_size: int
    transposed_size: int
    panel_size: int  # of the deepest product
    product_count: int
    cuts: np.ndarray  # where a Part may start or end: block, channel, packed weight
    tables: tuple[np.ndarray, ...]  # what the record points to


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
    border: Bounds = EDGE,
) -> Problem:
    """Return the engine's problem for these shapes."""
    (images, channels), filters = image[:2], image[1] // weight[1]
    taps = Window(image[2:], weight[2:], dilation, padding[::2], (0,) * len(size))
    traits = Traits("depthwise" if weight[0] == channels == filters else "matrix", corners)
    return Problem(
        traits, images, channels, math.prod(image[2:]), size, stride, taps,
        groups, filters, weight[0] // filters, terms, border=border,
    )  # fmt: skip


def _round_up(value: _Sizes, unit: int) -> _Sizes:
    return value + -value % unit


def _columns(problem: Problem) -> int:
    """Return how many columns a block may have.

    With narrow runs and few outputs, sampling takes as long as the products. A small block then leaves
    more of the image in the small caches of processors with AVX2.
    """
    is_narrow = problem.channels <= 16 * max(problem.filters, problem.groups) and problem.outputs <= 64
    is_narrow = is_narrow and problem.channels >= 64 and problem.traits.corners == 4
    return _NARROW_COLUMNS if is_narrow and isa.current().name == "avx2" else _COLUMNS[problem.traits.rank]


def _blocks(problem: Problem) -> np.ndarray:
    """Find the first channel of each block. It is part of one filter or group, or several whole filters."""
    channels, taps = problem.channels, problem.taps.number
    if problem.traits.mixing != "matrix":
        unit, most = channels // problem.groups, 128
    else:
        unit, most = channels // problem.filters, max(_columns(problem) // taps // 16 * 16, 16)
        unit *= max(most // unit, 1)
    size = _round_up(ceil_div(unit, ceil_div(unit, most)), 16)  # about equal pieces of whole cache lines
    return np.add.outer(np.arange(0, channels, unit), np.arange(0, unit, size)).ravel()


def _cut(starts: np.ndarray, unit: int, channels: int) -> tuple[np.ndarray, np.ndarray]:
    """Cut ranges of channels at the multiples of ``unit`` too. Returns the pieces' starts and lengths."""
    is_edge = np.zeros(channels + 1, bool)
    is_edge[starts] = is_edge[::unit] = True
    edges = np.flatnonzero(is_edge)
    return edges[:-1], edges[1:] - edges[:-1]


def _slice(problem: Problem, widths: np.ndarray) -> int:
    """Return the width of narrow runs, if copying the image into one slice a run pays; else 0.

    A narrow run reads a small part of each pixel, and so uses a small part of the cache's sets.
    """
    width, samples = int(widths[0]), math.prod(problem.size) * problem.taps.number
    regular = bool((widths == width).all()) and 4 <= width <= _SLICE
    regular = regular and len(widths) >= _SLICES[problem.traits.rank]
    regular = regular and (problem.image_pixels + 1) * width * 8 < 2**31  # offsets are 32-bit
    return width if regular and problem.traits.corners > 1 and samples >= 8 * problem.image_pixels else 0


def _tile(problem: Problem, pixel_bytes: int, threads: int) -> int:
    """Choose equal tiles that fit the cache, and enough of them to go round the threads evenly."""
    pixels, rows = math.prod(problem.size), isa.current().block_rows
    heavy = problem.traits.mixing == "matrix" and problem.outputs >= 128  # weights stream once a tile
    most = _TILE if heavy or pixel_bytes * _TILE <= _TILE_BYTES else _TILE // 2
    if problem.traits.rank == 3:  # its corners crowd out the buffers anyway, and more rows share more of them
        most = 3 * _TILE // 2
    most = max(min(most, _THREAD_BYTES // 4 // pixel_bytes), rows)
    tiles = ceil_div(pixels, most)
    if problem.images * tiles >= 8 * threads:
        return _round_up(most, rows)
    tiles = ceil_div(_round_up(problem.images * tiles, threads), problem.images)
    return _round_up(ceil_div(pixels, tiles), rows)


class _Channels(NamedTuple):
    """How the channels are cut up. The first three fields are the tables of ``Tiling``."""

    blocks: np.ndarray
    runs: np.ndarray
    products: np.ndarray
    cuts: np.ndarray
    slice: int
    packed_size: int
    transposed_size: int
    deepest: int  # the most rows that a product's packed weights have
    columns: int  # of the widest block


def _table(row: type[NamedTuple], **columns: np.ndarray) -> np.ndarray:
    return np.stack([columns[name] for name in row._fields], 1, dtype=np.int64)


def _ranges(bounds: np.ndarray) -> np.ndarray:
    """Follow each row by the next, so that where things start is followed by where they end."""
    return np.concatenate([bounds[:-1], bounds[1:]], 1, dtype=np.int64)


def _cut_channels(problem: Problem, wide: int, packed_width: int) -> _Channels:
    """Filters cut the blocks into products, and groups cut those into runs. With one tap, columns go on."""
    starts, channels, taps = _blocks(problem), problem.channels, problem.taps.number
    matrix = problem.traits.mixing == "matrix"
    filter_channels, group_channels = channels // problem.filters, channels // problem.groups
    lows, counts = _cut(starts, filter_channels if matrix else channels, channels)
    firsts, widths = _cut(lows if taps > 1 else starts, group_channels, channels)
    offsets = (lows - starts[starts.searchsorted(lows, "right") - 1]) * taps  # each product's first column
    owners, depths = lows.searchsorted(firsts, "right") - 1, counts * taps * matrix
    heights, bounds = _round_up(depths, isa.current().block_rows), np.append(starts, channels)
    packed = np.append(0, heights.cumsum()) * packed_width
    transposed = np.append(0, _round_up(depths, wide).cumsum()) * problem.outputs
    runs = _table(
        Run, group=firsts // group_channels, first_channel=firsts, channels=widths,
        first_column=offsets[owners] + firsts - lows[owners], tap_step=counts[owners],
    )  # fmt: skip
    products = _table(
        Product, filter=lows // filter_channels, first_channel=lows % filter_channels, channels=counts,
        first_column=offsets, packed=packed[:-1], transposed=transposed[:-1],
    )  # fmt: skip
    first_products = lows.searchsorted(bounds)
    blocks = _ranges(np.stack([firsts.searchsorted(bounds), first_products], 1))
    cuts = np.stack([np.arange(len(bounds)), bounds, packed[first_products]], 1, dtype=np.int64)
    cuts = cuts if problem.groups == 1 else cuts[bounds % group_channels == 0]
    sizes = (int(x.max()) for x in (packed, transposed, heights, offsets + depths))
    return _Channels(blocks, runs, products, cuts, _slice(problem, widths), *sizes)


def _geometry(problem: Problem, real: np.dtype) -> tuple[Geometry, tuple[np.ndarray, ...]]:
    """Return the record, and the tables that it points to."""
    border, rank, taps = problem.border, problem.traits.rank, problem.taps.number
    lowest = border.low if border.includes_low else np.nextafter(real.type(border.low), real.type(np.inf))
    reals, ints = np.full((taps, 3 * rank + 1), lowest, real), np.empty((taps, rank + 1), np.int64)
    problem.taps.fill(reals[:, :-1].reshape(taps, 3, rank), ints)
    axes = np.array([*zip(problem.size, problem.stride, strict=True)], np.int64)
    geometry = Geometry(
        pixels=math.prod(problem.size),
        axes=memory.address(axes),
        taps=taps,
        groups=problem.groups,
        terms=problem.terms,
        x_first=int(problem.x_first),
        clamps=int(border.clamps),
        tap_reals=memory.address(reals),
        tap_ints=memory.address(ints),
        filters=problem.filters,
        outputs=problem.outputs,
    )
    return geometry, (reals, ints, axes)


@cached
def plan_tiles(problem: Problem, real: np.dtype, threads: int, backward: bool) -> TilePlan:
    """Choose the tile and the number of workers, and lay out each worker's buffers."""
    geometry, tables = _geometry(problem, real)
    target, size, taps, pixels = isa.current(), real.itemsize, geometry.taps, geometry.pixels
    lanes, matrix, corners = target.lanes(size), problem.traits.mixing == "matrix", problem.traits.corners
    wide, padded = target.block_vectors * lanes, _round_up(problem.outputs, lanes) if matrix else 1
    panel, output_step = min(padded, wide), memory.unaliased(problem.filters * padded)
    cut = _cut_channels(problem, wide, _round_up(padded, panel))
    packed = taps * output_step if problem.traits.mixing == "depthwise" else cut.packed_size
    planes = (problem.traits.rank + problem.terms) * problem.groups * taps if corners > 1 else 0
    column_step = memory.unaliased(cut.columns + 16) if matrix else 0  # products overrun by under a vector

    useful = lanes if matrix else min(lanes, 8)  # wider vectors hardly help the loads that bound gathering
    channels = max(problem.channels, lanes * problem.groups)  # a narrow run takes as long as a vector
    work = problem.images * pixels * taps * channels * (corners + matrix * padded) // useful
    work += backward * problem.images * problem.image_pixels * problem.channels // 4
    workers = views.workers(threads, work)
    tile = _tile(problem, (planes + column_step + output_step) * size + taps * corners * (8 + size), workers)
    plane_step = _round_up(tile, 16)
    table, own = taps * corners * plane_step, Private()
    tiling = Tiling(
        tile=tile,
        tiles=ceil_div(pixels, tile),
        blocks=memory.address(cut.blocks),
        block_count=len(cut.blocks),
        runs=memory.address(cut.runs),
        products=memory.address(cut.products),
        padded=padded,
        panel=panel,
        slice=cut.slice,
        channel_step=problem.image_pixels + 1 if cut.slice else 1,
        plane_step=plane_step,
        column_step=column_step,
        output_step=output_step,
    )
    buffers = Buffers(
        origins=own.take(problem.traits.rank * plane_step * size),
        planes=own.take(planes * plane_step * size),
        sources=own.take(table * 8),
        targets=own.take(backward * (not cut.slice) * table * 8),
        coefficients=own.take(table * size),
        dots=own.take(backward * table * size),
        columns=own.take((tile * column_step if matrix else backward * packed) * size),
        result=own.take(tile * output_step * size),
        zeros=own.take(problem.channels * size),
        sink=own.take(problem.channels * size),
        bases=own.take(16),
        touched=own.take(16),
    )
    record, tables = Sampling(geometry, tiling, buffers), (*tables, cut.blocks, cut.runs, cut.products)
    sizes = packed, cut.transposed_size, cut.deepest * panel
    return TilePlan(record, own.size, workers, *sizes, len(cut.products), cut.cuts, tables)


class SplitPlan(NamedTuple):
    """How a backward pass is shared among threads, and the memory which that takes."""

    record: Split
    accumulated: int  # reals in all accumulators
    tables: tuple[np.ndarray, ...]


def _accumulated_pixels(problem: Problem, tiling: Tiling, bands: int) -> tuple[np.ndarray, int]:
    """Return the first pixel of each band's accumulator, and the pixels of one. Offsets may reach any."""
    taps = problem.taps
    if problem.traits.corners > 1 or not isinstance(taps, Window):
        return np.zeros(bands, np.int64), problem.image_pixels
    (height, width), (rows, columns), stride = taps.size, problem.size, problem.stride[0]
    top, span = -taps.padding[0], (taps.kernel[0] - 1) * taps.dilation[0] + 1
    if bands == 1:  # it slides, and also takes the rows before the first tap and those after the last
        held = (tiling.tile // columns + 1) * stride + max(span, top, height - (rows - 1) * stride - top)
        return np.zeros(1, np.int64), min(held, height) * width
    tiles = np.arange(bands + 1, dtype=np.int64) * tiling.tiles // bands
    edges = tiles * tiling.tile // columns * stride + top
    firsts, lasts = edges[:-1].clip(0, height), (edges[1:] + span).clip(0, height)
    return firsts * width, int((lasts - firsts).max()) * width


def _widest(cuts: list[list[int]]) -> int:
    """Count the channels of the widest part between these rows of ``TilePlan.cuts``."""
    return max(end[1] - first[1] for first, end in itertools.pairwise(cuts))


@cached
def plan_split(
    problem: Problem, real: np.dtype, threads: int, image: bool, weights: bool, spare: int = 0
) -> SplitPlan:
    """Split a backward pass into bands of pixels and parts of the channels.

    Each band needs its own accumulator for the image's gradient, and each team its own sum of the weights'
    gradient; parts need neither, but repeat the work on positions. The cheapest split that fits wins.
    It may take ``spare`` more bytes than the images and the threads allow.
    """
    whole = plan_tiles(problem, real, threads, True)
    (geometry, tiling, _), workers, images = whole.record, whole.workers, problem.images
    matrix = problem.traits.mixing == "matrix"
    image_size, weight_size = image * problem.image_pixels * problem.channels, weights * whole.packed_size
    room = (workers * _THREAD_BYTES + spare) // real.itemsize
    room += images * (image_size + geometry.pixels * geometry.outputs)
    shared_planes = (problem.groups == 1) * (problem.traits.rank + problem.terms) * geometry.taps

    def cost(bands: int, parts: list[list[int]], teams: int) -> float:
        """Estimate the time that the slowest thread takes, in cycles."""
        count, widest = len(parts) - 1, _widest(parts)
        copies = images * geometry.pixels * shared_planes * count * (count > 1)
        sums = (teams if bands == 1 else images * bands) * image_size * widest * count // problem.channels
        if sums + (teams - 1) * weight_size + copies > room and bands * teams * count > 1:
            return float("inf")
        sample = 0.5 + matrix * tiling.padded / 8
        pixel = widest * geometry.taps * sample + geometry.outputs + 12 * shared_planes
        busiest = ceil_div(images * bands, teams) * ceil_div(tiling.tiles, bands) * tiling.tile * pixel
        halos = (bands > 1) * images * image_size * (1 + bands * min(16 / problem.size[0], 1))
        return busiest + copies + (teams * weight_size + halos / 2) / workers

    options = []
    for wanted in range(1, min(workers, len(whole.cuts) - 1) + 1):
        parts = whole.cuts[np.arange(wanted + 1) * (len(whole.cuts) - 1) // wanted].tolist()
        most = workers // wanted
        for bands in sorted({1, 2, 3, 4, most, ceil_div(most, images), most // np.gcd(most, images).item()}):
            if bands <= tiling.tiles:
                for teams in {min(most, images * bands), min(most, images * bands, 2), 1}:
                    options.append((cost(bands, parts, teams), bands, teams, parts))
    _, bands, teams, parts = min(options)

    table, count = _ranges(np.array(parts)), len(parts) - 1
    firsts, held = _accumulated_pixels(problem, tiling, bands)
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
        capacity=held + 1,  # with a spare one
        first_pixels=memory.address(firsts),
        part_channels=_widest(parts),
        slice=tiling.slice,
        packed_size=whole.packed_size,
    )
    slots = image * (teams if bands == 1 else images * bands) * count
    return SplitPlan(split, slots * split.capacity * split.part_channels, (table, firsts))
