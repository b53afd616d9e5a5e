"""Export through GridSample."""

from onnxscript import opset18 as op

from subpixel.core import onnx_nodes as v
from subpixel.core.onnx_nodes import Value
from subpixel.ops.deform_aggregate.record import DeformAggregate, tap_places


def forward(input: Value, offset: Value, mask: Value, options: DeformAggregate) -> Value:
    v.fixed("window of deform_aggregate", [size for option in options[:4] for size in option])
    dtype, taps = v.common_type(input, offset, mask, wide=True), tap_places(options)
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
    samples = v.grid_sample(images, op.Div(positions, op.Cast(v.vector([width, height]), to=dtype)), dtype)
    weighted = op.Mul(samples, v.reshape(v.cast(mask, dtype), maps, 1, count, outputs))
    result = op.ReduceSum(weighted, v.constant([2]), keepdims=0)
    return v.restore(v.reshape(result, batch, channels, rows, columns), dtype, input)
