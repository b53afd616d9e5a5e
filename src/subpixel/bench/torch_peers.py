"""Each operator as PyTorch users call it today, and the floors."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from subpixel.bench.runtimes import load


def in_float32(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """Wrap ``function`` to compute in float32, as autocast does for an operator that needs it."""

    def widened(**arguments: object) -> Tensor:
        tensors = {name: value for name, value in arguments.items() if isinstance(value, Tensor)}
        result = function(**arguments | {name: tensor.float() for name, tensor in tensors.items()})
        return result.to(next(iter(tensors.values())).dtype)

    return widened


def deform_conv2d(data_format: str, **arguments: object) -> Tensor:
    return load("torchvision").ops.deform_conv2d(**arguments)


def roi_align(data_format: str, **arguments: object) -> Tensor:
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


def grid_sample(**arguments: Any) -> Tensor:
    return functional.grid_sample(**arguments)


def sample(input: Tensor, positions: Tensor, data_format: str) -> Tensor:
    (height, width), (y, x) = input.shape[2:], positions.unbind(-1)
    grid = torch.stack([(2 * x + 1) / width - 1, (2 * y + 1) / height - 1], -1)
    return functional.grid_sample(input, grid, align_corners=False)


@functools.lru_cache(1)
def _pixels(size: tuple[int, ...], device: torch.device, dtype: torch.dtype) -> Tensor:
    """Return the (y, x) of every pixel. It is cached, as a layer would keep it between calls."""
    y, x = (torch.arange(n, dtype=dtype, device=device) for n in size)
    return torch.stack(torch.meshgrid(y, x, indexing="ij"), -1)


def warp(input: Tensor, data_format: str, flow: Any = None, matrix: Any = None) -> Tensor:
    wide = input if input.is_floating_point() else input.float()
    index = _pixels(input.shape[2:], input.device, wide.dtype)
    if matrix is None:
        positions = flow.movedim(1, -1) + index
    else:
        positions = index.view(-1, 2) @ matrix[..., :2].mT + matrix[:, None, :, 2]
    result = sample(wide, positions.reshape(-1, *index.shape), data_format)
    return result if input.is_floating_point() else result.round().to(input.dtype)


def splat(values: Tensor, positions: Tensor, size: tuple[int, int], data_format: str) -> Tensor:
    total, whole = values.new_zeros(*values.shape[:2], size[0] * size[1]), positions.detach().floor()
    for corner in (0, 0), (0, 1), (1, 0), (1, 1):
        y, x = (pixel := whole + whole.new_tensor(corner)).long().unbind(-1)
        inside = (y >= 0) & (y < size[0]) & (x >= 0) & (x < size[1])
        down, across = (1 - (positions - pixel).abs()).unbind(-1)
        terms = (values * (down * across * inside)[:, None]).flatten(2)
        total.scatter_add_(2, ((y * size[1] + x) * inside).flatten(1)[:, None].expand_as(terms), terms)
    return total.unflatten(2, size)


def plain_convolution(input: Tensor, weight: Tensor, bias: Tensor, padding: int, data_format: str) -> Tensor:
    """Run the plain convolution whose time is the floor for a deformable one."""
    convolve = getattr(functional, f"conv{input.ndim - 2}d")
    return convolve(input, weight, bias, padding=padding, groups=input.shape[1] // weight.shape[1])


def copying(size: int, device: torch.device) -> Callable[[], list[Tensor]]:
    """Make a call that copies ``size`` bytes into existing memory: the floor for the other operators."""
    source, destination = torch.ones(2, size // 4, device=device)
    return lambda: [destination.copy_(source)]
