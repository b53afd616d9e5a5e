"""``interpolate`` by a scale that ``torch.export`` keeps symbolic, such as ``16 / x.shape[2]``.

An operator's schema holds only plain floats, and so would fix the size. Tensor code does not.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx.experimental import symbolic_shapes

from subpixel.ops.resize.nearest import TORCH_SMALL

has_static_value = getattr(symbolic_shapes, "has_static_value", None)


def is_among(scales: Sequence[Any]) -> bool:
    if has_static_value is None:  # older releases fix the scale in a strict export
        return any(isinstance(s, (torch.SymFloat, torch.SymInt)) for s in scales)
    return any(
        isinstance(s, (float, int, torch.SymFloat, torch.SymInt)) and not has_static_value(s) for s in scales
    )


def scaled(input: Tensor, axes: Sequence[int], scales: Sequence[Any], mode: str) -> Tensor:
    """Without aligned corners or antialiasing."""
    result = (
        input if mode.startswith("nearest") else input.to(torch.promote_types(input.dtype, torch.float32))
    )
    sides = [math.floor(input.shape[axis] * scales[index]) for index, axis in enumerate(axes)]
    for index, axis in enumerate(axes):
        result = _along(result, axis, 1 / _exact(scales[index], input, axes), sides[index], sides, mode)
    return result.to(input.dtype)


def _exact(scale: Any, input: Tensor, axes: Sequence[int]) -> Tensor:
    """``scale`` in float64. The ONNX exporter divides in float32: its quotient by a side is done again."""
    wide = torch.ones((), dtype=torch.float64, device=input.device) * scale
    for axis in axes if torch.onnx.is_in_onnx_export() else ():
        quotient = (wide * input.shape[axis]).round() / input.shape[axis]
        wide = torch.where(quotient.float() == wide.float(), quotient, wide)
    return wide


def _along(input: Tensor, axis: int, step: Tensor, m: int, sides: Sequence[int], mode: str) -> Tensor:
    n = input.shape[axis]
    outputs = torch.arange(m, device=input.device)
    length = torch.full_like(outputs, m)

    def pixels(index: Tensor) -> Tensor:
        return input.index_select(axis, index.long().clamp(0, n - 1))

    if mode.startswith("nearest"):  # in float32, as PyTorch
        index = ((outputs.float() + 0.5 * (mode != "nearest")) * step.float()).long()
        if mode == "nearest" and len(sides) == 2:  # the shortcuts of its kernel for small images
            is_small = torch.full_like(outputs, sides[0] + sides[1]) <= TORCH_SMALL
            index = torch.where(is_small & (length == n), outputs, index)
            index = torch.where(is_small & (length == 2 * n), outputs // 2, index)
        return pixels(index)
    position = (outputs.double() + 0.5) * step - 0.5
    if mode != "bicubic":  # PyTorch copies an axis that keeps its length
        position = torch.where(length == n, outputs.double(), position)
    low = position.floor()
    t = (position - low).to(input.dtype).reshape(-1, *[1] * (input.ndim - 1 - axis))
    if mode != "bicubic":
        return pixels(low) * (1 - t) + pixels(low + 1) * t
    near = [(1.25 * d - 2.25) * d * d + 1 for d in (t, 1 - t)]
    far = [-0.75 * (d - 1) * (d - 2) ** 2 for d in (1 + t, 2 - t)]
    return (
        pixels(low - 1) * far[0]
        + pixels(low) * near[0]
        + pixels(low + 1) * near[1]
        + pixels(low + 2) * far[1]
    )
