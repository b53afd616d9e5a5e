"""Deformable convolution: sample every tap, then one matrix product a weight group."""

from array_api_compat import array_namespace

from subpixel.ops.deform_conv.record import BORDERS, DeformConv
from subpixel.reference.arrays import Array, as_float, count, move_axis, widen
from subpixel.reference.sampling import group_maps, sample


def forward(
    input: Array, offset: Array, mask: Array | None, weight: Array, bias: Array | None, options: DeformConv
) -> Array:
    xp, dtype = array_namespace(input), input.dtype
    input, offset, mask, weight, bias = widen(input, offset, mask, weight, bias)
    batch, _, height, width = offset.shape
    outputs, inputs, kh, kw = weight.shape
    groups, offset_groups = input.shape[1] // inputs, offset.shape[1] // (2 * kh * kw)
    (sy, sx), (top, _, left, _), (dy, dx) = options.stride, options.padding, options.dilation

    offset = xp.reshape(offset, (batch, offset_groups, kh, kw, 2, height, width))
    rows = count(height, input, 1) * sy - top + count(kh, input, 3) * dy
    columns = count(width, input) * sx - left + count(kw, input, 2) * dx
    y, x = as_float(rows, input) + offset[..., 0, :, :], as_float(columns, input) + offset[..., 1, :, :]
    samples = sample(group_maps(input, offset_groups, 4), y, x, BORDERS[options.convention])
    if mask is not None:
        samples = samples * xp.reshape(mask, (*y.shape, 1))

    samples = xp.reshape(move_axis(samples, -1, 2), (batch, groups, inputs * kh * kw, height * width))
    result = xp.reshape(weight, (groups, outputs // groups, inputs * kh * kw)) @ samples
    result = xp.reshape(result, (batch, outputs, height, width))
    return xp.astype(result if bias is None else result + bias[:, None, None], dtype, copy=False)
