"""Small checks and conversions of tensors that several operators need."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from subpixel.frameworks.torch import internals
from subpixel.ops import arguments as check


def wide(tensor: Tensor) -> Tensor:
    """Convert a 16-bit tensor to float32, and return any other float tensor as it is."""
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))


def crop(images: Tensor, start: Sequence[int], size: Sequence[int]) -> Tensor:
    """Cut a rectangle out of the last two axes. It may reach beyond them, where it holds zeros."""
    top, left = (max(-first, 0) for first in start)
    bottom, right = (max(start[i] + size[i] - images.shape[i - 2], 0) for i in range(2))
    if top or left or bottom or right:
        images = torch.nn.functional.pad(images, (left, right, top, bottom))
    return images.narrow(-2, start[0] + top, size[0]).narrow(-1, start[1] + left, size[1])


def is_known_finite(image: Tensor) -> bool:
    """Say whether all values are finite. Say no where looking would stall a GPU or disturb a trace."""
    if not (image.is_cpu and internals.is_plain(image)):
        return False
    return math.isfinite(image.detach().sum(dtype=torch.promote_types(image.dtype, torch.float32)))


def check_rois(rois: Tensor, batch: int | None = None) -> None:
    """Check that ``rois`` is (K, 5) and, if ``batch`` is given, that each row names one of its images."""
    check.shape("rois", rois, (*rois.shape[:1], 5), "image index, x1, y1, x2, y2")
    if batch is not None and not ((rois[:, 0] >= 0) & (rois[:, 0] < batch)).all():
        raise ValueError(f"rois must have image indices from 0 to {batch - 1}")
