"""Plan and run RoI Align."""

import itertools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from subpixel.cpu import memory, threads, views, work
from subpixel.ops.roi_align.cpu.records import Boxes, Buffers, Mode, Pooling, Tasks
from subpixel.ops.roi_align.record import RoIAlign, parts

_ZEROS, _NAN = -1, -2  # in place of an image
_SLAB_BYTES = 8 << 20
_THREAD_BYTES = 12 << 20  # what each thread may add to the memory in use
_TILE_BYTES = 64 << 10
_BAND_CHANNELS = 16
_MARGINS = np.array([16.0, 2, 2])  # what reading a box costs beyond its sides, in pixels along x, y and z


def forward(
    out: np.ndarray, input: np.ndarray, boxes: np.ndarray, jet: Any, selector: Any, options: RoIAlign
) -> None:
    _pool(input, out, boxes, jet, selector, options, False)


def backward(
    grads: Sequence[np.ndarray],
    grad: np.ndarray,
    boxes: np.ndarray,
    jet: Any,
    selector: Any,
    options: RoIAlign,
) -> None:
    _pool(grads[0], grad, boxes, jet, selector, options, True)


@np.errstate(invalid="ignore", over="ignore")  # for wild boxes
def _pool(
    image: np.ndarray,
    pooled: np.ndarray,
    boxes: np.ndarray,
    jet: np.ndarray | None,
    selector: np.ndarray | None,
    options: RoIAlign,
    backward: bool,
) -> None:
    (images, _, *lengths), (_, channels, *bins) = image.shape, pooled.shape
    rank, (depth, height, width), (bins_z, bins_y, bins_x) = len(bins), [1, *lengths][-3:], [1, *bins][-3:]
    real, ratio = views.real_type((image, pooled)), options.sampling_ratio
    narrow = views.real_type((image, boxes), max(lengths)) == views.FLOAT32
    selects_itself = not backward and jet is None and _is_same(selector, image)
    image, pooled = views.flat(image, rank), views.flat(pooled, rank)
    selector = None if selector is None else views.flat(selector, rank)
    in_place = views.is_usable(image, real) and not options.position_sensitive
    sensitive_bins, size = parts(options), real.itemsize
    tile_bins = 1 if options.position_sensitive else bins_y * bins_x
    rows = np.ascontiguousarray(boxes, np.float64)
    sides = np.abs((rows[:, rank + 1 :] - rows[:, 1 : rank + 1]) * options.spatial_scale)

    has_slab = not (in_place or selects_itself)
    effort = pooled.size // channels * (3 * channels + 60) + (backward or has_slab) * image.size // 4
    workers = views.workers(threads.count(), effort)
    slabs, by_lines = has_slab + (selector is not None), rank == 3 and selector is None
    jobs, plane_bytes, band, halo = images * sensitive_bins, slabs * height * width * size, depth, 0
    if by_lines:  # lines are quickest when a task has all the channels that lie together
        block = channels if in_place else min(channels, _BAND_CHANNELS)
        if slabs or backward:
            halo = 0 if backward else _halo(sides[:, 2], bins_z, depth)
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
    blocks, planes = -(-channels // block) * sensitive_bins, range(0, depth, band)
    # Tasks that share a band each read it into their own slab, so split only to keep threads busy.
    pieces = 0 if backward else -(-workers * (1 if slabs else 8) // (blocks * images * len(planes)))
    order, table = _jobs(rows, sides, images, depth * height * width, pieces, planes)

    # Adaptive samples are over half a pixel apart, or alone in their bin.
    capacity = 2 * (max(bins) * ratio if ratio else 2 * max(lengths) + 10 * max(bins) + 8)
    scale = np.array([options.spatial_scale], np.float64)
    jet = None if jet is None else np.ascontiguousarray(jet, np.float64)
    own = work.Private()
    placed = Boxes(
        rank=rank,
        bins_z=bins_z,
        bins_y=bins_y,
        bins_x=bins_x,
        ratio=ratio,
        aligned=options.aligned,
        narrow=narrow,
        scale=memory.address(scale),
        rows=memory.address(rows),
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
        tasks=Tasks(
            memory.address(order),
            memory.address(table),
            block,
            band,
            halo if slabs else depth * (not backward),
        ),
        own=buffers,
    )
    name, tasks = f"{__package__}.kernels:pool", len(table) * blocks
    work.run(work.prepare(name, real, tasks, (record,), workers=workers, private=own.size))


def _is_same(a: np.ndarray | None, b: np.ndarray) -> bool:
    return a is not None and (memory.address(a), a.strides, a.dtype) == (
        memory.address(b),
        b.strides,
        b.dtype,
    )


def _halo(sides: np.ndarray, bins: int, depth: int) -> int:
    """A bound on the planes that a bin reads after its first, with room for rounding."""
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


def _jobs(
    rows: np.ndarray, sides: np.ndarray, images: int, area: int, pieces: int, planes: range
) -> tuple[np.ndarray, np.ndarray]:
    """The boxes in order of image, and the rows of ``Tasks.jobs``.

    An image's boxes are cut into ``pieces``. With 0, as a gradient needs, every image has just one.
    """
    index = rows[:, 0]
    owner = np.where((index < images) & ~np.isnan(rows).any(1), index, _NAN)
    owner[index < 0] = _ZEROS
    owner = owner.astype(np.int64) - _NAN
    covered = np.bincount(owner, (sides + _MARGINS[: sides.shape[1]]).prod(1), images - _NAN).tolist()
    ends = itertools.accumulate(np.bincount(owner, minlength=images - _NAN).tolist(), initial=0)
    jobs = []
    for image, ((first, last), pixels) in enumerate(
        zip(itertools.pairwise(ends), covered, strict=True), _NAN
    ):
        count = min(pieces, last - first) if pieces else image >= 0
        for piece in range(count):
            cut = first + (last - first) * piece // count, first + (last - first) * (piece + 1) // count
            jobs += [
                (image, *cut, not pixels < area * count, near) for near in (planes if image >= 0 else [0])
            ]
    return owner.argsort(kind="stable"), np.array(jobs, np.int64)
