"""Export through GridSample."""

import functools

from onnxscript import opset18 as op

from subpixel.core import onnx_nodes as v
from subpixel.core.onnx_nodes import Value
from subpixel.ops.deform_attention.record import DeformAttention


def forward(value: Value, locations: Value, weights: Value, shapes: Value, _: DeformAttention) -> Value:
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
        samples = v.grid_sample(
            images, v.reshape(op.Gather(locations, level), maps, queries, points, 2), dtype
        )
        weighted = op.Mul(samples, v.reshape(op.Gather(weights, level), maps, 1, queries, points))
        sums.append(op.ReduceSum(weighted, v.constant([3]), keepdims=0))
        start = end
    result = v.reshape(functools.reduce(op.Add, sums), batch, v.times(heads, width), queries)
    return v.restore(op.Transpose(result, perm=[0, 2, 1]), dtype, value)
