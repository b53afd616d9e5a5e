"""The adapter for NumPy arrays. bfloat16 is the dtype of that name from ``ml_dtypes``."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from subpixel import settings
from subpixel.cpu import memory, threads
from subpixel.frameworks import kernels
from subpixel.geometry.layout import is_channels_last, memory_order, result_is_channels_last
from subpixel.geometry.results import result_shape

KIND = "a NumPy array"
_NAMES = {np.dtype(name): name for name in ("float32", "float64", "float16")}  # dtype.name is slow


def accepts(array: Any) -> bool:
    return isinstance(array, np.ndarray)


def dtype_name(array: np.ndarray) -> str:
    return _NAMES.get(array.dtype) or array.dtype.name


def device(array: np.ndarray) -> str:
    return "cpu"


def values(array: np.ndarray) -> np.ndarray:
    return array


def permute(array: np.ndarray, axes: Sequence[int]) -> np.ndarray:
    return array.transpose(axes)


def cast(array: np.ndarray, dtype: str) -> np.ndarray:
    return array.astype(dtype)


def stop_gradient(array: np.ndarray) -> np.ndarray:
    return array


def integers(items: Any) -> np.ndarray:
    return np.array(items, np.int64)


def label_parts(parts: Sequence[np.ndarray], like: np.ndarray) -> np.ndarray:
    """One (L, 4) array an image, as (K, 5) rows that start with the image's index."""
    corners = np.concatenate(parts) if parts else np.empty((0, 4), np.float32)
    return label_runs(corners, integers([len(part) for part in parts]))


def label_runs(corners: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """(K, 4) boxes and the count of each image, as (K, 5)."""
    images = np.repeat(np.arange(len(counts), dtype=corners.dtype), counts.astype(np.int64))
    return np.column_stack([images, corners])


def run(operator: str, arrays: Sequence[np.ndarray | None], options: Any) -> np.ndarray:
    backend, input = settings.choice.backend, arrays[0]
    assert input is not None
    if backend == "triton":
        raise RuntimeError("backend 'triton' takes PyTorch tensors, not NumPy arrays")
    channels_last = result_is_channels_last(operator, input.strides, options)
    out = _empty(result_shape(operator, arrays, options), input.dtype, channels_last)
    if backend == "reference":
        from subpixel import reference

        with np.errstate(all="ignore"):
            out[...] = getattr(reference, operator)(*arrays, options)
        return out
    if operator == "roi_align":
        arrays = (*arrays, None, None if options.mode == "avg" else input)
    threads.use_own()
    kernels.forward("cpu", operator, _for_kernel(out), [_for_kernel(array) for array in arrays], options)
    return out


def gradients(
    operator: str, grad: np.ndarray, arrays: Sequence[Any], options: Any, wanted: Sequence[bool]
) -> list[np.ndarray | None]:
    """The gradient of each array for which ``wanted`` is true, and None for the others."""
    results: list[np.ndarray | None] = [None] * len(arrays)
    if operator in kernels.WITH_BIAS:
        *arrays, bias = arrays
        if wanted[-1]:
            results[-1] = grad.sum((0, 2, 3), dtype=np.float64).astype(bias.dtype)
    if operator == "roi_align":
        input, boxes = arrays
        if wanted[1]:
            results[1] = _box_gradient(grad, input, boxes, options)
        slots, operands = 1, [boxes, None, None if options.mode == "avg" else input]
    elif operator == "resize":
        slots, operands = 1, []
    else:
        slots, operands = len(arrays) - (operator == "deform_attention"), list(arrays)
    for slot, array in enumerate(arrays[:slots]):
        if wanted[slot]:
            channels_last = array.ndim == 4 and is_channels_last(array.strides)
            results[slot] = _empty(array.shape, array.dtype, channels_last and operator != "deform_attention")
    threads.use_own()
    destinations = [_for_kernel(result) for result in results[:slots]]
    kernels.backward("cpu", operator, destinations, [_for_kernel(a) for a in (grad, *operands)], options)
    return results


def _box_gradient(grad: np.ndarray, input: np.ndarray, boxes: np.ndarray, options: Any) -> np.ndarray:
    """Each corner's slope is a forward pass whose jet selects that derivative."""
    result = np.zeros(boxes.shape, boxes.dtype)
    slope = _empty(grad.shape, np.dtype("f8" if input.itemsize == 8 else boxes.dtype), options.channels_last)
    image = _for_kernel(input)
    threads.use_own()
    for column, axis, term in ((1, 1, 1), (2, 0, 1), (3, 1, 2), (4, 0, 2)):
        jet = np.zeros((len(boxes), 2, 3), boxes.dtype)
        jet[:, axis, term] = jet[:, 1 - axis, 0] = 1
        operands = (image, _for_kernel(boxes), jet, None if options.mode == "avg" else image)
        kernels.forward("cpu", "roi_align", slope, operands, options)
        with np.errstate(invalid="ignore", over="ignore"):
            result[:, column] = (slope * grad.astype(slope.dtype)).sum((1, 2, 3), dtype=np.float64)
    return result


def _empty(shape: Sequence[int], dtype: np.dtype, channels_last: bool) -> np.ndarray:
    order = memory_order(len(shape), channels_last)
    try:
        array = memory.empty([shape[axis] for axis in order], dtype.newbyteorder("="))
    except ValueError as error:  # NumPy's answer to a size past 2**63 bytes
        raise MemoryError(f"a result of shape {tuple(shape)} does not fit in memory") from error
    return array.transpose(0, -1, *range(1, len(shape) - 1)) if channels_last else array


def _for_kernel(array: np.ndarray | None) -> Any:
    """``array`` as the kernels take it: a plain, aligned array in the machine's byte order."""
    if array is None:
        return None
    if not (array.flags.aligned and array.dtype.isnative):
        array = array.astype(array.dtype.newbyteorder("="))
    array = np.asarray(array)
    return array.view(memory.BFLOAT16) if dtype_name(array) == "bfloat16" else array
