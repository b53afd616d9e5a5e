"""Plan and run RoI Align."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from subpixel.cpu import memory, threads, views, work
from subpixel.ops.roi_align.cpu.records import Boxes, Buffers, Mode, Pooling, Tasks
from subpixel.ops.roi_align.record import RoIAlign

_ZEROS, _NAN = -1, -2  # in place of an image
_SLAB_BYTES = 8 << 20
_THREAD_BYTES = 12 << 20  # what each thread may add to the memory in use
_TILE_BYTES = 64 << 10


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


def _pool(
    image: np.ndarray,
    pooled: np.ndarray,
    boxes: np.ndarray,
    jet: np.ndarray | None,
    selector: np.ndarray | None,
    options: RoIAlign,
    backward: bool,
) -> None:
    images, _, height, width = image.shape
    _, channels, bins_y, bins_x = pooled.shape
    real = views.real_type((image, pooled))
    narrow = views.real_type((image, boxes), max(height, width)) == views.FLOAT32
    image, pooled = views.flat(image), views.flat(pooled)
    selector = None if selector is None else views.flat(selector)
    in_place = views.is_usable(image, real) and not options.position_sensitive
    sensitive_bins = bins_y * bins_x if options.position_sensitive else 1
    tile_bins, size = bins_y * bins_x // sensitive_bins, real.itemsize

    workers = views.workers(threads.count(), pooled.size + backward * image.size // 4)
    slabs = (not in_place) + (selector is not None)
    block = _block(
        channels, images * sensitive_bins, slabs * height * width * size, tile_bins * size, workers
    )
    if in_place and not backward and selector is None:  # no slab ties a task to few channels
        block = min(channels, max(block, _TILE_BYTES // (tile_bins * size) // 64 * 64))
    # Each worker has slabs of its own, which for few channels are as large as the map.
    room, plane = 3 * image.nbytes // 2 + workers * _THREAD_BYTES, slabs * height * width * size
    if plane:
        block = max(min(block, room // plane), 1)
        workers = max(min(workers, room // (plane * block)), 1)
    blocks = -(-channels // block) * sensitive_bins
    rows = np.ascontiguousarray(boxes, np.float64)
    order, jobs = _jobs(rows, images, height * width, options, backward, blocks, workers, slabs > 0)

    # Adaptive samples are over half a pixel apart, or alone in their bin.
    bins, ratio = max(bins_y, bins_x), options.sampling_ratio
    capacity = 2 * (bins * ratio if ratio else 2 * max(height, width) + 10 * bins + 8)
    scale = np.array([options.spatial_scale], np.float64)
    jet = None if jet is None else np.ascontiguousarray(jet, np.float64)
    own = work.Private()
    placed = Boxes(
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
        lists=own.take((bins_y + bins_x + 2 + 2 * capacity) * 8),
        list_weights=own.take(4 * capacity * size),
        tile=own.take(tile_bins * block * size),
        values=own.take(block * size),
        best=own.take(block * size),
        winners=own.take(block * 8),
        slab=own.take((not in_place) * height * width * block * size),
        selector_slab=own.take((selector is not None) * height * width * block * size),
    )
    record = Pooling(
        backward=backward,
        mode=Mode[options.mode.upper()],
        image=views.view(image, real, backward),
        in_place=in_place,
        selector=views.view(selector, real),
        pooled=views.view(pooled, real, not backward),
        sensitive=options.position_sensitive,
        channels=channels,
        height=height,
        width=width,
        boxes=placed,
        tasks=Tasks(memory.address(order), memory.address(jobs), block),
        own=buffers,
    )
    name, tasks = f"{__package__}.kernels:pool", len(jobs) * blocks
    work.run(work.prepare(name, real, tasks, (record,), workers=workers, private=own.size))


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
    rows: np.ndarray,
    images: int,
    area: int,
    options: RoIAlign,
    backward: bool,
    blocks: int,
    workers: int,
    slabs: bool,
) -> tuple[np.ndarray, np.ndarray]:
    """The boxes in order of image, and rows of (image, first box, last box, whether to read it whole)."""
    index = rows[:, 0]
    with np.errstate(invalid="ignore", over="ignore"):
        usable = (index < images) & ~np.isnan(rows).any(1)
        owner = np.where(index < 0, _ZEROS, np.where(usable, index, _NAN)).astype(np.int64)
        sides = np.abs((rows[:, 3:] - rows[:, 1:3]) * options.spatial_scale)
        covered = np.bincount(owner - _NAN, (sides[:, 0] + 16) * (sides[:, 1] + 2), images - _NAN).tolist()
    ends = np.bincount(owner - _NAN, minlength=images - _NAN).cumsum().tolist()
    # Tasks that share an image each read it into their own slab, so split only to keep threads busy.
    pieces = 1 if backward else -(-workers * (1 if slabs else 8) // (blocks * images))
    jobs = []
    for image, first, last, pixels in zip(range(_NAN, images), [0, *ends], ends, covered, strict=False):
        count = (image >= 0) if backward else min(pieces, last - first)
        cuts = [first + (last - first) * piece // max(count, 1) for piece in range(count + 1)]
        jobs += [(image, cuts[i], cuts[i + 1], not pixels < area * count) for i in range(count)]
    return np.argsort(owner, kind="stable"), np.array(jobs, np.int64)
