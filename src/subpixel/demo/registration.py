"""Registration by gradient descent through ``warp``: a matrix, then a smooth flow, each coarse to fine.

Images are (1, 3, H, W). Flows are (1, 2, H, W), as (dy, dx) in pixels of their own level.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from subpixel import interpolate, warp
from subpixel.demo.images import Pair

COARSEST = 12  # pixels on a level's shorter side
MATRIX_LEVELS = 3
STEPS = 80  # on each level
SMOOTHNESS = 0.07


class Stage(NamedTuple):
    """The moving image (H, W, 3) as it has been warped so far, and the whole flow (2, H, W) that does so."""

    image: np.ndarray
    flow: np.ndarray


def register(pair: Pair) -> tuple[Stage, Stage]:
    """Register the pair, and return the stage after the matrix and the stage after the flow."""
    levels = [torch.from_numpy(np.stack([pair.target, pair.source])).permute(0, 3, 1, 2)]
    while min(levels[0].shape[2:]) >= 2 * COARSEST:
        half = [length // 2 for length in levels[0].shape[2:]]
        levels.insert(0, interpolate(levels[0], half, mode="bilinear", antialias=True))

    change = torch.zeros(2, 3)
    for images in levels[:MATRIX_LEVELS]:
        change = _fit_matrix(change, images)
    rest = torch.zeros(1, 2, *levels[0].shape[2:])
    for images in levels:
        rest = _fit_flow(rest, _as_flow(change, images), images)

    def stage(flow: Tensor) -> Stage:
        image = warp(levels[-1][1:], flow, border="clamp")
        return Stage(image[0].permute(1, 2, 0).numpy(), flow[0].numpy())

    affine = _as_flow(change, levels[-1])
    return stage(affine), stage(affine + rest)


def _fit_matrix(change: Tensor, images: Tensor) -> Tensor:
    fixed, moving = images.chunk(2)

    def loss(change: Tensor) -> Tensor:
        return _size(warp(moving, matrix=_matrix(change, images), border="clamp") - fixed)

    return _descend(loss, change, rate=0.3 / min(images.shape[2:]))


def _fit_flow(coarse: Tensor, affine: Tensor, images: Tensor) -> Tensor:
    """Fit the flow to add to the matrix's, starting from the level before. Only that part must be smooth."""
    fixed, moving = images.chunk(2)

    def loss(rest: Tensor) -> Tensor:
        roughness = _size(rest.diff(dim=2)) + _size(rest.diff(dim=3))
        return _size(warp(moving, affine + rest, border="clamp") - fixed) + SMOOTHNESS * roughness

    growth = torch.tensor(images.shape[2:]) / torch.tensor(coarse.shape[2:])
    return _descend(loss, interpolate(coarse * growth[:, None, None], images.shape[2:], mode="bilinear"), 0.2)


def _descend(loss: Callable[[Tensor], Tensor], start: Tensor, rate: float) -> Tensor:
    value = start.clone().requires_grad_()
    optimizer = torch.optim.Adam([value], rate, eps=1e-12)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0, STEPS)
    for _ in range(STEPS):
        optimizer.zero_grad()
        loss(value).backward()
        optimizer.step()
        schedule.step()
    return value.detach()


def _size(differences: Tensor) -> Tensor:
    """Average the absolute values, rounded off near 0. Unlike squares, they tolerate occlusions and edges."""
    return (differences.square() + 1e-4).sqrt().mean()


def _matrix(change: Tensor, images: Tensor) -> Tensor:
    """Return the matrix from output index to position. ``change`` is in units of −1 to 1, for every level."""
    half = torch.tensor(images.shape[2:]) / 2
    to_unit = torch.eye(3)
    to_unit[:2] = torch.cat([torch.diag(1 / half), (0.5 / half - 1)[:, None]], dim=1)
    return torch.eye(2, 3) + half[:, None] * change @ to_unit


def _as_flow(change: Tensor, images: Tensor) -> Tensor:
    matrix = _matrix(change, images) - torch.eye(2, 3)
    y, x = torch.arange(images.shape[2])[:, None], torch.arange(images.shape[3])
    return torch.stack([row[0] * y + row[1] * x + row[2] for row in matrix])[None]
