"""Deformable aggregation."""

import torch
from torch import Tensor

from subpixel.gpu import buffers, gather, taps
from subpixel.ops.deform_aggregate.record import DeformAggregate


def forward(
    out: Tensor, input: Tensor, offset: Tensor, mask: Tensor, options: DeformAggregate, jet: bool = False
) -> None:
    dtype = buffers.operand_dtype([input], [offset, mask])
    described, run = _describe(input, offset, mask, options, dtype, jet)
    gather.forward(out, buffers.runs_last(input, run), described, dtype, scale=options.offset_scale)


def backward(
    gradients: tuple[Tensor | None, Tensor | None, Tensor | None],
    grad: Tensor,
    input: Tensor,
    offset: Tensor,
    mask: Tensor,
    options: DeformAggregate,
    jet: bool = False,
) -> None:
    d_input, d_offset, d_mask = gradients
    dtype = buffers.operand_dtype([grad, input], [offset, mask])
    described, run = _describe(input, offset, mask, options, dtype, jet)
    d_image = None if d_input is None else buffers.runs_last(d_input, run)
    grad, image = buffers.runs_last(grad, run), buffers.runs_last(input, run)
    with taps.slopes(d_offset, d_mask, described, taps.from_channels(described.window)) as slopes:
        gather.backward(d_image, slopes, grad, image, described, dtype, scale=options.offset_scale)


def _describe(
    input: Tensor, offset: Tensor, mask: Tensor, options: DeformAggregate, dtype: torch.dtype, jet: bool
) -> tuple[taps.Taps, int]:
    """The taps, and the channels of a group."""
    (rows, columns), window = options.kernel_size, taps.sliding_window(input, offset, options.taps, options)
    cy, cx = window.dilation_y * (rows - 1) // 2, window.dilation_x * (columns - 1) // 2
    window = window._replace(
        origin_y=window.origin_y + cy,
        origin_x=window.origin_x + cx,
        centre_y=cy,
        centre_x=cx,
        minor=rows,
        skipped=columns // 2 * rows + rows // 2 if options.remove_center else options.taps,
    )
    described = taps.describe(offset, mask, window, taps.from_channels(window), dtype, jet)
    return described, input.shape[1] // window.groups
