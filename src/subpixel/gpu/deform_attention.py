"""Multi-scale deformable attention: an aggregation whose pixels are queries and whose groups are heads."""

import numpy as np
import torch
from torch import Tensor

from subpixel.geometry.options import DeformAttention
from subpixel.gpu import buffers, gather, taps
from subpixel.gpu.tables import upload


def forward(
    out: Tensor, value: Tensor, locations: Tensor, weights: Tensor, shapes: Tensor, options: DeformAttention
) -> None:
    dtype = buffers.operand_dtype([value], [locations, weights])
    described = _describe(value, locations, weights, dtype, slopes=False)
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
) -> None:
    d_value, d_locations, d_weights = gradients
    dtype = buffers.operand_dtype([grad, value], [locations, weights])
    described = _describe(value, locations, weights, dtype, slopes=True)
    grad = grad.unflatten(2, value.shape[2:])
    with taps.slopes(d_locations, d_weights, described, _arrange) as slopes:
        gather.backward(d_value, slopes, grad, value, described, dtype, shapes=_beside(value, shapes))


def _describe(
    value: Tensor, locations: Tensor, weights: Tensor, dtype: torch.dtype, slopes: bool
) -> taps.Taps:
    _, queries, heads, levels, points, _ = locations.shape
    # At exactly −1 a sample has a slope but no value, so only slopes look at the pixels.
    closed = slopes or weights.ndim == locations.ndim
    window = taps.Window(value.shape[1], 1, queries, queries, heads, levels * points, closed=closed)
    return taps.describe(locations, weights, window, _arrange, dtype)


def _arrange(tensor: Tensor, lead: int) -> Tensor:
    led = tensor.movedim(-1, 0) if lead == 2 else tensor if lead == 4 else tensor[None]
    return led.flatten(4).movedim(2, 4)


def _beside(value: Tensor, shapes: Tensor) -> Tensor:
    """The shapes on the device of ``value``. The host never reads shapes that are already there."""
    if shapes.device.type != "cpu":
        return shapes.to(value.device, torch.int64).contiguous()
    levels = tuple(map(tuple, shapes.tolist()))
    return upload(levels, lambda: [np.array(levels, np.int64)], value.device)[0]
