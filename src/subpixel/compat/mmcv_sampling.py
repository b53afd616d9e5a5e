"""mmcv's CARAFE and deformable RoI pooling, each as one call of an operator of ours."""

import torch
import torch.nn.functional as F
from torch import Tensor

from subpixel.compat.rotated import is_known_finite
from subpixel.frameworks.torch.composite import without_autocast
from subpixel.frameworks.torch.layout import with_contiguous_gradient
from subpixel.ops import arguments as check
from subpixel.ops.arguments import IntOrPair
from subpixel.ops.deform_aggregate import deform_aggregate
from subpixel.ops.roi_align import roi_align


def carafe(features: Tensor, masks: Tensor, kernel_size: int, group_size: int, scale_factor: int) -> Tensor:
    """Output (y, x) sums the pixels around (y // scale, x // scale), weighted by its masks, row by row."""
    check.float_arrays({"features": features, "masks": masks})
    batch, channels, height, width = check.image("features", features, False)
    kernel, groups = check.integer("kernel_size", kernel_size, 1), check.integer("group_size", group_size, 1)
    scale = check.integer("scale_factor", scale_factor, 1)
    if kernel % 2 == 0:
        raise ValueError(f"kernel_size must be odd, got {kernel}")
    if channels % groups:
        raise ValueError(f"group_size must divide the {channels} channels of features, got {groups}")
    size = height * scale, width * scale
    check.shape("masks", masks, (batch, groups * kernel**2, *size), "group_size·kernel_size² an output pixel")

    # Padding stretches a window of stride 1 over the whole output, and whole offsets bring each tap back.
    # They also turn taps that are numbered by column into mmcv's order.
    rows, columns, taps = (torch.arange(n, device=features.device) for n in (*size, kernel**2))
    turn = (taps % kernel - taps // kernel).repeat(groups)[:, None]
    dtype = torch.promote_types(features.dtype, torch.float32)
    dx, dy = (columns // scale - columns + turn).to(dtype), (rows // scale - rows - turn).to(dtype)
    offset = torch.stack(torch.broadcast_tensors(dx[:, None], dy[:, :, None]), 1).flatten(0, 1)
    reach = kernel // 2
    padding = reach, reach + size[0] - height, reach, reach + size[1] - width
    step = 1
    if not is_known_finite(features):  # a tap also reads the next pixels, with weight 0: make those zeros
        features = F.pad(features[:, :, :, None, :, None], (0, 1, 0, 0, 0, 1)).flatten(4).flatten(2, 3)
        step, offset = 2, 2 * offset
    window = kernel, step, [step * side for side in padding], step
    with without_autocast(features):
        return deform_aggregate(
            features, offset.expand(batch, -1, -1, -1), masks, *window, data_format="NCHW"
        ).contiguous()


def deform_roi_pool(
    input: Tensor,
    rois: Tensor,
    offset: Tensor | None,
    output_size: IntOrPair,
    spatial_scale: float = 1.0,
    sampling_ratio: int = 0,
    gamma: float = 0.1,
) -> Tensor:
    """Aligned RoI Align whose bins move by ``gamma`` × the box's sides × ``offset``, (K, 2, PH, PW), x first.

    Each bin is pooled as a box of its own.
    """
    check.float_arrays({"input": input, "rois": rois}, {"offset": offset})
    check.rank("rois", rois, 2, "K, 5")
    check.shape("rois", rois, (len(rois), 5), "image index, x1, y1, x2, y2")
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
    """Rounded as aligned RoI Align rounds it."""
    return (high - 0.5) - (low - 0.5)
