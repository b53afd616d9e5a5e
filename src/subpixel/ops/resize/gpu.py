"""Resizing: one pass an axis, in which each output sums its own taps. The backward pass does the same
with the transposed tables, so it needs no atomics."""

# In a kernel, the fields of a tuple argument are Triton values.
# mypy: disable-error-code="attr-defined"

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
import triton.language as tl
from torch import Tensor

from subpixel.gpu import buffers, plans
from subpixel.gpu.launch import kernel, launch, plain
from subpixel.gpu.tables import upload
from subpixel.gpu.tiles import rounded
from subpixel.ops.resize.options import Resize
from subpixel.ops.resize.tables import AxisTaps, axis_taps, pass_order, rounds_each_pass

BLOCK = plans.Tile(512, 1, registers=64)  # of the result
SAME_BITS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


class Pass(NamedTuple):
    """A table in compressed rows, to apply to the middle axis of (outer, n, inner)."""

    starts: Tensor
    columns: Tensor
    weight: Tensor
    n: int
    m: int
    inner: int
    elements: int  # of the result


def forward(out: Tensor, input: Tensor, options: Resize) -> None:
    tables = axis_taps(tuple(input.shape), options)
    if options.mode == "nearest":
        _apply(_bits(out), _bits(input.resolve_conj().resolve_neg()), _cheapest(tables), out.dtype, copy=True)
    elif input.dtype == torch.uint8 and rounds_each_pass(options):
        _apply(out, input, pass_order(tables, options), torch.uint8)
    else:
        _apply(out, input, _cheapest(tables), buffers.sum_dtype(input.dtype))
    for table in tables:
        if table.outside is not None:
            _extrapolate(out, table, table.outside, options.extrapolation_value)


def backward(gradients: Sequence[Tensor], grad: Tensor, options: Resize) -> None:
    (d_input,) = gradients
    tables = _cheapest([table.transposed for table in axis_taps(tuple(d_input.shape), options)])
    if grad.is_complex():
        d_input, grad = torch.view_as_real(d_input), torch.view_as_real(grad.resolve_conj())
    _apply(d_input, grad, tables, buffers.sum_dtype(grad.dtype))


def _cheapest(tables: Sequence[AxisTaps]) -> list[AxisTaps]:
    """The order that keeps what lies between the passes smallest."""
    return sorted(tables, key=lambda table: table.m / table.n)


def _bits(tensor: Tensor) -> Tensor:
    """Any dtype as integers, to copy."""
    tensor = torch.view_as_real(tensor) if tensor.is_complex() else tensor
    return tensor.view(SAME_BITS[tensor.itemsize])


def _apply(
    out: Tensor, source: Tensor, tables: Sequence[AxisTaps], between: torch.dtype, copy: bool = False
) -> None:
    """Fill the dense ``out``, in its order in memory. With ``copy``, each row has one tap of 1 at most."""
    if not tables:
        out.copy_(source)
        return
    order = sorted(range(out.ndim), key=lambda axis: -out.stride()[axis])
    out, source = out.permute(order), source.permute(order).contiguous()
    weights = np.float64 if out.dtype == torch.float64 else np.float32

    def arrays() -> list[np.ndarray]:
        return [
            array for table in tables for array in (table.starts, table.index, table.weight.astype(weights))
        ]

    uploaded = iter(upload((*tables, weights), arrays, out.device))
    for table in tables:
        axis = order.index(table.axis)
        shape = (*source.shape[:axis], table.m, *source.shape[axis + 1 :])
        result = out if table is tables[-1] else out.new_empty(shape, dtype=out.dtype if copy else between)
        starts, index, weight = next(uploaded), next(uploaded), next(uploaded)
        step = Pass(starts, index, weight, table.n, table.m, math.prod(shape[axis + 1 :]), result.numel())
        launch(
            _pass,
            plans.Plan(plans.blocks(result.numel(), BLOCK.pixels), BLOCK),
            result,
            source,
            step,
            COPY=copy,
        )
        source = result


def _extrapolate(out: Tensor, table: AxisTaps, outside: np.ndarray, value: float) -> None:
    (mask,) = upload((table, "outside"), lambda: [outside], out.device)
    if out.is_floating_point() or out.is_complex() or out.dtype == torch.bool:
        fill = torch.tensor(value, dtype=torch.float64, device="cpu").to(out.dtype)
    else:
        limits = torch.iinfo(out.dtype)
        whole = 0 if math.isnan(value) else math.floor(min(max(value, -(2.0**64)), 2.0**64) + 0.5)
        fill = torch.tensor(min(max(whole, limits.min), limits.max), dtype=out.dtype, device="cpu")
    if not out.is_complex():  # `masked_fill_` lacks some dtypes
        out, fill = _bits(out), _bits(fill)
    out.movedim(table.axis, -1).masked_fill_(mask, fill.item())


@kernel
def _pass(
    first: tl.int64, out: tl.tensor, source: tl.tensor, step: Pass, TILE: tl.constexpr, COPY: tl.constexpr
) -> None:
    step = Pass(*plain(step))
    element = (first + tl.program_id(0).to(tl.int64)) * TILE[0] + tl.arange(0, TILE[0])
    live = element < step.elements
    line = element // step.inner
    outer = line // step.m
    row = line - outer * step.m
    source += outer * step.n * step.inner + (element - line * step.inner)
    start = tl.load(step.starts + row, live, 0)
    count = (tl.load(step.starts + (row + 1), live, 0) - start).to(tl.int32)
    if COPY:
        result = tl.load(source + tl.load(step.columns + start, count > 0, 0) * step.inner, count > 0, 0)
    else:
        total = tl.full((TILE[0],), 0, step.weight.dtype.element_ty)
        for tap in range(tl.max(count)):
            used = tap < count
            value = tl.load(source + tl.load(step.columns + (start + tap), used, 0) * step.inner, used, 0)
            total = tl.fma(tl.load(step.weight + (start + tap), used, 0.0), value.to(total.dtype), total)
        if out.dtype.element_ty == tl.uint8:
            total = tl.minimum(tl.maximum(tl.floor(total + 0.5), 0.0), 255.0)
        result = rounded(total, out.dtype.element_ty)
    tl.store(out + element, result, live)
