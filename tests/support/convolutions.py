"""Deformable convolution at any rank: an independent definition, and small calls."""

import itertools
import math

import torch
import torch.nn.functional as F

from subpixel.core.draw import pair, sides
from subpixel.ops.deform_conv import FUNCTIONS


def by_grid_sample(input, offset, weight, bias=None, stride=1, padding=0, dilation=1, mask=None):
    """One ``grid_sample`` a tap. PyTorch takes a signal only as an image of one row."""
    (batch, channels, *lengths), size, rank = input.shape, offset.shape[2:], input.ndim - 2
    stride, dilation, before = pair(stride, rank), pair(dilation, rank), sides(padding, rank)[::2]
    taps = list(itertools.product(*map(range, weight.shape[2:])))
    offset = offset.reshape(-1, len(taps), rank, *size)
    maps = input.reshape(len(offset), -1, *lengths)
    index = torch.meshgrid(*map(torch.arange, size), indexing="ij")
    total = 0
    for number, tap in enumerate(taps):
        at = [
            index[a] * stride[a] - before[a] + tap[a] * dilation[a] + offset[:, number, a]
            for a in range(rank)
        ]
        grid = torch.stack([(2 * p + 1) / n - 1 for p, n in zip(at, lengths, strict=True)][::-1], -1)
        if rank == 1:
            samples = F.grid_sample(maps[:, :, None], F.pad(grid, (0, 1))[:, None], align_corners=False)[
                :, :, 0
            ]
        else:
            samples = F.grid_sample(maps, grid, align_corners=False)
        if mask is not None:
            samples = samples * mask.reshape(len(maps), len(taps), 1, *size)[:, number]
        total = total + F.conv1d(
            samples.reshape(batch, channels, -1),
            weight.flatten(2)[:, :, number, None],
            None if number else bias,
            groups=channels // weight.shape[1],
        )
    return total.reshape(batch, -1, *size)


def convolution(size, kernel, channels=3, outputs=2, groups=1, offset_groups=1, batch=1, **options):
    """A call and its float64 input, offset, mask, weight and bias."""
    rank, taps = len(size), offset_groups * math.prod(kernel)
    input, weight = torch.randn(batch, channels, *size), torch.randn(outputs, channels // groups, *kernel)
    window = {name: options[name] for name in ("stride", "padding", "dilation") if name in options}
    shape = getattr(F, f"conv{rank}d")(input, weight, groups=groups, **window).shape[2:]

    def call(input, offset, mask, weight, bias):
        return FUNCTIONS[rank](input, offset, weight, bias, mask=mask, **options)

    offset, mask = torch.randn(batch, rank * taps, *shape), torch.randn(batch, taps, *shape)
    return call, [x.double() for x in (input, offset, mask, weight, torch.randn(outputs))]
