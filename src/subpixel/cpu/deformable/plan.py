"""Plan the deformable engine's work: tiles of pixels, blocks of channels, and each thread's share.

Plans depend on shapes and the thread count alone, which is why results repeat bit for bit.
"""

import itertools
import math
from typing import NamedTuple, TypeVar

import numpy as np

from subpixel.core.borders import EDGE, OPEN, Border
from subpixel.core.cache import cached
from subpixel.cpu import isa, memory, views
from subpixel.cpu.deformable.records import Buffers, Geometry, Sampling, Split, Tiling, Traits
from subpixel.cpu.work import Private

# By rank. A sample in a volume has so many corners that wider runs and 32-bit tables always pay.
_COLUMNS = {1: 576, 2: 576, 3: 864}  # of a block: the depth of a tile product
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
        """As :meth:`Window.fill`."""
        sizes = np.array(self.levels, np.int64)
        firsts = np.cumsum(areas := sizes.prod(1)) - areas
        ints[:] = np.column_stack([sizes, firsts]).repeat(self.points, 0)
        reals[:, 0], reals[:, 1], reals[:, 2] = 0, -0.5, ints[:, :2]


class Problem(NamedTuple):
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
    border: Border = OPEN


class Plan(NamedTuple):
    record: Sampling
    private: int
    workers: int
    packed_size: int
    transposed_size: int
    panel_size: int  # of the deepest product
    product_count: int
    cuts: np.ndarray  # where parts may start or end: block, channel, packed offset
    tables: tuple[np.ndarray, ...]  # what the record points to


def extent(problem: Problem) -> float:
    """How far coordinates reach at zero offset. The kernels hold them in 32 bits."""
    longest = problem.taps.longest
    if longest > _LONGEST:
        raise ValueError(f"input may be at most {_LONGEST} pixels long on each axis, got {longest}")
    steps = max(length * stride for length, stride in zip(problem.size, problem.stride, strict=True))
    return max(longest, steps, problem.taps.reach)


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
    taps = Window(image[2:], weight[2:], dilation, padding[::2], (0,) * len(size))
    traits = Traits("depthwise" if weight[0] == channels == filters else "matrix", corners)
    problem = Problem(
        traits, images, channels, math.prod(image[2:]), size, stride, taps,
        groups, filters, weight[0] // filters, terms, border=border,
    )  # fmt: skip
    return problem, extent(problem)


def _round_up(value: _Sizes, unit: int) -> _Sizes:
    return -(-value // unit) * unit


def _blocks(problem: Problem) -> np.ndarray:
    """The first channel of each block, which is part of one filter or group, or several whole filters."""
    channels, taps = problem.channels, problem.taps.number
    if problem.traits.mixing != "matrix":
        unit, most = channels // problem.groups, 128
    else:
        unit, most = channels // problem.filters, max(_COLUMNS[problem.traits.rank] // taps // 16 * 16, 16)
        unit *= max(most // unit, 1)
    size = _round_up(-(-unit // -(-unit // most)), 16)  # about equal pieces of whole cache lines
    return np.add.outer(np.arange(0, channels, unit), np.arange(0, unit, size)).ravel()


def _cut(starts: np.ndarray, unit: int, channels: int) -> tuple[np.ndarray, np.ndarray]:
    """Cut ranges of channels at the multiples of ``unit`` too. Returns the pieces' starts and lengths."""
    is_edge = np.zeros(channels + 1, bool)
    is_edge[starts] = is_edge[::unit] = True
    edges = np.flatnonzero(is_edge)
    return edges[:-1], edges[1:] - edges[:-1]


def _slice(problem: Problem, widths: np.ndarray) -> int:
    """The width of narrow runs, if copying the image into one slice a run pays; else 0.

    A narrow run reads a small part of each pixel, and so uses a small part of the cache's sets.
    """
    width, samples = int(widths[0]), math.prod(problem.size) * problem.taps.number
    regular = bool((widths == width).all()) and 4 <= width <= _SLICE
    regular = regular and len(widths) >= _SLICES[problem.traits.rank]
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
def plan_tiles(problem: Problem, real: np.dtype, threads: int, backward: bool) -> Plan:
    target, size, taps = isa.current(), real.itemsize, problem.taps.number
    lanes, matrix = target.lanes(size), problem.traits.mixing == "matrix"
    wide = target.block_vectors * lanes
    padded = _round_up(problem.outputs, lanes) if matrix else 1
    panel, output_step = min(padded, wide), memory.unaliased(problem.filters * padded)
    filter_channels, group_channels = problem.channels // problem.filters, problem.channels // problem.groups

    # Filters cut the blocks into products, and groups cut those into runs. With one tap, columns go on.
    starts, channels = _blocks(problem), problem.channels
    lows, counts = _cut(starts, filter_channels if matrix else channels, channels)
    firsts, widths = _cut(lows if taps > 1 else starts, group_channels, channels)
    offsets = (lows - starts[starts.searchsorted(lows, "right") - 1]) * taps  # each product's first column
    owners, depths = lows.searchsorted(firsts, "right") - 1, counts * taps * matrix
    runs = firsts // group_channels, firsts, widths, offsets[owners] + firsts - lows[owners], counts[owners]
    heights, bounds = _round_up(depths, target.block_rows), np.append(starts, channels)
    plain = np.append(0, heights.cumsum()) * _round_up(padded, panel)
    turned = np.append(0, _round_up(depths, wide).cumsum()) * problem.outputs
    products = lows // filter_channels, lows % filter_channels, counts, offsets, plain[:-1], turned[:-1]
    blocks = firsts.searchsorted(bounds), lows.searchsorted(bounds)
    cuts = np.stack([np.arange(len(bounds)), bounds, plain[blocks[1]]], 1, dtype=np.int64)
    cuts = cuts if problem.groups == 1 else cuts[bounds % group_channels == 0]
    packed, transposed, deepest, columns = (int(x.max()) for x in (plain, turned, heights, offsets + depths))
    if problem.traits.mixing == "depthwise":
        packed = taps * output_step

    corners, pixels = problem.traits.corners, math.prod(problem.size)
    planes = (problem.traits.rank + problem.terms) * problem.groups * taps if corners > 1 else 0
    column_step = memory.unaliased(columns + 16) if matrix else 0  # products run over by less than a vector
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
    rank = problem.traits.rank
    reals, ints = np.full((taps, 3 * rank + 1), lowest, real), np.empty((taps, rank + 1), np.int64)
    problem.taps.fill(reals[:, :-1].reshape(taps, 3, rank), ints)
    tables = (
        reals,
        ints,
        np.array([*zip(problem.size, problem.stride, strict=True)], np.int64),
        *[np.stack(fields, 1, dtype=np.int64) for fields in (blocks, runs, products)],
    )
    tap_reals, tap_ints, axes, block_table, run_table, product_table = map(memory.address, tables)
    width, own = _slice(problem, widths), Private()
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
        block_count=len(starts),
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
    return Plan(record, own.size, workers, packed, transposed, deepest * panel, len(lows), cuts, tables)


class Share(NamedTuple):
    record: Split
    windows: int  # reals in all windows
    tables: tuple[np.ndarray, ...]


def _window(problem: Problem, tiling: Tiling, bands: int) -> tuple[np.ndarray, int]:
    """The first pixel of each band's window, and the pixels of a window. Offsets may reach any."""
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


@cached
def share(
    problem: Problem, real: np.dtype, threads: int, image: bool, weights: bool, spare: int = 0
) -> Share:
    """Split a backward pass into bands of pixels and parts of the channels.

    Each band needs its own window of the image's gradient, and each team its own sum of the weights'
    gradient; parts need neither, but repeat the work on positions. The cheapest split that fits wins.
    It may take ``spare`` more bytes than the images and the threads allow.
    """
    whole = plan_tiles(problem, real, threads, True)
    record, workers, images = whole.record, whole.workers, problem.images
    matrix = problem.traits.mixing == "matrix"
    image_size, weight_size = image * problem.image_pixels * problem.channels, weights * whole.packed_size
    room = (workers * _THREAD_BYTES + spare) // real.itemsize + images * (
        image_size + record.problem.pixels * record.problem.outputs
    )
    shared_planes = (problem.groups == 1) * (problem.traits.rank + problem.terms) * record.problem.taps

    def cost(bands: int, parts: list[list[int]], teams: int) -> float:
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
        parts = whole.cuts[np.arange(wanted + 1) * (len(whole.cuts) - 1) // wanted].tolist()
        most = workers // wanted
        for bands in sorted({1, 2, 3, 4, most, -(-most // images), most // np.gcd(most, images).item()}):
            if bands <= record.tiling.tiles:
                for teams in {min(most, images * bands), min(most, images * bands, 2), 1}:
                    options.append((cost(bands, parts, teams), bands, teams, parts))
    _, bands, teams, parts = min(options)

    table, count = np.array(parts, np.int64), len(parts) - 1
    step = max(b[1] - a[1] for a, b in itertools.pairwise(parts))
    firsts, held = _window(problem, record.tiling, bands)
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
        held=held + 1,  # with a spare one
        firsts=memory.address(firsts),
        widest=step,
        slice=record.tiling.slice,
        packed_size=whole.packed_size,
    )
    return Share(
        split, image * (teams if bands == 1 else images * bands) * count * split.held * step, (table, firsts)
    )
