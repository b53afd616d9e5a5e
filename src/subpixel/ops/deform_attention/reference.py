"""Deformable attention: sample all levels at once, then sum with the weights."""

import math

from array_api_compat import array_namespace, device

from subpixel.core.borders import CLOSED, SNAP
from subpixel.ops.deform_attention.record import DeformAttention
from subpixel.reference.arrays import Array, append_zero, as_float, as_index, count, widen
from subpixel.reference.loops import loops_for
from subpixel.reference.sampling import Maps, Position, sample


def forward(value: Array, locations: Array, weights: Array, shapes: Array, options: DeformAttention) -> Array:
    xp, dtype = array_namespace(value), value.dtype
    value, locations, weights = widen(value, locations, weights)
    batch, length, heads, channels = value.shape
    shapes = as_index(xp.asarray(shapes, device=device(value)))
    height, width = shapes[:, :1], shapes[:, 1:]

    pixels = xp.reshape(xp.permute_dims(value, (0, 2, 1, 3)), (batch * heads * length, channels))
    head_start = (count(batch, value, 4) * heads + count(heads, value, 2)) * length
    level_start = xp.cumulative_sum(height * width, axis=0) - height * width
    maps = Maps(append_zero(pixels, 0), head_start + level_start, (height, width))
    y, x = _position(locations[..., 1], height), _position(locations[..., 0], width)

    result = xp.sum(sample(maps, (y, x), CLOSED) * weights[..., None], axis=(3, 4))
    fits = (xp.sum(height * width) == length) & xp.all(shapes > 0)  # a traced call could not check that
    result = xp.where(fits, result, math.nan)
    return xp.astype(xp.reshape(result, (batch, locations.shape[1], heads * channels)), dtype, copy=False)


def _position(location: Array, n: Array) -> Position:
    """Compute ``location·n − 0.5``. Each factor is cut in two, so that float32 holds the four products."""
    xp = array_namespace(location)
    is_near = xp.abs(location) < 2
    near = xp.where(is_near, location, 0.0)
    pixel, coarse = xp.floor(near * as_float(n, near) - 0.5), xp.floor(near * 4096) / 4096
    fine, high, low = near - coarse, as_float(n - n % 4096, near), as_float(n % 4096, near)
    beyond = coarse * high - pixel + coarse * low + fine * high - 0.5 + fine * low
    beyond = beyond - loops_for(near).constant(xp.where((beyond < 0) & (beyond >= -SNAP), beyond, 0.0))
    far = xp.where(xp.isnan(location), math.nan, xp.full_like(near, math.inf))
    return Position(as_index(pixel), xp.where(is_near, beyond, far))
