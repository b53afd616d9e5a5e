"""The adapter for NumPy arrays. bfloat16 is the dtype of that name from ``ml_dtypes``."""

import importlib
import sys
from collections.abc import Callable, Sequence
from operator import attrgetter
from typing import Any, Literal

import numpy as np

from subpixel import settings
from subpixel.core import backends, cache
from subpixel.core.call import Call, picker
from subpixel.core.layout import memory_order
from subpixel.core.record import Operator, Step
from subpixel.cpu import memory, program, threads
from subpixel.frameworks import shortcut
from subpixel.rules.hessian import RuleOps, Slots

NAME: Literal["numpy"] = "numpy"
KIND = "a NumPy array"
_NAMES = {np.dtype(code): np.dtype(code).name for code in "?bBhHiIqQefd"}  # dtype.name is slow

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
    return call.to_user(_compute(_step(call), (None, *call.operands()))[0])


def _step(call: Call) -> Step:
    return Step.forward(call.operator, call.options, settings.choice.backend)


# From here to `address` is what ``shortcut`` needs of an adapter.


def describe(arrays: Sequence[np.ndarray]) -> tuple[object, ...] | None:
    """Return the state and the layouts for a call's key, or None if the call may not take the shortcut."""
    threads.use_own("NumPy")
    state: list[object] = [settings.choice.backend, threads.count()]
    for array in arrays:
        state.append((array.shape, array.strides, array.dtype, array.flags.aligned))
    return tuple(state)


def without_shape(state: Any) -> tuple[object, ...]:
    """Drop the shape and the strides from what `describe` says of the first array."""
    return *state[:2], len(state[2][0]), *state[2][2:], *state[3:]


def prepare(call: Call) -> Callable[[Slots], np.ndarray]:
    """Return a function that repeats the call at a point: None, then other arrays of these layouts."""
    empty = call._replace(arrays=())
    if not runs_as_it_is(call):
        return lambda point: run(empty._replace(arrays=tuple(point[1:])))
    step, point = _step(call), [None, *map(_for_kernel, call.operands(), _as_they_lie(call.operator))]
    results = _allocate(step, (None, *call.operands()))
    found = program.program_for(step, [*map(_for_kernel, results)], point)[0]
    allocate = allocator(call.to_user(results[0]))

    given = picker([slot for slot, array in enumerate(point) if array is not None])

    def repeat(point: Slots) -> np.ndarray:
        found.run([address(out := allocate(None)), *map(address, given(point))], step.options)
        return out

    return cache.holding(repeat, found)


def runs_as_it_is(call: Call) -> bool:
    """Say whether the CPU kernels take the call, on the memory of its arrays."""
    operands = zip(call.arrays, _as_they_lie(call.operator), strict=True)
    is_readable = all(x is None or lies or (x.flags.aligned and x.dtype.isnative) for x, lies in operands)
    # A program that is planned for two views of the same memory would not serve two different arrays.
    present = [x for x in call.arrays if x is not None]
    is_distinct = len({*map(address, present)}) == len({*map(id, present)})
    return is_readable and is_distinct and _choose(_step(call), call.arrays) == "cpu"


def allocator(result: np.ndarray) -> Callable[[object], np.ndarray]:
    """Return a function that makes another result like this one."""
    order = sorted(range(result.ndim), key=lambda axis: (-result.strides[axis], result.shape[axis] == 1))
    shape, dtype = [result.shape[axis] for axis in order], result.dtype
    back = None if order == sorted(order) else [order.index(axis) for axis in range(result.ndim)]

    def allocate(like: object) -> np.ndarray:
        out = memory.empty(shape, dtype)
        return out if back is None else out.transpose(back)

    return allocate


def empty_like(array: np.ndarray, shape: Sequence[int]) -> np.ndarray:
    return memory.empty(shape, array.dtype)


plain_values, byte_strides, address = values, attrgetter("strides"), memory.address
shortcut.ADAPTERS[np.ndarray] = sys.modules[__name__]


def gradients(call: Call, grad: np.ndarray, wanted: Sequence[bool]) -> list[np.ndarray | None]:
    """Return the gradient of each of the call's arrays that is ``wanted``, and None for the others."""
    operator, operands = call.operator, call.operands()
    rule = operator.rule(_RULE_OPS, Step.forward(operator, call.options, "cpu"))
    with np.errstate(all="ignore"):
        cotangents = call.from_user(grad), *[None] * len(operands)
        found = rule.vjp((None, *operands), cotangents, (False, *wanted))[1:]
        for index, (operand, array) in enumerate(zip(operator.operands, operands, strict=True)):
            if array is not None and found[index] is not None:
                result = found[index].astype(array.dtype.newbyteorder("="), copy=False)
                found[index] = call.to_user(result) if operand.image else result
    return found


def _compute(step: Step, point: Slots) -> list[Any]:
    """Return the results of one pass."""
    backend, results = _choose(step, point[1:]), _allocate(step, point)
    if backend == "reference":
        with np.errstate(all="ignore"):
            plain = [x if x is None else np.asarray(x, _native(x.dtype)) for x in point[1:]]
            results[0][...] = step.operator.module(backend).forward(*plain, step.options)
        return results
    threads.use_own("NumPy")
    arrays = [*map(_for_kernel, point, [False, *_as_they_lie(step.operator)])]
    program.fill(step, [*map(_for_kernel, results)], arrays)
    return results


def _choose(step: Step, operands: Slots) -> str:
    request = backends.Request(step.operator, operands, step.options, "NumPy", "cpu", step.backend)
    if operands[0].dtype.hasobject and step.backend in ("auto", "cpu"):  # NumPy must count the references.
        request = request._replace(forced="auto", obstacle="cannot copy Python objects")
    return backends.choose(request)


def _allocate(step: Step, point: Slots) -> list[Any]:
    operator, options, operands = step.operator, step.options, point[1:]
    if step.is_forward:
        shape = operator.result_shape(operands, options)
        channels_last = operator.channels_last(options, point[1].strides)
        return [_empty(shape, point[1].dtype, channels_last), *[None] * len(operands)]
    return [None] + [
        _empty(array.shape, array.dtype, operand.gradient_layout(array.shape, array.strides))
        if is_wanted
        else None
        for operand, array, is_wanted in zip(operator.operands, operands, step.wanted[1:], strict=True)
    ]


def _as_they_lie(operator: Operator) -> list[bool]:
    return [operand.any_byte_order for operand in operator.operands]


def _native(dtype: np.dtype) -> np.dtype:
    return dtype if dtype.isnative else dtype.newbyteorder("=")


_RULE_OPS = RuleOps(
    np if hasattr(np, "astype") else importlib.import_module("array_api_compat.numpy"),  # for NumPy 1
    _compute,
    lambda array, axes: array.sum(axes, dtype=np.float64),  # NumPy adds up naively
)


def _empty(shape: Sequence[int], dtype: np.dtype, channels_last: bool) -> np.ndarray:
    order = memory_order(len(shape), channels_last)
    try:
        array = memory.empty([shape[axis] for axis in order], _native(dtype))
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
