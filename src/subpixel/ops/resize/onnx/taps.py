"""Resizing as Gather nodes, for what the standard Resize would compute differently."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from onnxscript import opset18 as op

from subpixel.core import onnx_nodes as v
from subpixel.core.onnx_nodes import Size, Value
from subpixel.ops.resize.options import Resize
from subpixel.ops.resize.tables import LONG_SUM, AxisTaps, keeps_flat


def from_tables(input: Value, tables: Sequence[AxisTaps], options: Resize) -> Value:
    """Apply the tables of fixed lengths, as constants."""
    dtype = input.dtype if options.mode == "nearest" else v.common_type(input, wide=True)
    if any(table.width > LONG_SUM for table in tables):  # runtimes add one term after another
        dtype = v.DOUBLE
    x, rank, flat = (
        op.Identity(v.cast(input, dtype)),
        len(input.shape),
        keeps_flat(options, input.dtype.itemsize, tables),
    )
    for table in tables:
        counts = np.diff(table.starts)[:, None]
        slots = np.arange(max(table.width, 1))
        # A short row repeats its last tap with no weight, and so reads no other pixel.
        taps = np.maximum(table.starts[:-1, None] + np.minimum(slots, counts - 1), 0)
        index, weight = np.append(table.index, 0)[taps], np.append(table.weight, 0)[taps] * (slots < counts)
        if options.mode == "nearest":
            x = op.Gather(x, v.constant(index[:, 0]), axis=table.axis)
        else:
            x = _weighted_sum(x, v.constant(index), v.constant(weight, dtype), table.axis, rank, dtype, flat)
    for table in tables:
        if table.outside is not None:
            outside = table.outside.reshape(-1, *[1] * (rank - 1 - table.axis))
            x = op.Where(v.constant(outside, v.BOOL), fill(options.extrapolation_value, dtype), x)
    return v.restore(x, dtype, input)


def fill(value: float, dtype: Any) -> Value:
    """``value`` as a scalar of ``dtype``: rounded and clamped, if that holds integers."""
    if not dtype.is_integer():
        return op.Cast(v.constant(value, v.DOUBLE), to=dtype)
    return v.constant(
        0 if math.isnan(value) else math.floor(min(max(value + 0.5, dtype.min), dtype.max)), dtype
    )


def _weighted_sum(
    x: Value, index: Value, weight: Value, axis: int, rank: int, dtype: Any, flat: bool
) -> Value:
    """Along ``axis``, each output sums the pixels in its row of ``index``.

    With ``flat``, an output whose pixels are all equal gets their value.
    """
    if axis < rank - 1:
        weight = op.Unsqueeze(weight, v.constant(range(2, rank - axis + 1)))
    pixels, zero, along = op.Gather(x, index, axis=axis), v.constant(0, dtype), v.constant([axis + 1])
    terms = op.Where(op.Equal(weight, zero), zero, op.Mul(pixels, weight))  # a pixel may be infinite
    total = op.ReduceSum(terms, along, keepdims=0)
    if not flat:
        return total
    first = op.Gather(pixels, v.constant([0]), axis=axis + 1)
    spread = op.ReduceSum(op.Abs(op.Sub(pixels, first)), along, keepdims=0)
    return op.Where(op.Equal(spread, zero), op.Squeeze(first, along), total)


def area(input: Value, lengths: Sequence[Size], options: Resize) -> Value:
    """Adaptive average pooling at any size. Its sums may be long, so they are in float64."""
    dtype, one = v.DOUBLE, v.constant(1)
    x = v.cast(input, dtype)
    for axis, size in zip(options.axes, lengths, strict=True):
        n, m = v.scalar(v.length(input, axis)), v.scalar(size)
        edges = op.Mul(op.Unsqueeze(v.arange(m), v.constant([1])), n)
        first, last = op.Div(edges, m), op.Div(op.Sub(op.Add(edges, n), one), m)
        index = op.Add(first, v.arange(op.Add(op.Div(n, m), v.constant(2))))
        count = op.Cast(op.Add(op.Sub(last, first), one), to=dtype)
        weight = op.Div(op.Cast(op.LessOrEqual(index, last), to=dtype), count)
        x = _weighted_sum(x, op.Min(index, last), weight, axis, len(input.shape), dtype, input.dtype == dtype)
    return v.restore(x, dtype, input)
