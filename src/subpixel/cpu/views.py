"""Describe arrays to the kernels."""

import functools
from collections.abc import Iterable

import numpy as np

from subpixel.core.program import ceil_div
from subpixel.cpu import memory, native, threads, work
from subpixel.cpu.records import Copy, Sum, View

FLOAT32, FLOAT64 = np.dtype(np.float32), np.dtype(np.float64)
ABSENT = View()

_EXACT = 1 << 22  # float32 holds coordinates up to here to half a pixel
_GRAIN = 1 << 15


def real_type(arrays: Iterable[np.ndarray | None], extent: float = 0) -> np.dtype:
    """Choose the type to compute in: float64 if an array is, or if coordinates reach too far for float32."""
    for array in arrays:
        if array is not None and array.itemsize == 8:
            return FLOAT64
    return FLOAT64 if extent > _EXACT else FLOAT32


def view(array: np.ndarray | None, real: np.dtype, writes: bool = False) -> View:
    """Describe the last three axes for a kernel. The caller keeps the array alive."""
    if array is None:
        return ABSENT
    return View(memory.address(array), _mover(array.dtype, real, writes), *array.strides[-3:])


def for_every_pixel(bias: np.ndarray | None, real: np.dtype) -> View:
    return ABSENT if bias is None else view(bias[None, :, None], real)._replace(pixel=0)


@functools.cache
def _mover(stored: np.dtype, real: np.dtype, writes: bool) -> int:
    return native.mover(stored_name(stored), real, writes)


@functools.cache
def stored_name(dtype: np.dtype) -> str:
    return "bfloat16" if dtype.kind == "V" else dtype.name if dtype.isnative else f"swapped {dtype.name}"


def real_mover(real: np.dtype, writes: bool = False) -> int:
    """Return the mover with which a kernel rearranges its own tiles."""
    return _mover(real, real, writes)


def is_usable(array: np.ndarray, real: np.dtype) -> bool:
    """Say whether an (image, channel, pixel) array holds reals with the channels next to each other."""
    return array.dtype == real and (array.strides[1] == real.itemsize or array.shape[1] == 1)


def finite(array: np.ndarray) -> np.ndarray:
    """``numpy.isfinite``, for the stand-in of bfloat16 too."""
    return array.view(np.uint16) & 0x7F80 != 0x7F80 if array.dtype == memory.BFLOAT16 else np.isfinite(array)


def is_finite(array: np.ndarray) -> bool:
    return bool(finite(array).all())


def workers(threads: int, effort: int) -> int:
    """Count the threads that are worth waking for about ``effort`` vector operations."""
    return max(min(threads, effort // _GRAIN), 1)


def summing(out: np.ndarray, parts: int, real: np.dtype, count: int, step: int, threads: int) -> work.Launch:
    """Writes the sum of ``count`` parts, and spoils them: reals shaped as ``out``, in rows of ``step``."""
    images, channels, pixels = out.shape
    record = Sum(view(out, real, True), parts, count, images, channels, pixels, step)
    return work.prepare(
        "subpixel.cpu.kernels.copy:add_up",
        real,
        images,
        (record,),
        workers=workers(threads, count * out.size),
    )


def copying(
    array: np.ndarray,
    dense: int,
    real: np.dtype,
    threads: int,
    writes: bool = False,
    step: int = 0,
    slice: int = 0,
) -> work.Launch:
    """Copies an (image, channel, pixel) array to channels-last reals at ``dense``, or back.

    Their pixels are ``step`` apart, or else next to each other. With ``slice``, they are held in slices
    of that many channels, each followed by a pixel of zeros.
    """
    images, channels, pixels = array.shape
    tile, width = max(256, 16384 // channels // 16 * 16), slice or channels
    record = Copy(view(array, real, writes), dense, width, step or width, slice > 0, channels, pixels, tile)
    tasks = images * ceil_div(pixels, tile)
    return work.prepare(
        "subpixel.cpu.kernels.copy:copy", real, tasks, (record,), workers=workers(threads, array.size)
    )


def sum_into(out: np.ndarray, parts: np.ndarray) -> None:
    """Write the sum of ``parts``, which are reals, in the dtype and layout of ``out``."""
    total = memory.empty(out.shape, parts.dtype)
    with np.errstate(all="ignore"):
        parts.sum(0, out=total)
    # Channels and pixels swap roles, since a copy takes its reals with the last axis outermost.
    work.run(
        copying(out.transpose(0, 2, 1), memory.address(total), total.dtype, threads.count(), writes=True)
    )
