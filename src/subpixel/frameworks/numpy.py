"""The adapter for NumPy arrays. bfloat16 is the dtype of that name from ``ml_dtypes``."""

import importlib
import sys
from collections.abc import Callable, Sequence
from typing import Any, Literal

import numpy as np

from subpixel import settings
from subpixel.core import backends, cache
from subpixel.core.call import Call
from subpixel.core.layout import memory_order
from subpixel.core.record import Step
from subpixel.cpu import memory, threads
from subpixel.frameworks import kernels, shortcut
from subpixel.rules.hessian import Host, Slots

NAME: Literal["numpy"] = "numpy"
KIND = "a NumPy array"
_NAMES = {np.dtype(name): name for name in ("float32", "float64", "float16")}  # dtype.name is slow

ones_like = np.ones_like


def accepts(array: object) -> bool:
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


def integers(items: object) -> np.ndarray:
    return np.array(items, np.int64)


def label_parts(parts: Sequence[np.ndarray], like: np.ndarray) -> np.ndarray:
    corners = np.concatenate(parts) if parts else np.empty((0, 4), np.float32)
    return label_runs(corners, integers([len(part) for part in parts]))


def label_runs(corners: np.ndarray, counts: np.ndarray) -> np.ndarray:
    images = np.repeat(np.arange(len(counts), dtype=corners.dtype), counts.astype(np.int64))
    return np.column_stack([images, corners])


def run(call: Call) -> np.ndarray:
    """Compute the result. A call like an earlier one replays that call's program."""
    step, operands = Step.forward(call.operator, call.options, settings.choice.backend), call.operands()
    key, addresses = _program_key(step, operands), [memory.address(x) for x in operands if x is not None]
    if known := cache.get(key):
        program, description = known
        out = _empty(*description)
        program.replay([memory.address(out), *addresses])
    else:
        (out, *_), done = _compute(step, (None, *operands))
        description = out.shape, out.dtype, not out.flags.c_contiguous
        kernels.keep_program(key, done, [memory.address(out), *addresses], description)
    return call.to_user(out)


def _program_key(step: Step, operands: Sequence[np.ndarray | None]) -> tuple[object, ...]:
    threads.use_own("NumPy")
    layouts = [x is not None and (x.shape, x.strides, x.dtype, x.flags.aligned) for x in operands]
    return kernels.program_key(step, (step.backend, *layouts))


# From here to `address` is what ``shortcut`` needs of an adapter.


def describe(arrays: Sequence[object]) -> list[object] | None:
    """Return the state and the layouts for a call's key, or None if the call may not take the shortcut."""
    threads.use_own("NumPy")
    state: list[object] = [settings.choice.backend, threads.count()]
    for array in arrays:
        if type(array) is not np.ndarray:
            return None
        state.append((array.shape, array.strides, array.dtype, array.flags.aligned))
    return state


def program(call: Call) -> object:
    """Return the cached program that does all of this call, or None."""
    step = Step.forward(call.operator, call.options, settings.choice.backend)
    return cache.get(_program_key(step, call.operands()), [None])[0]


def finished(call: Call, picks: object, replay: object) -> object:
    return replay


def allocator(result: np.ndarray) -> Callable[[np.ndarray], tuple[np.ndarray, int]]:
    """Return a function that makes another result like this one, and gives its address."""
    order = sorted(range(result.ndim), key=lambda axis: (-result.strides[axis], result.shape[axis] == 1))
    shape, dtype = [result.shape[axis] for axis in order], result.dtype
    back = None if order == sorted(order) else [order.index(axis) for axis in range(result.ndim)]

    def allocate(like: np.ndarray) -> tuple[np.ndarray, int]:
        out = memory.empty(shape, dtype)
        return out if back is None else out.transpose(back), address(out)

    return allocate


def stride_unit(array: np.ndarray) -> int:
    return 1


address = memory.address
shortcut.ADAPTERS[np.ndarray] = sys.modules[__name__]


def gradients(call: Call, grad: np.ndarray, wanted: Sequence[bool]) -> list[np.ndarray | None]:
    """Return the gradient of each of the call's arrays that is ``wanted``, and None for the others."""
    operator, operands = call.operator, call.operands()
    rule = operator.rule(_HOST, Step.forward(operator, call.options, "cpu"))
    with np.errstate(all="ignore"):
        cotangents = call.from_user(grad), *[None] * len(operands)
        found = rule.vjp((None, *operands), cotangents, (False, *wanted))[1:]
        for index, (operand, array) in enumerate(zip(operator.operands, operands, strict=True)):
            if array is not None and found[index] is not None:
                result = found[index].astype(array.dtype.newbyteorder("="), copy=False)
                found[index] = call.to_user(result) if operand.image else result
    return found


def _compute(step: Step, point: Slots) -> tuple[list[Any], object]:
    """Run one pass. Return its results, and what the kernel returned."""
    operator, options, operands = step.operator, step.options, point[1:]
    results: list[Any] = [None] * len(point)
    backend = backends.choose(backends.Request(operator, operands, options, "NumPy", "cpu", step.backend))
    if step.is_forward:
        channels_last = operator.channels_last(options, point[1].strides)
        results[0] = _empty(operator.result_shape(operands, options), point[1].dtype, channels_last)
    else:
        for slot, (operand, array) in enumerate(zip(operator.operands, operands, strict=True), 1):
            if step.wanted[slot]:
                results[slot] = _empty(
                    array.shape, array.dtype, operand.gradient_layout(array.shape, array.strides)
                )
    if backend == "reference":
        with np.errstate(all="ignore"):
            plain = [x if x is None else np.asarray(x, x.dtype.newbyteorder("=")) for x in operands]
            results[0][...] = operator.module(backend).forward(*plain, options)
        return results, None
    threads.use_own("NumPy")
    as_they_lie = [False, *[operand.any_byte_order for operand in operator.operands]]
    arrays = [*map(_for_kernel, point, as_they_lie)]
    return results, kernels.fill(backend, step, [*map(_for_kernel, results)], arrays)


_HOST = Host(
    np if hasattr(np, "astype") else importlib.import_module("array_api_compat.numpy"),  # for NumPy 1
    lambda step, point: _compute(step, point)[0],
    lambda array, axes: array.sum(axes, dtype=np.float64),  # NumPy adds up naively
)


def _empty(shape: Sequence[int], dtype: np.dtype, channels_last: bool) -> np.ndarray:
    order = memory_order(len(shape), channels_last)
    try:
        array = memory.empty([shape[axis] for axis in order], dtype.newbyteorder("="))
    except ValueError as error:  # NumPy's answer to a size past 2**63 bytes
        raise MemoryError(f"a result of shape {tuple(shape)} does not fit in memory") from error
    return array.transpose(0, -1, *range(1, len(shape) - 1)) if channels_last else array


def _for_kernel(array: np.ndarray | None, any_byte_order: bool = False) -> Any:
    """Make ``array`` a plain array for the kernels, aligned and native unless ``any_byte_order``."""
    if array is None:
        return None
    if not (any_byte_order or (array.flags.aligned and array.dtype.isnative)):
        array = array.astype(array.dtype.newbyteorder("="))
    array = np.asarray(array)
    return array.view(memory.BFLOAT16) if dtype_name(array) == "bfloat16" else array
