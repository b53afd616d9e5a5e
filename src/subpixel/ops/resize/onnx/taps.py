"""Resizing as Gather nodes, for what the standard Resize would compute differently."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from onnxscript import opset18 as op

from subpixel.core import onnx_nodes as v
from subpixel.core.onnx_nodes import Size, Value
from subpixel.ops.resize.axes import stored
from subpixel.ops.resize.nearest import TORCH_SMALL
from subpixel.ops.resize.options import PILLOW, TORCH, Resize
from subpixel.ops.resize.tables import AxisTaps

_CENTRED, _FROM_EDGE = ("half_pixel", "round_prefer_ceil"), ("asymmetric", "floor")


def has_own_picks(options: Resize) -> bool:
    """Whether a library's rounding errors decide which pixels are nearest."""
    rule = options.coordinate_transformation_mode, options.nearest_mode
    if options.mode != "nearest" or options.like in ("onnx", "jax"):
        return False
    return rule == _CENTRED or (rule == _FROM_EDGE and options.like not in PILLOW)


def from_tables(input: Value, tables: Sequence[AxisTaps], options: Resize) -> Value:
    """Apply the tables of fixed lengths, as constants."""
    dtype = input.dtype if options.mode == "nearest" else v.common_type(input, wide=True)
    x, rank = op.Identity(v.cast(input, dtype)), len(input.shape)
    for table in tables:
        counts = np.diff(table.starts)[:, None]
        slots = np.arange(max(counts.max(), 1))
        # A short row repeats its last tap with no weight, and so reads no other pixel.
        taps = np.maximum(table.starts[:-1, None] + np.minimum(slots, counts - 1), 0)
        index, weight = np.append(table.index, 0)[taps], np.append(table.weight, 0)[taps] * (slots < counts)
        if options.mode == "nearest":
            x = op.Gather(x, v.constant(index[:, 0]), axis=table.axis)
        else:
            x = _weighted_sum(x, v.constant(index), v.constant(weight, dtype), table.axis, rank)
    for table in tables:
        if table.outside is not None:
            fill = op.Cast(v.constant(_fill(options.extrapolation_value, dtype), v.DOUBLE), to=dtype)
            outside = table.outside.reshape(-1, *[1] * (rank - 1 - table.axis))
            x = op.Where(v.constant(outside, v.BOOL), fill, x)
    return v.restore(x, dtype, input)


def _fill(value: float, dtype: Any) -> float:
    if not dtype.is_integer():
        return value
    return float(np.clip(np.floor(np.nan_to_num(value) + 0.5), dtype.min, dtype.max))


def _weighted_sum(x: Value, index: Value, weight: Value, axis: int, rank: int) -> Value:
    """Along ``axis``, each output sums the pixels in its row of ``index``."""
    if axis < rank - 1:
        weight = op.Unsqueeze(weight, v.constant(range(2, rank - axis + 1)))
    return op.ReduceSum(op.Mul(op.Gather(x, index, axis=axis), weight), v.constant([axis + 1]), keepdims=0)


def area(input: Value, lengths: Sequence[Size], options: Resize) -> Value:
    """Adaptive average pooling at any size."""
    dtype, one = v.common_type(input, wide=True), v.constant(1)
    x = v.cast(input, dtype)
    for axis, size in zip(options.axes, lengths, strict=True):
        n, m = v.scalar(v.length(input, axis)), v.scalar(size)
        edges = op.Mul(op.Unsqueeze(v.arange(m), v.constant([1])), n)
        first, last = op.Div(edges, m), op.Div(op.Sub(op.Add(edges, n), one), m)
        index = op.Add(first, v.arange(op.Add(op.Div(n, m), v.constant(2))))
        count = op.Cast(op.Add(op.Sub(last, first), one), to=dtype)
        weight = op.Div(op.Cast(op.LessOrEqual(index, last), to=dtype), count)
        x = _weighted_sum(x, op.Min(index, last), weight, axis, len(input.shape))
    return v.restore(x, dtype, input)


def nearest(input: Value, lengths: Sequence[Size], options: Resize) -> Value:
    """A library's nearest picks at any size: ``ops.resize.nearest``, computed by the graph."""
    shape = [v.length(input, axis) for axis in range(len(input.shape))]
    resized = [lengths[options.axes.index(a)] if a in options.axes else n for a, n in enumerate(shape)]
    x = input
    for i, axis in enumerate(options.axes):
        n, m = v.scalar(shape[axis], v.DOUBLE), v.scalar(lengths[i], v.DOUBLE)
        scale = _double(stored(options.scales[i], options.like)) if options.scales else op.Div(m, n)
        step = op.Reciprocal(scale) if options.scales else op.Div(n, m)
        outputs = v.arange(lengths[i], v.DOUBLE)
        centred = options.nearest_mode == "round_prefer_ceil"
        if options.like in TORCH:
            positions = _torch_positions(
                outputs, step, n, m, resized, centred, options.like == "torch_float64"
            )
        elif options.like == "tensorflow":
            positions = _narrow(op.Mul(op.Add(outputs, _double(0.5 * centred)), _narrow(step)))
        elif options.like == "pillow_uint16":
            positions = op.Mul(op.Add(outputs, _double(0.5)), step)
        elif centred:
            steps = op.Where(op.Equal(outputs, _double(0)), op.Div(step, _double(2)), step)
            positions = op.CumSum(steps, v.constant(0))
        else:  # not Div(1, scale), which ONNX Runtime would merge with the product
            positions = op.Mul(outputs, op.Reciprocal(scale))
        x = op.Gather(x, op.Cast(op.Min(positions, op.Sub(n, _double(1))), to=v.INT64), axis=axis)
    return x


def _torch_positions(
    outputs: Value, step: Value, n: Value, m: Value, shape: Sequence[Size], centred: bool, wide: bool
) -> Value:
    half = _double(0.5)
    centres = op.Add(outputs, half) if centred else outputs
    small = large = op.Mul(centres, _narrow(step))
    if wide:
        large = op.Mul(centres, step)
    elif centred:
        large = op.Add(_narrow(op.Sub(large, half)), half)
    if len(shape) != 4:
        return _narrow(large)
    if not centred:
        is_shortcut = op.Or(op.Equal(m, n), op.Equal(m, op.Add(n, n)))
        small = op.Where(is_shortcut, op.Mul(outputs, op.Div(n, m)), small)
    is_small = op.LessOrEqual(op.Add(v.scalar(shape[2]), v.scalar(shape[3])), v.constant(TORCH_SMALL))
    return _narrow(op.Where(is_small, small, large))


def _double(number: float) -> Value:
    return v.constant(number, v.DOUBLE)


def _narrow(x: Value) -> Value:
    """Round float64 to the nearest float32, by Veltkamp's split: an optimiser may fuse two casts."""
    scaled = op.Mul(x, _double(2**29 + 1))
    return op.Sub(scaled, op.Sub(scaled, x))
