"""Run resizing: one sparse matrix an axis, two neighbouring axes in one pass.

The backward pass is the same kernel with transposed matrices, so it too only gathers.
"""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from subpixel.core.cache import cached
from subpixel.cpu import memory, threads, views, work
from subpixel.ops.resize.cpu import long_axes
from subpixel.ops.resize.cpu.plan import Pass, passes, picks, tiling
from subpixel.ops.resize.cpu.records import Blending, Picking
from subpixel.ops.resize.options import Resize
from subpixel.ops.resize.tables import AxisTaps, axis_taps, pass_order, rounds_each_pass


def forward(out: np.ndarray, input: np.ndarray, options: Resize) -> work.Done | None:
    if axes := long_axes.find(input.shape, options):
        long_axes.forward(out, input, axes, options)
        return None
    tables = axis_taps(input.shape, options)
    if options.mode == "nearest":
        done = _apply(out, input, tables, _picking, out.dtype)
    elif rounds_each_pass(options, input.dtype):
        done = _apply(out, input, pass_order(tables, options), _blending, out.dtype, pairs=False)
    else:
        done = _apply(out, input, tables, _blending, views.real_type((input,)))
    for table in tables:
        if table.outside is not None:
            outside, done = (slice(None),) * table.axis + (table.outside,), None
            out[outside] = _as_stored(options.extrapolation_value, out.dtype)
    return done


def backward(grads: Sequence[np.ndarray], grad: np.ndarray, options: Resize) -> None:
    (result,) = grads
    axes, target = long_axes.find(result.shape, options), result
    if grad.dtype.kind == "c":  # nearest resizing takes complex numbers: pairs of reals
        target = np.empty((*result.shape, 2), result.real.dtype)
        grad = np.ascontiguousarray(grad)[..., None].view(target.dtype)
    if axes:
        long_axes.backward(target, grad, axes, options, grad.shape[: result.ndim])
    else:
        tables = [table.transposed for table in axis_taps(result.shape, options)]
        _apply(target, grad, tables, _blending, views.real_type((grad,)))
    if target is not result:
        result[...] = target.view(result.dtype)[..., 0]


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
    source, done = np.ascontiguousarray(input), None
    steps = passes(source.shape, order, tuple(tables), pairs)
    for step, before, after in steps:
        target = out.reshape(after) if step is steps[-1][0] else memory.empty(after, between)
        source = source.reshape(before)
        if source.dtype.hasobject:
            _pick_objects(target, source, step)
        else:
            layouts = tuple([(array.shape, array.strides, array.dtype) for array in (target, source)])
            done = _program(kind, step, threads.count(), layouts).apply([target, source])
        source = target
    return done if len(steps) == 1 else None


@cached
def _program(kind: Any, step: Pass, count: int, layouts: tuple[Any, ...]) -> work.Program:
    program = work.Program()
    program.plan, launch = kind(*[program.array(*layout) for layout in layouts], step, count)
    program.run(launch)
    return program


def _pick_objects(target: np.ndarray, source: np.ndarray, step: Pass) -> None:
    """References must be counted, so NumPy copies them."""
    plan = picks(step, source.itemsize)
    picked = source.reshape(-1, *plan.fields[2:4], plan.fields[6] // source.itemsize)
    target[...] = picked[:, plan.tables[0]][:, :, plan.tables[1]].reshape(target.shape)


def _picking(target: np.ndarray, source: np.ndarray, step: Pass, count: int) -> tuple[Any, work.Launch]:
    plan = picks(step, source.itemsize)
    record = Picking(memory.address(source), memory.address(target), plan.shuffles, *plan.fields)
    workers = views.workers(count, target.nbytes // 8)
    return plan, work.prepare(
        f"{__package__}.pick:pick", views.FLOAT32, plan.tasks, (record,), workers=workers
    )


def _blending(target: np.ndarray, source: np.ndarray, step: Pass, count: int) -> tuple[Any, work.Launch]:
    real = views.real_type((source, target))
    workers = views.workers(count, (source.size + target.size) // 2)
    plan = tiling(step, real, workers)
    in_place = source.dtype == real, target.dtype == real
    own, needed = work.Private(), (not in_place[0], not in_place[1], True, True, True)
    record = Blending(
        views.view(source, real),
        views.view(target, real, True),
        *in_place,
        views.real_mover(real),
        views.real_mover(real, True),
        plan.shuffles,
        step.inner,
        plan.order,
        plan.turn,
        *[own.take(size * real.itemsize * need) for size, need in zip(plan.sizes, needed, strict=True)],
    )
    tasks = step.outer * plan.rows.band_count * plan.columns.band_count
    records = (plan.rows, plan.columns, record)
    return plan, work.prepare(
        f"{__package__}.blend:resample", real, tasks, records, workers=workers, private=own.size
    )
