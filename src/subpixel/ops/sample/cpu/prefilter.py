"""Plan the prefilter of the splines: one pass an axis, over dense arrays."""

import collections
import math
from collections.abc import Sequence

import numpy as np

from subpixel.core import taps
from subpixel.core.layout import memory_order
from subpixel.core.taps import Sampler
from subpixel.cpu import memory, views, work
from subpixel.ops.sample.cpu.records import Lines

_TILE_BYTES = 128 << 10
_MOST_BYTES = 4 << 20


def taken(program: work.Program, shape: Sequence[int], real: np.dtype, channels_last: bool) -> np.ndarray:
    """A dense array in the program's scratch memory."""
    order = memory_order(len(shape), channels_last)
    array = memory.borrowed(
        program.take(math.prod(shape) * real.itemsize), [shape[axis] for axis in order], real
    )
    return array.transpose(np.argsort(order))


def coefficients(
    program: work.Program, image: np.ndarray, options: Sampler, real: np.dtype, threads: int
) -> np.ndarray:
    channels_last, source = not image.flags.c_contiguous, image
    for axis in range(image.ndim - 1, 1, -1):  # the last is the costliest, and gets the fewest margins
        target = source
        if source is image or options.margin:
            target = taken(program, _grown(source.shape, axis, options.margin), real, channels_last)
        _filter(program, source, target, axis, channels_last, options, real, threads, False)
        source = target
    return source


def transposed(
    program: work.Program,
    grad: np.ndarray,
    result: np.ndarray,
    options: Sampler,
    real: np.dtype,
    threads: int,
) -> None:
    """``grad`` is scratch memory, laid out as ``result`` is."""
    channels_last = not result.flags.c_contiguous
    for axis in range(2, grad.ndim):
        target = result if axis == grad.ndim - 1 else grad
        if target is grad and options.margin:
            target = taken(program, _grown(grad.shape, axis, -options.margin), real, channels_last)
        _filter(program, grad, target, axis, channels_last, options, real, threads, True)
        grad = target


def _grown(shape: Sequence[int], axis: int, margin: int) -> tuple[int, ...]:
    return *shape[:axis], shape[axis] + 2 * margin, *shape[axis + 1 :]


def _filter(
    program: work.Program,
    source: np.ndarray,
    target: np.ndarray,
    axis: int,
    channels_last: bool,
    options: Sampler,
    real: np.dtype,
    threads: int,
    is_transposed: bool,
) -> None:
    order = memory_order(source.ndim, channels_last)
    inner = math.prod(source.shape[other] for other in order[order.index(axis) + 1 :])
    outer, n = source.size // source.shape[axis] // inner, max(source.shape[axis], target.shape[axis])
    across = inner >= min(outer, 8)  # whether the lines of a tile lie side by side

    def lines_of(array: np.ndarray) -> np.ndarray:
        stack = memory.borrowed(memory.address(array), (outer, array.shape[axis], inner), array.dtype)
        return stack.transpose((0, 2, 1) if across else (2, 0, 1))

    (items, lines, _), line = lines_of(source).shape, n * real.itemsize
    width = max(min(lines, max(_TILE_BYTES // line // 32 * 32, 32), _MOST_BYTES // line), 1)
    starts = [
        _start(pole, n, options.border, real, down)
        for pole in taps.POLES[options.mode]
        for down in (False, True)
    ]
    terms = max(len(start) for _, start in starts)
    padded = [[*start.items(), *[(next(iter(start)), 0.0)] * (terms - len(start))] for _, start in starts]
    reals = [
        number
        for (pole, _), start in zip(starts, padded, strict=True)
        for number in (pole, *[w for _, w in start])
    ]
    with np.errstate(over="ignore"):
        tables = (
            np.array([options.fill, *reals], real),
            np.array([[i for i, _ in start] for start in padded], np.int64),
        )
    program.plan += tables
    record = Lines(
        source=views.view(lines_of(source), real),
        target=views.view(lines_of(target), real, True),
        lines=lines,
        width=width,
        n=n,
        margin=options.margin,
        clamps=options.border == "clamp",
        mirrors=n > 1 and taps.filter_border(options.border) == "mirror",
        transposed=is_transposed,
        sweeps=len(starts) * (n > 1),
        terms=terms,
        reals=memory.address(tables[0]),
        pixels=memory.address(tables[1]),
        tile=0,
    )
    tasks, workers = items * -(-lines // width), views.workers(threads, source.size)
    program.run(
        work.prepare(
            f"{__package__}.sweeps:prefilter", real, tasks, (record,), workers=workers, private=line * width
        )
    )


def _start(pole: float, n: int, border: str, real: np.dtype, down: bool) -> tuple[float, dict[int, float]]:
    """The pole, and a sweep's first value as weights of pixels: what an endless sweep would have there."""
    border = taps.filter_border(border)
    if down and border == "mirror":  # the sweep up has broken the symmetry, but the result has it again
        return pole, {n - 1: 1 / (1 + pole), max(n - 2, 0): pole / (1 + pole)}
    if down and border == "reflect":
        return pole, {n - 1: 1.0}
    (period, turn, _), weights = taps.extension(border, n), collections.defaultdict[int, float](float)
    for distance in range(taps.horizon(pole, real.itemsize)):
        index = (n - 1 + distance if down else -distance) % max(period, 1)
        weights[index if index < n else turn - index] += (1 - pole) * pole**distance
    return pole, weights
