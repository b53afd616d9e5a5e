"""Sizes of the operators that slide a window. Their options have a stride, a padding and a dilation."""

from collections.abc import Sequence
from typing import Any


def conv_size(size: Sequence[int], kernel: Sequence[int], options: Any) -> tuple[int, int]:
    """Height and width of a convolution's result."""
    (top, bottom, left, right), stride, dilation = options.padding, options.stride, options.dilation
    return (
        (size[0] + top + bottom - dilation[0] * (kernel[0] - 1) - 1) // stride[0] + 1,
        (size[1] + left + right - dilation[1] * (kernel[1] - 1) - 1) // stride[1] + 1,
    )


def same_padding(n: int, span: int, stride: int) -> tuple[int, int]:
    """The two sides with which a window of ``span`` pixels fits ceil(n / stride) times, the larger last."""
    total = span - 1 if stride == 1 else span - 1 - (n - 1) % stride
    total = (total + abs(total)) // 2  # max(total, 0) would fix the choice for a traced size
    return total // 2, total - total // 2


def offsets_fit(options: Any, input: Any, offset: Any, mask: Any, kernel: Any, taps: int) -> bool:
    """Whether these shapes have an offset and a mask, or a jet, for each tap of each output pixel."""
    batch, channels, height, width = input
    groups, size = offset[1] // (2 * taps), conv_size((height, width), kernel, options)
    plain = (batch, groups * taps, *size)
    return (
        offset == (batch, 2 * groups * taps, *size)
        and mask in (None, plain, (4, *plain))
        and channels % groups == 0
        and min(*options.stride, *options.dilation) > 0
    )
