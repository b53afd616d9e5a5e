"""Deformable aggregation: sample every tap, then sum with the mask."""

from array_api_compat import array_namespace, device

from subpixel.core.borders import OPEN
from subpixel.ops.deform_aggregate.record import DeformAggregate, tap_places
from subpixel.reference.arrays import Array, as_float, count, move_axis, widen
from subpixel.reference.sampling import group_maps, sample


def forward(input: Array, offset: Array, mask: Array, options: DeformAggregate) -> Array:
    xp, dtype = array_namespace(input), input.dtype
    input, offset, mask = widen(input, offset, mask)
    taps = xp.asarray(tap_places(options), dtype=input.dtype, device=device(input))
    batch, _, height, width = mask.shape
    groups = mask.shape[1] // taps.shape[0]

    offset = options.offset_scale * xp.reshape(offset, (batch, groups, taps.shape[0], 2, height, width))
    rows = as_float(count(height, input, 1) * options.stride[0], input) + taps[:, 0, None, None]
    columns = as_float(count(width, input) * options.stride[1], input) + taps[:, 1, None, None]
    y, x = rows + offset[..., 1, :, :], columns + offset[..., 0, :, :]
    samples = sample(group_maps(input, groups, 3), (y, x), OPEN)

    result = xp.sum(samples * xp.reshape(mask, (*y.shape, 1)), axis=2)
    result = xp.reshape(move_axis(result, -1, 2), (batch, input.shape[1], height, width))
    return xp.astype(result, dtype, copy=False)
