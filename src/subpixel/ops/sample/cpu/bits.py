"""The nearest and label modes copy pixels without arithmetic, so one dtype of each size carries all others.

The carriers are those whose every bit survives the way through a kernel's floats.
"""

from collections.abc import Sequence

import numpy as np

from subpixel.core import taps
from subpixel.cpu import memory

_CARRIERS = {np.dtype(name).itemsize: np.dtype(name) for name in ("uint8", "uint16", "float32", "float64")}


def carried(array: np.ndarray) -> np.ndarray:
    """View the same memory, in the same byte order, as the carrier of its size."""
    carrier = _CARRIERS[array.itemsize]
    return array.view(carrier if array.dtype.isnative else carrier.newbyteorder())


def carriers(dtype: np.dtype, numbers: Sequence[float]) -> np.ndarray:
    """Return the floats that carry these numbers, as an image of this dtype would hold them."""
    found = carried(held(dtype.newbyteorder("="), numbers))
    return found if dtype.itemsize > 2 else found.astype(np.float32)


def held(dtype: np.dtype, numbers: Sequence[float]) -> np.ndarray:
    """Return these numbers with the bits that they have in an image of this dtype."""
    with np.errstate(over="ignore"):
        if dtype == memory.BFLOAT16:
            wide = np.array(numbers, np.float32).view(np.uint32)
            return np.where(np.isnan(numbers), 0x7FC0, (wide + 0x7FFF + (wide >> 16 & 1)) >> 16).astype("u2")
        if dtype.kind == "f":
            return np.array(numbers, dtype)
    limits = (0, 1) if dtype.kind == "b" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
    return np.array([taps.whole_number(number, *limits) for number in numbers], dtype)
