"""Correlation and forward warping, as PyTorch users write them without an extension."""

import itertools
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional


def correlate(
    a: Tensor, b: Tensor, centres: Tensor | None = None, *, radius: Any, groups: int = 1, data_format: str
) -> Tensor:
    """Loop over the shifts of an image; or, with centres, look up one level as RAFT's ``CorrBlock`` does."""
    axes = [radius] * 2 if isinstance(radius, int) else radius
    (top, bottom), (left, right) = ((axis, axis) if isinstance(axis, int) else axis for axis in axes)
    batch, _, height, width = a.shape
    if centres is None:
        padded = functional.pad(b, (left, right, top, bottom))
        shifts = itertools.product(range(top + bottom + 1), range(left + right + 1))
        products = (a * padded[..., y : y + height, x : x + width] for y, x in shifts)
        return torch.stack([each.unflatten(1, (groups, -1)).sum(2) for each in products], 2).flatten(1, 2)
    own, other = (each.flatten(2).unflatten(1, (groups, -1)) for each in (a, b))
    pairs = (own.mT @ other).transpose(1, 2).reshape(-1, groups, *b.shape[2:])
    down, across = torch.arange(-top, bottom + 1), torch.arange(-left, right + 1)
    window = torch.stack(torch.meshgrid(across, down, indexing="xy"), -1).to(centres)
    positions = centres.flip(1).movedim(1, -1).reshape(-1, 1, 1, 2) + window
    grid = (2 * positions + 1) / centres.new_tensor(b.shape[:1:-1]) - 1
    samples = functional.grid_sample(pairs, grid, align_corners=False)
    return samples.reshape(batch, height, width, -1).movedim(-1, 1)


def forward_warp(
    input: Tensor, flow: Tensor, weight: Tensor | None = None, *, reduce: str = "sum", data_format: str
) -> Tensor:
    """Call ``index_add_`` for each corner."""
    batch, _, height, width = input.shape
    values = input if reduce == "sum" else torch.cat([input, torch.ones_like(input[:, :1])], 1)
    values = (values if weight is None else values * weight).transpose(0, 1).flatten(1)
    image, rows, columns = (torch.arange(n, device=flow.device) for n in (batch, height, width))
    total, whole = torch.zeros_like(values), flow.detach().floor()
    for i, j in itertools.product((0, 1), repeat=2):
        y, x = whole[:, 0].long() + (rows[:, None] + i), whole[:, 1].long() + (columns + j)
        inside, (down, across) = (y >= 0) & (y < height) & (x >= 0) & (x < width), (flow - whole).unbind(1)
        share = (down if i else 1 - down) * (across if j else 1 - across) * inside
        index = ((image[:, None, None] * height + y) * width + x) * inside
        total.index_add_(1, index.flatten(), values * share.flatten())
    total = total.unflatten(1, (batch, height, width)).transpose(0, 1)
    return total if reduce == "sum" else total[:, :-1] / total[:, -1:].where(total[:, -1:] != 0, 1)
