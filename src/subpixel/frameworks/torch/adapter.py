"""The adapter for PyTorch tensors. ``torch.compile`` traces all of it but the shortcut."""

import sys
from collections.abc import Callable, Sequence
from operator import is_
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor

from subpixel import settings
from subpixel.core import cache
from subpixel.core.call import Call
from subpixel.core.record import Operator, Step
from subpixel.cpu import memory
from subpixel.frameworks import shortcut
from subpixel.frameworks.torch import composite, flops, internals, keys, launch, operators, releases, tracing
from subpixel.rules.hessian import Slots

NAME: Literal["torch"] = "torch"
KIND = "a PyTorch tensor"
_NAMES = {dtype: str(dtype)[6:] for dtype in vars(torch).values() if isinstance(dtype, torch.dtype)}

ones_like, is_exporting = torch.ones_like, releases.is_exporting


def accepts(array: object) -> bool:
    return isinstance(array, Tensor)


def dtype_name(array: Tensor) -> str:
    if array.layout is not torch.strided or array.is_nested:
        return "a tensor that is not dense"
    return _NAMES[array.dtype]


def is_special(array: Tensor) -> bool:
    """Say whether it is a quantised, distributed or other tensor that only PyTorch's own operators know."""
    kind = type(array)
    return array.is_quantized or array.is_mkldnn or (kind is not Tensor and hasattr(kind, "device_mesh"))


def device(array: Tensor) -> torch.device:
    return array.device


def values(array: Tensor) -> np.ndarray | None:
    if not (
        isinstance(array, Tensor)
        and array.is_cpu
        and internals.is_plain(array)
        and array.untyped_storage().nbytes()
    ):
        return None
    resolved = array.resolve_neg()
    return launch.array(resolved).copy()


def permute(array: Tensor, axes: Sequence[int]) -> Tensor:
    return array.permute(axes)  # type: ignore[call-overload]


def cast(array: Tensor, dtype: str) -> Tensor:
    return array.to(getattr(torch, dtype))


def stop_gradient(array: Tensor) -> Tensor:
    if internals.is_eager([array], on_gpu=True) and not (array.requires_grad and torch.is_grad_enabled()):
        return array
    # An image is spared the copy: it is detached only for operands that have no derivative anyway.
    if array.ndim <= 2 and is_exporting():
        return torch.ops.subpixel.stop_gradient.default(array)
    return array.detach()


def integers(items: object) -> Tensor:
    if torch.jit.is_tracing() and isinstance(items, list) and items:  # follow those taken from shapes
        return torch.stack([integers(item) for item in items])
    return items.cpu() if isinstance(items, Tensor) else torch.tensor(items, dtype=torch.int64, device="cpu")


def beside(like: Tensor, integers: Tensor) -> Tensor:
    """Move a few integers to the device of ``like``, without waiting for a GPU."""
    if not (like.is_cuda and integers.is_cpu and internals.is_plain(integers)):
        return integers.to(like.device)
    if not torch.cuda.is_current_stream_capturing():
        return integers.clone().pin_memory().to(like.device, non_blocking=True)
    # A CUDA graph would read the host's memory again at each replay, but it keeps a kernel's arguments.
    result = like.new_empty(integers.shape, dtype=integers.dtype)
    for element, value in zip(result.view(-1), integers.flatten().tolist(), strict=True):
        element.fill_(value)
    return result


def label_parts(parts: Sequence[Tensor], like: Tensor) -> Tensor:
    if not parts:
        return like.new_empty((0, 5), dtype=torch.float32)
    images = torch.cat([torch.full_like(part[:, :1], image) for image, part in enumerate(parts)])
    return torch.cat([images, torch.cat(list(parts))], 1)


def label_runs(corners: Tensor, counts: Tensor) -> Tensor:
    ends = counts.cumsum(0)
    ends = beside(corners, ends * (((counts < 0) | (ends > corners.shape[0])).sum() == 0))
    images = (torch.arange(corners.shape[0], device=corners.device)[:, None] >= ends).sum(1, keepdim=True)
    return torch.cat([images.to(corners.dtype), corners], 1)


def run(call: Call) -> Tensor:
    return _for_user(call, _forward(call.operator, _autocast(call.operator, call.operands()), call.options))


def _for_user(call: Call, result: Tensor) -> Tensor:
    return internals.owned(call.to_user(result)) if call.nhwc or call.unbatched else result


def _autocast(operator: Operator, operands: Sequence[Any]) -> Sequence[Any]:
    if not composite.is_autocast(operands[0]):
        return operands
    dtype = torch.get_autocast_dtype(operands[0].device.type)
    return [
        tensor.to(dtype)
        if operand.autocast and tensor is not None and tensor.dtype != torch.float64
        else tensor
        for operand, tensor in zip(operator.operands, operands)  # noqa: B905
    ]


def _forward(operator: Operator, operands: Sequence[Any], options: Any) -> Tensor:
    backend, binding = settings.choice.backend, operators.BINDINGS[operator.name][0]
    if torch.compiler.is_compiling():
        return binding.op(*operands, *options, "auto" if is_exporting() else backend)
    step, point = Step.forward(operator, options, backend), (None, *operands)
    if compute := operators.eager(step, point):
        return compute(point)
    if torch.jit.is_tracing():
        return tracing.run(step, point)
    flops.teach_counters()
    return binding.op(*operands, *options, backend)


# From here on is what ``shortcut`` needs, as in ``frameworks.numpy``.


def describe(arrays: Sequence[Tensor]) -> tuple[object, ...] | None:
    return keys.describe_eager(arrays, arrays[0].is_cuda or settings.choice.backend == "triton")


def without_shape(state: keys.State) -> tuple[object, ...]:
    ((shape, _, *rest), *layouts), *facts = state
    return len(shape), *rest, *layouts, *facts


def prepare(call: Call) -> Callable[[Slots], Tensor]:
    operator, empty = call.operator, call._replace(arrays=())
    operands = _autocast(operator, views := call.operands())
    step, point = Step.forward(operator, call.options, settings.choice.backend), (None, *operands)
    if (compute := operators.eager(step, point)) is None:
        return lambda point: run(empty._replace(arrays=tuple(point[1:])))
    if all(map(is_, operands, call.arrays)):
        return compute
    if all(map(is_, operands, views)) and operators.only_runs_cpu_kernels(step, point):
        return launch.prepare("cpu", step, point, lambda result: _for_user(empty, result))

    def convert_and_compute(point: Slots) -> Tensor:
        return _for_user(empty, compute((None, *_autocast(operator, empty.operands(point[1:])))))

    return cache.holding(convert_and_compute, compute)


def runs_as_it_is(call: Call) -> bool:
    input: Any = call.arrays[0]
    has_kernels = (
        input.is_cpu and settings.choice.backend in ("auto", "cpu") and "cpu" in call.operator.backends
    )
    return has_kernels and not (torch.is_grad_enabled() and input.requires_grad)


def allocator(result: Tensor) -> Callable[[Tensor], Tensor]:
    shape, strides = result.shape, result.stride()

    def allocate_huge(like: Tensor) -> Tensor:
        memory.prefer_huge_pages(launch.array(out := like.new_empty_strided(shape, strides)))
        return out

    return (
        allocate_huge if result.nbytes >= memory.HUGE else lambda like: like.new_empty_strided(shape, strides)
    )


def plain_values(array: Tensor) -> np.ndarray | None:
    return launch.array(array) if array.is_cpu else None


def byte_strides(array: Tensor) -> tuple[int, ...]:
    return (*map(array.itemsize.__mul__, array.stride()),)


address, empty_like, add_guard = Tensor.data_ptr, Tensor.new_empty, keys.add_guard
shortcut.SEQUENCES.add(torch.Size)
shortcut.ADAPTERS.update(dict.fromkeys((Tensor, torch.nn.Parameter), sys.modules[__name__]))
