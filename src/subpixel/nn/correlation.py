"""RAFT's pyramid of correlations."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from subpixel.ops import arguments as check
from subpixel.ops.correlate import checked_window, correlate


class CorrelationPyramid(nn.Module):
    """The look-up of RAFT's ``CorrBlock``, without its table of all pairs of pixels.

    Call :meth:`build` once for a pair of images, and the layer in each iteration. It keeps no state.

    Args:
        num_levels: each level halves the one before, and drops an odd last row or column.
        radius: of the window, in the pixels of each level.
    """

    def __init__(self, num_levels: int = 4, radius: int = 4) -> None:
        super().__init__()
        self.num_levels = check.integer("num_levels", num_levels, 1)
        self.radius = check.integer("radius", radius, 0)
        checked_window(self.radius, 1, 2)
        self.out_channels = self.num_levels * (2 * self.radius + 1) ** 2

    def build(self, fmap2: Tensor) -> list[Tensor]:
        """Make the pyramid of the second image's (N, C, H, W) features.

        Its levels are divided by √C, and are (N, C, W, H): so windows come out with x as their slow axis.
        """
        _, channels, height, width = check.image("fmap2", fmap2, False)
        if height >> (self.num_levels - 1) == 0 or width >> (self.num_levels - 1) == 0:
            raise ValueError(f"fmap2 of size {(height, width)} is too small for num_levels={self.num_levels}")
        levels = [(fmap2 / channels**0.5).permute(0, 3, 2, 1).contiguous().permute(0, 3, 1, 2)]
        for _ in range(1, self.num_levels):
            levels.append(functional.avg_pool2d(levels[-1], 2))
        return levels

    def forward(self, fmap1: Tensor, pyramid: list[Tensor], coords: Tensor) -> Tensor:
        """Look up (N, 2, H, W) positions in the second image, in pixels and **x first**.

        Returns (N, out_channels, H, W), ordered by level, then by the shift in x, then by that in y.
        """
        return _look_up(fmap1, pyramid, coords, self.num_levels, self.radius)

    def extra_repr(self) -> str:
        return f"num_levels={self.num_levels}, radius={self.radius}"


@torch.fx.wrap
def _look_up(fmap1: Tensor, pyramid: list[Tensor], coords: Tensor, num_levels: int, radius: int) -> Tensor:
    """Run the layer as one node of ``torch.fx``."""
    if not isinstance(pyramid, (list, tuple)) or len(pyramid) != num_levels:
        raise ValueError(f"pyramid must be the list of {num_levels} levels that build(fmap2) returns")
    batch, _, height, width = check.image("fmap1", fmap1, False)
    check.shape("coords", coords, (batch, 2, height, width), "x and y, at each pixel of fmap1")
    return torch.cat(
        [correlate(fmap1, level, coords / 2**i, radius=radius) for i, level in enumerate(pyramid)], 1
    )
