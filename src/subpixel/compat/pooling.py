"""RoI Align as the compiled operators of torchvision and mmcv take it."""

from collections.abc import Callable

import torch
from torch import Tensor

from subpixel.compat.extensions import passes
from subpixel.core.call import Call
from subpixel.ops import arguments as check
from subpixel.ops.public import BINDERS
from subpixel.ops.roi_align import roi_align


def binder(
    rois: Tensor,
    size: tuple[int, int],
    scale: float,
    ratio: int,
    aligned: bool,
    mode: str = "avg",
    sensitive: bool = False,
) -> Callable[[Tensor], Call]:
    """For :mod:`passes`. It checks first whatever the operator would explain by options of its own."""

    def bind(input: Tensor) -> Call:
        check.float_arrays({"input": input, "rois": rois})
        channels, (height, width) = check.image("input", input, False)[1], check.pair("output_size", size)
        check.shape("rois", rois, (*rois.shape[:1], 5), "image index, x1, y1, x2, y2")
        if sensitive and channels % (height * width):
            raise ValueError(f"input has {channels} channels, expected a multiple of {height}×{width} bins")
        return BINDERS[roi_align](
            input, rois, size, scale, ratio, aligned,
            mode=mode, position_sensitive=sensitive, data_format="NCHW",
        )  # fmt: skip

    return bind


def argmax(bind: Callable[[Tensor], Call], input: Tensor) -> list[Tensor]:
    """The y and x of each bin's largest sample, moved into the map; −1 if it reads no pixel.

    The operator picks its maxima by one image and reads another, which here holds the coordinates.
    """
    image = passes.wide(input.detach())
    call = bind(image)

    def read(coordinates: Tensor) -> Tensor:
        ramp = coordinates.expand_as(image).contiguous()
        return passes.forward(lambda ramp: call._replace(arrays=(ramp, *call.arrays[1:])), ramp)

    rows, columns = (torch.arange(length).to(image) for length in image.shape[2:])
    inside = read(image.new_ones(())) > 0
    return [read(coordinates).where(inside, -1) for coordinates in (rows[:, None], columns)]


def read_at(input: Tensor, images: Tensor, y: Tensor, x: Tensor) -> Tensor:
    """Each box's samples at the (K, C, PH, PW) positions of :func:`argmax`, or of mmcv's own kernel."""
    height, width = input.shape[2:]
    inside = (y > -1) & (y <= height) & (x >= -1) & (x <= width) & (images >= 0)[:, None, None, None]
    planes = (
        images.clamp(min=0)[:, None, None, None],
        torch.arange(y.shape[1], device=y.device)[:, None, None],
    )

    def taps(position: Tensor, length: int) -> list[tuple[Tensor, Tensor]]:
        position = passes.wide(position).where(inside, 0).clamp(0, length - 1)
        low, part = position.long(), position.frac()
        return [(low, 1 - part), ((low + 1).clamp(max=length - 1), part)]

    corners = [
        input[(*planes, row, column)] * (down * across)
        for row, down in taps(y, height)
        for column, across in taps(x, width)
    ]
    return torch.stack(corners).sum(0).where(inside, 0)
