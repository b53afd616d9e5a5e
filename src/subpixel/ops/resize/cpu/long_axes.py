"""Axes so long, as in sound, that their tables would cost more than resizing: they get none."""

import math
from collections.abc import Iterable, Iterator, Sequence
from fractions import Fraction

import numpy as np

from subpixel.core.cache import cached
from subpixel.core.program import ceil_div
from subpixel.cpu import memory, threads, views, work
from subpixel.ops.resize import areas, tables
from subpixel.ops.resize.axes import ResizedAxis
from subpixel.ops.resize.cpu.records import AxisFilter, Filter, FilterNumbers, Stream, StreamBand
from subpixel.ops.resize.nearest import nearest_pixels, pick_blocks
from subpixel.ops.resize.options import Resize

LONG, TOO_LONG = 1 << 17, 1 << 20  # taps; up to the second, a table that serves a whole group of lines pays
_GROUP = 16
_BAND = 4104  # pixels, on the longer side. Lines a power of two apart would evict each other from the cache
_PICKS = 1 << 16  # held at once
_COPIED = 1 << 18  # values that nearest copies at once
_FINEST = 1 << 61  # the largest denominator

_kept_picks = cached(nearest_pixels)


def is_needed(shape: tuple[int, ...], options: Resize) -> bool:
    """Say whether an axis that changes is long."""
    return any(
        max(axis.n, axis.m * tables.filter_width(axis, options))
        > (LONG if math.prod(shape) < _GROUP * axis.n else TOO_LONG)
        for axis in tables.changing_axes(shape, options)
    )


def filter_of(
    axis: ResizedAxis, options: Resize, numbers: np.ndarray, enlarges: bool = False
) -> tuple[AxisFilter, int, int]:
    """Return an axis's filter, and the floor and part of its first output (of an area, its low edge).

    The filter points to ``numbers``, which this fills. ``enlarges`` says whether any axis of the call grows.
    """
    if options.mode == "area":
        origin, name = Fraction(0), areas.kind(options, enlarges)
        parameter = float(axis.step if name == "centres" else axis.scale)
    else:
        origin, name = axis.origin, options.mode.replace("lanczos5", "lanczos")
        parameter = options.filter_parameter
    numbers[:] = FilterNumbers(parameter, shrink=1 / tables.stretch(axis, options))
    denominator = min(math.lcm(origin.denominator, axis.step.denominator), _FINEST)
    whole, part = divmod(round(axis.step * denominator), denominator)
    found = AxisFilter(
        n=axis.n, m=axis.m, whole=whole, part=part, denominator=denominator, filter=Filter[name.upper()],
        width=tables.filter_width(axis, options), exclude_outside=options.exclude_outside,
        numbers=memory.address(numbers), picks=0,
    )  # fmt: skip
    return found, *divmod(round(origin * denominator), denominator)


def forward(out: np.ndarray, input: np.ndarray, options: Resize) -> None:
    """Resize one axis after another. The caller fills the outputs that lie beyond a crop."""
    axes, between = _shrinking_first(input.shape, options), views.real_type((input,))
    if options.mode == "nearest":
        between = out.dtype
    elif tables.rounds_each_pass(options, input.dtype):
        between, axes = out.dtype, tables.pass_order(sorted(axes), options)
    for axis in axes:
        target = out if axis is axes[-1] else memory.empty(_with(input.shape, axis.axis, axis.m), between)
        line, outputs = _ascending(axis, options)
        if options.mode == "nearest":
            _pick(target.swapaxes(0, axis.axis)[outputs], input, line, out.shape, options)
        elif line.m:
            source, result = _as_lines(input, target, axis, target.strides)
            _stream(source, result[..., outputs], line, options, _enlarges(axes), backward=False)
        input = target


def backward(result: np.ndarray, grad: np.ndarray, options: Resize, shape: Sequence[int]) -> None:
    """Fill in the gradient of a result of ``shape``. Any further axis of the arrays is not resized."""
    axes, between = _shrinking_first(result.shape[: len(shape)], options), views.real_type((grad,))
    for axis in reversed(axes):
        target = result if axis is axes[0] else memory.empty(_with(grad.shape, axis.axis, axis.n), between)
        line, kept = _ascending(axis, options)
        inputs, outputs = _as_lines(target, grad, axis, target.strides)
        if line.m == 0:
            target[...] = np.zeros((), target.dtype)
        elif options.mode != "nearest":
            _stream(inputs, outputs[..., kept], line, options, _enlarges(axes), backward=True)
        else:
            for first, low, high, picks in _rounds(line, shape, options):
                part, grads = line._replace(n=high - low, m=len(picks)), outputs[..., kept][..., first:]
                _stream(inputs[..., low:high], grads, part, options, picks=picks - low, backward=True)
        grad = target


def _shrinking_first(shape: Sequence[int], options: Resize) -> Sequence[ResizedAxis]:
    return sorted(tables.changing_axes(shape, options), key=lambda axis: axis.m / axis.n)


def _enlarges(axes: Sequence[ResizedAxis]) -> bool:
    return any(axis.scale > 1 for axis in axes)


def _with(shape: Sequence[int], axis: int, length: int) -> tuple[int, ...]:
    return *shape[:axis], length, *shape[axis + 1 :]


def _ascending(axis: ResizedAxis, options: Resize) -> tuple[ResizedAxis, slice]:
    """Return the outputs that lie in the input, from its low end on, as an axis and as a slice of all."""
    outputs = tables.inside(axis, options)[:: -1 if axis.step < 0 else 1]
    line = axis._replace(m=len(outputs), origin=axis.origin + outputs.start * axis.step, step=abs(axis.step))
    if len(outputs) == 1 < axis.m:  # the step of a far crop may be beyond any integer
        line = line._replace(step=axis.step * 0)
    return line, slice(outputs.start, outputs.stop if outputs.stop >= 0 else None, outputs.step)


def _pick(
    outputs: np.ndarray, input: np.ndarray, axis: ResizedAxis, shape: Sequence[int], options: Resize
) -> None:
    """Copy the nearest pixels into ``outputs``, whose first axis is the resized one."""
    source, count = np.ascontiguousarray(input), max(_COPIED * axis.n // input.size, 1)
    for block, picks in _pick_blocks(axis, shape, options):
        for at in range(0, len(picks), count):
            picked = source.take(picks[at : at + count], axis.axis, mode="clip")
            outputs[block][at : at + count] = picked.swapaxes(0, axis.axis)


def _pick_blocks(
    axis: ResizedAxis, shape: Sequence[int], options: Resize
) -> Iterable[tuple[slice, np.ndarray]]:
    """Do as ``pick_blocks``, but keep the picks for the next call, unless they are too many."""
    if axis.m > TOO_LONG:
        return pick_blocks(axis, shape, options)
    return [(slice(None), _kept_picks(axis, tuple(shape), options))]


def _rounds(
    axis: ResizedAxis, shape: Sequence[int], options: Resize
) -> Iterator[tuple[int, int, int, np.ndarray]]:
    """Cut the picks where the pixel changes. Each round has a first output, a range of inputs, and picks."""
    first, low, count, held = 0, 0, 0, []
    for _, picks in pick_blocks(axis, shape, options):
        held.append(picks)
        if (count := count + len(picks)) >= _PICKS and held[0][0] != picks[-1]:
            joined, high = np.concatenate(held), int(picks[-1])
            cut = int(joined.searchsorted(high))
            yield first, low, high, joined[:cut]
            first, low, count, held = first + cut, high, count - cut, [joined[cut:]]
    yield first, low, axis.n, np.concatenate(held)


def _as_lines(
    inputs: np.ndarray, outputs: np.ndarray, axis: ResizedAxis, strides: Sequence[int]
) -> list[np.ndarray]:
    """View both as (outer, line, pixel). The one that will be filled is dense, and has these ``strides``."""
    order = sorted(range(len(strides)), key=lambda other: -strides[other])
    inner = math.prod(inputs.shape[other] for other in order[order.index(axis.axis) + 1 :])
    return [
        array.transpose(order).reshape(-1, length, inner).transpose((0, 2, 1) if inner > 1 else (2, 0, 1))
        for array, length in ((inputs, axis.n), (outputs, axis.m))
    ]


def _stream(
    inputs: np.ndarray, outputs: np.ndarray, axis: ResizedAxis, options: Resize, enlarges: bool = False,
    *, picks: np.ndarray | None = None, backward: bool,
) -> None:  # fmt: skip
    """Fill the lines of ``outputs`` from those of ``inputs``, or if ``backward`` the reverse."""
    numbers, real, (outer, lines, _) = np.empty(2), views.FLOAT64, inputs.shape
    line, floor, part = filter_of(axis, options, numbers, enlarges)
    line = line._replace(picks=0 if picks is None else memory.address(picks))
    origin, is_wide = floor * line.denominator + part, backward and line.width > _BAND
    bands, divisors = _bands(line, origin, picks, backward), np.empty(axis.m * is_wide)
    span = min(max(band.end_input - band.first_input for band in bands), 2 * _BAND)
    if not backward and line.whole > 16 * line.width:  # most pixels are not read
        span = min(line.width, span)
    group, own, table = min(_GROUP, lines), work.Private(), np.array(bands, np.int64)
    record = Stream(
        inputs=views.view(inputs, real, backward), outputs=views.view(outputs, real, not backward),
        lines=lines, group=group, piece=_BAND, span=span, bands=memory.address(table), band_count=len(bands),
        divisors=memory.address(divisors), weights=own.take(8 * _BAND), places=own.take(8 * _BAND),
        common=own.take(8 * group),
        input_tile=own.take(8 * span * group), output_tile=own.take(8 * _BAND * group),
    )  # fmt: skip
    workers = max(min(threads.count(), (inputs.nbytes + outputs.nbytes) // own.size), 1)

    def run(name: str, tasks: int, record: Stream) -> None:
        kernel = f"{__package__}.stream:{name}"
        work.run(work.prepare(kernel, real, tasks, (line, record), workers=workers, private=own.size))

    if is_wide:
        singles = np.array(_bands(line, origin, None, False, 1), np.int64)
        run("add_weights", axis.m, record._replace(bands=memory.address(singles)))
    run("scatter" if backward else "gather", outer * ceil_div(lines, group) * len(bands), record)


def _bands(
    line: AxisFilter, origin: int, picks: np.ndarray | None, backward: bool, size: int = 0
) -> list[StreamBand]:
    """Cut the side that is written into bands. On the other, a band may reach further than it needs to."""
    n, m, denominator, reach, bands = line.n, line.m, line.denominator, line.width + 2, []
    step = line.whole * denominator + line.part
    size = size or max(_BAND * min(n, m) // (m if backward else n), 1)
    for start in range(0, n if backward else m, size):
        first, end, low, high = 0, m, start, min(start + size, n)
        if not backward:
            first, end = start, min(start + size, m)
            low = min(max((origin + step * first) // denominator - reach, 0), n - 1)
            high = max(min((origin + step * (end - 1)) // denominator + reach, n), 1)
        elif picks is not None:
            first, end = np.searchsorted(picks, (low, high)).tolist()
        elif step:  # the pixels at the ends also take the weight of all beyond
            first = min(max(((low - reach) * denominator - origin) // step, 0), m) if low else 0
            end = min(max(((high + reach) * denominator - origin) // step + 1, 0), m) if high < n else m
        bands.append(StreamBand(first, end, low, high, *divmod(origin + step * first, denominator)))
    return bands
