"""Multi-scale deformable attention: an aggregation whose pixels are queries and whose groups are heads."""

import numpy as np
import torch
from torch import Tensor

from subpixel.core.borders import CLOSED
from subpixel.gpu import buffers, gather, taps
from subpixel.gpu.tables import upload
from subpixel.ops.deform_attention.record import DeformAttention


def forward(
    out: Tensor,
    value: Tensor,
    locations: Tensor,
    weights: Tensor,
    shapes: Tensor,
    options: DeformAttention,
    jet: bool = False,
) -> None:
    dtype = buffers.operand_dtype([value], [locations, weights])
    described = _describe(value, locations, weights, dtype, jet, slopes=jet)
    image = out.transpose(1, 2)[:, :, None]
    gather.forward(image, value, described, dtype, shapes=_beside(value, shapes))


def backward(
    gradients: tuple[Tensor | None, Tensor | None, Tensor | None],
    grad: Tensor,
    value: Tensor,
    locations: Tensor,
    weights: Tensor,
    shapes: Tensor,
    options: DeformAttention,
    jet: bool = False,
) -> None:
    d_value, d_locations, d_weights = gradients
    dtype = buffers.operand_dtype([grad, value], [locations, weights])
    described = _describe(value, locations, weights, dtype, jet, slopes=True)
    grad = grad.unflatten(2, value.shape[2:])
    with taps.slopes(d_locations, d_weights, described, _arrange) as slopes:
        gather.backward(d_value, slopes, grad, value, described, dtype, shapes=_beside(value, shapes))


def _describe(
    value: Tensor, locations: Tensor, weights: Tensor, dtype: torch.dtype, jet: bool, slopes: bool
) -> taps.Taps:
    _, queries, heads, levels, points, _ = locations.shape
    closed = CLOSED.for_kernels(slopes).includes_low
    window = taps.Window(value.shape[1], 1, queries, queries, heads, levels * points, closed=closed)
    return taps.describe(locations, weights, window, _arrange, dtype, jet)


def _arrange(tensor: Tensor, lead: int) -> Tensor:
    led = tensor.movedim(-1, 0) if lead == 2 else tensor if lead == 4 else tensor[None]
    return led.flatten(4).movedim(2, 4)


def _beside(value: Tensor, shapes: Tensor) -> Tensor:
    """The shapes on the device of ``value``. The host never reads shapes that are already there."""
    if shapes.device.type != "cpu":
        return shapes.to(value.device, torch.int64).contiguous()
    levels = tuple(map(tuple, shapes.tolist()))
    return upload(levels, lambda: [np.array(levels, np.int64)], value.device)[0]
