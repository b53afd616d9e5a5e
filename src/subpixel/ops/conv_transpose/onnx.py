"""Export as ConvTranspose."""

from onnxscript import opset18 as op

from subpixel.core import onnx_nodes as v
from subpixel.core.onnx_nodes import Value
from subpixel.ops.conv_transpose.record import ConvTranspose


def forward(input: Value, weight: Value, bias: Value | None, options: ConvTranspose) -> Value:
    dtype = v.common_type(input, weight, bias)
    strides = v.fixed("stride", options.stride)
    attributes = {
        "dilations": v.fixed("dilation", options.dilation),
        "group": v.fixed("groups", [options.groups])[0],
        "strides": strides,
    }
    x, weight, bias = (v.cast(array, dtype) for array in (input, weight, bias))
    top, bottom, left, right = options.padding
    if (
        all(isinstance(side, int) for side in options.padding)
        and min(top, left) >= 0
        and -bottom < strides[0]
        and -right < strides[1]
    ):
        pads, extra = [top, left, max(bottom, 0), max(right, 0)], [max(-bottom, 0), max(-right, 0)]
        result = op.ConvTranspose(x, weight, bias, pads=pads, output_padding=extra, **attributes)
    else:  # attributes can be neither dynamic nor negative, but the input of Pad can
        sides = op.Neg(v.vector([0, 0, top, left, 0, 0, bottom, right]))
        result = op.Pad(op.ConvTranspose(x, weight, **attributes), sides)
        if bias is not None:
            result = op.Add(result, op.Unsqueeze(bias, v.constant([1, 2])))
    return v.restore(result, dtype, input)
