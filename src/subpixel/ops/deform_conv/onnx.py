"""Export as DeformConv."""

from typing import Any

from onnxscript import opset18 as op
from onnxscript import opset19

from subpixel.core import onnx_nodes as v
from subpixel.core.onnx_nodes import Value
from subpixel.ops.deform_conv.record import DeformConv


def forward(
    input: Value, offset: Value, mask: Value | None, weight: Value, bias: Value | None, options: DeformConv
) -> Value:
    v.require_opset(19, "deform_conv2d as DeformConv")
    channels, offsets, per_group, rows, columns = v.fixed(
        "channel count or kernel size of deform_conv2d", (input.shape[1], offset.shape[1], *weight.shape[1:])
    )
    top, bottom, left, right = v.fixed("padding", options.padding)
    strides, dilations = v.fixed("stride", options.stride), v.fixed("dilation", options.dilation)
    groups = offsets // (2 * rows * columns)
    if options.convention == "mxnet":
        dtype = v.common_type(input, offset, mask, weight, bias, wide=True)
        taps = [
            (i * dilations[0] - top, j * dilations[1] - left) for i in range(rows) for j in range(columns)
        ]
        offset, mask = _with_mxnet_border(input, offset, mask, taps * groups, strides, dtype)
    else:
        dtype = v.common_type(input, offset, mask, weight, bias)
        offset, mask = v.cast(offset, dtype), v.cast(mask, dtype)
    result = opset19.DeformConv(
        v.cast(input, dtype),
        v.cast(weight, dtype),
        offset,
        v.cast(bias, dtype),
        mask,
        dilations=dilations,
        group=channels // per_group,
        kernel_shape=[rows, columns],
        offset_group=groups,
        pads=[top, left, bottom, right],
        strides=strides,
    )
    return v.restore(result, dtype, input)


def _with_mxnet_border(
    input: Value,
    offset: Value,
    mask: Value | None,
    taps: list[tuple[int, int]],
    strides: list[int],
    dtype: Any,
) -> tuple[Value, Value]:
    """An offset and a mask that give MXNet's rule: 0 outside [0, n), and the edge pixel from n − 1 on."""
    batch, size = v.length(offset, 0), (v.length(offset, 2), v.length(offset, 3))
    moves = v.reshape(v.cast(offset, dtype), batch, len(taps), 2, *size)
    to_first = op.Neg(v.tap_positions(taps, strides, size, dtype))
    to_end = op.Add(to_first, v.reshape(op.Cast(op.Shape(input, start=2), to=dtype), 2, 1, 1))
    outside = op.Or(op.Less(moves, to_first), op.GreaterOrEqual(moves, to_end))
    inside = op.ReduceMin(op.Cast(op.Not(outside), to=dtype), v.constant([2]), keepdims=0)
    moves = op.Max(op.Min(moves, op.Sub(to_end, v.constant(1, dtype))), to_first)
    mask = inside if mask is None else op.Mul(inside, v.cast(mask, dtype))
    return v.reshape(moves, batch, 2 * len(taps), *size), mask
