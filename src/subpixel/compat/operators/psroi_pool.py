"""DCNv2's deformable, position-sensitive RoI pooling, as deformable attention with one level.

1. A box's corners are rounded. It spans ``x1·scale − 0.5`` to ``(x2 + 1)·scale − 0.5``, and at least 0.1.
2. Each bin moves by ``trans_std`` times the box's size times its part's (x, y) offset. Each class, an equal
   run of the result's channels, has offsets of its own.
3. A bin's samples start at its corner. Those more than half a pixel outside the map are left out of its
   mean, and the others are clamped to the map. A sample on a whole coordinate has no slope along that axis.
4. With G = ``group_size``, channel c of a bin in cell (i, j) of G × G reads channel ``(c·G + i)·G + j``.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from subpixel.compat.operators import passes
from subpixel.compat.operators.tensors import check_rois, is_known_finite
from subpixel.core.call import Call
from subpixel.ops import arguments as check
from subpixel.ops.deform_attention import deform_attention
from subpixel.ops.public import BINDERS

MOST_SAMPLES = 2**28


class Settings(NamedTuple):
    """The numbers that DCNv2's compiled functions take after the tensors, in their order."""

    no_trans: bool | int  # whether to ignore the offsets
    spatial_scale: float
    output_dim: int
    group_size: int
    pooled_size: int
    part_size: int
    sample_per_part: int
    trans_std: float


class Pooling:
    """One checked call. The bins are queries: a row for each image, as long as the busiest one needs."""

    def __init__(self, input: Tensor, rois: Tensor, offset: Tensor, settings: Settings) -> None:
        self.input, self.offset, self.settings = input, offset, settings
        self.classes = _check(input, rois, offset, settings)
        # A whole coordinate reads one pixel. Where the next may be infinite, it lands between two copies.
        self.copies = 1 if is_known_finite(input) else 2
        self.rois = rois.detach().to(torch.promote_types(input.dtype, torch.float32))
        images = rois[:, 0].long()
        ranks = (images[:, None] == torch.arange(len(input), device=images.device)).cumsum(0)
        self.places = images, ranks.gather(1, images[:, None])[:, 0] - 1
        self.row = int(ranks.max()) if ranks.numel() else 0
        bins = settings.pooled_size
        self.shape = len(rois), settings.output_dim, bins, bins
        samples = max(len(input) * self.row, 1) * self.classes * (bins * settings.sample_per_part) ** 2
        if samples > MOST_SAMPLES:
            raise ValueError(
                f"rois, pooled_size and sample_per_part ask for {samples} samples, over {MOST_SAMPLES}"
            )

    def forward(self) -> Tensor:
        """Return the (K, output_dim, bins, bins) result, which is differentiable."""
        pooled = passes.forward(self._bind, self.input, self.offset)
        pooled = pooled.view(len(self.input), self.row, *self.shape[2:], self.shape[1])
        return pooled[self.places].permute(0, 3, 1, 2).contiguous()

    def counts(self) -> Tensor:
        """Count the samples that each value of the result is the mean of."""
        (_, across), (_, down) = self._axes(self.offset)
        counts = (across.sum(4) * down.sum(4)).permute(0, 3, 1, 2).to(self.input.dtype)
        return counts.repeat_interleave(self.shape[1] // self.classes, 1).contiguous()

    def backward(self, grad: Tensor) -> list[Tensor]:
        """Return the gradients of the input and the offset."""
        check.float_arrays({"input": self.input, "grad_output": grad})
        check.shape("grad_output", grad, self.shape, "the result's")
        grad = self._by_image(grad.permute(0, 2, 3, 1)).flatten(2, 3)
        grad = grad.flatten(1, 2) if self.settings.group_size == 1 else grad.flatten(2)
        return passes.backward(self._bind, grad, self.input, self.offset, wanted=(0, 1))

    def _by_image(self, rows: Tensor) -> Tensor:
        """Sort a row for each box into (N, most boxes of an image, ...), padded with zeros."""
        return rows.new_zeros(len(self.input), self.row, *rows.shape[1:]).index_put(self.places, rows)

    def _axes(self, offset: Tensor) -> list[tuple[Tensor, Tensor]]:
        """For x and y, give the locations and whether they count, as (K, bins, bins, classes, samples)."""
        settings, rois, bins = self.settings, self.rois, self.settings.pooled_size
        corners = rois[:, 1:].trunc()
        corners = corners + (2 * (rois[:, 1:] - corners)).trunc()  # halves go away from zero
        starts = corners[:, :2] * settings.spatial_scale - 0.5
        sides = ((corners[:, 2:] + 1) * settings.spatial_scale - 0.5 - starts).clamp(min=0.1)
        index = torch.arange(bins).to(rois)
        if settings.no_trans:
            moves = rois.new_zeros(len(rois), 1, 2, bins, bins)
        else:
            parts = (index / bins * settings.part_size).long()  # in floats, to round as the original does
            moves = offset[: len(rois), :, parts[:, None], parts].unflatten(1, (self.classes, 2))
            moves = moves.to(rois.dtype) * settings.trans_std

        axes, steps = [], torch.arange(settings.sample_per_part).to(rois)
        for axis, cell in enumerate((index[:, None, None], index[:, None, None, None])):
            start, side = (pair[:, axis, None, None, None, None] for pair in (starts, sides))
            length, move = self.input.shape[3 - axis], moves[:, :, axis, :, :, None].movedim(1, 3)
            at = cell * (side / bins) + start + move * side + steps * (side / bins / len(steps))
            counted = ~((at < -0.5) | (at > length - 0.5))
            at, length = at.clamp(0, length - 1), length * self.copies
            # Scaling to a location rounds, which must not take a sample to its neighbours' slope.
            part, margin = at.detach().frac(), 2 * length * torch.finfo(at.dtype).eps
            whole = at.detach() - part
            at = torch.where(part == 0, at.detach(), at + (part.clamp(margin, 1 - margin) - part))
            if self.copies == 2:
                at = at + torch.where(part == 0, 0.5, 1) + whole
            axes.append(((at + 0.5) / length, counted))
        return axes

    def _bind(self, input: Tensor, offset: Tensor) -> Call:
        """Return the call of deformable attention that sums each bin's samples."""
        (x, across), (y, down) = self._axes(offset)
        locations = torch.stack(torch.broadcast_tensors(x[..., None, :], y[..., None]), 6).flatten(4, 5)
        counted = (across[..., None, :] & down[..., None]).flatten(4)
        weights = counted.to(x.dtype) / counted.sum(4, keepdim=True).clamp(min=1)
        weights = torch.where(locations.detach().isnan().any(5), math.nan, weights)
        locations = self._by_image(torch.where(counted[..., None], locations.nan_to_num(0.5), -1.0))

        cells, bins, channels = self.settings.group_size, self.settings.pooled_size, self.settings.output_dim
        if self.copies == 2:
            input = input.repeat_interleave(2, 2).repeat_interleave(2, 3)
        planes = input[:, : channels * cells**2].flatten(2).unflatten(1, (channels, cells**2))
        if cells > 1:  # each bin is a head, with its cell's channels
            cell = torch.arange(bins, device=input.device) * cells // bins
            planes = planes[:, :, (cell[:, None] * cells + cell).flatten()]
        by_class = self.classes, channels // self.classes
        value = planes.permute(0, 3, 2, 1).unflatten(3, by_class).flatten(2, 3)
        samples = len(input), self.row * bins**2 // planes.shape[2], value.shape[2], 1, weights.shape[4]
        return BINDERS[deform_attention](
            value, [input.shape[2:]], locations.view(*samples, 2), self._by_image(weights).view(samples)
        )


def _check(input: Tensor, rois: Tensor, offset: Tensor, settings: Settings) -> int:
    """Check the arguments, and return the number of classes."""
    check.float_arrays({"input": input, "rois": rois, "offset": offset})
    batch, channels, *size = check.image("input", input, False)
    check.has_pixels(*size)
    for name in ("output_dim", "group_size", "pooled_size", "part_size", "sample_per_part"):
        check.integer(name, getattr(settings, name), 1)
    for name in ("spatial_scale", "trans_std"):
        check.real(name, getattr(settings, name))
    if channels < (needed := settings.output_dim * settings.group_size**2):
        raise ValueError(f"input has {channels} channels, expected output_dim × group_size² = {needed}")
    check_rois(rois, batch)
    if settings.no_trans:
        return 1
    check.rank("offset", offset, 4, "K, 2·classes, part_size, part_size")
    classes, parts = max(offset.shape[1] // 2, 1), settings.part_size
    shape = max(len(offset), len(rois)), 2 * classes, parts, parts
    check.shape("offset", offset, shape, "at least K, 2·classes, part_size, part_size")
    if settings.output_dim % classes:
        raise ValueError(
            f"offset has {classes} classes, expected a divisor of output_dim = {settings.output_dim}"
        )
    return classes
