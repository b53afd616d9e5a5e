"""RoMa's ``local_corr``."""

import math

import torch
from torch import Tensor

from subpixel.compat.hooks.stand_ins import by_name
from subpixel.compat.operators import motion
from subpixel.compat.operators.tensors import is_known_finite, wide
from subpixel.ops import arguments as check


def local_corr(
    im_A: Tensor, im_B: Tensor, warp: Tensor, mode: str = "nearest", normalized_coords: bool = False
) -> Tensor:
    """Dot each of (N, Q, C) with (N, H, W, C) at its T positions. A pixel's centre is at i + 0.5."""
    batch, channels, height, width = check.image("im_B", im_B, True)
    check.shape("im_A", im_A, (batch, *im_A.shape[1:2], channels), "N, Q, C")
    check.shape("warp", warp, (*im_A.shape[:2], *warp.shape[2:3], 2), "N, Q, T, 2")
    x, y = wide(warp).unbind(-1)
    if normalized_coords:
        x, y = width * (x + 1) / 2, height * (y + 1) / 2
    points = torch.stack([y, x], 1)
    check.choice("mode", mode, ("nearest", "bilinear"))
    points = points - 0.5 if mode == "bilinear" else points.trunc()
    a, b = im_A.transpose(1, 2)[..., None], im_B.permute(0, 3, 1, 2)
    if side := _side_of_windows(points, max(height, width)):
        taps = motion.cost_volume(a, b, points[..., :1], radius=[(0, side - 1)] * 2)
    else:
        taps = torch.cat([motion.cost_volume(a, b, each, radius=0) for each in points.split(1, -1)], 1)
    return taps[..., 0].transpose(1, 2).contiguous()


def _side_of_windows(points: Tensor, length: int) -> int:
    """Return K if each query's points are K×K, a pixel apart to within rounding, as RoMa's are. Else 0."""
    side = math.isqrt(points.shape[-1])
    is_square = side**2 == points.shape[-1]
    if not is_square or points.requires_grad or not points.numel() or not is_known_finite(points):
        return 0
    steps = torch.arange(side, device=points.device)
    errors = points - points[..., :1] - torch.cartesian_prod(steps, steps).T[:, None]
    return side if errors.abs().max() <= 2 * torch.finfo(points.dtype).eps * (length + side) else 0


FUNCTIONS = by_name(local_corr)
