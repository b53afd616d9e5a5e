"""Sampling grids."""

import functools
from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor

from subpixel.onnx.converters.table import Fixed, Ints, Setting, converts
from subpixel.onnx.converters.traced import refuse_tracing
from subpixel.onnx.converters.widening import blend, by_parts, in_float32, modular, real, where
from subpixel.ops.sample import sample
from subpixel.ops.sample.grid import MODES, Mode, PaddingMode, grid_sample

_MODES: dict[str, Mode] = {"linear": "bilinear", "cubic": "bicubic", **{name: name for name in MODES}}


@converts("GridSample", "com.microsoft.GridSample")
def grid_sample_node(
    x: Tensor,
    grid: Tensor,
    *,
    align_corners: int = 0,
    mode: Literal["nearest", "linear", "bilinear", "cubic", "bicubic"] = "linear",
    padding_mode: PaddingMode = "zeros",
) -> Tensor:
    options = _MODES[mode], padding_mode, bool(align_corners)
    return by_parts(functools.partial(_read, grid=grid, options=options), x)


def _read(x: Tensor, grid: Tensor, options: tuple[Mode, PaddingMode, bool]) -> Tensor:
    if options[0] != "nearest" and not x.is_floating_point():
        return blend(functools.partial(_read, grid=grid, options=options), x, truncate=True)
    if x.ndim <= 5:
        return grid_sample(x, grid, *options)
    if grid.ndim != x.ndim or grid.shape[-1] != x.ndim - 2:
        raise ValueError(f"a grid of shape {tuple(grid.shape)} does not fit X of shape {tuple(x.shape)}")
    return _by_slices(x, grid, options)


@in_float32
def _by_slices(x: Tensor, grid: Tensor, options: tuple[Mode, PaddingMode, bool]) -> Tensor:
    """Sample more than three axes: the first joins the channels, and an identity matrix gives its weights."""
    points = grid.flatten(1, -2)
    inner = points[..., :-1][(slice(None), *[None] * (x.ndim - 4))]
    slices = _read(x.flatten(1, 2), inner, options).flatten(2).unflatten(1, x.shape[1:3])
    if options[0] == "nearest":
        numbers = torch.arange(1, x.shape[2] + 1, device=x.device).to(real(grid).dtype)
        picks = _read(numbers[None, None], points[..., -1:], options)  # 0 beyond the border, or NaN
        index = (picks.nan_to_num().long() - 1).clamp(min=0)[:, None].expand_as(slices[:, :, :1])
        fill = picks if x.is_floating_point() else torch.zeros_like(picks)
        result = where(picks > 0, modular(torch.gather)(slices, 2, index)[:, :, 0], fill.to(x.dtype))
    else:
        identity = torch.eye(x.shape[2], dtype=x.dtype, device=x.device)
        weights = _read(identity[None], points[..., -1:], options)[:, None]
        result = (slices.where((weights != 0) | slices.isfinite(), 0) * weights).sum(2)
    return result.unflatten(2, grid.shape[1:-1])


@converts("com.microsoft.CropAndResize")
def crop_and_resize(
    x: Tensor,
    rois: Setting,
    images: Fixed,
    size: Ints,
    *,
    extrapolation_value: float = 0.0,
    mode: Literal["bilinear", "nearest"] = "bilinear",
) -> Tensor:
    """Resample (y1, x1, y2, x2) boxes, where 0 and 1 are the centres of the outer pixels."""
    refuse_tracing("CropAndResize")
    if x.ndim != 4 or images.ndim != 1 or rois.shape != (len(images), 4):
        shapes = [tuple(tensor.shape) for tensor in (x, rois, images)]
        raise ValueError(f"X, rois and batch_indices must be (N, C, H, W), (K, 4) and (K,), got {shapes}")
    if not isinstance(size, list) or len(size) != 2 or min(size) < 1:
        raise ValueError(f"crop_size must be two positive lengths, got {size}")
    if not ((images >= 0) & (images < len(x))).all():
        raise ValueError(f"batch_indices must be from 0 to below {len(x)}")
    rows, columns = (_spaced(real(rois)[:, axis::2], size[axis], x.shape[2 + axis]) for axis in (0, 1))
    positions = torch.stack(torch.broadcast_tensors(rows[:, :, None], columns[:, None]), 3)
    inside = ((positions >= 0) & (positions <= positions.new_tensor(x.shape[2:]) - 1)).all(3)
    positions, kernel = positions.where(inside[..., None], 0), "linear" if mode == "bilinear" else mode
    crops = x.new_zeros(len(images), x.shape[1], *size)
    for image in images.unique().tolist():
        own = images == image
        read = sample(x[image, None], positions[own][None], mode=kernel, border="clamp", data_format="NCHW")
        crops[own] = read[0].transpose(0, 1)
    return crops.where(inside[:, None], extrapolation_value)


def _spaced(sides: Tensor, count: int, length: int) -> Tensor:
    """Space ``count`` pixel positions along each box. The last is its end, which rounding might pass."""
    start, end = sides.split(1, 1)
    if count == 1:
        return (start + end) / 2 * (length - 1)
    steps = torch.arange(count - 1, device=start.device) * ((end - start) * (length - 1) / (count - 1))
    return torch.cat([start * (length - 1) + steps, end * (length - 1)], 1)


@converts("AffineGrid")
@in_float32
def affine_grid(theta: Tensor, size: Ints, *, align_corners: int) -> Tensor:
    return F.affine_grid(theta, size, bool(align_corners))
