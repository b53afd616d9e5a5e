"""Transposed convolution: every pixel times every tap, then add up what overlaps."""

from array_api_compat import array_namespace

from subpixel.ops.conv_transpose.record import ConvTranspose, transposed_size
from subpixel.reference.arrays import Array, append_zero, count, take, widen


def forward(input: Array, weight: Array, bias: Array | None, options: ConvTranspose) -> Array:
    xp, dtype = array_namespace(input), input.dtype
    input, weight, bias = widen(input, weight, bias)
    batch, channels, height, width = input.shape
    (_, outputs, kh, kw), groups = weight.shape, options.groups

    weight = xp.reshape(weight, (groups, channels // groups, outputs * kh * kw))
    input = xp.reshape(input, (batch, groups, channels // groups, height * width))
    products = xp.reshape(
        xp.matrix_transpose(weight) @ input, (batch, groups * outputs, kh, kw, height, width)
    )
    products = xp.permute_dims(products, (0, 1, 2, 4, 3, 5))
    result = xp.reshape(products, (batch, groups * outputs, kh * height, kw * width))

    size = transposed_size((height, width), (kh, kw), options)
    for axis, (k, n) in enumerate([(kh, height), (kw, width)]):
        (stride, dilation), start = (options.stride[axis], options.dilation[axis]), options.padding[2 * axis]
        place, reaching = count(size[axis], input) + start, dilation * (k - 1) // stride + 1
        reaching = min(reaching, n) if isinstance(n, int) else reaching
        if reaching < k:  # fewer pixels reach an output than there are taps
            pixel = xp.where(place // stride < n, place // stride, n - 1) - count(reaching, input, 1)
            tap = (place - pixel * stride) // dilation
        else:
            tap = count(k, input, 1)
            pixel = (place - tap * dilation) // stride
        exists = (pixel * stride + tap * dilation == place) & (pixel >= 0) & (pixel < n) & (tap < k)
        index = xp.where(exists, tap * n + pixel, k * n)
        result = xp.sum(take(append_zero(result, 2 + axis), index, 2 + axis), axis=2 + axis)
    return xp.astype(result if bias is None else result + bias[:, None, None], dtype, copy=False)
