"""A coarse-to-fine alignment network, and its loss.

Each level of a pyramid reads the source's features with a deformable convolution, centred on the
flow found so far, compares them with the target's and corrects the flow. The aligned image is the
source sampled along that flow, so the network cannot lower its loss by copying the target.
Flows are (1, 2, H, W), as (dy, dx) in pixels of their own level.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

# Our deformable convolution, or torchvision's, which has the same signature.
Deform = Callable[..., Tensor]

TAPS = 9
WIDTHS = (16, 32, 32, 32, 32)  # channels at 1/2, 1/4, ... of the image's size
SMOOTHNESS = 0.07


class Estimate(NamedTuple):
    """What one level found: its flow, and the offsets with which it read the source."""

    flow: Tensor
    offset: Tensor


def _layer(in_channels: int, channels: int, stride: int = 1) -> nn.Module:
    return nn.Sequential(
        nn.Conv2d(in_channels, channels, 3, stride, 1), nn.GroupNorm(4, channels), nn.LeakyReLU(0.1)
    )


def _zeroed(convolution: nn.Conv2d) -> nn.Conv2d:
    for parameter in convolution.parameters():
        nn.init.zeros_(parameter)
    return convolution


class Level(nn.Module):
    """Corrects the flow at one resolution."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.taps = _zeroed(nn.Conv2d(channels, 3 * TAPS, 1))
        self.weight = nn.Parameter(torch.randn(channels, channels, 3, 3) / (3 * channels**0.5))
        self.compare = _layer(2 * channels, channels)
        self.correct = _zeroed(nn.Conv2d(channels, 2, 3, padding=1))

    def forward(self, target: Tensor, source: Tensor, flow: Tensor, deform: Deform) -> Estimate:
        spread, mask = self.taps(target).split([2 * TAPS, TAPS], dim=1)
        offset = spread + flow.repeat(1, TAPS, 1, 1)
        aligned = deform(source, offset, self.weight, padding=1, mask=2 * mask.sigmoid())
        return Estimate(flow + self.correct(self.compare(torch.cat([target, aligned], dim=1))), offset)


class Aligner(nn.Module):
    """Takes (1, 3, H, W) images of any size, and returns each level's estimate, coarsest first."""

    def __init__(self) -> None:
        super().__init__()
        self.encoder = nn.ModuleList(_layer(a, b, 2) for a, b in zip((3, *WIDTHS), WIDTHS, strict=False))
        self.levels = nn.ModuleList(Level(channels) for channels in reversed(WIDTHS))

    def forward(self, target: Tensor, source: Tensor, deform: Deform) -> list[Estimate]:
        pyramid = [torch.cat([target, source]) - 0.5]
        for layer in self.encoder:
            pyramid.append(layer(pyramid[-1]))
        flow = torch.zeros_like(pyramid[-1][:1, :2])
        estimates = []
        for level, features in zip(self.levels, reversed(pyramid[1:]), strict=True):
            estimates.append(level(*features.chunk(2), resized_flow(flow, features), deform))
            flow = estimates[-1].flow
        return estimates


def resized_flow(flow: Tensor, like: Tensor) -> Tensor:
    """Bring ``flow`` to the resolution, and into the pixels, of the image ``like``."""
    scale = flow.new_tensor([like.shape[2] / flow.shape[2], like.shape[3] / flow.shape[3]])
    return functional.interpolate(flow * scale.view(2, 1, 1), like.shape[2:], mode="bilinear")


def warp(image: Tensor, flow: Tensor, deform: Deform) -> Tensor:
    """Sample ``image`` along ``flow``, stopping at its edges: a 1×1 deformable convolution."""
    _, channels, height, width = image.shape
    pixel = torch.stack(torch.meshgrid(torch.arange(height), torch.arange(width), indexing="ij")).to(flow)
    inside = flow.clamp(-pixel, pixel[:, -1:, -1:] - pixel)
    return deform(image, inside, torch.eye(channels)[..., None, None])


def image_pyramid(target: Tensor, source: Tensor) -> list[Tensor]:
    """Stack both images, and return them at the size of each level, coarsest first."""
    pyramid = [torch.cat([target, source])]
    for _ in WIDTHS:
        size = [(length + 1) // 2 for length in pyramid[0].shape[2:]]
        pyramid.insert(0, functional.interpolate(pyramid[-1], size, mode="bilinear", antialias=True))
    return pyramid[:-1]


def alignment_loss(estimates: list[Estimate], pyramid: list[Tensor], deform: Deform) -> Tensor:
    """Return the colour difference after warping plus the flow's roughness, averaged over the levels."""
    terms = []
    for (flow, _), images in zip(estimates, pyramid, strict=True):
        target, source = images.chunk(2)
        difference = (warp(source, flow, deform) - target).abs().mean()
        roughness = sum(flow.diff(dim=axis).abs().sum() for axis in (2, 3)) / flow.numel()
        terms.append(difference + SMOOTHNESS * roughness)
    return torch.stack(terms).mean()
