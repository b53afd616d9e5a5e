"""Run resizing: one sparse matrix an axis, two neighbouring axes in one pass.

The backward pass is the same kernel with transposed matrices, so it too only gathers.
"""

import contextlib
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from subpixel.core.cache import cached
from subpixel.cpu import memory, threads, views, work
from subpixel.ops.resize.cpu import long_axes, picture_plan
from subpixel.ops.resize.cpu.elastic import Elastic
from subpixel.ops.resize.cpu.plan import Pass, passes, picks, slabs, tiling
from subpixel.ops.resize.cpu.records import Blending, Picking, Summing
from subpixel.ops.resize.options import Resize
from subpixel.ops.resize.tables import (
    AxisTaps,
    axis_taps,
    changing_axes,
    inside,
    keeps_flat,
    pass_order,
    rounds_each_pass,
)

__all__ = ["Elastic", "backward", "forward"]

_REALS = views.FLOAT32, views.FLOAT64
_WHOLE = 1 << 24  # values. A larger volume of a narrow type is never held in float32 all at once
_SCRATCH = 8 << 20  # bytes of tiles that any pass may have; a larger pass may have half its arrays' size


class _TileTooLarge(Exception):
    """Single outputs read so much of the input that a tile would be a copy of it."""


def forward(out: np.ndarray, input: np.ndarray, options: Resize) -> work.Done | None:
    if options.mode != "nearest":
        layouts = [(array.shape, array.strides, array.dtype) for array in (out, input)]
        if program := picture_plan.program(options, threads.count(), *layouts):
            return program.apply([out, input])
    done = _resample(out, input, options)
    for axis in changing_axes(input.shape, options) if options.roi else ():
        within = inside(axis, options)
        if len(within) < axis.m:
            lines, done = out.swapaxes(0, axis.axis), None
            lines[: within.start] = lines[within.stop :] = _as_stored(options.extrapolation_value, out.dtype)
    return done


def _resample(out: np.ndarray, input: np.ndarray, options: Resize) -> work.Done | None:
    if not long_axes.is_needed(input.shape, options):
        tables = axis_taps(input.shape, options)
        if options.mode == "nearest":
            return _apply(out, input, tables, _picking, out.dtype)
        kind = _blending_flat if keeps_flat(options, input.itemsize, tables) else _blending
        with contextlib.suppress(_TileTooLarge):
            if rounds_each_pass(options, input.dtype):
                return _apply(out, input, pass_order(tables, options), kind, out.dtype, pairs=False)
            return _blend(out, input, tables, kind)
    long_axes.forward(out, input, options)
    return None


def backward(grads: Sequence[np.ndarray], grad: np.ndarray, options: Resize) -> list[work.Done] | None:
    (result,), done = grads, None
    streams, target = long_axes.is_needed(result.shape, options), result
    if grad.dtype.kind == "c":  # nearest resizing takes complex numbers: pairs of reals
        target = np.empty((*result.shape, 2), result.real.dtype)
        grad = np.ascontiguousarray(grad)[..., None].view(target.dtype)
    if not streams:
        tables = [table.transposed for table in axis_taps(result.shape, options)]
        try:
            done = _blend(target, grad, tables, _blending)
        except _TileTooLarge:
            streams = True
    if streams:
        long_axes.backward(target, grad, options, grad.shape[: result.ndim])
    if target is not result:
        result[...] = target.view(result.dtype)[..., 0]
    return [done] if done else None


def _as_stored(value: float, dtype: np.dtype) -> Any:
    if dtype.kind in "iu":
        limits = np.iinfo(dtype)
        return 0 if math.isnan(value) else math.floor(min(max(value + 0.5, limits.min), limits.max))
    if dtype != memory.BFLOAT16:
        with np.errstate(over="ignore"):
            return np.array(value).astype(dtype)
    stored, wide = np.empty((1, 1, 1), dtype), np.array([value], np.float64)
    work.run(views.copying(stored, memory.address(wide), views.FLOAT64, 1, writes=True))
    return stored[0, 0, 0]


def _blend(out: np.ndarray, input: np.ndarray, tables: Sequence[AxisTaps], kind: Any) -> work.Done | None:
    """Take ``input`` through every table, and round only the result."""
    real = views.real_type((input,))
    if len(tables) < 3 or input.dtype == real or max(input.size, out.size) <= _WHOLE:
        return _apply(out, input, tables, kind, real)
    before = (slice(None),) * tables[0].axis
    for outputs, inputs, table in slabs(tables[0], 8):
        place = out[(*before, outputs)]
        part = place if place.flags.c_contiguous else np.empty_like(place)
        _apply(part, input[(*before, inputs)], [table, *tables[1:]], kind, real)
        place[...] = part
    return None


def _apply(
    out: np.ndarray,
    input: np.ndarray,
    tables: Sequence[AxisTaps],
    kind: Any,
    between: np.dtype,
    pairs: bool = True,
) -> work.Done | None:
    """Take ``input`` through every table, with intermediate results of dtype ``between``."""
    if not tables:
        out[...] = input
        return None
    order = tuple(range(out.ndim))
    if not out.flags.c_contiguous:  # then it is channels-last
        order = (0, *order[2:], 1)
        out, input = out.transpose(order), input.transpose(order)
    steps = passes(input.shape, order, tuple(tables), pairs)
    if input.ndim == 3 and input.dtype in _REALS and 0 < input.strides[1] < input.strides[2]:
        layouts = out.dtype, between, input.dtype, input.strides
        return _program(kind, steps, threads.count(), layouts, input.shape).apply([out, input])
    source = input.reshape(steps[0][1])
    if source.strides[2] != source.itemsize or min(source.strides) < 0:
        source = source.copy()
    if not source.dtype.hasobject:
        layouts = out.dtype, between, source.dtype, source.strides
        return _program(kind, steps, threads.count(), layouts, None).apply([out, source])
    for step, before, after in steps:
        target = out.reshape(after) if step is steps[-1][0] else np.empty(after, between)
        _pick_objects(target, source.reshape(before), step)
        source = target
    return None


@cached
def _program(kind: Any, steps: Any, count: int, layouts: tuple[Any, ...], signals: Any) -> work.Program:
    """``signals`` is the shape of an input that must be transposed first, as a sequence model's is."""
    (last, between, first, strides), program = layouts, work.Program()
    out, source, program.plan = (
        program.array(steps[-1][2], None, last),
        program.array(signals or steps[0][1], strides, first),
        [],
    )
    if signals:
        dense = program.take(source.nbytes)
        program.run(views.copying(source.transpose(0, 2, 1), dense, first, count))
        source = memory.borrowed(dense, signals, first)
    for step, before, after in steps:
        target = (
            out
            if step is steps[-1][0]
            else memory.borrowed(program.take(math.prod(after) * between.itemsize), after, between)
        )
        plan, launch = kind(target, source.reshape(before), step, count)
        program.plan.append(plan)
        program.run(launch)
        source = target
    return program


def _pick_objects(target: np.ndarray, source: np.ndarray, step: Pass) -> None:
    """References must be counted, so NumPy copies them."""
    plan = picks(step, source.itemsize)
    height, width = (1 if isinstance(axis, int) else axis.n for axis in (step.rows, step.columns))
    picked = source.reshape(
        -1, height, width, step.inner * (step.columns if isinstance(step.columns, int) else 1)
    )
    target[...] = picked[:, plan.tables[0]][:, :, plan.tables[1]].reshape(target.shape)


def _picking(target: np.ndarray, source: np.ndarray, step: Pass, count: int) -> tuple[Any, work.Launch]:
    plan = picks(step, source.itemsize)
    strides = source.strides[isinstance(step.rows, int)], source.strides[1]
    record = Picking(memory.address(source), *strides, memory.address(target), plan.shuffles, *plan.fields)
    workers = views.workers(
        count, max(target.nbytes // 4, 2 * target.size // step.inner // (1 + 7 * bool(plan.shuffles.chunks)))
    )
    return plan, work.prepare(
        f"{__package__}.pick:pick", views.FLOAT32, plan.tasks, (record,), workers=workers
    )


def _blending_flat(target: np.ndarray, source: np.ndarray, step: Pass, count: int) -> tuple[Any, work.Launch]:
    return _blending(target, source, step, count, flat=True)


def _blending(
    target: np.ndarray, source: np.ndarray, step: Pass, count: int, flat: bool = False
) -> tuple[Any, work.Launch]:
    real = views.real_type((source, target))
    workers = views.workers(count, (source.size + target.size) // 2)
    plan = tiling(step, real, workers)
    in_place = source.dtype == real, target.dtype == real
    own, needed = work.Private(), (not in_place[0], not in_place[1], True, True, True)
    read = (
        np.ones(1, bool)
        if step.following is None
        else np.bincount(step.following.index, minlength=step.following.n) > 0
    )
    plan.tables.append(read)
    record = Blending(
        views.view(source, real),
        views.view(target, real, True),
        *in_place,
        views.real_mover(real),
        views.real_mover(real, True),
        plan.shuffles,
        step.inner,
        plan.order,
        memory.address(read),
        len(read),
        plan.turn,
        *[own.take(size * real.itemsize * need) for size, need in zip(plan.sizes, needed, strict=True)],
    )
    tasks = step.outer * plan.rows.band_count * plan.columns.band_count
    if own.size > _SCRATCH // 8:
        workers = min(workers, max(_SCRATCH, (source.nbytes + target.nbytes) // 2) // own.size)
        if workers == 0:
            raise _TileTooLarge
    records, traits = (plan.rows, plan.columns, record), Summing(flat, plan.is_long)
    return plan, work.prepare(
        f"{__package__}.blend:resample",
        real,
        tasks,
        records,
        workers=workers,
        private=own.size,
        traits=traits,
    )
