"""RAFT's ``alt_cuda_corr``."""

import torch
from torch import Tensor

from subpixel.compat.hooks.stand_ins import by_name
from subpixel.compat.operators import motion, passes
from subpixel.ops import arguments as check


def _windows(fmap1: Tensor, fmap2: Tensor, coords: Tensor, radius: int) -> Tensor:
    batch, _, height, width = check.image("fmap1", fmap1, True)
    check.image("fmap2", fmap2, True)
    check.shape("coords", coords, (batch, *coords.shape[1:2], height, width, 2), "N, M, H, W, 2")
    a, b, side = fmap1.permute(0, 3, 1, 2), fmap2.permute(0, 3, 1, 2), 2 * check.integer("radius", radius) + 1
    sets = coords.detach().flip(-1).permute(1, 0, 4, 2, 3)
    volumes = [motion.cost_volume(a, b, centres, radius=radius) for centres in sets]
    by_column = [volume.unflatten(1, (side, side)).transpose(1, 2) for volume in volumes]
    return torch.stack(by_column, 1).flatten(2, 3).contiguous()


def forward(fmap1: Tensor, fmap2: Tensor, coords: Tensor, radius: int) -> list[Tensor]:
    """Correlate channels-last maps around M positions a pixel: (N, M, taps, H, W), with x the slow axis."""
    return [_windows(fmap1, fmap2, coords, radius)]


def backward(fmap1: Tensor, fmap2: Tensor, coords: Tensor, corr_grad: Tensor, radius: int) -> list[Tensor]:
    """Return the gradients of both maps, and zeros for the positions."""
    grads = passes.recomputed(_windows, corr_grad, fmap1, fmap2, coords, radius, wanted=(0, 1))
    return [*grads, torch.zeros_like(coords)]


FUNCTIONS = by_name(forward, backward)
