"""Export as RoiAlign. That takes only images, so a volume is pooled plane by plane, and then along z."""

import math

import numpy as np

from subpixel.core.graph import Graph, Size, Value, common_dtype, fixed, refusal
from subpixel.ops.roi_align.record import RoIAlign


def forward(
    g: Graph, input: Value, boxes: Value, jet: Value | None, selector: Value | None, options: RoIAlign
) -> Value:
    """Add the nodes of the forward pass. ``selector`` is the input itself, except in a derivative."""
    rank = len(options.output_size)
    name = "roi_align" if rank == 2 else "roi_align3d"
    if jet is not None:
        raise refusal(f"a derivative of {name}", "export the forward pass")
    *bins, ratio = fixed("output_size or sampling_ratio", (*options.output_size, options.sampling_ratio))
    if ratio == 0 and (rank == 3 or options.mode == "max"):
        what = "adaptive sampling" if rank == 3 else "mode='max' and adaptive sampling"
        raise refusal(f"{name} with {what}", "give a sampling_ratio above 0")

    dtype = common_dtype(input, boxes, wide=_widens(g, options))
    boxes, box_count, channels = boxes.to(dtype), boxes.length(0), input.length(1)
    index = g.Gather(boxes, 0, axis=1)
    images, corners = g.Max(index, 0).to("int64"), g.Gather(boxes, [1, 2, rank + 1, rank + 2], axis=1)
    if rank == 2:
        result = _pool_images(g, input.to(dtype), corners, images, options)
    else:
        result = _pool_volumes(g, input.to(dtype), boxes, corners, images, options)
    if (fine := _node_bins(options)) > 1:
        samples = result.reshape(box_count, channels, *bins[:-1], fine, bins[-1], fine)
        result = g.ReduceMax(samples, axes=[rank + 1, rank + 3], keepdims=0)
    if options.position_sensitive:  # of all bins of all channels, each bin keeps its own
        count = math.prod(bins)
        pairs = result.reshape(box_count, channels // count, count * count)
        result = g.Gather(pairs, np.arange(count).reshape(bins) * (count + 1), axis=2)
    return g.Where(g.Unsqueeze(index < 0, axes=range(1, rank + 2)), 0, result).to(input.dtype)


def _node_bins(options: RoIAlign) -> int:
    """Count the node's bins along one of ours. ONNX's "max" differs, so ours makes each sample a bin."""
    return options.sampling_ratio if options.mode == "max" else 1


def _widens(g: Graph, options: RoIAlign) -> bool:
    """Say whether the node would widen a box of under a pixel to one, where the call does not."""
    return options.aligned and g.opset < 16


def _pool_images(g: Graph, maps: Value, corners: Value, images: Value, options: RoIAlign) -> Value:
    """Pool over the last two axes of ``output_size``. Boxes that the node widens are pooled again."""
    fine = _node_bins(options)
    bins, ratio = [n * fine for n in options.output_size[-2:]], options.sampling_ratio // fine
    if not _widens(g, options):
        return _node(g, maps, corners, images, bins, options._replace(sampling_ratio=ratio))
    corners = corners * float(options.spatial_scale) - 0.5
    options = options._replace(spatial_scale=1.0, sampling_ratio=ratio)
    start, end = (g.Gather(corners, columns, axis=1) for columns in ([0, 1], [2, 3]))
    thin = g.Reshape(g.NonZero(g.ReduceMin(end - start, axes=[1], keepdims=0) < 1), [-1])
    start, extent, owners = (g.Gather(x, thin) for x in (start, end - start, images))
    again = _pool_thin(g, maps, start, extent, owners, bins, options)
    return g.ScatterND(_node(g, maps, corners, images, bins, options), g.Unsqueeze(thin, axes=[1]), again)


def _pool_thin(
    g: Graph, maps: Value, start: Value, extent: Value, images: Value, bins: list[int], options: RoIAlign
) -> Value:
    """Give each sample a box of its own, one pixel wide around it. With adaptive sampling, each bin."""
    ratio, is_adaptive = max(options.sampling_ratio, 1), options.sampling_ratio == 0
    cells = np.indices([n * ratio for n in bins])[::-1].reshape(2, -1).T  # the (x, y) of each, row by row
    start, size = (g.Unsqueeze(x, axes=[1]) for x in (start, extent / bins[::-1]))
    origin = start + size * (cells // ratio)
    if is_adaptive:  # the node counts samples by a box's length, which must not round past a whole number
        length = g.Max(size, 1)
        low, samples = origin + (size - length) * 0.5, g.Ceil(length)
        high, slack = low + length, (g.Abs(low) + length) * np.finfo(maps.dtype).eps
        high = g.Where(
            high - low > samples, high - slack, g.Where(high - low > samples - 1, high, high + slack)
        )
    else:
        low = high = origin + size * (cells % ratio + 0.5) / ratio - 0.5
    boxes = g.Reshape(g.Concat(low, high, axis=2), [-1, 4])
    images = g.Reshape(g.Tile(g.Unsqueeze(images, axes=[1]), [1, len(cells)]), [-1])
    result = _node(g, maps, boxes, images, [1, 1], options._replace(sampling_ratio=0 if is_adaptive else 1))
    result = result.reshape(-1, bins[0], ratio, bins[1], ratio, g.Gather(g.Shape(maps), 1))
    result = (g.ReduceMean if options.mode == "avg" else g.ReduceMax)(result, axes=[2, 4], keepdims=0)
    if is_adaptive:  # an empty or reversed box has no samples
        result = g.Where(g.Unsqueeze(g.ReduceMin(size, axes=[2]) > 0, axes=[3]), result, 0)
    return g.Transpose(result, perm=[0, 3, 1, 2])


def _node(g: Graph, maps: Value, corners: Value, images: Value, bins: list[int], options: RoIAlign) -> Value:
    scale, attributes = float(options.spatial_scale), {}
    if maps.dtype == "float64":  # an attribute has only float32
        corners, scale = corners * scale, 1.0
    if g.opset >= 16:
        attributes["coordinate_transformation_mode"] = (
            "half_pixel" if options.aligned else "output_half_pixel"
        )
    return g.RoiAlign(
        *(maps, corners, images),
        mode="max" if options.mode == "onnx_max" else "avg",
        output_height=bins[0],
        output_width=bins[1],
        sampling_ratio=options.sampling_ratio,
        spatial_scale=scale,
        **attributes,
    )


def _pool_volumes(
    g: Graph, input: Value, boxes: Value, corners: Value, images: Value, options: RoIAlign
) -> Value:
    """Pool one box on each of the two planes of each sample along z, and combine those."""
    (batch, channels, depth, *size), box_count = input.lengths(), boxes.length(0)
    (bins, rows, columns), ratio, fine = options.output_size, options.sampling_ratio, _node_bins(options)
    maps = g.Transpose(input, perm=[0, 2, 1, 3, 4]).reshape(batch * depth, channels, *size)
    planes, weights, outside = _planes(g, boxes, depth, options)
    planes += (images * depth).reshape(box_count, 1, 1, 1)
    each = 2 * bins * ratio
    corners = g.Tile(corners, [1, each]).reshape(box_count * each, 4)
    result = _pool_images(g, maps, corners, g.Reshape(planes, [-1]), options)
    result = result.reshape(box_count, bins, ratio, 2, channels, rows * fine, columns * fine)
    result = g.Where(g.Unsqueeze(outside, axes=[4, 5, 6]), 0, result * g.Unsqueeze(weights, axes=[4, 5, 6]))
    result = (g.ReduceMax if options.mode == "onnx_max" else g.ReduceSum)(result, axes=[3], keepdims=0)
    result = (g.ReduceMean if options.mode == "avg" else g.ReduceMax)(result, axes=[2], keepdims=0)
    return g.Transpose(result, perm=[0, 2, 1, 3, 4])


def _planes(g: Graph, boxes: Value, depth: Size, options: RoIAlign) -> tuple[Value, Value, Value]:
    """Find the two planes of each (box, bin, sample), their weights, and whether the sample is outside."""
    bins, ratio = options.output_size[0], options.sampling_ratio
    start, end = (
        g.Gather(boxes, [[[k]]], axis=1) * options.spatial_scale - options.aligned / 2 for k in (3, 6)
    )
    extent = (end - start if options.aligned else g.Max(end - start, 1)) / bins
    z = start + extent * np.arange(bins)[:, None, None] + extent * (np.arange(ratio)[:, None] + 0.5) / ratio
    size = g.vector([depth]).to(boxes.dtype)
    outside, last = (z < -1) | (z > size), size - 1
    z = g.Where(z < 0, 0, g.Where(z > last, last, z))
    front = g.Where(g.IsNaN(z), 0, g.Floor(z))
    beyond = z - front
    return g.Min(front + np.arange(2), last).to("int64"), g.Concat(1 - beyond, beyond, axis=3), outside
