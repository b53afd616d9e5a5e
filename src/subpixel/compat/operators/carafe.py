"""mmcv's CARAFE upsampling, as one call of ``deform_aggregate``."""

import torch
import torch.nn.functional as F
from torch import Tensor

from subpixel.compat.operators.tensors import is_known_finite
from subpixel.frameworks.torch.composite import without_autocast
from subpixel.ops import arguments as check
from subpixel.ops.deform_aggregate import deform_aggregate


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
