"""Plan a pass for PyTorch's tensors, allocate its results, and run its program."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from subpixel.core import cache
from subpixel.core.record import Like, Step
from subpixel.core.source import Source
from subpixel.cpu import memory, program, threads
from subpixel.frameworks.torch import internals, keys
from subpixel.frameworks.torch.layout import empty, layouts
from subpixel.gpu import program as gpu_program
from subpixel.rules.hessian import Slots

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


def tensors_of(point: Slots) -> list[Tensor]:
    return [item for item in point if isinstance(item, Tensor)]


def key_of(step: Step, point: Slots, state: keys.State) -> tuple[object, ...]:
    """Return the key of a step at a point, whose tensors have this state."""
    return step, state, *map(type, point), type(point[1]) is Like and point[1]


def run(backend: str, step: Step, point: Slots) -> list[Any]:
    """Return the results of the "cpu" or the "gpu" kernels."""
    key = backend, key_of(step, point, keys.describe(tensors_of(point), on_gpu=True))
    found = (cache.get(key) or cache.put(key, prepare(backend, step, point)))(point)
    return [found, *[None] * len(step.operator.operands)] if step.is_forward else found


def prepare(
    backend: str, step: Step, point: Slots, view: Callable[[Tensor], Tensor] | None = None
) -> Callable[[Slots], Any]:
    """Plan a step. Return a function that gives its result, or its gradients, at any point like this one.

    The CPU's programs take only addresses. So their result may be allocated in the form of a ``view``, and
    the function may be given any views that start where the point's tensors do.
    """
    step.operator.check(point[1:], step.options, point[0])
    tensors = {slot: item for slot, item in enumerate(point) if isinstance(item, Tensor)}
    device = next(iter(tensors.values())).device
    for slot, tensor in tensors.items():
        _check_memory(
            step.operator.operands[slot - 1].name if slot else "the incoming gradient", tensor, device
        )
    if backend == "cpu" and not all(tensor.is_cpu for tensor in tensors.values()):  # Sizes may lie anywhere.
        on_host = prepare(backend, step, _on_host(point), view)
        return lambda point: on_host(_on_host(point))

    results = allocate(step, point)  # A result that is too large fails here, before it is planned.
    arrays = [*map(tensors.get, range(len(point)))]
    made = _for_cpu(step, results, arrays) if backend == "cpu" else _for_gpu(step, results, arrays, device)
    results[0] = view(results[0]) if view else results[0]
    return cache.holding(_runner(made, step, results, arrays, device), made)


def _runner(
    made: Any, step: Step, results: Slots, arrays: Slots, device: torch.device
) -> Callable[[Slots], Any]:
    """Write the function that allocates results like these, runs the program, and returns them."""
    source = Source()
    empty = source.name(internals.allocator(device))
    given = [
        slot for slot, x in zip(source.unpack("point", len(arrays)), arrays, strict=True) if x is not None
    ]
    new = {slot: f"result{slot}" for slot, x in enumerate(results) if x is not None}
    for slot, variable in new.items():
        like = results[slot]
        source.lines.append(
            f"{variable} = {empty}({source.name(tuple(like.shape), like.stride(), like.dtype)})"
        )
    if made.backend == "cpu" and not made.is_one_call:
        source.lines.append(f"{source.name(borrow_threads)}()")
    taken = [f"{x}.data_ptr()" if made.backend == "cpu" else x for x in (*new.values(), *given)]
    returned = [new.get(slot, "None") for slot in range(len(results))]
    source.lines += [
        f"{source.name(made)}.run([{', '.join(taken)}], {source.name(step.options)})",
        f"return {returned[0]}" if step.is_forward else f"return [{', '.join(returned)}]",
    ]
    return source.function("point")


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
    made = gpu_program.Program(device, internals.allocator(device))
    made.plan(step, results, point)
    made.finish()
    return made


def may_leave_to_pytorch(point: Slots) -> bool:
    """Say whether PyTorch's kernel may take the call. It has its own threads, and reads freed memory."""
    borrow_threads()
    is_whole = all(tensor is None or tensor.untyped_storage().nbytes() for tensor in point)
    return is_whole and threads.count() == torch.get_num_threads()


def borrow_threads() -> None:
    threads.borrow(torch.get_num_threads(), internals.LIBRARY)


def array(tensor: Tensor | None) -> Any:
    """Return a NumPy view of a tensor that the caller keeps alive.

    ``Tensor.numpy`` would forbid resizing its memory for good. A dtype that NumPy lacks becomes integers.
    """
    if tensor is None:
        return None
    dtype = _DTYPES.get(tensor.dtype) or np.dtype(f"i{tensor.itemsize}")
    strides = [stride * dtype.itemsize for stride in tensor.stride()]
    return memory.borrowed(tensor.data_ptr(), tensor.shape, dtype, strides)
