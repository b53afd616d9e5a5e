"""Plan RoI Align as two launches: one sorts the boxes into jobs, and the other pools them."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from subpixel.core.program import ceil_div
from subpixel.cpu import memory, threads, views, work
from subpixel.cpu.program import Program
from subpixel.ops.roi_align.cpu.records import Boxes, Buffers, Job, Mode, Pooling, Sorting, Tasks
from subpixel.ops.roi_align.record import RoIAlign, parts

_SLAB_BYTES = 8 << 20
_THREAD_BYTES = 12 << 20  # what each thread may add to the memory in use
_TILE_BYTES = 64 << 10
_BAND_CHANNELS = 16


class _Problem(NamedTuple):
    """One pass. An image is a volume of one plane."""

    options: RoIAlign
    backward: bool
    image: np.ndarray  # the input or its gradient, as (image, channel, pixel)
    pooled: np.ndarray  # the result or its gradient, as (box, channel, bin)
    boxes: np.ndarray
    jet: np.ndarray | None
    selector: np.ndarray | None
    lengths: tuple[int, ...]
    real: np.dtype
    in_float32: bool  # whether coordinates are rounded as in float32
    in_place: bool  # whether the kernel reads or adds to the image where it lies
    selects_itself: bool

    @property
    def has_slab(self) -> bool:
        """Whether a task copies its part of the image, with the channels last."""
        return not (self.in_place or self.selects_itself)

    @property
    def slabs(self) -> int:
        return self.has_slab + (self.selector is not None)

    @property
    def by_lines(self) -> bool:
        """Whether a volume is averaged over z and y into a line, and then along that line."""
        return len(self.lengths) == 3 and self.selector is None

    @property
    def tile_bins(self) -> int:
        return 1 if self.options.position_sensitive else math.prod(self.options.output_size[-2:])


class _Schedule(NamedTuple):
    workers: int
    block: int  # the channels of a task,
    band: int  # and its planes
    pixels: int  # of a slab
    blocks: int
    bands: int
    pieces: int  # into which each image's boxes are cut


def forward(
    program: Program, out: np.ndarray, input: np.ndarray, boxes: np.ndarray, jet: np.ndarray | None,
    selector: np.ndarray | None, options: RoIAlign,
) -> None:  # fmt: skip
    _pool(program, input, out, boxes, jet, selector, options, backward=False)


def backward(
    program: Program, grads: Sequence[np.ndarray], grad: np.ndarray, boxes: np.ndarray,
    jet: np.ndarray | None, selector: np.ndarray | None, options: RoIAlign,
) -> None:  # fmt: skip
    _pool(program, grads[0], grad, boxes, jet, selector, options, backward=True)


def _pool(
    program: Program, image: np.ndarray, pooled: np.ndarray, boxes: np.ndarray, jet: np.ndarray | None,
    selector: np.ndarray | None, options: RoIAlign, backward: bool,
) -> None:  # fmt: skip
    lengths, real, flat = image.shape[2:], views.real_type((image, pooled)), program.flat(image)
    problem = _Problem(
        options=options._replace(output_size=pooled.shape[2:]),
        backward=backward,
        image=flat,
        pooled=program.flat(pooled),
        boxes=boxes if boxes.dtype in (views.FLOAT32, views.FLOAT64) else program.dense(boxes, views.FLOAT64),
        jet=None if jet is None else program.dense(jet, views.FLOAT64),
        selector=None if selector is None else flat if selector is image else program.flat(selector),
        lengths=lengths,
        real=real,
        in_float32=views.real_type((image, boxes), max(lengths)) == views.FLOAT32,
        in_place=views.is_usable(flat, real) and not options.position_sensitive,
        selects_itself=not backward and jet is None and selector is image,
    )
    if problem.by_lines and not (problem.in_place or backward):
        program.branch(
            lambda boxes: _halo(boxes, options, lengths[0]),
            problem.boxes,
            lambda branch, halo: _launch(branch, problem, halo),
        )
    else:
        _launch(program, problem, halo=0)


def _launch(program: Program, problem: _Problem, halo: int) -> None:
    options, real, backward, own = problem.options, problem.real, problem.backward, work.Private()
    depth, height, width = [1, *problem.lengths][-3:]
    bins_z, bins_y, bins_x = [1, *options.output_size][-3:]
    schedule = _schedule(problem, halo)
    program.note(f"Each task {'copies its part of' if problem.slabs else 'works directly on'} the image.")
    sorting = _sort(program, problem, schedule)
    placed = Boxes(
        rank=len(problem.lengths),
        bins_z=bins_z,
        bins_y=bins_y,
        bins_x=bins_x,
        sampling_ratio=options.sampling_ratio,
        aligned=options.aligned,
        in_float32=problem.in_float32,
        scale=sorting.scale,
        rows=sorting.rows,
        jets=0 if problem.jet is None else memory.address(problem.jet),
        has_jets=problem.jet is not None,
    )
    halo = halo if problem.slabs else depth * (not backward)  # in place, a forward task may read any plane
    record = Pooling(
        backward=backward,
        mode=Mode[options.mode.upper()],
        image=views.view(problem.image, real, backward),
        in_place=problem.in_place,
        selector=views.view(problem.selector, real),
        selects_itself=problem.selects_itself,
        pooled=views.view(problem.pooled, real, not backward),
        position_sensitive=options.position_sensitive,
        channels=problem.pooled.shape[1],
        depth=depth,
        height=height,
        width=width,
        boxes=placed,
        tasks=Tasks(
            order=sorting.order, jobs=sorting.jobs, block=schedule.block, band=schedule.band, halo=halo
        ),
        own=_buffers(problem, schedule, own),
    )
    # Two more jobs fill the results of the boxes that give zeros, and of those that give NaN.
    tasks = (sorting.images * schedule.pieces * schedule.bands + 2 * (not backward)) * schedule.blocks
    name = f"{__package__}.kernels:pool"
    program.add(work.prepare(name, real, tasks, (record,), workers=schedule.workers, private=own.size))


def _schedule(problem: _Problem, halo: int) -> _Schedule:
    image, pooled, slabs, backward = problem.image, problem.pooled, problem.slabs, problem.backward
    (depth, height, width), size = [1, *problem.lengths][-3:], problem.real.itemsize
    channels, sensitive_bins, tile_bytes = pooled.shape[1], parts(problem.options), problem.tile_bins * size
    effort = pooled.size // channels * (3 * channels + 60) + (backward or problem.has_slab) * image.size // 4
    workers = views.workers(threads.count(), effort)
    jobs, plane_bytes, band = len(image) * sensitive_bins, slabs * height * width * size, depth
    if problem.by_lines:  # Lines are quickest when a task has all the channels that lie together.
        block = channels if problem.in_place else min(channels, _BAND_CHANNELS)
        if slabs or backward:
            fewest_bands = ceil_div(workers, jobs * ceil_div(channels, block))
            band = _band(depth, halo, block * plane_bytes, fewest_bands)
    else:
        block = _block(channels, jobs, depth * plane_bytes, tile_bytes, workers)
        if not slabs and not backward:  # No slab ties a task to few channels.
            block = min(channels, max(block, _TILE_BYTES // tile_bytes // 64 * 64))

    # Each worker has slabs of its own, which for few channels are as large as the map.
    pixels, room = min(band + halo, depth) * height * width, 3 * image.nbytes // 2 + workers * _THREAD_BYTES
    if channel_bytes := slabs * pixels * size + problem.by_lines * (width * size + tile_bytes):
        block = max(min(block, room // channel_bytes), 1)
        workers = max(min(workers, room // (channel_bytes * block)), 1)
    blocks, bands = ceil_div(channels, block) * sensitive_bins, ceil_div(depth, band)
    # Tasks that share a band each read it into their own slab, so split only to keep threads busy.
    pieces = 1 if backward else ceil_div(workers * (1 if slabs else 8), blocks * len(image) * bands)
    return _Schedule(workers, block, band, pixels, blocks, bands, pieces)


def _sort(program: Program, problem: _Problem, schedule: _Schedule) -> Sorting:
    boxes, images = problem.boxes, len(problem.image)
    sorting = Sorting(
        singles=memory.address(boxes),
        doubles=memory.address(boxes),
        is_double=boxes.itemsize == 8,
        box_step=boxes.strides[0] // boxes.itemsize,
        column_step=boxes.strides[1] // boxes.itemsize,
        boxes=len(boxes),
        rank=len(problem.lengths),
        scale=program.table(np.array([problem.options.spatial_scale], np.float64)),
        images=images,
        pixels=problem.image.shape[2],
        pieces=schedule.pieces,
        bands=schedule.bands,
        band=schedule.band,
        ends=program.take(8 * (images + 3)),
        rows=program.take(8 * boxes.size),
        order=program.take(8 * len(boxes)),
        jobs=program.take(8 * len(Job._fields) * (images * schedule.pieces * schedule.bands + 2)),
    )
    program.add(work.prepare(f"{__package__}.sorting:sort", views.FLOAT32, 1, (sorting,), workers=1))
    return sorting


def _buffers(problem: _Problem, schedule: _Schedule, own: work.Private) -> Buffers:
    bins, ratio, size = problem.options.output_size, problem.options.sampling_ratio, problem.real.itemsize
    rank, line, block_bytes = len(bins), problem.by_lines * problem.lengths[-1], schedule.block * size
    # Adaptive samples are over half a pixel apart, or alone in their bin.
    capacity = 2 * (max(bins) * ratio if ratio else 2 * max(problem.lengths) + 10 * max(bins) + 8)
    return Buffers(
        capacity=capacity,
        tap_starts=own.take((sum(bins) + rank) * 8),
        tap_pixels=own.take(rank * capacity * 8),
        tap_weights=own.take(2 * rank * capacity * size),
        unit=own.take(16),
        one=own.take(size),
        in_band=own.take(math.prod(bins[:-2]) * 8),
        touched=own.take(line * 8),
        ranges=own.take(min(line, capacity) * 16),
        line=own.take(line * block_bytes),
        tile=own.take(problem.tile_bins * block_bytes),
        corners=own.take(64),
        corner_weights=own.take(64),
        maximum=own.take(block_bytes),
        argmax=own.take(schedule.block * 8),
        slab=own.take(problem.has_slab * schedule.pixels * block_bytes),
        selector_slab=own.take((problem.selector is not None) * schedule.pixels * block_bytes),
    )


@np.errstate(invalid="ignore", over="ignore")  # for infinite and NaN coordinates
def _halo(boxes: np.ndarray, options: RoIAlign, depth: int) -> int:
    """Return a bound on the planes that a bin reads after its first, with room for rounding."""
    sides = np.abs(np.subtract(boxes[:, 6], boxes[:, 3], dtype=np.float64) * options.spatial_scale)
    bins = options.output_size[0]
    return math.ceil(min(1.001 * (sides[np.isfinite(sides)].max(initial=0) / bins), depth)) + 3


def _band(depth: int, halo: int, plane_bytes: int, bands: int) -> int:
    """Choose a task's planes: as many as fit the cache and leave ``bands``, but no fewer than its halo."""
    return max(min(ceil_div(depth, bands), _SLAB_BYTES // max(plane_bytes, 1) - halo), halo, 1)


def _block(channels: int, jobs: int, slab_bytes: int, tile_bytes: int, workers: int) -> int:
    """Choose a task's channels: as many as fit the cache and still leave work for every thread."""
    block = 64
    while block > 16 and (
        block * slab_bytes > _SLAB_BYTES
        or block * tile_bytes > _TILE_BYTES
        or jobs * ceil_div(channels, block) < workers
    ):
        block //= 2
    return min(block, channels)
