"""Calls that subpixel refuses, and on which a compiled original would crash or read beyond a tensor.

Each function takes subpixel's refusal and then the call's arguments. It raises for such a call, and returns
for one that the original may be given, to serve or to refuse.
"""

import math
import numbers
from typing import Any

import torch
from torch import Tensor

from subpixel.compat.errors import Mismatch


def roi_align(refusal: Exception, input: Any, boxes: Any, output_size: Any, scale: Any, *_: Any) -> None:
    if isinstance(boxes, (list, tuple)) and all(_has_columns(part, 4) for part in boxes):
        for image, part in enumerate(boxes):
            roi_align(refusal, input, torch.cat([torch.full_like(part[:, :1], image), part], 1), 1, scale)
    if not (isinstance(input, Tensor) and input.ndim >= 4 and _has_columns(boxes, 5) and len(boxes)):
        return
    if boxes.numel() != 5 * len(boxes):
        raise Mismatch(f"boxes has shape {tuple(boxes.shape)}, expected (K, 5)") from None
    if not input.shape[2:].numel():
        raise Mismatch(f"input must have at least one pixel, got shape {tuple(input.shape)}") from None
    rows = boxes.detach().reshape(-1, 5).cpu().double()
    for image in rows[:, 0].tolist():
        if not -1 < image < len(input):
            raise Mismatch(
                f"boxes has image index {image:g}, expected one from 0 to {len(input) - 1}"
            ) from None
    if isinstance(scale, (numbers.Real, Tensor)) and not ((rows[:, 1:] * float(scale)).abs() < 2**31).all():
        raise Mismatch(f"boxes times spatial_scale = {scale} must be finite, and below 2³¹") from None


def ps_roi_align(refusal: Exception, input: Any, boxes: Any, output_size: Any, *rest: Any) -> None:
    if _has_zero(output_size):
        raise Mismatch(f"output_size must be at least 1, got {output_size}") from None
    roi_align(refusal, input, boxes, output_size, *rest)


def deform_conv2d(
    refusal: Exception, input: Any, offset: Any, weight: Any, bias: Any, stride: Any, *_: Any
) -> None:
    if _has_zero(stride):
        raise Mismatch(f"stride must be at least 1, got {stride}") from None
    if _has_columns(input, 0):
        raise Mismatch(f"input must have at least one channel, got shape {tuple(input.shape)}") from None


def mmcv_kernel(refusal: Exception, given: dict[str, Any]) -> None:
    """mmcv's kernels check little, so they get only calls whose tensors are large enough.

    ``given`` has the arguments by name. The refusal is already of the type that the kernels raise.
    """
    result = given.get("output", given.get("grad_output", given.get("gradOutput")))
    image = given.get("input", given.get("grad_input"))
    if not (isinstance(image, Tensor) and isinstance(result, Tensor) and image.ndim == result.ndim == 4):
        raise refusal
    if "rois" in given:
        rois, size = given["rois"], (given["aligned_height"], given["aligned_width"])
        buffers = [result, *[given[name] for name in ("argmax_y", "argmax_x") if given["pool_mode"] == 0]]
        if not _has_columns(rois, 5) or any(x.shape != (len(rois), image.shape[1], *size) for x in buffers):
            raise refusal
        return roi_align(refusal, image, rois, size, given["spatial_scale"])
    divisors = "group", "deformable_group", "stride_h", "stride_w", "im2col_step"
    if any(given.get(name, 1) < 1 for name in divisors):
        raise refusal
    if "mask" in given:  # the convolution without one checks its shapes
        groups, (batch, channels) = given["deformable_group"], image.shape[:2]
        samples = groups * given["kernel_h"] * given["kernel_w"] * math.prod(result.shape[2:])
        for name, each in {"offset": 2, "grad_offset": 2, "mask": 1, "grad_mask": 1}.items():
            if name in given and (len(given[name]) < batch or given[name].shape[1:].numel() < each * samples):
                raise refusal
        if channels < groups or channels % groups:
            raise refusal


def _has_columns(tensor: Any, count: int) -> bool:
    return isinstance(tensor, Tensor) and tensor.shape[1:2] == (count,)


def _has_zero(lengths: Any) -> bool:
    """Of an integer or a sequence of them, in any of the types that the originals take."""
    parts = lengths.tolist() if hasattr(lengths, "tolist") else lengths
    return 0 in (parts if isinstance(parts, (list, tuple)) else [parts])
