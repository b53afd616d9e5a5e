"""Deformable aggregation."""

import torch
from torch import Tensor

from subpixel.geometry.options import DeformAggregate
from subpixel.gpu import buffers, gather, taps


def forward(out: Tensor, input: Tensor, offset: Tensor, mask: Tensor, options: DeformAggregate) -> None:
    dtype = buffers.operand_dtype([input], [offset, mask])
    described, run = _describe(input, offset, mask, options, dtype)
    gather.forward(out, buffers.runs_last(input, run), described, dtype, scale=options.offset_scale)


def backward(
    gradients: tuple[Tensor | None, Tensor | None, Tensor | None],
    grad: Tensor,
    input: Tensor,
    offset: Tensor,
    mask: Tensor,
    options: DeformAggregate,
) -> None:
    d_input, d_offset, d_mask = gradients
    dtype = buffers.operand_dtype([grad, input], [offset, mask])
    described, run = _describe(input, offset, mask, options, dtype)
    d_image = None if d_input is None else buffers.runs_last(d_input, run)
    grad, image = buffers.runs_last(grad, run), buffers.runs_last(input, run)
    with taps.slopes(d_offset, d_mask, described, taps.from_channels(described.window)) as slopes:
        gather.backward(d_image, slopes, grad, image, described, dtype, scale=options.offset_scale)


def _describe(
    input: Tensor, offset: Tensor, mask: Tensor, options: DeformAggregate, dtype: torch.dtype
) -> tuple[taps.Taps, int]:
    """The taps, and the channels of a group."""
    window = taps.sliding_window(input, offset, (options.kernel_size[0], options.kernel_size[1]), options)
    described = taps.describe(offset, mask, window, taps.from_channels(window), dtype)
    return described, input.shape[1] // window.groups
