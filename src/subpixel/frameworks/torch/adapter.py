"""The adapter for PyTorch tensors. ``torch.compile`` traces all of it but the shortcut."""

import sys
from collections.abc import Callable, Sequence
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor

from subpixel import settings
from subpixel.core import cache
from subpixel.core.call import Call
from subpixel.core.record import Operator, Step
from subpixel.cpu import memory, threads
from subpixel.frameworks import shortcut
from subpixel.frameworks.torch import composite, flops, internals, launch, operators, releases, tracing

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
    """Whether it is a quantised, distributed or other tensor that only PyTorch's own operators know."""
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
    result = _forward(call.operator, call.operands(), call.options)
    return internals.owned(call.to_user(result)) if call.nhwc or call.unbatched else result


def _forward(operator: Operator, operands: Sequence[Any], options: Any) -> Tensor:
    if composite.is_autocast(operands[0]):
        dtype = torch.get_autocast_dtype(operands[0].device.type)
        operands = [
            tensor.to(dtype)
            if operand.autocast and tensor is not None and tensor.dtype != torch.float64
            else tensor
            for operand, tensor in zip(operator.operands, operands)  # noqa: B905
        ]
    backend, binding = settings.choice.backend, operators.BINDINGS[operator.name][0]
    if torch.compiler.is_compiling():
        return binding.op(*operands, *options, "auto" if is_exporting() else backend)
    step, point = Step.forward(operator, options, backend), (None, *operands)
    if backend != "reference" and internals.is_eager(operands, operands[0].is_cuda):
        return binding.direct(step, point)
    if torch.jit.is_tracing():
        return tracing.run(step, point)
    flops.teach_counters()
    return binding.op(*operands, *options, backend)


def describe(arrays: Sequence[Any]) -> list[object] | None:
    """From here on is what ``shortcut`` needs, as in ``frameworks.numpy``. It takes plain CPU tensors."""
    for array in arrays:
        if not isinstance(array, Tensor):
            return None
    if not internals.is_eager(arrays) or torch.is_autocast_enabled("cpu"):
        return None
    launch.borrow_threads()
    return [settings.choice.backend, threads.count(), _is_recorded(arrays), *map(launch.layout_of, arrays)]


def _is_recorded(tensors: Sequence[Tensor | None]) -> bool:
    return torch.is_grad_enabled() and True in [t.requires_grad for t in tensors if t is not None]


def program(call: Call) -> object:
    step, point = Step.forward(call.operator, call.options, "cpu"), (None, *call.operands())
    return cache.get(launch.program_key(step, point), [None])[0]


def finished(call: Call, picks: Sequence[int | None] | None, replay: Any) -> object:
    """Wrap ``replay``, which may be None, for autograd. ``picks`` say which array each operand is."""
    step = Step.forward(call.operator, call.options, settings.choice.backend)
    is_hosted = launch.prefers_host(step, (None, *call.operands()))
    if step.backend not in ("auto", "cpu"):
        return None
    if not (is_hosted or _is_recorded(call.arrays)):
        return replay
    if not (picks and (replay or is_hosted)) or call.nhwc or call.unbatched:
        return None
    record, step = operators.BINDINGS[call.operator.name][0].recorder.eager, step._replace(backend="cpu")

    def run(arrays: Sequence[Tensor]) -> Tensor:
        point = [None, *[None if index is None else arrays[index] for index in picks]]
        return composite.by_host(step, point) if is_hosted else record(step, point, lambda: replay(arrays))

    return run


def allocator(result: Tensor) -> Callable[[Tensor], tuple[Tensor, int]]:
    shape, strides, dtype, size = tuple(result.shape), result.stride(), result.dtype, result.nbytes

    def allocate(like: Tensor) -> tuple[Tensor, int]:
        out = like.new_empty_strided(shape, strides, dtype=dtype)
        memory.prefer_huge_pages(start := out.data_ptr(), size)
        return out, start

    return allocate


address, stride_unit = Tensor.data_ptr, Tensor.element_size
shortcut.ADAPTERS.update(dict.fromkeys((Tensor, torch.nn.Parameter), sys.modules[__name__]))
shortcut.SEQUENCES.add(torch.Size)
