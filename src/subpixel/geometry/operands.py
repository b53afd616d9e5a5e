"""The least that kernels need of their arrays' shapes.

The public functions check all this and more, with better messages. But a traced or saved program
calls the kernels without them, and kernels check no bounds.
"""

from collections.abc import Sequence
from typing import Any

from subpixel.geometry.results import result_shape
from subpixel.geometry.window import conv_size


def check_operands(operator: str, arrays: Sequence[Any], options: Any, grad: Any = None) -> None:
    """Raise unless the arrays, in the backends' order, and any incoming gradient fit together."""
    shapes = [None if array is None else tuple(array.shape) for array in arrays]
    try:
        fit = _FITS[operator](options, *shapes)
        fit = fit and (grad is None or tuple(grad.shape) == result_shape(operator, arrays, options))
    except (ValueError, IndexError, ZeroDivisionError):  # a wrong rank, or an axis of length 0
        fit = False
    if not fit:
        raise ValueError(f"{operator} cannot take arrays of shapes {shapes} with {options}")


def _window(options: Any, input: Any, offset: Any, mask: Any, kernel: Any, taps: int) -> bool:
    batch, channels, height, width = input
    groups, size = offset[1] // (2 * taps), conv_size((height, width), kernel, options)
    plain = (batch, groups * taps, *size)
    return (
        offset == (batch, 2 * groups * taps, *size)
        and mask in (None, plain, (4, *plain))
        and channels % groups == 0
        and min(*options.stride, *options.dilation) > 0
    )


def _deform_conv(options: Any, input: Any, offset: Any, mask: Any, weight: Any, bias: Any = None) -> bool:
    outputs, channels, rows, columns = weight
    grouped = input[1] % channels == 0 and outputs % (input[1] // channels) == 0
    return (
        grouped
        and bias in (None, (outputs,))
        and _window(options, input, offset, mask, weight[2:], rows * columns)
    )


def _deform_aggregate(options: Any, input: Any, offset: Any, mask: Any) -> bool:
    rows, columns = options.kernel_size
    return _window(options, input, offset, mask, (rows, columns), rows * columns - options.remove_center)


def _conv_transpose(options: Any, input: Any, weight: Any, bias: Any = None) -> bool:
    grouped = len(input) == len(weight) == 4 and input[1] == weight[0] and weight[0] % options.groups == 0
    return (
        grouped
        and bias in (None, (weight[1] * options.groups,))
        and min(*options.stride, *options.dilation) > 0
    )


def _deform_attention(options: Any, value: Any, locations: Any, weights: Any, levels: Any) -> bool:
    batch, _, heads, _ = value
    samples = (batch, locations[1], heads, levels[0], locations[4])
    return levels[1:] == (2,) and locations == (*samples, 2) and weights in (samples, (4, *samples))


def _roi_align(options: Any, input: Any, boxes: Any, jet: Any, selector: Any) -> bool:
    rows, columns = options.output_size
    return (
        len(input) == 4
        and boxes[1:] == (5,)
        and jet in (None, (boxes[0], 2, 3))
        and selector == (None if options.mode == "avg" else input)
        and options.sampling_ratio >= 0
        and not (options.position_sensitive and input[1] % (rows * columns))
    )


def _resize(options: Any, input: Any) -> bool:
    return all(0 <= axis < len(input) for axis in options.axes)


_FITS: dict[str, Any] = {
    "deform_conv2d": _deform_conv,
    "conv_transpose2d": _conv_transpose,
    "roi_align": _roi_align,
    "resize": _resize,
    "deform_attention": _deform_attention,
    "deform_aggregate": _deform_aggregate,
}
