"""The taps of the deformable operators, as the host describes them to a kernel.

Convolution, aggregation and attention differ only in these numbers. On each axis, tap i of output o lies
at ``o·stride + origin + scale·(i·dilation − centre + offset)``. Axes are listed in the order of an
offset's components, and taps are numbered with the last of them fastest.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from torch import Tensor

from subpixel.core.borders import Bounds
from subpixel.gpu import buffers


class Field(NamedTuple):
    """Offsets, masks or their gradient, with strides. ``lead`` is that of components, or a jet's terms."""

    data: Tensor
    lead: int
    image: int
    group: int
    tap: int
    pixel: int
    present: bool


class WindowAxis(NamedTuple):
    """One axis of the image, and how the window moves along it."""

    length: int
    step: int  # in the image, in pixels
    outputs: int = 1
    every: int = 1  # the output pixels from one of those to the next
    taps: int = 1
    stride: int = 0
    origin: int = 0
    dilation: int = 0
    centre: int = 0


class Window(NamedTuple):
    area: int  # of an image,
    pixels: int  # and of an output image
    groups: int
    taps: int
    skipped: int  # the place in the grid that has no tap, or one past them all
    closed: bool  # these two are from a core.borders.Bounds: its includes_low,
    clamped: bool  # and its clamps


class Deformation(NamedTuple):
    """The offsets and the mask, with the window that they deform."""

    offset: Field
    mask: Field
    window: Window
    axes: tuple[WindowAxis, ...]


class Slopes(NamedTuple):
    """Where the gradients of offsets and masks go."""

    offset: Field
    mask: Field


# From offsets or masks, and whether they are offsets: the field.
Arrange = Callable[[Tensor, bool], Field]


class Sampling(NamedTuple):
    """All that the kernels need to know of an operator's call, but for the image."""

    taps: Deformation
    arrange: Arrange
    terms: int  # of the mask: more than 1 for a jet
    scale: float = 1.0
    shapes: Tensor | None = None  # the (height, width) of each level of a pyramid, which then set the scale

    def slopes(self, d_offset: Tensor | None, d_mask: Tensor | None) -> Slopes:
        return Slopes(
            _absent(self.taps.offset) if d_offset is None else self.arrange(d_offset, True),
            _absent(self.taps.mask) if d_mask is None else self.arrange(d_mask, False),
        )


def describe(
    offset: Tensor,
    mask: Tensor | None,
    window: Window,
    axes: Sequence[WindowAxis],
    arrange: Arrange,
    jet: bool,
) -> Sampling:
    offsets = arrange(offset, True)
    masks = _absent(offsets) if mask is None else arrange(mask, False)
    return Sampling(Deformation(offsets, masks, window, tuple(axes)), arrange, 2 ** len(axes) if jet else 1)


def sliding(
    image: Tensor, offset: Tensor, kernel: Sequence[int], count: int, options: Any, border: Bounds
) -> tuple[Window, list[WindowAxis], Arrange]:
    """Describe ``count`` taps that slide over an (N, C, ...) image by the options' window."""
    size, outputs, rank = image.shape[2:], offset.shape[2:], image.ndim - 2
    axes = [
        WindowAxis(
            size[a], math.prod(size[a + 1 :]), outputs[a], math.prod(outputs[a + 1 :]),
            kernel[a], options.stride[a], -options.padding[2 * a], options.dilation[a],
        )
        for a in range(rank)
    ]  # fmt: skip

    def arrange(tensor: Tensor, is_offset: bool) -> Field:
        view = buffers.flat(tensor, tensor.ndim - rank)
        term, item, channel, pixel = (0, *view.stride())[-4:]
        lead, tap = (channel, rank * channel) if is_offset else (term, channel)
        return Field(view, lead, item, count * tap, tap, pixel, True)

    groups = offset.shape[1] // (rank * count)
    window = Window(
        math.prod(size), math.prod(outputs), groups, count, count, border.includes_low, border.clamps
    )
    return window, axes, arrange


def _absent(like: Field) -> Field:
    return like._replace(present=False)
