"""Sizes of the operators that slide a window. Their options have a stride, a padding and a dilation."""

from collections.abc import Sequence
from typing import Any


def conv_size(size: Sequence[int], kernel: Sequence[int], options: Any) -> tuple[int, ...]:
    """Return the spatial size of a convolution's result."""
    sides, stride, dilation = options.padding, options.stride, options.dilation
    result: tuple[int, ...] = ()
    for axis, n in enumerate(size):
        span = dilation[axis] * (kernel[axis] - 1) + 1
        result += ((n + sides[2 * axis] + sides[2 * axis + 1] - span) // stride[axis] + 1,)
    return result


def same_padding(n: int, span: int, stride: int) -> tuple[int, int]:
    """Return the paddings, the larger last, with which ``span`` pixels fit ceil(n / stride) times."""
    total = span - 1 if stride == 1 else span - 1 - (n - 1) % stride
    total = (total + abs(total)) // 2  # max(total, 0) would fix the choice for a traced size
    return total // 2, total - total // 2


def offsets_fit(options: Any, input: Any, offset: Any, mask: Any, kernel: Any, taps: int) -> bool:
    """Say whether these shapes have an offset and a mask, or a jet, for each tap of each output pixel."""
    (batch, channels), rank = input[:2], len(kernel)
    groups, size = offset[1] // (rank * taps), conv_size(input[2:], kernel, options)
    plain = (batch, groups * taps, *size)
    return (
        len(size) == len(options.stride) == len(options.dilation) == len(options.padding) / 2 == rank
        and offset == (batch, rank * groups * taps, *size)
        and mask in (None, plain, (2**rank, *plain))
        and channels % groups == 0
        and min(*options.stride, *options.dilation) > 0
    )
