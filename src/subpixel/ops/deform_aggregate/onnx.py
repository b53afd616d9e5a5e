"""Export through GridSample."""

from subpixel.core.graph import Graph, Value, common_dtype, fixed
from subpixel.ops.deform_aggregate.record import DeformAggregate, tap_places

TRACE_THE_REFERENCE = True  # a trace fixes no channel count, and its opset may lack GridSample


def forward(g: Graph, input: Value, offset: Value, mask: Value, options: DeformAggregate) -> Value:
    fixed("window of deform_aggregate", [size for option in options[:4] for size in option])
    dtype, taps = common_dtype(input, offset, mask, wide=True), tap_places(options)
    channels, weights = fixed("channel count of deform_aggregate", (input.shape[1], mask.shape[1]))
    count, groups = len(taps), weights // len(taps)
    batch, (rows, columns), (height, width) = mask.length(0), mask.lengths(2), input.lengths(2)
    maps, outputs = batch * groups, rows * columns

    centres = g.tap_positions([(y + 0.5, x + 0.5) for y, x in taps], options.stride, (rows, columns), dtype)
    moves = offset.to(dtype).reshape(maps, count, 2, rows, columns)
    positions = g.Gather(centres, [1, 0], axis=1) + moves * options.offset_scale
    positions = g.Transpose(positions.reshape(maps, count, 2, outputs), perm=[0, 1, 3, 2])
    images = input.to(dtype).reshape(maps, channels // groups, height, width)
    samples = g.interpolate_at(images, positions / g.vector([width, height]).to(dtype))
    result = g.ReduceSum(samples * mask.to(dtype).reshape(maps, 1, count, outputs), axes=[2], keepdims=0)
    return result.reshape(batch, channels, rows, columns).to(input.dtype)
