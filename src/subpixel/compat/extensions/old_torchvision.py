"""Private names of torchvision before 0.7, with which DETR's descendants resize an empty batch.

They read the first three characters of its version as a number, so 0.10 and later pass for older than that.
"""

import math
from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any

from torch import Tensor

from subpixel.ops import arguments as check


def new_empty_tensor(input: Tensor, shape: Sequence[int]) -> Tensor:
    return input.reshape(shape)  # both have no elements


def output_size(dim: int, input: Tensor, size: object, scale_factor: Any) -> object:
    """Return ``size``, or else the input's ``dim`` spatial lengths times ``scale_factor``."""
    if size is not None:
        return size
    factors = scale_factor if check.is_sequence(scale_factor) else [scale_factor] * dim
    return [math.floor(length * factor) for length, factor in zip(input.shape[2:], factors, strict=True)]


NewEmptyTensorOp = SimpleNamespace(apply=new_empty_tensor)
