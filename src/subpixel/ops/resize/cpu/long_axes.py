"""Axes so long, as in sound, that their tables would cost more than resizing: they get none."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from subpixel.core.cache import cached
from subpixel.cpu import memory, threads, views, work
from subpixel.ops.resize.axes import Axis
from subpixel.ops.resize.cpu.records import Filter, Line, Stream
from subpixel.ops.resize.nearest import nearest_pixels, pick_blocks
from subpixel.ops.resize.options import TORCH, Resize
from subpixel.ops.resize.tables import changing_axes, filter_width, pass_order, rounds_each_pass, stretch

LONG, TOO_LONG = 1 << 17, 1 << 20  # taps; up to the second, a table that serves a whole group of lines pays
_GROUP = 16
_BAND = 1 << 12  # pixels, on the longer side
_FILTERS = {kind.name.lower(): kind for kind in Filter} | {"lanczos5": Filter.LANCZOS}  # that the kernel has


@cached
def find(shape: tuple[int, ...], options: Resize) -> list[Axis]:
    """All the axes that change, if one is long; else none."""
    if options.coordinate_transformation_mode == "tf_crop_and_resize":  # its outputs may run backwards
        return []
    axes = changing_axes(shape, options)
    if not all(line_of(axis, options, np.empty(3))[0].width for axis in axes):
        return []
    limits = [LONG if math.prod(shape) < _GROUP * axis.n else TOO_LONG for axis in axes]
    is_long = any(
        axis.m * filter_width(axis, options) > most for axis, most in zip(axes, limits, strict=True)
    )
    return sorted(axes, key=lambda axis: axis.m / axis.n) if is_long else []


def line_of(axis: Axis, options: Resize, numbers: np.ndarray) -> tuple[Line, int, int]:
    """With the floor and part of the first output. The width is 0 if the kernel cannot find the weights."""
    (origin, below), (step, under) = axis.origin.as_integer_ratio(), axis.step.as_integer_ratio()
    denominator = math.lcm(below, under)
    if (
        options.mode not in _FILTERS
        or (options.mode == "area" and options.like not in TORCH)
        or denominator >> 62
    ):
        return Line(axis.n, axis.m, 0, 0, 1, Filter.AREA, 0, False, 0, 0), 0, 0
    numbers[:] = options.cubic_coeff_a, 1 / stretch(axis, options), options.radius
    filter = _FILTERS[options.mode], filter_width(axis, options), options.exclude_outside
    whole, part = divmod(step * (denominator // under), denominator)
    line = Line(axis.n, axis.m, whole, part, denominator, *filter, memory.address(numbers), 0)
    return line, *divmod(origin * (denominator // below), denominator)


def forward(out: np.ndarray, input: np.ndarray, axes: Sequence[Axis], options: Resize) -> None:
    between = views.real_type((input,))
    if options.mode == "nearest":
        between = out.dtype
    elif rounds_each_pass(options, input.dtype):
        between, axes = out.dtype, pass_order(sorted(axes), options)
    for axis in axes:
        target = out if axis is axes[-1] else memory.empty(_with(input.shape, axis.axis, axis.m), between)
        if options.mode == "nearest":
            source = np.ascontiguousarray(input)
            for outputs, picks in pick_blocks(axis, out.shape, options):
                block = source.take(picks, axis.axis, mode="clip")
                target.swapaxes(0, axis.axis)[outputs] = block.swapaxes(0, axis.axis)
        else:
            _stream(input, target, axis, options, None, backward=False)
        input = target


def backward(
    result: np.ndarray, grad: np.ndarray, axes: Sequence[Axis], options: Resize, shape: Sequence[int]
) -> None:
    """``shape`` is that of the forward pass's result."""
    between = views.real_type((grad,))
    for axis in reversed(axes):
        target = result if axis is axes[0] else memory.empty(_with(grad.shape, axis.axis, axis.n), between)
        picks = nearest_pixels(axis, shape, options) if options.mode == "nearest" else None
        _stream(target, grad, axis, options, picks, backward=True)
        grad = target


def _with(shape: Sequence[int], axis: int, length: int) -> tuple[int, ...]:
    return *shape[:axis], length, *shape[axis + 1 :]


def _stream(
    inputs: np.ndarray, outputs: np.ndarray, axis: Axis, options: Resize, picks: Any, backward: bool
) -> None:
    """Fill ``outputs`` from ``inputs``, or if ``backward`` the reverse. The one that is filled is dense."""
    strides = (inputs if backward else outputs).strides
    order = sorted(range(len(strides)), key=lambda other: -strides[other])
    inner = math.prod(inputs.shape[other] for other in order[order.index(axis.axis) + 1 :])
    inputs, outputs = (
        array.transpose(order).reshape(-1, length, inner).transpose((0, 2, 1) if inner > 1 else (2, 0, 1))
        for array, length in ((inputs, axis.n), (outputs, axis.m))
    )
    real, width = views.real_type((inputs, outputs)), filter_width(axis, options)
    numbers = np.empty(3)
    line, floor, part = line_of(axis, options, numbers)
    line = line._replace(picks=0 if picks is None else memory.address(picks))
    origin, step = floor * line.denominator + part, line.whole * line.denominator + line.part
    bands = np.array(_bands(axis, origin, step, line.denominator, width, picks, backward), np.int64)

    outer, lines, _ = inputs.shape
    span, own = int((bands[:, 3] - bands[:, 2]).max()), work.Private()
    group = max(min(_GROUP, lines, 4 * _GROUP * _BAND // span), 1)
    record = Stream(
        backward, views.view(inputs, real, backward), views.view(outputs, real, not backward), lines, group,
        _BAND, memory.address(bands), len(bands), own.take(8 * width),
        own.take(span * group * real.itemsize), own.take(_BAND * group * real.itemsize),
    )  # fmt: skip
    tasks = outer * -(-lines // group) * len(bands)
    workers = max(min(threads.count(), 2 * (inputs.nbytes + outputs.nbytes) // own.size), 1)
    work.run(
        work.prepare(
            f"{__package__}.stream:stream", real, tasks, (line, record), workers=workers, private=own.size
        )
    )


def _bands(
    axis: Axis, origin: int, step: int, denominator: int, width: int, picks: Any, backward: bool
) -> Sequence[tuple[int, ...]]:
    """Cut the side that is written. On the other, a band may reach further than it needs to."""
    n, m, reach, bands = axis.n, axis.m, width + 2, []
    size = max(_BAND * min(n, m) // (m if backward else n), 1)
    for start in range(0, n if backward else m, size):
        if not backward:
            first, last = start, min(start + size, m)
            low = min(max((origin + step * first) // denominator - reach, 0), n - 1)
            high = max(min((origin + step * (last - 1)) // denominator + reach, n), 1)
        elif picks is not None:
            low, high = start, min(start + size, n)
            first, last = np.searchsorted(picks, (low, high)).tolist()
        else:  # the pixels at the ends also take the weight of all beyond
            low, high = start, min(start + size, n)
            first = min(max(((low - reach) * denominator - origin) // step, 0), m) if low and step else 0
            last = (
                min(max(((high + reach) * denominator - origin) // step + 1, 0), m)
                if high < n and step
                else m
            )
        bands.append((first, last, low, high, *divmod(origin + step * first, denominator)))
    return bands
