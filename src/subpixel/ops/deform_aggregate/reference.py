"""Deformable aggregation: sample every tap, then sum with the mask."""

from typing import Any

import numpy as np
from array_api_compat import array_namespace, device

from subpixel.core.borders import OPEN
from subpixel.ops.deform_aggregate.record import DeformAggregate, tap_places
from subpixel.reference.arrays import Array, count, move_axis, widen
from subpixel.reference.sampling import Position, group_maps, sample


def constants(dtype: Any, shape: tuple[int, ...], options: DeformAggregate) -> list[tuple[Array, Array]]:
    """Split the taps' places into whole pixels and fractions, for indices of 64 bits and of 32."""
    places = np.array(tap_places(options), np.float64).reshape(-1, 2)
    wholes = [places.clip(-farthest, farthest).astype(np.int64) for farthest in (2.0**61, 2.0**30)]
    return [(whole, places - whole) for whole in wholes]


def forward(input: Array, offset: Array, mask: Array, options: DeformAggregate, known: Any = None) -> Array:
    xp, dtype = array_namespace(input), input.dtype
    input, offset, mask = widen(input, offset, mask)
    known, (batch, _, height, width) = known or constants(dtype, input.shape, options), mask.shape
    shape = batch, mask.shape[1] // options.taps, options.taps, height, width
    offset = options.offset_scale * xp.reshape(offset, (*shape[:3], 2, height, width))

    def along(axis: int, index: Array) -> Position:
        wholes, rests = known[index.dtype == xp.int32]
        start = xp.asarray(wholes[:, axis, None, None], dtype=index.dtype, device=device(input))
        rest = xp.asarray(rests[:, axis, None, None], dtype=input.dtype, device=device(input))
        return Position(index * options.stride[axis] + start, offset[..., 1 - axis, :, :] + rest)

    y, x = along(0, count(height, input, 1)), along(1, count(width, input))
    samples = sample(group_maps(input, shape[1], 3), (y, x), OPEN)

    result = xp.sum(samples * xp.reshape(mask, (*shape, 1)), axis=2)
    result = xp.reshape(move_axis(result, -1, 2), (batch, input.shape[1], height, width))
    return xp.astype(result, dtype, copy=False)
