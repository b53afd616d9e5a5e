"""Operators as users write them when no extension is built."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.functional import avg_pool3d, grid_sample


def deform_attention(
    value: Tensor,
    spatial_shapes: Sequence[Sequence[int]],
    sampling_locations: Tensor,
    attention_weights: Tensor,
) -> Tensor:
    batch, _, heads, width = value.shape
    queries = sampling_locations.shape[1]
    maps = value.permute(0, 2, 3, 1).split([h * w for h, w in spatial_shapes], dim=3)
    grids = (2 * sampling_locations - 1).transpose(1, 2).flatten(0, 1).unbind(2)
    samples = [
        grid_sample(level.reshape(batch * heads, width, *size), grid, align_corners=False)
        for level, size, grid in zip(maps, spatial_shapes, grids, strict=True)
    ]
    weights = attention_weights.transpose(1, 2).reshape(batch * heads, 1, queries, -1)
    summed = (torch.cat(samples, dim=3) * weights).sum(3)
    return summed.view(batch, heads * width, queries).transpose(1, 2).contiguous()


def deform_aggregate(
    input: Tensor, offset: Tensor, mask: Tensor, kernel_size: int, padding: int, data_format: str
) -> Tensor:
    """Aggregate with ``grid_sample``, for a square kernel at stride 1."""
    if data_format == "NHWC":
        input, offset, mask = (array.permute(0, 3, 1, 2) for array in (input, offset, mask))
    batch, channels, height, width = input.shape
    size, taps = mask.shape[2:], kernel_size**2
    maps = batch * mask.shape[1] // taps

    def steps(count: int) -> Tensor:
        return torch.arange(count, dtype=offset.dtype, device=offset.device)

    pixels = torch.stack(torch.meshgrid(steps(size[1]), steps(size[0]), indexing="xy")).flatten(1)
    window = torch.cartesian_prod(steps(kernel_size), steps(kernel_size)) - padding + 0.5
    positions = offset.reshape(maps, taps, 2, -1) + (pixels + window[..., None])
    grid = (positions * offset.new_tensor([[2 / width], [2 / height]]) - 1).transpose(2, 3)
    samples = grid_sample(input.reshape(maps, -1, height, width), grid, align_corners=False)
    result = (samples * mask.reshape(maps, 1, taps, -1)).sum(2).view(batch, channels, *size)
    return result.permute(0, 2, 3, 1).contiguous() if data_format == "NHWC" else result


def deform_conv(
    input: Tensor, offset: Tensor, weight: Tensor, bias: Tensor, mask: Tensor, padding: int, data_format: str
) -> Tensor:
    """Sample the columns of a signal or a volume and multiply them, at stride 1 and without groups."""
    (batch, channels, *lengths), size, rank = input.shape, mask.shape[2:], input.ndim - 2

    def indices(shape: Sequence[int]) -> Tensor:
        steps = [torch.arange(count, dtype=offset.dtype, device=offset.device) for count in shape]
        return torch.stack(torch.meshgrid(*steps, indexing="ij"), -1).view(-1, rank)

    centres = indices(weight.shape[2:])[:, None] + indices(size) - padding + 0.5
    positions = offset.reshape(batch, len(centres), rank, -1).transpose(2, 3) + centres
    grid = (positions * offset.new_tensor([2 / length for length in lengths]) - 1).flip(3)
    if rank == 1:
        samples = grid_sample(input[:, :, None], torch.nn.functional.pad(grid, (0, 1)), align_corners=False)
    else:
        samples = grid_sample(input, grid[:, None], align_corners=False)[:, :, 0]
    columns = (samples * mask.flatten(2)[:, None]).reshape(batch, channels * len(centres), -1)
    return (weight.flatten(1) @ columns + bias[:, None]).unflatten(2, size)


def roi_align3d(
    input: Tensor,
    boxes: Tensor,
    output_size: Sequence[int],
    spatial_scale: float,
    sampling_ratio: int,
    aligned: bool,
    data_format: str,
) -> Tensor:
    """Pool aligned boxes that lie on the volume, sorted by index. Those of one volume share a grid."""
    corners = (boxes[:, 1:] * spatial_scale).view(-1, 2, 3) * (2 / boxes.new_tensor(input.shape[:1:-1])) - 1
    lines = []
    for axis, bins in enumerate(reversed(output_size)):
        steps = (torch.arange(bins * sampling_ratio).to(boxes) + 0.5) / (bins * sampling_ratio)
        lines.append(torch.lerp(corners[:, 0, axis, None], corners[:, 1, axis, None], steps))
    x, y, z = lines[0][:, None, None], lines[1][:, None, :, None], lines[2][:, :, None, None]
    grids = torch.stack(torch.broadcast_tensors(x, y, z), -1)
    counts = boxes[:, 0].long().bincount(minlength=len(input)).tolist()
    pooled = [
        avg_pool3d(grid_sample(volume, grid.flatten(0, 1)[None], "bilinear", "border", False), sampling_ratio)
        for volume, grid in zip(input.split(1), grids.split(counts), strict=True)
        if len(grid)
    ]
    return torch.cat([part[0].unflatten(1, (-1, output_size[0])).transpose(0, 1) for part in pooled])
