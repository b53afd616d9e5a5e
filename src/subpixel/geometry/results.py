"""The shape of each operator's result."""

from collections.abc import Sequence
from typing import Any

from subpixel.geometry.resize import output_shape
from subpixel.geometry.window import transposed_size


def result_shape(operator: str, arrays: Sequence[Any], options: Any) -> tuple[int, ...]:
    """The result's shape for arrays in the backends' order."""
    shape = arrays[0].shape
    if operator == "deform_conv2d":
        return shape[0], arrays[3].shape[0], *arrays[1].shape[2:]
    if operator == "deform_aggregate":
        return *shape[:2], *arrays[1].shape[2:]
    if operator == "deform_attention":
        return shape[0], arrays[1].shape[1], shape[2] * shape[3]
    if operator == "conv_transpose2d":
        weight = arrays[1].shape
        return shape[0], weight[1] * options.groups, *transposed_size(shape[2:], weight[2:], options)
    if operator == "roi_align":
        rows, columns = options.output_size
        channels = shape[1] // (rows * columns) if options.position_sensitive else shape[1]
        return arrays[1].shape[0], channels, rows, columns
    return tuple(output_shape(tuple(shape), options))
