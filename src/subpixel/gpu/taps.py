"""The taps of the deformable operators, as the host describes them to a kernel.

Convolution, aggregation and attention differ only in these numbers. On each axis, tap i of output
pixel o lies at ``o·stride + origin + scale·(i·dilation − centre + offset)``.
"""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from subpixel.gpu import buffers

# Views offsets or masks, given the length of the leading axis, as (lead, N, groups, taps, pixels).
Arrange = Callable[[Tensor, int], Tensor]


class Field(NamedTuple):
    """Offsets or masks, and their strides. The leading axis holds components, or the terms of a jet."""

    data: Tensor
    lead: int
    image: int
    group: int
    tap: int
    pixel: int
    present: bool
    jet: bool


class Window(NamedTuple):
    """Where the taps lie at zero offset, and the rule at the border."""

    height: int
    width: int
    pixels: int  # of one output image
    row: int  # the width of the output
    groups: int
    taps: int
    stride_y: int = 0
    stride_x: int = 0
    origin_y: int = 0
    origin_x: int = 0
    dilation_y: int = 0
    dilation_x: int = 0
    centre_y: int = 0
    centre_x: int = 0
    minor: int = 1  # the taps along the axis that is numbered first
    skipped: int = 0  # the place in the grid that has no tap, or one past them all
    x_first: bool = True  # offsets are (x, y), and taps are numbered column by column
    closed: bool = False  # these two are from a core.borders.Border: its includes_low,
    clamped: bool = False  # and its clamps


class Taps(NamedTuple):
    offset: Field
    mask: Field
    window: Window


class Slopes(NamedTuple):
    """Where the gradients of offsets and masks go."""

    offset: Field
    mask: Field


def sliding_window(image: Tensor, offset: Tensor, taps: int, options: Any) -> Window:
    """The window over an (N, C, H, W) image, for options with a stride, a padding and a dilation."""
    (stride_y, stride_x), (top, _, left, _), (dy, dx) = options.stride, options.padding, options.dilation
    _, channels, height, width = offset.shape
    return Window(
        image.shape[2], image.shape[3], height * width, width, channels // (2 * taps), taps,
        stride_y, stride_x, -top, -left, dy, dx, skipped=taps,
    )  # fmt: skip


def from_channels(window: Window) -> Arrange:
    """How to arrange the (N, C, Ho, Wo) offsets and masks of a sliding window."""

    def arrange(tensor: Tensor, lead: int) -> Tensor:
        if lead == 2:
            return tensor.flatten(2).unflatten(1, (window.groups, window.taps, 2)).movedim(3, 0)
        return (tensor if lead == 4 else tensor[None]).flatten(3).unflatten(2, (window.groups, window.taps))

    return arrange


def describe(
    offset: Tensor, mask: Tensor | None, window: Window, arrange: Arrange, dtype: torch.dtype, jet: bool
) -> Taps:
    """The taps for an image of ``dtype``."""
    wide = buffers.sum_dtype(dtype)
    offsets = _field(arrange(offset.to(wide), 2))
    if mask is None:
        return Taps(offsets, _absent(offsets), window)
    return Taps(offsets, _field(arrange(mask.to(wide), 4 if jet else 1), jet), window)


@contextlib.contextmanager
def slopes(d_offset: Tensor | None, d_mask: Tensor | None, taps: Taps, arrange: Arrange) -> Iterator[Slopes]:
    """The fields that a kernel fills in place of these dense gradients."""
    with contextlib.ExitStack() as stack:

        def field(destination: Tensor | None, lead: int, jet: bool = False) -> Field:
            if destination is None:
                return _absent(taps.offset)
            written = stack.enter_context(buffers.written_as(destination, taps.offset.data.dtype))
            return _field(arrange(written, lead), jet)

        yield Slopes(field(d_offset, 2), field(d_mask, 4 if taps.mask.jet else 1, taps.mask.jet))


def _field(view: Tensor, jet: bool = False) -> Field:
    lead, image, group, tap, pixel = view.stride()
    return Field(view, lead, image, group, tap, pixel, True, jet)


def _absent(like: Field) -> Field:
    return like._replace(present=False, jet=False)
