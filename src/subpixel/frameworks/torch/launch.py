"""Allocate a step's results and have the CPU or GPU kernels fill them."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from subpixel.core import cache, first_use
from subpixel.core.record import Like, Step
from subpixel.cpu import memory, threads
from subpixel.frameworks import kernels
from subpixel.frameworks.torch.layout import empty, layouts
from subpixel.frameworks.torch.private import find
from subpixel.rules.hessian import Slots

_LIBRARY = find("torch._C.__file__") or ""  # links to the OpenMP runtime that PyTorch uses
_SHARED = (
    "bool int8 int16 int32 int64 uint8 uint16 uint32 uint64 float16 float32 float64 complex64 complex128"
)
_DTYPES = {getattr(torch, name): np.dtype(name) for name in _SHARED.split()} | {
    torch.bfloat16: memory.BFLOAT16
}


def allocate(step: Step, point: Slots) -> list[Any]:
    results: list[Any] = [None] * len(point)
    for slot, channels_last in layouts(step, point).items():
        if slot == 0:
            results[0] = empty(point[1], step.operator.result_shape(point[1:], step.options), channels_last)
        else:
            model = point[0] if isinstance(point[slot], Like) else point[slot]
            results[slot] = empty(model, point[slot].shape, channels_last)
    return results


def run(backend: str, step: Step, point: Slots) -> list[Any]:
    if backend == "gpu":
        replay = first_use.module("subpixel.frameworks.torch.replay")  # it imports Triton
        return replay.run(step, point, _allocate_checked, _fill)
    results = _allocate_checked(step, point)
    _fill(backend, step, results, point)
    return results


def _allocate_checked(step: Step, point: Slots) -> list[Any]:
    step.operator.check(point[1:], step.options, point[0])
    return allocate(step, point)


def prefers_host(step: Step, point: Slots) -> bool:
    """Whether PyTorch's own kernel is the faster way to this forward pass and its gradients, on the CPU."""
    if step.backend != "auto" or "host" not in step.operator.backends:
        return False
    is_faster = getattr(step.operator.module("host"), "is_faster", None)
    if is_faster is None or not is_faster(*point[1:], step.options):
        return False
    borrow_threads()
    is_whole = all(tensor is None or tensor.untyped_storage().nbytes() for tensor in point)
    return is_whole and threads.count() == torch.get_num_threads()


def eager(step: Step, point: Slots) -> Tensor:
    """The result for plain CPU tensors. A call like an earlier one replays that call's program."""
    tensors = [tensor for tensor in point if tensor is not None]
    key, pointers = program_key(step, point), [t.data_ptr() for t in tensors]
    if known := cache.get(key):
        program, (shape, strides, size) = known
        out = tensors[0].new_empty_strided(shape, strides)
        memory.prefer_huge_pages(start := out.data_ptr(), size)
        program.replay([start, *pointers])
        return out
    results = allocate(step, point)
    out, done = results[0], _fill("cpu", step, results, point)
    kernels.keep_program(key, done, [out.data_ptr(), *pointers], (out.shape, out.stride(), out.nbytes))
    return out


def eager_backward(step: Step, point: Slots) -> list[Any]:
    """As `eager`, for the gradients."""
    key, pointers = program_key(step, point), [item.data_ptr() for item in point if isinstance(item, Tensor)]
    if known := cache.get(key):
        programs, layouts = known
        results = [like and point[0].new_empty_strided(like[0], like[1], dtype=like[2]) for like in layouts]
        for result in results:
            if result is not None:
                pointers.append(result.data_ptr())
                memory.prefer_huge_pages(pointers[-1], result.nbytes)
        for program, picks in programs:
            program.replay([pointers[pick] for pick in picks])
        return results
    results = _allocate_checked(step, point)
    done = _fill("cpu", step, results, point)
    pointers += [result.data_ptr() for result in results if result is not None]
    if done and len(set(pointers)) == len(pointers) and all({*used} <= {*pointers} for _, used in done):
        programs = [(program, [*map(pointers.index, used)]) for program, used in done]
        cache.put(key, (programs, [None if x is None else (x.shape, x.stride(), x.dtype) for x in results]))
    return results


def program_key(step: Step, point: Slots) -> tuple[Any, ...]:
    borrow_threads()
    return kernels.program_key(
        step, [layout_of(item) if isinstance(item, Tensor) else item for item in point]
    )


def layout_of(tensor: Tensor) -> tuple[Any, ...]:
    return tensor.shape, tensor.stride(), tensor.dtype, tensor.untyped_storage().nbytes() > 0


def borrow_threads() -> None:
    threads.use_host(torch.get_num_threads(), _LIBRARY)


def _fill(backend: str, step: Step, results: Slots, point: Slots) -> Any:
    tensors = [item if isinstance(item, Tensor) else None for item in point]
    device = point[0 if point[0] is not None else 1].device
    for slot, tensor in enumerate(tensors):
        if tensor is None or not tensor.numel():
            continue
        name = step.operator.operands[slot - 1].name if slot else "the incoming gradient"
        if not tensor.untyped_storage().nbytes():
            raise RuntimeError(f"{name} has no memory: its storage was freed, as FSDP does between uses")
        if tensor.device != device and tensor.is_floating_point():
            raise ValueError(f"{name} is on device {tensor.device}, expected {device}")
        if tensor.device != device and backend == "cpu":  # sizes, which may lie anywhere
            tensors[slot] = tensor.cpu()
    if backend == "gpu":
        return kernels.fill(backend, step, results, [t if t is None else t.detach() for t in tensors])
    borrow_threads()
    for result in results:
        if result is not None:
            memory.prefer_huge_pages(result.data_ptr(), result.nbytes)
    return kernels.fill(backend, step, [*map(array, results)], [*map(array, tensors)])


def array(tensor: Tensor | None) -> Any:
    """A NumPy view of a tensor that the caller keeps alive.

    ``Tensor.numpy`` would forbid resizing its memory for good. A dtype that NumPy lacks becomes integers.
    """
    if tensor is None:
        return None
    dtype = _DTYPES.get(tensor.dtype) or np.dtype(f"i{tensor.itemsize}")
    strides = [stride * dtype.itemsize for stride in tensor.stride()]
    return memory.borrowed(tensor.data_ptr(), tensor.shape, dtype, strides)
