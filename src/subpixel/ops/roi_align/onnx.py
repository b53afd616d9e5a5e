"""Export as RoiAlign."""

from onnxscript import opset18 as op

from subpixel.core import onnx_nodes as v
from subpixel.core.onnx_nodes import Value
from subpixel.ops.roi_align.record import RoIAlign


def forward(
    input: Value, boxes: Value, jet: Value | None, selector: Value | None, options: RoIAlign
) -> Value:
    """``selector`` is the input itself, except in a derivative."""
    if jet is not None:
        raise v.refusal("a derivative of roi_align", "export the forward pass")
    rows, columns, ratio = v.fixed(
        "output_size or sampling_ratio", (*options.output_size, options.sampling_ratio)
    )
    # ONNX's "max" is another function. Ours is a bin for every sample, and then a pooling.
    fine = ratio if options.mode == "max" else 1
    if fine == 0:
        raise v.refusal("roi_align with mode='max' and adaptive sampling", "give a sampling_ratio above 0")

    dtype = v.common_type(input, boxes)
    box_count, boxes = v.length(boxes, 0), v.cast(boxes, dtype)
    images = op.Gather(boxes, v.constant(0), axis=1)
    corners, scale = op.Slice(boxes, v.constant([1]), v.constant([5]), v.constant([1])), options.spatial_scale
    if dtype == v.DOUBLE:  # an attribute has only float32
        corners, scale = op.Mul(corners, v.constant(scale, dtype)), 1.0
    zero = v.constant(0, dtype)
    result = op.RoiAlign(
        v.cast(input, dtype),
        corners,
        op.Cast(op.Max(images, zero), to=v.INT64),
        coordinate_transformation_mode="half_pixel" if options.aligned else "output_half_pixel",
        mode="max" if options.mode == "onnx_max" else "avg",
        output_height=rows * fine,
        output_width=columns * fine,
        sampling_ratio=ratio // fine,
        spatial_scale=float(scale),
    )
    if fine > 1:
        bins = v.reshape(result, box_count, v.length(input, 1), rows, fine, columns, fine)
        result = op.ReduceMax(bins, v.constant([3, 5]), keepdims=0)
    if options.position_sensitive:  # of all bins of all channels, each bin keeps its own
        count, (channels,) = rows * columns, v.fixed("channel count of roi_align", [input.shape[1]])
        pairs = op.Reshape(result, v.constant([0, channels // count, count * count]))
        result = op.Gather(
            pairs, v.reshape(op.Mul(v.arange(count), v.constant(count + 1)), rows, columns), axis=2
        )
    is_padding = op.Unsqueeze(op.Less(images, zero), v.constant([1, 2, 3]))
    return v.restore(op.Where(is_padding, zero, result), dtype, input)
