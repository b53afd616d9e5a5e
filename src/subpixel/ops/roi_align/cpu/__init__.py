"""Plan and run RoI Align."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from subpixel.core.cache import cached
from subpixel.cpu import memory, threads, views, work
from subpixel.ops.roi_align.cpu.records import Boxes, Buffers, Mode, Pooling, Sorting, Tasks
from subpixel.ops.roi_align.record import RoIAlign, parts

_SLAB_BYTES = 8 << 20
_THREAD_BYTES = 12 << 20  # what each thread may add to the memory in use
_TILE_BYTES = 64 << 10
_BAND_CHANNELS = 16


def forward(
    out: np.ndarray, input: np.ndarray, boxes: np.ndarray, jet: Any, selector: Any, options: RoIAlign
) -> work.Done | None:
    return _pool(input, out, boxes, jet, selector, options, False)


def backward(
    grads: Sequence[np.ndarray],
    grad: np.ndarray,
    boxes: np.ndarray,
    jet: Any,
    selector: Any,
    options: RoIAlign,
) -> list[work.Done] | None:
    done = _pool(grads[0], grad, boxes, jet, selector, options, True)
    return [done] if done else None


def _pool(
    image: np.ndarray,
    pooled: np.ndarray,
    boxes: np.ndarray,
    jet: np.ndarray | None,
    selector: np.ndarray | None,
    options: RoIAlign,
    backward: bool,
) -> work.Done | None:
    lengths, rank, real = image.shape[2:], image.ndim - 2, views.real_type((image, pooled))
    narrow = views.real_type((image, boxes), max(lengths)) == views.FLOAT32
    selects_itself = not backward and jet is None and _is_same(selector, image)
    arrays = (
        views.flat(pooled, rank),
        image := views.flat(image, rank),
        boxes := boxes if boxes.dtype == views.FLOAT32 else np.asarray(boxes, np.float64),
        None if jet is None else np.ascontiguousarray(jet, np.float64),
        None if selector is None else views.flat(selector, rank),
    )
    in_place = views.is_usable(image, real) and not options.position_sensitive
    has_halo = rank == 3 and selector is None and not (in_place or backward)
    halo = _halo(boxes, options, lengths[0]) if has_halo else 0
    options = options._replace(output_size=pooled.shape[2:])
    problem = _Problem(options, lengths, real, backward, narrow, in_place, selects_itself, halo)
    layouts = tuple([None if x is None else (x.shape, x.strides, x.dtype) for x in arrays])
    done = _program(problem, threads.count(), layouts).apply([x for x in arrays if x is not None])
    return None if has_halo or selects_itself else done  # other boxes or arrays may need another plan


class _Problem(NamedTuple):
    options: RoIAlign
    lengths: tuple[int, ...]
    real: np.dtype
    backward: bool
    narrow: bool
    in_place: bool
    selects_itself: bool
    halo: int


@cached
def _program(problem: _Problem, count: int, layouts: tuple[Any, ...]) -> work.Program:
    options, lengths, real, backward, narrow, in_place, selects_itself, halo = problem
    program, bins = work.Program(), options.output_size
    pooled, image, boxes, jet, selector = (layout and program.array(*layout) for layout in layouts)
    images, channels, ratio = len(image), pooled.shape[1], options.sampling_ratio
    rank, (depth, height, width), (bins_z, bins_y, bins_x) = len(bins), [1, *lengths][-3:], [1, *bins][-3:]
    sensitive_bins, size = parts(options), real.itemsize
    tile_bins = 1 if options.position_sensitive else bins_y * bins_x

    has_slab = not (in_place or selects_itself)
    effort = pooled.size // channels * (3 * channels + 60) + (backward or has_slab) * image.size // 4
    workers = views.workers(count, effort)
    slabs, by_lines = has_slab + (selector is not None), rank == 3 and selector is None
    jobs, plane_bytes, band = images * sensitive_bins, slabs * height * width * size, depth
    if by_lines:  # lines are quickest when a task has all the channels that lie together
        block = channels if in_place else min(channels, _BAND_CHANNELS)
        if slabs or backward:
            band = _band(depth, halo, block * plane_bytes, -(-workers // (jobs * -(-channels // block))))
    else:
        block = _block(channels, jobs, depth * plane_bytes, tile_bins * size, workers)
        if not slabs and not backward:  # no slab ties a task to few channels
            block = min(channels, max(block, _TILE_BYTES // (tile_bins * size) // 64 * 64))
    # Each worker has slabs of its own, which for few channels are as large as the map.
    pixels, line = min(band + halo, depth) * height * width, by_lines * width
    room, own_bytes = (
        3 * image.nbytes // 2 + workers * _THREAD_BYTES,
        (slabs * pixels + line + by_lines * tile_bins) * size,
    )
    if own_bytes:
        block = max(min(block, room // own_bytes), 1)
        workers = max(min(workers, room // (own_bytes * block)), 1)
    blocks, bands = -(-channels // block) * sensitive_bins, -(-depth // band)
    # Tasks that share a band each read it into their own slab, so split only to keep threads busy.
    pieces = 1 if backward else -(-workers * (1 if slabs else 8) // (blocks * images * bands))
    jobs, program.plan = images * pieces * bands, np.array([options.spatial_scale], np.float64)
    sorting = Sorting(
        singles=memory.address(boxes),
        doubles=memory.address(boxes),
        is_double=boxes.itemsize == 8,
        box_step=boxes.strides[0] // boxes.itemsize,
        column_step=boxes.strides[1] // boxes.itemsize,
        boxes=len(boxes),
        rank=rank,
        scale=memory.address(program.plan),
        images=images,
        pixels=depth * height * width,
        pieces=pieces,
        bands=bands,
        band=band,
        ends=program.take(8 * (images + 3)),
        rows=program.take(8 * boxes.size),
        order=program.take(8 * len(boxes)),
        jobs=program.take(40 * (jobs + 2)),
    )
    program.run(work.prepare(f"{__package__}.sorting:sort", views.FLOAT32, 1, (sorting,), workers=1))

    # Adaptive samples are over half a pixel apart, or alone in their bin.
    capacity = 2 * (max(bins) * ratio if ratio else 2 * max(lengths) + 10 * max(bins) + 8)
    own = work.Private()
    placed = Boxes(
        rank=rank,
        bins_z=bins_z,
        bins_y=bins_y,
        bins_x=bins_x,
        ratio=ratio,
        aligned=options.aligned,
        narrow=narrow,
        scale=sorting.scale,
        rows=sorting.rows,
        jets=0 if jet is None else memory.address(jet),
        has_jets=jet is not None,
    )
    buffers = Buffers(
        capacity=capacity,
        starts=own.take((sum(bins) + rank) * 8),
        lists=own.take(rank * capacity * 8),
        list_weights=own.take(2 * rank * capacity * size),
        unit=own.take(16),
        one=own.take(size),
        due=own.take(bins_z * 8),
        marks=own.take(line * 8),
        runs=own.take(min(line, capacity) * 16),
        line=own.take(line * block * size),
        tile=own.take(tile_bins * block * size),
        places=own.take(64),
        shares=own.take(64),
        best=own.take(block * size),
        winners=own.take(block * 8),
        slab=own.take(has_slab * pixels * block * size),
        selector_slab=own.take((selector is not None) * pixels * block * size),
    )
    record = Pooling(
        backward=backward,
        mode=Mode[options.mode.upper()],
        image=views.view(image, real, backward),
        in_place=in_place,
        selector=views.view(selector, real),
        selects_itself=selects_itself,
        pooled=views.view(pooled, real, not backward),
        sensitive=options.position_sensitive,
        channels=channels,
        depth=depth,
        height=height,
        width=width,
        boxes=placed,
        tasks=Tasks(sorting.order, sorting.jobs, block, band, halo if slabs else depth * (not backward)),
        own=buffers,
    )
    name, tasks = f"{__package__}.kernels:pool", (jobs + 2 * (not backward)) * blocks
    program.run(work.prepare(name, real, tasks, (record,), workers=workers, private=own.size))
    return program


def _is_same(a: np.ndarray | None, b: np.ndarray) -> bool:
    return a is not None and (memory.address(a), a.strides, a.dtype) == (
        memory.address(b),
        b.strides,
        b.dtype,
    )


@np.errstate(invalid="ignore", over="ignore")  # for wild boxes
def _halo(boxes: np.ndarray, options: RoIAlign, depth: int) -> int:
    """A bound on the planes that a bin reads after its first, with room for rounding."""
    sides = np.abs(np.subtract(boxes[:, 6], boxes[:, 3], dtype=np.float64) * options.spatial_scale)
    bins = options.output_size[0]
    return math.ceil(min(1.001 * (sides[np.isfinite(sides)].max(initial=0) / bins), depth)) + 3


def _band(depth: int, halo: int, plane_bytes: int, bands: int) -> int:
    """The planes of a task: as many as fit the cache and leave ``bands``, but no fewer than its halo."""
    return max(min(-(-depth // bands), _SLAB_BYTES // max(plane_bytes, 1) - halo), halo, 1)


def _block(channels: int, jobs: int, slab_bytes: int, tile_bytes: int, workers: int) -> int:
    """The channels of a task: as many as fit the cache and still leave work for every thread."""
    block = 64
    while block > 16 and (
        block * slab_bytes > _SLAB_BYTES
        or block * tile_bytes > _TILE_BYTES
        or jobs * -(-channels // block) < workers
    ):
        block //= 2
    return min(block, channels)
