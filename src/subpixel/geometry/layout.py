"""Which memory layout a result takes from its input."""

from collections.abc import Sequence
from typing import Any


def is_channels_last(strides: Sequence[int]) -> bool:
    """Whether axis 1 is the innermost of a (batch, channels, ...) array with these strides."""
    if len(strides) < 3 or strides[1] == 0:
        return False
    channel, row, column = abs(strides[1]), abs(strides[2]), abs(strides[-1])
    return bool(channel < column or (channel == column and channel < row))


def memory_order(rank: int, channels_last: bool) -> tuple[int, ...]:
    """The axes from outermost to innermost."""
    return (0, *range(2, rank), 1) if channels_last else tuple(range(rank))


def result_is_channels_last(operator: str, input_strides: Sequence[int], options: Any) -> bool:
    """Whether the operator's result is channels-last in memory."""
    if operator == "roi_align":
        return bool(options.channels_last)
    return operator != "deform_attention" and is_channels_last(input_strides)
