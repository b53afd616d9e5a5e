"""Which memory layout a result takes from its input, and which views a layout allows."""

import itertools
import math
import operator
from collections.abc import Sequence


def is_channels_last(strides: Sequence[int]) -> bool:
    """Say whether axis 1 is the innermost of a (batch, channels, ...) array with these strides."""
    if len(strides) < 3 or strides[1] == 0:
        return False
    channel, row, column = abs(strides[1]), abs(strides[2]), abs(strides[-1])
    if not (channel < column or (channel == column and channel < row)):
        return False
    if len(strides) == 3 and strides[0] == strides[1]:  # NumPy copies a single signal in Fortran order
        return True
    # As PyTorch has it, the other axes are in their own order. An expanded one fits anywhere.
    outer = [abs(stride) for stride in (strides[0], *strides[2:]) if stride != 0]
    return False not in [bool(outer[index] >= outer[index + 1]) for index in range(len(outer) - 1)]


def memory_order(rank: int, channels_last: bool) -> tuple[int, ...]:
    """List the axes from outermost to innermost."""
    return (0, *range(2, rank), 1) if channels_last else tuple(range(rank))


def merged(shape: Sequence[int], first: int, last: int = -1) -> tuple[int, ...]:
    """Return ``shape`` with the axes from ``first`` to ``last`` as one."""
    stop = last + 1 or len(shape)
    return *shape[:first], math.prod(shape[first:stop]), *shape[stop:]


def is_view(shape: Sequence[int], strides: Sequence[int], new: Sequence[int]) -> bool:
    """Say whether an array can take a new shape without a copy: every gap must lie between two new axes."""
    cuts, before = {*itertools.accumulate(new, operator.mul)}, 1
    for (length, outer), (inner_length, inner) in itertools.pairwise(
        axis for axis in zip(shape, strides, strict=True) if axis[0] != 1
    ):
        before *= length
        if outer != inner * inner_length and before not in cuts:
            return False
    return True
