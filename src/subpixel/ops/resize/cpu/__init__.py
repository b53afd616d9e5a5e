"""Plan resizing: one sparse matrix an axis, two neighbouring axes in one pass.

The backward pass is the same kernel with transposed matrices, so it too only gathers.
"""

import contextlib
import functools
from collections.abc import Callable, Sequence

import numpy as np

from subpixel.core.layout import memory_order
from subpixel.core.program import assign
from subpixel.cpu import memory, threads, views, work
from subpixel.cpu.program import Program
from subpixel.ops.resize.ballots import axis_ballots
from subpixel.ops.resize.cpu import long_axes, pick_plan, picture_plan, vote_plan
from subpixel.ops.resize.cpu.elastic import for_any_size
from subpixel.ops.resize.cpu.plan import PlanePass, passes, slabs, tiling
from subpixel.ops.resize.cpu.records import Blending, BlendTraits
from subpixel.ops.resize.options import Resize
from subpixel.ops.resize.tables import (
    AxisTaps,
    axis_taps,
    changing_axes,
    inside,
    keeps_flat,
    pass_order,
    rounds_each_pass,
    whole_fill,
)

__all__ = ["backward", "for_any_size", "forward"]

_REALS = views.FLOAT32, views.FLOAT64
_WHOLE = 1 << 24  # values. A larger volume of a narrow type is never held in float32 all at once
_SCRATCH = 8 << 20  # bytes of tiles that any pass may have; a larger pass may have half its arrays' size

PassPlanner = Callable[
    [Program, np.ndarray, np.ndarray, PlanePass], None
]  # It takes the target, then the source.


class _TileTooLarge(Exception):
    """Single outputs read so much of the input that a tile would be a copy of it."""


def forward(program: Program, out: np.ndarray, input: np.ndarray, options: Resize) -> None:
    if options.mode == "label":
        vote_plan.plan(program, out, input, axis_ballots(input.shape, options))
    elif options.mode != "nearest" and picture_plan.plan(program, out, input, options):
        return
    else:
        program.note(
            "The kernels for pictures decline: they filter rows of a few channels, in up to 32 bits."
        )
        _resample(program, out, input, options)
    for axis in changing_axes(input.shape, options) if options.roi else ():
        within, lines = inside(axis, options), out.swapaxes(0, axis.axis)
        for outside in lines[: within.start], lines[within.stop :]:
            if outside.size:
                program.call(assign, outside, _as_stored(options.extrapolation_value, out.dtype))


def _resample(program: Program, out: np.ndarray, input: np.ndarray, options: Resize) -> None:
    if not long_axes.is_needed(input.shape, options):
        tables = axis_taps(input.shape, options)
        if options.mode == "nearest":
            return _apply(program, out, input, tables, pick_plan.picking, out.dtype)
        blend = functools.partial(_blending, flat=keeps_flat(options, input.itemsize, tables))
        with contextlib.suppress(_TileTooLarge), program.section():
            if rounds_each_pass(options, input.dtype):
                return _apply(program, out, input, pass_order(tables, options), blend, out.dtype, pairs=False)
            return _blend(program, out, input, tables, blend)
    program.note("An axis is too long for a table, so its weights are computed on the way.")
    program.call(long_axes.forward, out, input, options)


def backward(program: Program, grads: Sequence[np.ndarray], grad: np.ndarray, options: Resize) -> None:
    (result,), shape = grads, grad.shape
    streams, target = long_axes.is_needed(result.shape, options), result
    if grad.dtype.kind == "c":  # nearest resizing takes complex numbers: pairs of reals
        target = program.scratch((*result.shape, 2), result.real.dtype)
        grad = program.dense(grad)[..., None].view(target.dtype)
    if not streams:
        tables = [table.transposed for table in axis_taps(result.shape, options)]
        if options.mode == "nearest" and grad.dtype == target.dtype and all(t.width <= 1 for t in tables):
            _apply(program, target, grad, tables, pick_plan.placing, target.dtype)
        else:
            try:
                with program.section():
                    _blend(program, target, grad, tables, _blending)
            except _TileTooLarge:
                streams = True
    if streams:
        program.call(long_axes.backward, target, grad, options, shape)
    if target is not result:
        program.call(assign, result, target.view(result.dtype)[..., 0])


def _as_stored(value: float, dtype: np.dtype) -> object:
    if dtype.kind in "iu":
        return whole_fill(value, dtype.name)
    if dtype != memory.BFLOAT16:
        with np.errstate(over="ignore"):
            return np.array(value).astype(dtype)
    stored, wide = np.empty((1, 1, 1), dtype), np.array([value], np.float64)
    work.run(views.copying(stored, memory.address(wide), views.FLOAT64, 1, writes=True))
    return stored[0, 0, 0]


def _blend(
    program: Program, out: np.ndarray, input: np.ndarray, tables: Sequence[AxisTaps], planner: PassPlanner
) -> None:
    """Take ``input`` through every table, and round only the result."""
    real = views.real_type((input,))
    if len(tables) < 3 or input.dtype == real or max(input.size, out.size) <= _WHOLE:
        return _apply(program, out, input, tables, planner, real)
    before = (slice(None),) * tables[0].axis
    for outputs, inputs, table in slabs(tables[0], 8):
        with program.section():
            place = out[(*before, outputs)]
            part = place if place.flags.c_contiguous else program.scratch(place.shape, place.dtype)
            _apply(program, part, input[(*before, inputs)], [table, *tables[1:]], planner, real)
            if part is not place:
                program.call(assign, place, part)


def _apply(
    program: Program,
    out: np.ndarray,
    input: np.ndarray,
    tables: Sequence[AxisTaps],
    planner: PassPlanner,
    between: np.dtype,
    pairs: bool = True,
) -> None:
    """Take ``input`` through every table, with intermediate results of dtype ``between``."""
    if not tables:
        return program.call(assign, out, input)
    order = memory_order(out.ndim, channels_last=not out.flags.c_contiguous)
    out, input = out.transpose(order), input.transpose(order)
    steps = passes(input.shape, order, tuple(tables), pairs)
    if input.ndim == 3 and input.dtype in _REALS and 0 < input.strides[1] < input.strides[2]:
        source = program.scratch(input.shape, input.dtype)  # a sequence model's input, transposed by a kernel
        program.add(views.copying(input.swapaxes(1, 2), memory.address(source), input.dtype, threads.count()))
    else:
        source = program.reshape(input, steps[0][1])
        if source.strides[2] != source.itemsize or min(source.strides) < 0:
            source = program.dense(source)
    for step, before, after in steps:
        target = out.reshape(after) if step is steps[-1][0] else program.scratch(after, between)
        planner(program, target, source.reshape(before), step)
        source = target


def _blending(
    program: Program, target: np.ndarray, source: np.ndarray, step: PlanePass, flat: bool = False
) -> None:
    real = views.real_type((source, target))
    workers = views.workers(threads.count(), (source.size + target.size) // 2)
    plan = tiling(program, step, real, workers)
    own, used = work.Private(), (source.dtype != real, target.dtype != real, True, True, True)
    buffers = [own.take(size * real.itemsize * use) for size, use in zip(plan.sizes, used, strict=True)]
    (source_tile, target_tile, middle, before, after), later = buffers, step.following
    needed = np.ones(1, bool) if later is None else np.bincount(later.index, minlength=later.n) > 0
    record = Blending(
        source=views.view(source, real), source_in_place=source.dtype == real, source_tile=source_tile,
        target=views.view(target, real, True), target_in_place=target.dtype == real, target_tile=target_tile,
        reader=views.real_mover(real), writer=views.real_mover(real, True), shuffles=plan.shuffles,
        inner=step.inner, order=plan.order, needed=program.table(needed), period=len(needed), middle=middle,
        transposed_rows=plan.transposed_rows, transposed_source=before, transposed_target=after,
    )  # fmt: skip
    tasks = step.outer * plan.rows.band_count * plan.columns.band_count
    if own.size > _SCRATCH // 8:
        workers = min(workers, max(_SCRATCH, (source.nbytes + target.nbytes) // 2) // own.size)
        if workers == 0:
            raise _TileTooLarge
    records, traits = (plan.rows, plan.columns, record), BlendTraits(flat, plan.is_long)
    name = f"{__package__}.blend:resample"
    program.add(work.prepare(name, real, tasks, records, workers=workers, private=own.size, traits=traits))
