"""Plan the sampling of small maps."""

import functools
from collections.abc import Sequence

import numpy as np

from subpixel.core import taps
from subpixel.core.program import ceil_div
from subpixel.core.record import Array
from subpixel.core.taps import Sampler
from subpixel.cpu import memory, threads, views, work
from subpixel.cpu.program import Program
from subpixel.ops.sample.cpu import plan
from subpixel.ops.sample.cpu.records import PLANE, TILE, Numbers
from subpixel.ops.sample.cpu.squares.records import MapBuffers, Maps, MapTraits

_CHANNELS = 8  # beyond these, vectors across channels are quicker
_VALUES = 3072  # of a map that is blended. On a larger one, few samples are near the border
_BYTES = 1 << 26  # of a pack, so that float32 holds the offsets of its pixels


def serves(
    image: np.ndarray,
    positions: Array,
    items: int,
    options: Sampler,
    writes: bool = False,
    most: float = _VALUES,
) -> bool:
    """Say whether these kernels are the quickest for an image, or if it ``writes`` for its gradient."""
    is_plain = options.like in ("", "torch", "torch_aligned") and not any(options.orders)
    if not (is_plain and options.verb == "sample" and image.ndim == 4 and image.dtype == views.FLOAT32):
        return False
    size, is_nearest = image.shape[2:], options.mode == "nearest"
    is_dense = image.flags.c_contiguous or (is_nearest and np.moveaxis(image, 1, -1).flags.c_contiguous)
    return (
        (is_nearest or (options.mode == "linear" and min(size) > 1 and image[0].size <= most))
        and is_dense
        and image.shape[1] <= _CHANNELS
        and image[0].nbytes <= _BYTES
        and len(image) == len(positions) == items
        and positions.dtype == views.FLOAT32
        and not options.places_in_float64(size, 4, False, 4)
        and not any(axis.extension.period for axis in taps.axes(options, size))
        and not (writes and items < _workers(image, positions, options))
    )


def often_outside(size: Sequence[int], options: Sampler, positions: np.ndarray) -> bool:
    """Say whether so many of these (axis, sample) positions lie outside that a large map gains too."""
    low, high = (-1, 1) if options.is_grid else (0, np.subtract(size, 1)[:, None])
    return bool(20 * np.count_nonzero((positions < low) | (positions > high)) > positions.shape[1])


def _workers(image: np.ndarray, positions: np.ndarray, options: Sampler) -> int:
    effort = positions.size // 2 * (2 + image.shape[1] * taps.TAPS[options.mode])
    return views.workers(threads.count(), effort)


def add_launch(
    program: Program,
    kernel: str,
    options: Sampler,
    image: np.ndarray,
    positions: np.ndarray,
    samples: np.ndarray,
    gradient: Array = None,
    slopes: Array = None,
) -> None:
    """Plan "gather" or "backward". The arrays are as in ``plan.Arrays``; ``gradient`` is the image's."""
    (items, channels, *size), length, real = image.shape, samples.shape[2], views.FLOAT32
    workers, axes = _workers(image, positions, options), taps.axes(options, size)
    steps = (image if gradient is None else gradient).strides
    item_step = image[0].nbytes  # NumPy's stride may be anything for one item.
    follow = all(x is None or x.strides[0] == length * x.strides[2] for x in (positions, slopes))
    pack = max(min(TILE // length, items // workers, _BYTES // item_step), 1) if follow else 1
    stretch = length if gradient is not None else min(plan.task_length(items, length), length)
    packs = max(plan.task_length(items, length) // (pack * length), 1)
    starts = np.minimum(np.arange(PLANE) // length, pack - 1) * item_step
    rules = [{**axis._asdict(), **axis.fold._asdict()} for axis in axes]
    numbers = [[rule.get(name, 0) for name in Numbers._fields] for rule in rules]
    held = functools.partial(plan.as_reals, real)
    constants = functools.partial(plan.constants_of, held, kernel != "gather")
    maps = Maps(
        image=memory.address(image), gradient=0 if gradient is None else memory.address(gradient),
        item_step=item_step, channel_step=steps[1], row_step=steps[2], column_step=steps[3],
        items=items, channels=channels, height=size[0], width=size[1],
        numbers=program.table(np.array(numbers, np.float64)),
        constants=plan.constants(program, options, constants),
        is_blank=axes[0].extension.blank, is_grid=options.is_grid, positions=views.view(positions, real),
        samples=views.view(samples, real, kernel == "gather"), slopes=views.view(slopes, real, True),
        has_pairs=positions.swapaxes(1, 2).flags.c_contiguous, length=length, pack=pack, packs=packs,
        stretch=stretch, map_starts=program.table(starts.astype(np.int32)),
    )  # fmt: skip
    own = work.Private()
    rows = {"positions": 2, "signs": 2, "values": channels, "parts": 4}
    buffers = MapBuffers._make(own.take(4 * PLANE * rows.get(name, 1)) for name in MapBuffers._fields)
    name, tasks = f"{__package__}.maps:{kernel}", ceil_div(items, pack * packs) * ceil_div(length, stretch)
    traits = MapTraits(taps.TAPS[options.mode])
    program.note("The maps have few channels, so each sample loads a square of pixels.")
    program.add(
        work.prepare(name, real, tasks, (maps, buffers), workers=workers, private=own.size, traits=traits)
    )
