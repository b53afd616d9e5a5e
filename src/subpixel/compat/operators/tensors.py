"""Small checks and conversions of tensors that several operators need."""

import math

import torch
from torch import Tensor

from subpixel.frameworks.torch import internals
from subpixel.ops import arguments as check


def wide(tensor: Tensor) -> Tensor:
    """Convert a 16-bit tensor to float32, and return any other float tensor as it is."""
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))


def is_known_finite(image: Tensor) -> bool:
    """Whether no value is NaN or infinite. It is False where looking would stall a GPU or disturb a trace."""
    if not (image.is_cpu and internals.is_plain(image)):
        return False
    return math.isfinite(image.detach().sum(dtype=torch.promote_types(image.dtype, torch.float32)))


def check_rois(rois: Tensor, batch: int | None = None) -> None:
    """Check that ``rois`` is (K, 5) and, if ``batch`` is given, that each row names one of its images."""
    check.shape("rois", rois, (*rois.shape[:1], 5), "image index, x1, y1, x2, y2")
    if batch is not None and not ((rois[:, 0] >= 0) & (rois[:, 0] < batch)).all():
        raise ValueError(f"rois must have image indices from 0 to {batch - 1}")
