"""RoI Align as torchvision and mmcv take it, in their Python functions and their compiled operators."""

import numbers
from collections.abc import Sequence
from typing import TypeGuard

import torch
from torch import Tensor

from subpixel.compat.hooks.errors import Mismatch
from subpixel.compat.operators import passes
from subpixel.compat.operators.tensors import check_rois, wide
from subpixel.core.call import Call
from subpixel.frameworks.torch.layout import with_contiguous_gradient
from subpixel.ops import arguments as check
from subpixel.ops.arguments import IntOrPair
from subpixel.ops.public import BINDERS
from subpixel.ops.roi_align import roi_align
from subpixel.ops.roi_align.checks import Mode

Boxes = Tensor | Sequence[Tensor]


def pool(
    input: Tensor, boxes: Boxes, size: IntOrPair, scale: float, ratio: int, aligned: bool, mode: Mode = "avg",
    sensitive: bool = False,
) -> Tensor:  # fmt: skip
    """Run RoI Align, differentiably, with the contiguous gradient that the originals give the input."""
    return roi_align(
        with_contiguous_gradient(input), boxes, size, scale, ratio, aligned,
        mode=mode, position_sensitive=sensitive, data_format="NCHW",
    )  # fmt: skip


def bind(
    input: Tensor, rois: Tensor, size: tuple[int, int], scale: float, ratio: int, aligned: bool,
    mode: str = "avg", sensitive: bool = False,
) -> Call:  # fmt: skip
    """Return the operator's call. Check first what its errors would explain by options that only it has."""
    check.float_arrays({"input": input, "rois": rois})
    channels, (height, width) = check.image("input", input, False)[1], check.pair("output_size", size)
    check_rois(rois)
    if sensitive and channels % (height * width):
        raise ValueError(f"input has {channels} channels, expected a multiple of {height}×{width} bins")
    return BINDERS[roi_align](
        input, rois, size, scale, ratio, aligned, mode=mode, position_sensitive=sensitive, data_format="NCHW"
    )


def argmax(call: Call, image: Tensor) -> list[Tensor]:
    """Find the y and x of each bin's largest sample in a call on ``image``; −1 if it reads no pixel.

    The operator picks its maxima by one image and reads another, which here holds the coordinates.
    """

    def read(coordinates: Tensor) -> Tensor:
        ramp = coordinates.expand_as(image).contiguous()
        return passes.forward(lambda ramp: call._replace(arrays=(ramp, *call.arrays[1:])), ramp)

    rows, columns = (torch.arange(length).to(image) for length in image.shape[2:])
    inside = read(image.new_ones(())) > 0
    return [read(coordinates).where(inside, -1) for coordinates in (rows[:, None], columns)]


def read_at(input: Tensor, images: Tensor, y: Tensor, x: Tensor) -> Tensor:
    """Sample each box's image at the (K, C, PH, PW) positions of :func:`argmax`, or of mmcv's kernel."""
    height, width = input.shape[2:]
    inside = (y > -1) & (y <= height) & (x >= -1) & (x <= width) & (images >= 0)[:, None, None, None]
    planes = (
        images.clamp(min=0)[:, None, None, None],
        torch.arange(y.shape[1], device=y.device)[:, None, None],
    )

    def taps(position: Tensor, length: int) -> list[tuple[Tensor, Tensor]]:
        position = wide(position).where(inside, 0).clamp(0, length - 1)
        low, part = position.long(), position.frac()
        return [(low, 1 - part), ((low + 1).clamp(max=length - 1), part)]

    corners = [
        input[(*planes, row, column)] * (down * across)
        for row, down in taps(y, height)
        for column, across in taps(x, width)
    ]
    return torch.stack(corners).sum(0).where(inside, 0)


def check_safe(input: object, boxes: object, scale: object) -> None:
    """Raise for boxes on which a compiled RoI Align would crash or read beyond a tensor."""
    if isinstance(boxes, (list, tuple)) and all(has_columns(part, 4) for part in boxes):
        for image, part in enumerate(boxes):
            check_safe(input, torch.cat([torch.full_like(part[:, :1], image), part], 1), scale)
    if not (isinstance(input, Tensor) and input.ndim >= 4 and has_columns(boxes, 5) and len(boxes)):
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


def has_columns(tensor: object, count: int) -> TypeGuard[Tensor]:
    """Say whether this is a tensor whose second axis has that length."""
    return isinstance(tensor, Tensor) and tensor.shape[1:2] == (count,)
