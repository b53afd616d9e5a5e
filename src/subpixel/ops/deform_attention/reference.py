"""Deformable attention: sample all levels at once, then sum with the weights."""

from array_api_compat import array_namespace, device

from subpixel.core.borders import CLOSED
from subpixel.ops.deform_attention.record import DeformAttention
from subpixel.reference.arrays import Array, append_zero, as_float, as_index, count, widen
from subpixel.reference.sampling import Maps, sample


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
    y = locations[..., 1] * as_float(height, value) - 0.5
    x = locations[..., 0] * as_float(width, value) - 0.5

    result = xp.sum(sample(maps, (y, x), CLOSED) * weights[..., None], axis=(3, 4))
    return xp.astype(xp.reshape(result, (batch, locations.shape[1], heads * channels)), dtype, copy=False)
