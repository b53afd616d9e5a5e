"""What TorchScript compiles in place of ``interpolate``. PyTorch's is overloaded, and will not do."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor


def interpolate(
    input: Tensor,
    size: Any = None,
    scale_factor: Any = None,
    mode: str = "nearest",
    align_corners: bool | None = None,
    recompute_scale_factor: bool | None = None,
    antialias: bool = False,
) -> Tensor:
    sizes, scales = _sizes(size, input.dim() - 2), _scales(scale_factor, input.dim() - 2)
    return F.interpolate(input, sizes, scales, mode, align_corners, recompute_scale_factor, antialias)


# TorchScript has no generic functions, and learns a type from one test at a time.


def _sizes(value: Any, count: int) -> list[int] | None:
    if torch.jit.isinstance(value, tuple[int, int]):
        return list(value)
    if torch.jit.isinstance(value, tuple[int, int, int]):
        return list(value)
    if torch.jit.isinstance(value, list[int]):
        return value
    return [value] * count if isinstance(value, int) else None


def _scales(value: Any, count: int) -> list[float] | None:
    if torch.jit.isinstance(value, tuple[float, float]):
        return list(value)
    if torch.jit.isinstance(value, tuple[float, float, float]):
        return list(value)
    if torch.jit.isinstance(value, list[float]):
        return value
    return [value] * count if isinstance(value, float) else None
