"""Deformable attention and aggregation, through GridSample."""

import functools
from typing import Any

from onnxscript import opset18 as op

from subpixel.geometry.options import DeformAggregate, DeformAttention
from subpixel.geometry.window import aggregate_taps
from subpixel.onnx.lowerings import values as v
from subpixel.onnx.lowerings.values import Value


def _sample(images: Value, locations: Value, dtype: Any) -> Value:
    """Sample at (x, y), where 0 and 1 are the outer edges. Beyond −1 and 2, even one pixel gives 0."""
    one = v.constant(1, dtype)
    near = op.Clip(locations, v.constant(-1, dtype), v.constant(2, dtype))
    return op.GridSample(images, op.Sub(op.Add(near, near), one), align_corners=0, padding_mode="zeros")


def deform_attention(
    value: Value, locations: Value, weights: Value, shapes: Value, _: DeformAttention
) -> Value:
    if len(weights.shape) != 5:
        raise v.refusal("a derivative of deform_attention", "export the forward pass")
    dtype = v.common_type(value, locations, weights, wide=True)
    batch, queries, heads, levels, points = (v.length(weights, axis) for axis in range(5))
    (levels,), width = v.fixed("number of levels", [levels]), v.length(value, 3)
    maps = v.times(batch, heads)

    pixels = op.Transpose(v.cast(value, dtype), perm=[0, 2, 3, 1])
    locations = op.Transpose(v.cast(locations, dtype), perm=[3, 0, 2, 1, 4, 5])
    weights = op.Transpose(v.cast(weights, dtype), perm=[3, 0, 2, 1, 4])
    start, sums = v.constant([0]), []
    for level in map(v.constant, range(levels)):
        size = op.Gather(v.cast(shapes, v.INT64), level)
        end = op.Add(start, op.ReduceProd(size, keepdims=1))
        flat = op.Slice(pixels, start, end, v.constant([3]))
        images = op.Reshape(flat, op.Concat(v.vector([maps, width]), size, axis=0), allowzero=1)
        samples = _sample(images, v.reshape(op.Gather(locations, level), maps, queries, points, 2), dtype)
        weighted = op.Mul(samples, v.reshape(op.Gather(weights, level), maps, 1, queries, points))
        sums.append(op.ReduceSum(weighted, v.constant([3]), keepdims=0))
        start = end
    result = v.reshape(functools.reduce(op.Add, sums), batch, v.times(heads, width), queries)
    return v.restore(op.Transpose(result, perm=[0, 2, 1]), dtype, value)


def deform_aggregate(input: Value, offset: Value, mask: Value, options: DeformAggregate) -> Value:
    if len(mask.shape) != 4:
        raise v.refusal("a derivative of deform_aggregate", "export the forward pass")
    v.fixed("window of deform_aggregate", [size for option in options[:4] for size in option])
    dtype, taps = v.common_type(input, offset, mask, wide=True), aggregate_taps(options)
    channels, weights = v.fixed("channel count of deform_aggregate", (input.shape[1], mask.shape[1]))
    count, groups = len(taps), weights // len(taps)
    batch, rows, columns = (v.length(mask, axis) for axis in (0, 2, 3))
    maps, outputs = v.times(batch, groups), v.times(rows, columns)
    height, width = v.length(input, 2), v.length(input, 3)

    centres = v.tap_positions([(y + 0.5, x + 0.5) for y, x in taps], options.stride, (rows, columns), dtype)
    moves = v.reshape(v.cast(offset, dtype), maps, count, 2, rows, columns)
    positions = op.Add(
        op.Gather(centres, v.constant([1, 0]), axis=1), op.Mul(moves, v.constant(options.offset_scale, dtype))
    )
    positions = op.Transpose(v.reshape(positions, maps, count, 2, outputs), perm=[0, 1, 3, 2])
    images = v.reshape(v.cast(input, dtype), maps, channels // groups, height, width)
    samples = _sample(images, op.Div(positions, op.Cast(v.vector([width, height]), to=dtype)), dtype)
    weighted = op.Mul(samples, v.reshape(v.cast(mask, dtype), maps, 1, count, outputs))
    result = op.ReduceSum(weighted, v.constant([2]), keepdims=0)
    return v.restore(v.reshape(result, batch, channels, rows, columns), dtype, input)
