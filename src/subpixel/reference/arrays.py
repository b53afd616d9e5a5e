"""Small steps on the array API that all the references take."""

import math
from typing import Any, TypeAlias

import numpy as np
from array_api_compat import array_namespace, device

from subpixel.core.record import Array

DType: TypeAlias = Any  # of any framework


def widen(*arrays: Array | None) -> list[Array]:
    """Return the arrays in the type that sums run in: float64 if any has it, else float32."""
    xp = array_namespace(arrays[0])
    wide = any(array is not None and array.dtype == xp.float64 for array in arrays)
    dtype = xp.float64 if wide else xp.float32
    return [None if array is None else xp.astype(array, dtype, copy=False) for array in arrays]


def count(length: int, like: Array, trailing: int = 0) -> Array:
    """Return the indices below ``length``, on the device of ``like``, with ``trailing`` more axes."""
    xp = array_namespace(like)
    return xp.reshape(xp.arange(length, device=device(like)), (length, *(1,) * trailing))


def as_index(array: Array) -> Array:
    """Truncate ``array`` to the framework's type for indices."""
    return array_namespace(array).astype(array, count(0, array).dtype)


def as_float(array: Array, like: Array) -> Array:
    return array_namespace(like).astype(array, like.dtype)


def scalar(value: Array, like: Array) -> Array:
    """Give a number, or a NumPy or traced array without axes, the dtype and the device of ``like``."""
    value = value.item() if isinstance(value, np.ndarray) else value
    return array_namespace(like).asarray(value, dtype=like.dtype, device=device(like))


def move_axis(array: Array, source: int, destination: int) -> Array:
    """Do as ``moveaxis`` does, which PyTorch cannot batch under that name."""
    order = list(range(array.ndim))
    moved = order.pop(source)
    order.insert(destination % array.ndim, moved)
    return array_namespace(array).permute_dims(array, tuple(order))


def append_zero(array: Array, axis: int) -> Array:
    """Add a slice of zeros. A missing tap reads it, since zero times an infinite pixel is NaN."""
    xp = array_namespace(array)
    shape = (*array.shape[:axis], 1, *array.shape[axis + 1 :])
    return xp.concat([array, xp.zeros(shape, dtype=array.dtype, device=device(array))], axis=axis)


def take(array: Array, index: Array, axis: int) -> Array:
    """Replace ``axis`` by the axes of ``index``."""
    xp = array_namespace(array)
    taken = xp.take(array, xp.reshape(index, (math.prod(index.shape),)), axis=axis)
    return xp.reshape(taken, (*array.shape[:axis], *index.shape, *array.shape[axis + 1 :]))
