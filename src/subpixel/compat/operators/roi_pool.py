"""mmcv's RoI pooling, by the maximum and deformable."""

import torch
from torch import Tensor

from subpixel.compat.operators.tensors import check_rois, wide
from subpixel.frameworks.torch.composite import without_autocast
from subpixel.frameworks.torch.layout import with_contiguous_gradient
from subpixel.ops import arguments as check
from subpixel.ops.arguments import IntOrPair
from subpixel.ops.roi_align import roi_align


def roi_pool(input: Tensor, rois: Tensor, output_size: IntOrPair, spatial_scale: float = 1.0) -> Tensor:
    """Take the maximum over the pixels that each bin touches, and 0 for a bin that touches none.

    A box spans ``x1·scale`` to ``(x2 + 1)·scale``. torchvision's ``roi_pool`` rounds it first.
    """
    return pick(input, rois, roi_pool_argmax(input, rois, output_size, spatial_scale))


def pick(input: Tensor, rois: Tensor, argmax: Tensor) -> Tensor:
    """Read the pixels that ``argmax`` numbers in each box's image, and 0 where it is −1."""
    images = rois[:, 0].long().to(input.device)[:, None, None, None]
    channels = torch.arange(input.shape[1], device=input.device)[:, None, None]
    return torch.where(argmax >= 0, input.flatten(2)[images, channels, argmax.clamp(min=0)], 0).contiguous()


def roi_pool_argmax(input: Tensor, rois: Tensor, output_size: IntOrPair, spatial_scale: float) -> Tensor:
    """Find the pixel that each bin of :func:`roi_pool` takes, numbered row by row, or −1."""
    check.float_arrays({"input": input})
    batch, channels, height, width = check.image("input", input, False)
    bins = check.pair("output_size", output_size)
    rois = wide(rois.detach().cpu())
    check_rois(rois, batch)
    top, bottom = _bin_edges(rois[:, 2], rois[:, 4], spatial_scale, bins[0], height)
    left, right = _bin_edges(rois[:, 1], rois[:, 3], spatial_scale, bins[1], width)
    filled = (bottom > top)[:, :, None] & (right > left)[:, None, :]

    planes = input.flatten(2)
    images = rois[:, 0].long()
    winners = torch.zeros(len(rois), channels, *bins, dtype=torch.long, device=input.device)
    for box in filled.flatten(1).any(1).nonzero()[:, 0].tolist():
        rows, columns = _bin_pixels(top[box], bottom[box]), _bin_pixels(left[box], right[box])
        pixels = (rows[:, None, :, None] * width + columns[None, :, None, :]).flatten(2).to(input.device)
        best = planes[int(images[box])].detach()[:, pixels].argmax(3, keepdim=True)
        winners[box] = pixels.expand(channels, -1, -1, -1).gather(3, best)[..., 0]
    return torch.where(filled[:, None].to(input.device), winners, -1)


def _bin_edges(low: Tensor, high: Tensor, scale: float, bins: int, size: int) -> tuple[Tensor, Tensor]:
    """Return each bin's first pixel and the one after its last, as (K, bins). A reversed box has none."""
    start = low * scale
    length = (high + 1) * scale - start
    edges = torch.arange(bins + 1) * (length / bins)[:, None] + start[:, None]
    edges = torch.where((length > 0)[:, None], edges, 0).nan_to_num().clamp(0, size)
    return edges[:, :-1].floor().long(), edges[:, 1:].ceil().long()


def _bin_pixels(first: Tensor, end: Tensor) -> Tensor:
    """List the pixels of each bin, with the last repeated up to the longest bin's count."""
    steps = torch.arange(int((end - first).max()))
    return torch.minimum(first[:, None] + steps, end[:, None] - 1).clamp(min=0)


def deform_roi_pool(
    input: Tensor, rois: Tensor, offset: Tensor | None, output_size: IntOrPair, spatial_scale: float = 1.0,
    sampling_ratio: int = 0, gamma: float = 0.1,
) -> Tensor:  # fmt: skip
    """Run aligned RoI Align with each bin moved by ``gamma`` × the box's sides × ``offset``.

    ``offset`` is (K, 2, PH, PW), x first. Each bin is pooled as a box of its own.
    """
    check.float_arrays({"input": input, "rois": rois}, {"offset": offset})
    check_rois(rois)
    input = with_contiguous_gradient(input)
    height, width = check.pair("output_size", output_size)
    if offset is None or offset.shape == (0,):
        with without_autocast(input):
            return roi_align(
                input, rois, (height, width), spatial_scale, sampling_ratio, True, data_format="NCHW"
            )
    check.shape("offset", offset, (len(rois), 2, height, width), "x and y for each bin")

    rois = rois.detach().to(torch.promote_types(input.dtype, torch.float32))[:, None, None]
    corners = rois[..., 1:] * check.real("spatial_scale", spatial_scale)
    sides = _length(corners[..., :2], corners[..., 2:])
    length = sides / sides.new_tensor([width, height])
    cells = torch.meshgrid(*(torch.arange(n, device=rois.device) for n in (width, height)), indexing="xy")
    moves = check.real("gamma", gamma) * sides * offset.permute(0, 2, 3, 1).to(rois.dtype)
    low = corners[..., :2] + moves + torch.stack(cells, 2) * length
    high = low + length
    if check.integer("sampling_ratio", sampling_ratio) <= 0:
        # Rounding must not change the number of samples, as it would for a bin of whole pixels.
        wrong = (length.ceil() - _length(low, high).ceil()).sign()
        rounding = 2 * torch.finfo(low.dtype).eps * (low.abs() + high.abs() + 1)
        high = high + (wrong * rounding).detach().nan_to_num()
    boxes = torch.cat([rois[..., :1].expand(-1, height, width, 1), low, high], 3).flatten(0, 2)
    with without_autocast(input):
        pooled = roi_align(input, boxes, 1, 1.0, sampling_ratio, True, box_grad=True, data_format="NCHW")
    return pooled.view(len(rois), height, width, input.shape[1]).permute(0, 3, 1, 2).contiguous()


def _length(low: Tensor, high: Tensor) -> Tensor:
    """Measure a box's sides with the rounding of aligned RoI Align."""
    return (high - 0.5) - (low - 0.5)
