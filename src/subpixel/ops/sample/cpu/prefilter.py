"""Plan the prefilter of the splines: one pass an axis."""

import collections
import math
from collections.abc import Mapping, Sequence

import numpy as np

from subpixel.core import taps
from subpixel.core.layout import memory_order
from subpixel.core.program import ceil_div
from subpixel.core.taps import Sampler
from subpixel.cpu import threads, views, work
from subpixel.cpu.program import Program
from subpixel.ops.sample.cpu.records import AxisTaps, OuterAxis, Prefilter

_TILE_BYTES = 128 << 10
_MOST_BYTES = 4 << 20
_NO_BLEND = AxisTaps()


def taken(program: Program, shape: Sequence[int], real: np.dtype, channels_last: bool) -> np.ndarray:
    """Return a dense array in the program's scratch memory."""
    order = memory_order(len(shape), channels_last)
    return program.scratch([shape[axis] for axis in order], real).transpose(np.argsort(order))


def coefficients(
    program: Program,
    image: np.ndarray,
    options: Sampler,
    real: np.dtype,
    blends: Mapping[int, AxisTaps] | None = None,
) -> np.ndarray:
    """Plan the coefficients and their margins. Each pass fills in those of its axis, within one array.

    An axis of ``blends`` is also resampled in its pass, to no more pixels, which spares the later passes.
    With that argument a pixel that is not finite is not stepped over, and spreads.
    """
    resampled, margin = blends or {}, options.margin
    # The last axis is the costliest. So it waits for the others to shrink, or comes before they get margins.
    axes = [*resampled, *[axis for axis in range(image.ndim - 1, 1, -1) if axis not in resampled]]
    shape, part = [*image.shape], [slice(None)] * image.ndim
    for axis in axes[len(resampled) :]:
        shape[axis], part[axis] = shape[axis] + 2 * margin, slice(margin, margin + shape[axis])
    if resampled:
        shape[axes[0]] = resampled[axes[0]].size
    channels_last = image.shape[1] > 1 and abs(image.strides[1]) < abs(image.strides[-1])
    padded, source = taken(program, shape, real, channels_last), image
    bridges, is_by_channel = blends is None and options.verb != "splat", options.has_fills and margin > 0
    for axis in axes:
        part[axis] = slice(resampled[axis].size if axis in resampled else None)
        blend, target = resampled.get(axis, _NO_BLEND), padded[tuple(part)]
        for channel in range(image.shape[1] if is_by_channel else 1):
            own = slice(None), slice(channel, channel + 1 if is_by_channel else None)
            _filter(program, source[own], target[own], axis, options, bridges, blend, channel)
        source = target
    return source


def transposed(program: Program, grad: np.ndarray, result: np.ndarray, options: Sampler) -> None:
    """Plan the transpose of :func:`coefficients`. It overwrites ``grad``, which is scratch memory."""
    for axis in range(2, grad.ndim):
        source = _without_margins(grad, axis, options.margin)
        target = result if axis == grad.ndim - 1 else _without_margins(grad, axis + 1, options.margin)
        _filter(program, source, target, axis, options, is_transposed=True)


def _without_margins(padded: np.ndarray, stop: int, margin: int) -> np.ndarray:
    """Return a view that lacks the margins of the spatial axes before ``stop``."""
    return padded[(slice(None), slice(None), *[slice(margin, n - margin) for n in padded.shape[2:stop]])]


def _other_axes(source: np.ndarray, target: np.ndarray, axis: int) -> list[OuterAxis]:
    """Describe every axis but one, joined where they can be.

    The first is the one along which a tile takes its lines: that of the shortest steps, if it is long enough.
    """
    described = zip(source.shape, source.strides, target.strides, strict=True)
    others = [each for index, each in enumerate(described) if index != axis and each[0] > 1]
    joined = [OuterAxis(1, 0, 0)]
    for n, source_step, target_step in sorted(others, key=lambda each: each[2]):
        length, *steps = joined[-1]
        if [length * step for step in steps] == [source_step, target_step]:
            joined[-1] = OuterAxis(length * n, *steps)
        else:
            joined.append(OuterAxis(n, source_step, target_step))
    first = max(joined, key=lambda each: (min(each.length, 8), -min(map(abs, each[1:]))))
    joined.remove(first)
    return [first, *joined]


def _filter(
    program: Program,
    source: np.ndarray,
    target: np.ndarray,
    axis: int,
    options: Sampler,
    bridges: bool = False,
    blend: AxisTaps = _NO_BLEND,
    channel: int = 0,  # whose fill the margins get
    is_transposed: bool = False,
) -> None:
    (lines, *line_steps), *outer = _other_axes(source, target, axis)
    n = blend.n or max(source.shape[axis], target.shape[axis])
    real = (source if is_transposed else target).dtype
    line = n * real.itemsize
    width = max(min(lines, max(_TILE_BYTES // line // 32 * 32, 32), _MOST_BYTES // line), 1)
    own = work.Private()
    sweeps = [(pole, down) for pole in taps.POLES[options.mode] for down in (False, True)]
    starts = [_start(pole, n, options.border, real, down) for pole, down in sweeps]
    terms = max(map(len, starts))
    padded = [[*start.items(), *[(next(iter(start)), 0.0)] * (terms - len(start))] for start in starts]
    reals = [[pole, *[w for _, w in start]] for (pole, _), start in zip(sweeps, padded, strict=True)]

    @np.errstate(over="ignore")
    def with_fill(options: Sampler) -> np.ndarray:
        return np.array([options.fills[channel], *np.ravel(reals)], real)

    has_fill = (options.fill or options.has_fills) and (options.margin or blend.taps)
    record = Prefilter(
        source=views.view(source, real)._replace(channel=line_steps[0], pixel=source.strides[axis]),
        target=views.view(target, real, True)._replace(channel=line_steps[1], pixel=target.strides[axis]),
        outer=program.table(np.array(outer, np.int64)),
        outer_axes=len(outer),
        lines=lines,
        width=width,
        n=n,
        margin=options.margin,
        clamps=options.border == "clamp",
        mirrors=n > 1 and taps.filter_border(options.border) == "mirror",
        transposed=is_transposed,
        bridges=bridges,
        sweeps=len(starts) * (n > 1),
        terms=terms,
        reals=program.derived(with_fill) if has_fill else program.table(with_fill(options)),
        pixels=program.table(np.array([[i for i, _ in start] for start in padded], np.int64)),
        blend=blend,
        tile=own.take((n + 1) * real.itemsize * width),
        blended=own.take(blend.size * real.itemsize * width),
        gaps=own.take(n * width * bridges),
    )
    tasks = math.prod(each.length for each in outer) * ceil_div(lines, width)
    name, workers = f"{__package__}.sweeps:prefilter", views.workers(threads.count(), source.size)
    program.add(work.prepare(name, real, tasks, (record,), workers=workers, private=own.size))


def _start(pole: float, n: int, border: str, real: np.dtype, down: bool) -> dict[int, float]:
    """Return the weights of pixels that give a sweep's first value: what an endless sweep has there."""
    border = taps.filter_border(border)
    if down and border == "mirror":  # the sweep up has broken the symmetry, but the result has it again
        return {n - 1: 1 / (1 + pole), max(n - 2, 0): pole / (1 + pole)}
    if down and border == "reflect":
        return {n - 1: 1.0}
    (period, turn, _), weights = taps.extension(border, n), collections.defaultdict[int, float](float)
    for distance in range(taps.horizon(pole, real.itemsize)):
        index = (n - 1 + distance if down else -distance) % max(period, 1)
        weights[index if index < n else turn - index] += (1 - pole) * pole**distance
    return weights
