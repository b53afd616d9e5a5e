"""Resizing: one pass an axis, in which each output sums its own taps. The backward pass does the same
with the transposed tables, so it needs no atomics."""

# In a kernel, the fields of a tuple argument are Triton values, and tuples grow.
# mypy: disable-error-code="attr-defined, assignment, misc, var-annotated"

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
import triton.language as tl
from torch import Tensor

from subpixel.core.program import ceil_div
from subpixel.gpu import buffers, copying, plans, program
from subpixel.gpu.launch import NARROW, kernel, launch
from subpixel.gpu.tables import upload
from subpixel.gpu.tiles import rounded
from subpixel.ops.resize import gpu_labels
from subpixel.ops.resize.ballots import axis_ballots
from subpixel.ops.resize.options import Resize
from subpixel.ops.resize.tables import (
    LONG_SUM,
    SUM_BLOCK,
    AxisTaps,
    axis_taps,
    beyond_crop,
    keeps_flat,
    pass_order,
    rounds_each_pass,
)

BLOCK = plans.Tile(128, 4)  # a thread has four results, whose taps are the same
SAME_BITS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


class Table(NamedTuple):
    """Tap t of output o, if it has that many, is entry ``starts[o] + t·pitch``."""

    starts: Tensor
    counts: Tensor
    index: Tensor
    weight: Tensor
    pitch: int


class AxisPass(NamedTuple):
    """A pass along the middle axis of (outer, n, inner). One of the others is cut into a thread's parts."""

    n: int
    m: int
    outer: int
    inner: int
    outer_part: int
    inner_part: int
    cuts_outer: bool


def forward(out: Tensor, input: Tensor, options: Resize) -> None:
    tables = () if options.mode == "label" else axis_taps(tuple(input.shape), options)
    if options.mode == "label" and axis_ballots(tuple(input.shape), options):
        target, source = (_bits(x) if x.dtype == torch.bool else x for x in (out, input))
        gpu_labels.forward(target, source, options)
    elif options.mode in ("nearest", "label"):
        _apply(_bits(out), _bits(input), _cheapest(tables, out), out.dtype, copy=True)
    elif rounds_each_pass(options, input.dtype):
        _apply(out, input, pass_order(tables, options), input.dtype)
    else:
        flat = keeps_flat(options, input.itemsize, tables)
        _apply(out, input, _cheapest(tables, out), buffers.sum_dtype(input.dtype), flat=flat)
    for axis, outside in beyond_crop(input.shape, options):
        if outside.any():
            _extrapolate(out, axis, outside, options.extrapolation_value)


def backward(gradients: Sequence[Tensor], grad: Tensor, options: Resize) -> None:
    (d_input,) = gradients
    tables = _cheapest([table.transposed for table in axis_taps(tuple(d_input.shape), options)], d_input)
    if grad.is_complex():
        d_input, grad = torch.view_as_real(d_input), torch.view_as_real(grad)
    _apply(d_input, grad, tables, buffers.sum_dtype(grad.dtype))


def _cheapest(tables: Sequence[AxisTaps], out: Tensor) -> list[AxisTaps]:
    """Order the passes so that what lies between them is small, and smallest for the innermost axis.

    There, neighbouring threads do not read neighbouring pixels.
    """
    innermost = min(tables, key=lambda table: out.stride(table.axis), default=None)
    return sorted(tables, key=lambda table: (table.m / table.n) ** (0.5 if table is innermost else 1))


def _bits(tensor: Tensor) -> Tensor:
    """View any dtype as integers, to copy it."""
    tensor = torch.view_as_real(tensor) if tensor.is_complex() else tensor
    return tensor.view(SAME_BITS[tensor.itemsize])


def _apply(
    out: Tensor,
    source: Tensor,
    tables: Sequence[AxisTaps],
    between: torch.dtype,
    copy: bool = False,
    flat: bool = False,
) -> None:
    """Fill the dense ``out``, in its order in memory. With ``copy``, each row has one tap of 1 at most.

    With ``flat``, an output whose pixels are all equal gets their value.
    """
    if not tables:
        return copying.copy(out, source)
    order = sorted(range(out.ndim), key=lambda axis: -out.stride()[axis])
    out, source = out.permute(order), buffers.contiguous(source.permute(order))
    weights = np.float64 if out.dtype == torch.float64 else np.float32
    uploaded = upload((*tables, weights), lambda: [x for table in tables for x in _arrays(table, weights)])
    for number, table in enumerate(tables):
        axis = order.index(table.axis)
        shape = (*source.shape[:axis], table.m, *source.shape[axis + 1 :])
        result = out if table is tables[-1] else program.scratch(shape, out.dtype if copy else between)
        outer, inner = math.prod(shape[:axis]), math.prod(shape[axis + 1 :])
        cuts_outer = inner < BLOCK.rows * BLOCK.channels and outer > 1
        parts = [
            ceil_div(n, BLOCK.channels if cut else 1)
            for n, cut in ((outer, cuts_outer), (inner, not cuts_outer))
        ]
        grid = plans.Grid(ceil_div(table.m * math.prod(parts), BLOCK.rows), BLOCK)
        starts, counts, index, weight = uploaded[4 * number : 4 * number + 4]
        taps = Table(starts, counts, index, weight, table.m if index.ndim == 2 else 1)
        launch(
            _pass,
            grid,
            result,
            source,
            taps,
            AxisPass(table.n, table.m, outer, inner, parts[0], parts[1], cuts_outer),
            COPY=copy,
            FLAT=flat,
            CARRY=SUM_BLOCK if table.width > LONG_SUM else 0,
        )
        source = result


def _arrays(table: AxisTaps, weights: Any) -> list[np.ndarray]:
    """Tap by tap, so that neighbouring outputs read neighbouring entries; row by row if those are uneven."""
    counts, starts, index, weight = np.diff(table.starts), table.starts[:-1], table.index, table.weight
    width = table.width
    if 0 < width * table.m <= 4 * len(index):
        entries = np.minimum(starts + np.arange(width)[:, None], len(index) - 1)
        starts, index, weight = np.arange(table.m), index[entries], weight[entries]
    integers = np.int32 if max(table.n, index.size) < NARROW else np.int64
    return [*[array.astype(integers) for array in (starts, counts, index)], weight.astype(weights)]


def _extrapolate(out: Tensor, axis: int, outside: np.ndarray, value: float) -> None:
    (mask,) = upload((outside.tobytes(), "outside"), lambda: [outside])
    if out.is_floating_point() or out.is_complex() or out.dtype == torch.bool:
        fill = torch.tensor(value, dtype=torch.float64, device="cpu").to(out.dtype)
    else:
        limits = torch.iinfo(out.dtype)
        whole = 0 if math.isnan(value) else math.floor(min(max(value, -(2.0**64)), 2.0**64) + 0.5)
        fill = torch.tensor(min(max(whole, limits.min), limits.max), dtype=out.dtype, device="cpu")
    if not out.is_complex():  # `masked_fill_` lacks some dtypes
        out, fill = _bits(out), _bits(fill)
    program.call(Tensor.masked_fill_, out.movedim(axis, -1), mask, fill.item())


@kernel
def _pass(
    first: tl.tensor,
    out: tl.tensor,
    source: tl.tensor,
    table: Table,
    step: AxisPass,
    TILE: tl.constexpr,
    COPY: tl.constexpr,
    FLAT: tl.constexpr,
    CARRY: tl.constexpr,
) -> None:
    """Every ``CARRY`` taps, a sum moves into ``earlier``, and goes on from what that lost by rounding."""
    PARTS: tl.constexpr = TILE[1]
    element = (first + tl.program_id(0)) * TILE[0] + tl.arange(0, TILE[0])
    line = element // step.inner_part
    outer, inner = line // step.m, element - line * step.inner_part
    row, live = line - outer * step.m, outer < step.outer_part
    down, along = tl.where(step.cuts_outer, step.outer_part, 0), tl.where(step.cuts_outer, 0, step.inner_part)
    lives = ()
    totals = ()
    for k in tl.static_range(PARTS):
        lives += (live & (outer + k * down < step.outer) & (inner + k * along < step.inner),)
        totals += (
            tl.full((TILE[0],), 0, source.dtype.element_ty if COPY else table.weight.dtype.element_ty),
        )

    earlier = totals
    common = totals  # the value of all pixels so far, or NaN
    start, count = tl.load(table.starts + row, live, 0), tl.load(table.counts + row, live, 0)
    for tap in range(1 if COPY else tl.max(count)):
        used, entry = tap < count, start + tap * table.pitch
        place = (outer * step.n + tl.load(table.index + entry, used, 0)) * step.inner + inner
        weight = tl.load(table.weight + entry, used, 0.0)
        sums = ()
        values = ()
        for k in tl.static_range(PARTS):
            value = tl.load(source + (place + k * (down * step.n * step.inner + along)), used & lives[k], 0)
            sums += (value if COPY else tl.fma(weight, value.to(weight.dtype), totals[k]),)
            if FLAT:
                value = value.to(weight.dtype)
                is_same = (value == common[k]) | ~used
                values += (tl.where(tap == 0, value, tl.where(is_same, common[k], float("nan"))),)
        totals = sums
        if FLAT:
            common = values
        if CARRY > 0:  # noqa: SIM102
            if tap % CARRY == CARRY - 1:
                moved = ()
                lost = ()
                for k in tl.static_range(PARTS):
                    both = earlier[k] + totals[k]
                    moved += (both,)
                    lost += (tl.where(both - both == 0, earlier[k] - both + totals[k], 0.0),)
                earlier = moved
                totals = lost

    for k in tl.static_range(PARTS):
        total = totals[k]
        if CARRY > 0:
            total += earlier[k]
        if FLAT:
            total = tl.where(common[k] == common[k], common[k], total)
        if not COPY and out.dtype.element_ty == tl.uint8:
            total = tl.minimum(tl.maximum(tl.floor(total + 0.5), 0.0), 255.0)
        if not COPY and out.dtype.element_ty == tl.uint16:
            total = tl.minimum(tl.maximum(tl.floor(total + 0.5), 0.0), 65535.0)
        if not COPY and out.dtype.element_ty == tl.int16:  # the conversion truncates
            total = tl.minimum(tl.maximum(total + tl.where(total < 0, -0.5, 0.5), -32768.0), 32767.0)
        target = out + (line * step.inner + inner + k * (down * step.m * step.inner + along))
        tl.store(target, rounded(total, out.dtype.element_ty), lives[k])
