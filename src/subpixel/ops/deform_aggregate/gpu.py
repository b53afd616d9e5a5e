"""Deformable aggregation."""

from torch import Tensor

from subpixel.core.borders import OPEN
from subpixel.gpu import buffers, gather, taps
from subpixel.ops.deform_aggregate.record import DeformAggregate


def forward(
    out: Tensor, input: Tensor, offset: Tensor, mask: Tensor, options: DeformAggregate, jet: bool = False
) -> None:
    dtype = buffers.operand_dtype([input], [offset, mask])
    sampling, run = _describe(input, offset, mask, options, jet)
    gather.forward(buffers.runs_last(out, run), buffers.runs_last(input, run), sampling, dtype)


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
    sampling, run = _describe(input, offset, mask, options, jet)
    d_image = None if d_input is None else buffers.runs_last(d_input, run)
    grad, image = buffers.runs_last(grad, run), buffers.runs_last(input, run)
    gather.backward(d_image, sampling.slopes(d_offset, d_mask), grad, image, sampling, dtype)


def _describe(
    input: Tensor, offset: Tensor, mask: Tensor, options: DeformAggregate, jet: bool
) -> tuple[taps.Sampling, int]:
    """Return the sampling and a group's channels. Offsets are (x, y), and taps go column by column."""
    rows, columns = options.kernel_size
    window, axes, arrange = taps.sliding(input, offset, options.kernel_size, options.taps, options, OPEN)
    if options.remove_center:
        window = window._replace(skipped=columns // 2 * rows + rows // 2)
    centres = [axis.dilation * (axis.taps - 1) // 2 for axis in axes]
    axes = [axis._replace(origin=axis.origin + at, centre=at) for axis, at in zip(axes, centres, strict=True)]
    sampling = taps.describe(offset, mask, window, axes[::-1], arrange, jet)
    return sampling._replace(scale=float(options.offset_scale)), input.shape[1] // window.groups
