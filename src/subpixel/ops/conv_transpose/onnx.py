"""Export as ConvTranspose."""

from subpixel.core.graph import Graph, Value, common_dtype, fixed
from subpixel.ops.conv_transpose.record import ConvTranspose


def forward(g: Graph, input: Value, weight: Value, bias: Value | None, options: ConvTranspose) -> Value:
    dtype, strides = common_dtype(input, weight, bias), fixed("stride", options.stride)
    (group,), dilations = fixed("groups", [options.groups]), fixed("dilation", options.dilation)
    attributes = {"dilations": dilations, "group": group, "strides": strides}
    x, weight, bias = input.to(dtype), weight.to(dtype), None if bias is None else bias.to(dtype)
    top, bottom, left, right = options.padding
    is_fixed = all(isinstance(side, int) for side in options.padding)
    if is_fixed and min(top, left) >= 0 and -bottom < strides[0] and -right < strides[1]:
        pads, extra = [top, left, max(bottom, 0), max(right, 0)], [max(-bottom, 0), max(-right, 0)]
        result = g.ConvTranspose(x, weight, bias, pads=pads, output_padding=extra, **attributes)
    else:  # attributes can be neither dynamic nor negative, but the input of Pad can
        sides = -g.vector([0, 0, top, left, 0, 0, bottom, right])
        result = g.Pad(g.ConvTranspose(x, weight, **attributes), sides)
        if bias is not None:
            result += g.Unsqueeze(bias, axes=[1, 2])
    return result.to(input.dtype)
