"""The operators as other libraries compute them, under subpixel's argument names. Images are NCHW."""

import itertools
import math

import numpy as np
import torch
import torch.nn.functional as F

from subpixel.core.draw import pair, sides
from support.convolutions import by_grid_sample
from support.peers import require


def deform_conv2d(input, padding=0, **arguments):
    top, bottom, left, right = sides(padding)
    return require("torchvision").ops.deform_conv2d(F.pad(input, (left, right, top, bottom)), **arguments)


deform_conv1d = deform_conv3d = by_grid_sample


def roi_align(input, boxes, position_sensitive=False, **options):
    operators = require("torchvision").ops
    if position_sensitive:
        assert options.pop("aligned")
        return operators.ps_roi_align(input, boxes, **options)
    return operators.roi_align(input, boxes, **options)


def conv_transpose2d(input, weight, bias=None, padding=0, output_padding=0, **options):
    (top, bottom, left, right), (down, across) = sides(padding), pair(output_padding)
    uncropped = F.pad(F.conv_transpose2d(input, weight, **options), (0, across, 0, down))
    result = F.pad(uncropped, (-left, -right, -top, -bottom))
    return result if bias is None else result + bias[:, None, None]


interpolate = F.interpolate


def grid_sample(input, grid, **options):
    """PyTorch shares no batch, and takes a signal only as an image of one row."""
    items = max(len(input), len(grid))
    input, grid = input.expand(items, *input.shape[1:]), grid.expand(items, *grid.shape[1:])
    if input.ndim == 3:
        return F.grid_sample(input[:, :, None], F.pad(grid, (0, 1))[:, None], **options)[:, :, 0]
    return F.grid_sample(input, grid, **options)


def deform_attention(value, spatial_shapes, sampling_locations, attention_weights):
    batch, _, heads, width = value.shape
    levels = value.split([h * w for h, w in spatial_shapes], dim=1)
    total = 0
    for level, (pixels, size) in enumerate(zip(levels, spatial_shapes, strict=True)):
        image = pixels.permute(0, 2, 3, 1).reshape(batch * heads, width, *size)
        grid = 2 * sampling_locations[:, :, :, level].transpose(1, 2).flatten(0, 1) - 1
        samples = F.grid_sample(image, grid, align_corners=False).unflatten(0, (batch, heads))
        total = total + torch.einsum("nmeqp,nqmp->nqme", samples, attention_weights[:, :, :, level])
    return total.flatten(2)


def deform_aggregate(
    input,
    offset,
    mask,
    kernel_size,
    stride=1,
    padding=0,
    dilation=1,
    offset_scale=1,
    remove_center=False,
    **_,
):
    (batch, _, height, width), (rows, columns) = input.shape, mask.shape[2:]
    (kh, kw), stride, dilation, (top, _, left, _) = (
        pair(kernel_size),
        pair(stride),
        pair(dilation),
        sides(padding),
    )
    taps = [
        (i, j) for j in range(kw) for i in range(kh) if not (remove_center and (i, j) == (kh // 2, kw // 2))
    ]
    cy, cx = dilation[0] * (kh - 1) // 2, dilation[1] * (kw - 1) // 2
    offset, mask = (
        offset.reshape(-1, len(taps), 2, rows, columns),
        mask.reshape(-1, len(taps), 1, rows, columns),
    )
    groups = input.reshape(len(mask), -1, height, width)
    total = 0
    for tap, (i, j) in enumerate(taps):
        x = torch.arange(columns) * stride[1] - left + cx
        y = torch.arange(rows)[:, None] * stride[0] - top + cy
        x = x + offset_scale * (j * dilation[1] - cx + offset[:, tap, 0])
        y = y + offset_scale * (i * dilation[0] - cy + offset[:, tap, 1])
        grid = torch.stack([(2 * x + 1) / width - 1, (2 * y + 1) / height - 1], -1)
        total = total + mask[:, tap] * F.grid_sample(groups, grid, align_corners=False)
    return total.reshape(batch, -1, rows, columns)


def roi_align_by_definition(
    input, boxes, output_size, spatial_scale=1, sampling_ratio=-1, aligned=False, mode="avg",
    position_sensitive=False, box_grad=False,
):  # fmt: skip
    """Every sample written out, for the modes and gradients that no installable library has."""

    def axis(low, high, bins, n):
        """The pixels and weights of each (bin, sample, neighbour)."""
        length = (high - low) * spatial_scale
        length = length if aligned else length.clamp(min=1)
        count = sampling_ratio if sampling_ratio > 0 else math.ceil(length.item() / bins)
        steps = (torch.arange(bins * count, dtype=low.dtype).reshape(bins, count) + 0.5) / (bins * count)
        position = low * spatial_scale - aligned / 2 + length * steps
        inside, position = (position >= -1) & (position <= n), position.clamp(0, n - 1)
        pixel = position.floor().long()
        weights = torch.stack([1 - (position - pixel), position - pixel], -1) * inside[..., None]
        return torch.stack([pixel, pixel + 1], -1).clamp(max=n - 1), weights

    (ph, pw), pooled = pair(output_size), []
    for index, x1, y1, x2, y2 in boxes:
        (rows, wy), (columns, wx) = axis(y1, y2, ph, input.shape[2]), axis(x1, x2, pw, input.shape[3])
        pixels = input[int(index.detach())][:, rows][..., columns]
        corners = torch.einsum("cpiaqjb,pia,qjb->cpqijab", pixels, wy, wx).flatten(5)
        candidates = (corners if mode == "onnx_max" else corners.sum(5)).flatten(3)
        pooled.append(candidates.mean(3) if mode == "avg" else candidates.max(3).values)
    result = torch.stack(pooled)
    return torch.einsum("kcpqpq->kcpq", result.unflatten(1, (-1, ph, pw))) if position_sensitive else result


def correlate(a, b, centres=None, *, radius, dilation=1, groups=1):
    """One call of ``grid_sample`` for each tap."""
    rank, size = a.ndim - 2, torch.tensor(b.shape[2:])
    if centres is None:
        centres = torch.from_numpy(np.indices(a.shape[2:])).to(a.dtype).expand(len(a), rank, *a.shape[2:])
    sides = [pair(axis) for axis in (radius if isinstance(radius, (list, tuple)) else [radius] * rank)]
    products = []
    for tap in itertools.product(*[range(-before, after + 1) for before, after in sides]):
        positions = centres.movedim(1, -1) + torch.tensor(tap) * torch.tensor(pair(dilation, rank))
        samples = grid_sample(b, ((2 * positions + 1) / size - 1).flip(-1), align_corners=False)
        products.append((a * samples).unflatten(1, (groups, -1)).sum(2))
    return torch.stack(products, 2).flatten(1, 2)


def forward_warp(input, flow, weight=None, reduce="sum"):
    """A matrix holds the share that each pixel gives to every other."""
    (batch, _, *size), pixels = input.shape, input[0, 0].numel()
    positions = (flow + torch.from_numpy(np.indices(size))).flatten(2)[..., None]
    targets = torch.from_numpy(np.indices(size)).flatten(1)[:, None]
    shares = (1 - (positions - targets).abs()).clamp(min=0).prod(1)
    shares = shares if weight is None else shares * weight.reshape(batch, pixels, 1)
    total, landed = input.flatten(2) @ shares, shares.sum(1, keepdim=True)
    return (total if reduce == "sum" else total / landed.where(landed != 0, 1)).reshape(input.shape)
