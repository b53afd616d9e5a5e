"""Multi-scale deformable attention: an aggregation whose pixels are queries and whose groups are heads."""

from torch import Tensor

from subpixel.core.borders import CLOSED
from subpixel.gpu import buffers, gather, tables, taps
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
    sampling = _describe(value, locations, weights, shapes, jet, slopes=jet)
    gather.forward(out.unflatten(2, value.shape[2:]), value, sampling, dtype)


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
    sampling = _describe(value, locations, weights, shapes, jet, slopes=True)
    slopes = sampling.slopes(d_locations, d_weights)
    gather.backward(d_value, slopes, grad.unflatten(2, value.shape[2:]), value, sampling, dtype)


def _describe(
    value: Tensor, locations: Tensor, weights: Tensor, shapes: Tensor, jet: bool, slopes: bool
) -> taps.Sampling:
    _, queries, heads, levels, points, _ = locations.shape
    closed, count = CLOSED.for_kernels(slopes).includes_low, levels * points
    window = taps.Window(value.shape[1], queries, heads, count, count, closed, False)
    sampling = taps.describe(locations, weights, window, [taps.WindowAxis(0, 0)] * 2, _arrange, jet)
    return sampling._replace(shapes=tables.on_device(shapes))


def _arrange(tensor: Tensor, is_offset: bool) -> taps.Field:
    view = buffers.flat(tensor, -2 - is_offset, -1 - is_offset)
    lead, item, query, head, tap = (0, *(view.movedim(-1, 0) if is_offset else view).stride())[-5:]
    return taps.Field(view, lead, item, head, tap, query, True)
