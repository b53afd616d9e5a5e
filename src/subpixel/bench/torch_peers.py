"""Each operator as PyTorch users call it today, and the floors."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from subpixel.bench.runtimes import load


def deform_conv2d(data_format: str, **arguments: Any) -> Tensor:
    return load("torchvision").ops.deform_conv2d(**arguments)


def roi_align(data_format: str, **arguments: Any) -> Tensor:
    return load("torchvision").ops.roi_align(**arguments)


def interpolate(data_format: str, **arguments: Any) -> Tensor:
    return functional.interpolate(**arguments)


def resize(
    input: Tensor, sizes: tuple[int, int], mode: str, antialias: bool, like: str, data_format: str
) -> Tensor:
    mode = mode if mode == "nearest" else f"bi{mode}"
    return functional.interpolate(input, sizes, mode=mode, antialias=antialias)


def conv_transpose2d(data_format: str, **arguments: Any) -> Tensor:
    return functional.conv_transpose2d(**arguments)


def plain_convolution(input: Tensor, weight: Tensor, bias: Tensor, padding: int, data_format: str) -> Tensor:
    """The floor of a deformable convolution."""
    return functional.conv2d(input, weight, bias, padding=padding, groups=input.shape[1] // weight.shape[1])


def copying(size: int, device: torch.device) -> Callable[[], list[Tensor]]:
    """The floor of the other operators: a copy of ``size`` bytes into memory that already exists."""
    source, destination = torch.ones(2, size // 4, device=device)
    return lambda: [destination.copy_(source)]
