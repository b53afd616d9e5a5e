"""Export as RoiAlign. That takes only images, so a volume is pooled plane by plane, and then along z."""

import math

import numpy as np
from onnxscript import opset18 as op

from subpixel.core import onnx_nodes as v
from subpixel.core.onnx_nodes import Value
from subpixel.ops.roi_align.record import RoIAlign


def forward(
    input: Value, boxes: Value, jet: Value | None, selector: Value | None, options: RoIAlign
) -> Value:
    """``selector`` is the input itself, except in a derivative."""
    rank = len(options.output_size)
    name = "roi_align" if rank == 2 else "roi_align3d"
    if jet is not None:
        raise v.refusal(f"a derivative of {name}", "export the forward pass")
    *bins, ratio = v.fixed("output_size or sampling_ratio", (*options.output_size, options.sampling_ratio))
    if ratio == 0 and (rank == 3 or options.mode == "max"):
        what = (
            f"{name} with adaptive sampling"
            if rank == 3
            else "roi_align with mode='max' and adaptive sampling"
        )
        raise v.refusal(what, "give a sampling_ratio above 0")
    # ONNX's "max" is another function. Ours is a bin for every sample, and then a pooling.
    fine = ratio if options.mode == "max" else 1

    dtype = v.common_type(input, boxes)
    lengths = [v.length(input, axis) for axis in range(rank + 2)]
    box_count, boxes = v.length(boxes, 0), v.cast(boxes, dtype)
    index, zero = op.Gather(boxes, v.constant(0), axis=1), v.constant(0, dtype)
    images = op.Cast(op.Max(index, zero), to=v.INT64)
    corners, scale = op.Gather(boxes, v.constant([1, 2, rank + 1, rank + 2]), axis=1), options.spatial_scale
    if dtype == v.DOUBLE:  # an attribute has only float32
        corners, scale = op.Mul(corners, v.constant(scale, dtype)), 1.0

    def pooled(maps: Value, corners: Value, images: Value) -> Value:
        return op.RoiAlign(
            maps,
            corners,
            images,
            coordinate_transformation_mode="half_pixel" if options.aligned else "output_half_pixel",
            mode="max" if options.mode == "onnx_max" else "avg",
            output_height=bins[-2] * fine,
            output_width=bins[-1] * fine,
            sampling_ratio=ratio // fine,
            spatial_scale=float(scale),
        )

    if rank == 2:
        result = pooled(v.cast(input, dtype), corners, images)
    else:  # one box on each of the two planes of each sample along z
        batch, channels, depth, *size = lengths
        maps = op.Transpose(v.cast(input, dtype), perm=[0, 2, 1, 3, 4])
        planes, weights, outside = _planes(boxes, depth, options, dtype)
        planes = op.Add(planes, v.reshape(op.Mul(images, v.scalar(depth)), box_count, 1, 1, 1))
        each = 2 * bins[0] * ratio
        corners = v.reshape(op.Tile(corners, v.constant([1, each])), v.times(box_count, each), 4)
        result = pooled(
            v.reshape(maps, v.times(batch, depth), channels, *size),
            corners,
            op.Reshape(planes, v.constant([-1])),
        )
        result = v.reshape(result, box_count, bins[0], ratio, 2, channels, bins[1] * fine, bins[2] * fine)
        trailing = v.constant([4, 5, 6])
        result = op.Where(
            op.Unsqueeze(outside, trailing), zero, op.Mul(result, op.Unsqueeze(weights, trailing))
        )
        result = (op.ReduceMax if options.mode == "onnx_max" else op.ReduceSum)(
            result, v.constant([3]), keepdims=0
        )
        result = (op.ReduceMean if options.mode == "avg" else op.ReduceMax)(
            result, v.constant([2]), keepdims=0
        )
        result = op.Transpose(result, perm=[0, 2, 1, 3, 4])
    if fine > 1:
        samples = v.reshape(result, box_count, lengths[1], *bins[:-1], fine, bins[-1], fine)
        result = op.ReduceMax(samples, v.constant([rank + 1, rank + 3]), keepdims=0)
    if options.position_sensitive:  # of all bins of all channels, each bin keeps its own
        count, (channels,) = math.prod(bins), v.fixed(f"channel count of {name}", [input.shape[1]])
        pairs = op.Reshape(result, v.constant([0, channels // count, count * count]))
        result = op.Gather(pairs, v.reshape(op.Mul(v.arange(count), v.constant(count + 1)), *bins), axis=2)
    is_padding = op.Unsqueeze(op.Less(index, zero), v.constant(range(1, rank + 2)))
    return v.restore(op.Where(is_padding, zero, result), dtype, input)


def _planes(boxes: Value, depth: v.Size, options: RoIAlign, dtype: object) -> tuple[Value, Value, Value]:
    """The two planes of each (box, bin, sample), their weights, and whether the sample is outside."""
    bins, ratio = options.output_size[0], options.sampling_ratio

    def number(value: object) -> Value:
        return v.constant(value, dtype)

    start, end = (
        op.Sub(
            op.Mul(op.Gather(boxes, v.constant([[[k]]]), axis=1), number(options.spatial_scale)),
            number(options.aligned / 2),
        )
        for k in (3, 6)
    )
    length = op.Sub(end, start)
    extent = op.Div(length if options.aligned else op.Max(length, number(1)), number(bins))
    origin = op.Add(start, op.Mul(number(np.arange(bins)[:, None, None]), extent))
    z = op.Add(origin, op.Div(op.Mul(number(np.arange(ratio)[:, None] + 0.5), extent), number(ratio)))
    size = v.scalar(depth, dtype) if isinstance(depth, int) else op.Cast(depth, to=dtype)
    outside, last = op.Or(op.Less(z, number(-1)), op.Greater(z, size)), op.Sub(size, number(1))
    z = op.Where(op.Less(z, number(0)), number(0), op.Where(op.Greater(z, last), last, z))
    front = op.Where(op.IsNaN(z), number(0), op.Floor(z))
    beyond = op.Sub(z, front)
    planes = op.Cast(op.Min(op.Add(front, number([0, 1])), last), to=v.INT64)
    return planes, op.Concat(op.Sub(number(1), beyond), beyond, axis=3), outside
