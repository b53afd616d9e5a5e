"""Sizes and tap positions of the operators that slide a window."""

from collections.abc import Sequence

from subpixel.geometry.options import ConvTranspose, DeformAggregate, DeformConv


def conv_size(
    size: Sequence[int], kernel: Sequence[int], options: DeformConv | DeformAggregate
) -> tuple[int, int]:
    """Height and width of a convolution's result."""
    (top, bottom, left, right), stride, dilation = options.padding, options.stride, options.dilation
    return (
        (size[0] + top + bottom - dilation[0] * (kernel[0] - 1) - 1) // stride[0] + 1,
        (size[1] + left + right - dilation[1] * (kernel[1] - 1) - 1) // stride[1] + 1,
    )


def transposed_size(size: Sequence[int], kernel: Sequence[int], options: ConvTranspose) -> tuple[int, int]:
    """Height and width of a transposed convolution's result."""
    (top, bottom, left, right), stride, dilation = options.padding, options.stride, options.dilation
    return (
        (size[0] - 1) * stride[0] + dilation[0] * (kernel[0] - 1) + 1 - top - bottom,
        (size[1] - 1) * stride[1] + dilation[1] * (kernel[1] - 1) + 1 - left - right,
    )


def aggregate_taps(options: DeformAggregate) -> list[tuple[float, float]]:
    """Where each tap of output pixel (0, 0) lies at zero offset, as (y, x), column by column."""
    (rows, columns), (dy, dx), scale = options.kernel_size, options.dilation, options.offset_scale
    cy, cx = dy * (rows - 1) // 2, dx * (columns - 1) // 2
    top, _, left, _ = options.padding
    return [
        (cy - top + scale * (i * dy - cy), cx - left + scale * (j * dx - cx))
        for j in range(columns)
        for i in range(rows)
        if not (options.remove_center and i == rows // 2 and j == columns // 2)
    ]
