"""RAFT-Stereo's ``corr_sampler``."""

from torch import Tensor

from subpixel.compat.hooks.stand_ins import by_name
from subpixel.compat.operators import motion, passes
from subpixel.ops import arguments as check


def _windows(volume: Tensor, coords: Tensor, radius: int) -> Tensor:
    """Correlate each pixel's row, as a signal of its own, with a 1."""
    batch, length, height, width = check.image("volume", volume, True)
    check.shape("coords", coords, (batch, *coords.shape[1:2], height, width), "N, 1 or 2, H, W")
    rows, centres = volume.reshape(-1, 1, length), coords.detach()[:, 0].reshape(-1, 1, 1)
    taps = motion.cost_volume(rows.new_ones(centres.shape), rows, centres, radius=radius)
    return taps.reshape(batch, height, width, taps.shape[1]).permute(0, 3, 1, 2).contiguous()


def forward(volume: Tensor, coords: Tensor, radius: int) -> list[Tensor]:
    """Read a window from each row of (N, H, W, W₂), around the first channel of ``coords``."""
    return [_windows(volume, coords, radius)]


def backward(volume: Tensor, coords: Tensor, corr_grad: Tensor, radius: int) -> list[Tensor]:
    """Return the volume's gradient."""
    return passes.recomputed(_windows, corr_grad, volume, coords, radius)


FUNCTIONS = by_name(forward, backward)
