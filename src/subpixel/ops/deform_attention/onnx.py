"""Export through GridSample."""

from subpixel.core.graph import Graph, Value, common_dtype, fixed
from subpixel.ops.deform_attention.record import DeformAttention

TRACE_THE_REFERENCE = True  # a trace fixes no number of levels, and its opset may lack GridSample


def forward(
    g: Graph, value: Value, locations: Value, weights: Value, shapes: Value, _: DeformAttention
) -> Value:
    dtype = common_dtype(value, locations, weights, wide=True)
    batch, queries, heads, levels, points = weights.lengths()
    (levels,), width, maps = fixed("number of levels", [levels]), value.length(3), batch * heads

    pixels = g.Transpose(value.to(dtype), perm=[0, 2, 3, 1])
    locations = g.Transpose(locations.to(dtype), perm=[3, 0, 2, 1, 4, 5])
    weights = g.Transpose(weights.to(dtype), perm=[3, 0, 2, 1, 4])
    start, sums = g.tensor([0]), []
    for level in range(levels):
        size = g.Gather(shapes.to("int64"), level)
        end = start + g.ReduceProd(size, keepdims=1)
        images = g.Slice(pixels, start, end, [3]).reshape(maps, width, size)
        near = g.Clip(g.Gather(locations, level), -1, 2)  # from there on, even a single pixel gives 0
        grid = (near + near - 1).reshape(maps, queries, points, 2)
        samples = g.GridSample(images, grid, align_corners=0, padding_mode="zeros")
        weighted = samples * g.Gather(weights, level).reshape(maps, 1, queries, points)
        sums.append(g.ReduceSum(weighted, axes=[3], keepdims=0))
        start = end
    result = sum(sums[1:], sums[0]).reshape(batch, heads * width, queries)
    return g.Transpose(result, perm=[0, 2, 1]).to(value.dtype)
