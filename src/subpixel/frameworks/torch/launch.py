"""Plan a pass for PyTorch's tensors, allocate its results, and run its program."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from subpixel import settings
from subpixel.core import cache
from subpixel.core.call import picker
from subpixel.core.record import Like, Step
from subpixel.cpu import memory, program, threads
from subpixel.frameworks.torch import internals
from subpixel.frameworks.torch.internals import PLAIN_TYPES, dispatch_keys
from subpixel.frameworks.torch.layout import empty, layouts
from subpixel.frameworks.torch.private import find
from subpixel.frameworks.torch.releases import key_bits
from subpixel.gpu import program as gpu_program
from subpixel.rules.hessian import Slots

_LIBRARY = find("torch._C.__file__") or ""  # links to the OpenMP runtime that PyTorch uses
_SHARED = (
    "bool int8 int16 int32 int64 uint8 uint16 uint32 uint64 float16 float32 float64 complex64 complex128"
)
_DTYPES = {getattr(torch, name): np.dtype(name) for name in _SHARED.split()} | {
    torch.bfloat16: memory.BFLOAT16
}


def describe(point: Slots, on_gpu: bool, only_plain: bool = True) -> tuple[object, ...] | None:
    """Return all that a pass depends on besides its step, for a cache's key.

    With ``only_plain``, return None unless the call may skip the dispatcher, as for ``internals.is_eager``.
    """
    if only_plain and internals.is_watched():
        return None
    threads.borrow(count := torch.get_num_threads(), _LIBRARY)
    records, addresses = torch.is_grad_enabled(), []
    state: list[object] = [
        settings.num_threads(count),
        on_gpu and torch.are_deterministic_algorithms_enabled(),
    ]
    for item in point:
        if (is_plain := type(item) in PLAIN_TYPES) or (item is not None and isinstance(item, Tensor)):
            if only_plain and not (
                is_plain and key_bits(dispatch_keys(item)) in internals.PLAIN_KEYS[on_gpu]
            ):
                return None
            addresses.append(address := item.data_ptr())
            item = (
                item.shape,
                item.stride(),
                item.dtype,
                item.untyped_storage().nbytes() > 0,
                records and item.requires_grad,
                addresses.index(address),
                on_gpu and (item.get_device(), address % 16),
            )
        state.append(item)
    return tuple(state)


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
    """Return the results of the "cpu" or the "gpu" kernels."""
    key = backend, step, describe(point, on_gpu=True, only_plain=False)
    found = (cache.get(key) or cache.put(key, prepare(backend, step, point)))(point)
    return [found, *[None] * len(step.operator.operands)] if step.is_forward else found


def prepare(backend: str, step: Step, point: Slots) -> Callable[[Slots], Any]:
    """Plan a step. Return a function that gives its result, or its gradients, at any point like this one."""
    step.operator.check(point[1:], step.options, point[0])
    tensors = {slot: item for slot, item in enumerate(point) if isinstance(item, Tensor)}
    device = next(iter(tensors.values())).device
    for slot, tensor in tensors.items():
        _check_memory(
            step.operator.operands[slot - 1].name if slot else "the incoming gradient", tensor, device
        )
    if backend == "cpu" and not all(tensor.is_cpu for tensor in tensors.values()):  # Sizes may lie anywhere.
        on_host = prepare(backend, step, _on_host(point))
        return lambda point: on_host(_on_host(point))

    results = allocate(step, point)  # A result that is too large fails here, before it is planned.
    arrays = [*map(tensors.get, range(len(point)))]
    made: Any = (
        _for_cpu(step, results, arrays) if backend == "cpu" else _for_gpu(step, results, arrays, device)
    )
    layouts = [(slot, tuple(x.shape), x.stride(), x.dtype) for slot, x in enumerate(results) if x is not None]
    given, address, is_cpu, options = picker([*tensors]), Tensor.data_ptr, backend == "cpu", step.options
    _, result_shape, result_strides, result_dtype = layouts[0] if layouts else [None] * 4
    empty_on_cpu = internals.empty_on_cpu

    def forward(point: Slots) -> Tensor:
        if is_cpu:
            out = empty_on_cpu(result_shape, result_strides, result_dtype)
            made.run([address(out), *map(address, given(point))], options)
        else:
            out = point[1].new_empty_strided(result_shape, result_strides)
            made.run((out, *given(point)), options)
        return out

    def backward(point: Slots) -> list[Any]:
        gradients: list[Any] = [None] * len(point)
        tensors = []
        for slot, shape, strides, dtype in layouts:
            gradients[slot] = gradient = (
                empty_on_cpu(shape, strides, dtype)
                if is_cpu
                else point[0].new_empty_strided(shape, strides, dtype=dtype)
            )
            tensors.append(gradient)
        tensors += given(point)
        made.run([*map(address, tensors)] if is_cpu else tensors, options)
        return gradients

    return cache.holding(forward if step.is_forward else backward, made)


def _on_host(point: Slots) -> Slots:
    return [item.cpu() if isinstance(item, Tensor) else item for item in point]


def _check_memory(name: str, tensor: Tensor, device: torch.device) -> None:
    if tensor.numel() and not tensor.untyped_storage().nbytes():
        raise RuntimeError(f"{name} has no memory: its storage was freed, as FSDP does between uses")
    if tensor.numel() and tensor.device != device and tensor.is_floating_point():
        raise ValueError(f"{name} is on device {tensor.device}, expected {device}")


def _for_cpu(step: Step, results: Slots, point: Slots) -> program.Program:
    borrow_threads()
    return program.program_for(step, [*map(array, results)], [*map(array, point)])[0]


def _for_gpu(step: Step, results: Slots, point: Slots, device: torch.device) -> gpu_program.Program:
    made = gpu_program.Program(device)
    made.plan(step, results, point)
    made.finish()
    return made


def may_leave_to_pytorch(point: Slots) -> bool:
    """Whether PyTorch's own kernel may take the call: it would use its own threads, and read freed memory."""
    borrow_threads()
    is_whole = all(tensor is None or tensor.untyped_storage().nbytes() for tensor in point)
    return is_whole and threads.count() == torch.get_num_threads()


def borrow_threads() -> None:
    threads.borrow(torch.get_num_threads(), _LIBRARY)


def array(tensor: Tensor | None) -> Any:
    """Return a NumPy view of a tensor that the caller keeps alive.

    ``Tensor.numpy`` would forbid resizing its memory for good. A dtype that NumPy lacks becomes integers.
    """
    if tensor is None:
        return None
    dtype = _DTYPES.get(tensor.dtype) or np.dtype(f"i{tensor.itemsize}")
    strides = [stride * dtype.itemsize for stride in tensor.stride()]
    return memory.borrowed(tensor.data_ptr(), tensor.shape, dtype, strides)
