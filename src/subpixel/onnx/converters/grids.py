"""Sampling grids."""

import functools
from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor

from subpixel.onnx.converters.table import Ints, converts
from subpixel.onnx.converters.widening import by_parts, in_float32
from subpixel.ops.sample.grid import grid_sample

_MODES = {"linear": "bilinear", "cubic": "bicubic"}


@converts("GridSample")
def grid_sample_node(
    x: Tensor,
    grid: Tensor,
    *,
    align_corners: int,
    mode: Literal["nearest", "linear", "bilinear", "cubic", "bicubic"],
    padding_mode: Literal["zeros", "border", "reflection"],
) -> Tensor:
    options = _MODES.get(mode, mode), padding_mode, bool(align_corners)
    return by_parts(functools.partial(_read, grid=grid, options=options), x)


def _read(x: Tensor, grid: Tensor, options: tuple[str, str, bool]) -> Tensor:
    if not x.is_floating_point():  # ONNX truncates, where our operator would round
        return _read(x.double(), grid, options).to(x.dtype)
    if x.ndim <= 5:
        return grid_sample(x, grid, *options)
    if grid.ndim != x.ndim or grid.shape[-1] != x.ndim - 2:
        raise ValueError(f"a grid of shape {tuple(grid.shape)} does not fit X of shape {tuple(x.shape)}")
    return _by_slices(x, grid, options)


@in_float32
def _by_slices(x: Tensor, grid: Tensor, options: tuple[str, str, bool]) -> Tensor:
    """Past three axes, the first joins the channels. Reading an identity matrix gives its weights."""
    points = grid.flatten(1, -2)
    inner = points[..., :-1][(slice(None), *[None] * (x.ndim - 4))]
    slices = _read(x.flatten(1, 2), inner, options).flatten(2).unflatten(1, x.shape[1:3])
    identity = torch.eye(x.shape[2], dtype=x.dtype, device=x.device)
    weights = _read(identity[None], points[..., -1:], options)[:, None]
    return (slices * weights).sum(2).unflatten(2, grid.shape[1:-1])


@converts("AffineGrid")
@in_float32
def affine_grid(theta: Tensor, size: Ints, *, align_corners: int) -> Tensor:
    return F.affine_grid(theta, size, bool(align_corners))
