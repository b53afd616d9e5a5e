"""Deformable aggregation: sample every tap, then sum with the mask."""

import math

from array_api_compat import array_namespace, device

from subpixel.core.borders import OPEN
from subpixel.ops.deform_aggregate.record import DeformAggregate, tap_places
from subpixel.reference.arrays import Array, count, move_axis, widen
from subpixel.reference.sampling import Position, group_maps, sample


def forward(input: Array, offset: Array, mask: Array, options: DeformAggregate) -> Array:
    xp, dtype = array_namespace(input), input.dtype
    input, offset, mask = widen(input, offset, mask)
    places, (batch, _, height, width) = tap_places(options), mask.shape
    shape = batch, mask.shape[1] // len(places), len(places), height, width
    offset = options.offset_scale * xp.reshape(offset, (*shape[:3], 2, height, width))

    def along(axis: int, index: Array) -> Position:
        farthest = 2**30 if index.dtype == xp.int32 else 2**61
        wholes = [math.trunc(min(max(place[axis], -farthest), farthest)) for place in places]
        rests = [place[axis] - whole for place, whole in zip(places, wholes, strict=True)]
        start = xp.asarray(wholes, dtype=index.dtype, device=device(input))[:, None, None]
        rest = xp.asarray(rests, dtype=input.dtype, device=device(input))[:, None, None]
        return Position(index * options.stride[axis] + start, offset[..., 1 - axis, :, :] + rest)

    y, x = along(0, count(height, input, 1)), along(1, count(width, input))
    samples = sample(group_maps(input, shape[1], 3), (y, x), OPEN)

    result = xp.sum(samples * xp.reshape(mask, (*shape, 1)), axis=2)
    result = xp.reshape(move_axis(result, -1, 2), (batch, input.shape[1], height, width))
    return xp.astype(result, dtype, copy=False)
