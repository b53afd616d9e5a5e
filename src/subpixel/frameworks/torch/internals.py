"""Questions that PyTorch answers only through private names, each with a public answer to fall back on."""

import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad, profiler

from subpixel.frameworks.torch.private import find
from subpixel.frameworks.torch.releases import is_wrapped, key_bits
from subpixel.gpu.program import Allocator

PLAIN_TYPES = (Tensor, torch.nn.Parameter)
LIBRARY = find("torch._C.__file__") or ""  # links to the OpenMP runtime that PyTorch uses

_key = functools.partial(getattr, torch.DispatchKey)
_transform = find("torch._C._functorch.peek_interpreter_stack")
_mode_count = find("torch._C._len_torch_dispatch_stack")
_mode_at = find("torch._C._get_dispatch_stack_at")
_has_function_mode = find("torch._C._is_torch_function_mode_enabled")
_is_profiling = find("torch.autograd.profiler._is_profiler_enabled")
dispatch_keys = find("torch._C._dispatch_keys")
_is_tracing = find("torch._C._is_tracing")
_dual_level = find("torch.autograd.forward_ad._current_level")
_will_execute = find("torch._C._will_engine_execute_node")
_unsafe_view = find("torch.ops.aten._unsafe_view.default")
_TensorGuards = find("torch._C._dynamo.guards.TensorGuards")
# These save a small call a microsecond or more each.
may_autocast = find("torch._C._is_any_autocast_enabled") or (lambda: True)
_empty_on_cpu = find("torch._C._dynamo.guards._empty_strided_cpu")
_empty_on_gpu = find("torch._C._dynamo.guards._empty_strided_cuda")

HAS_SHORTCUT = None not in (
    _transform,
    _mode_count,
    _has_function_mode,
    _is_profiling,
    dispatch_keys,
    _is_tracing,
    _dual_level,
)
if HAS_SHORTCUT:
    _CPU_KEYS, _CUDA_KEYS = (
        {key_bits(keys), key_bits(keys.add(_key(f"Autograd{kind}")).add(_key("ADInplaceOrView")))}
        for kind in ("CPU", "CUDA")
        for keys in [torch.DispatchKeySet(_key(kind)).add(_key(f"Autocast{kind}"))]
    )
    _PLAIN_KEYS = _CPU_KEYS, _CPU_KEYS | _CUDA_KEYS  # for a call on the CPU, and for one on a GPU


def is_eager(tensors: Sequence[Any], on_gpu: bool = False) -> bool:
    """Say whether these are ordinary CPU tensors, or CUDA ones too, and nothing watches the call.

    Then the dispatcher, which costs more than a small kernel, would do nothing but call ours.
    """
    return not is_watched() and are_ordinary([x for x in tensors if isinstance(x, Tensor)], on_gpu)


def are_ordinary(tensors: Sequence[Tensor], on_gpu: bool) -> bool:
    """Answer the part of `is_eager` that depends on the tensors."""
    for tensor in tensors:
        if type(tensor) not in PLAIN_TYPES or key_bits(dispatch_keys(tensor)) not in _PLAIN_KEYS[on_gpu]:
            return False
    return True


def guard(tensors: Sequence[Tensor]) -> Callable[..., bool] | None:
    """Return a function that tells whether other tensors are like these in all but their memory.

    It compares classes, dtypes, devices, sizes, strides, ``requires_grad`` and dispatch keys. Those are taken
    as the dispatcher would see them, so they also change with autocast, a transform or a trace.
    """
    return _TensorGuards and _TensorGuards(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None).check


def allocator(device: torch.device) -> Allocator:
    """Return a function that makes an uninitialised tensor of a shape, strides and a dtype on the device."""
    if device.type == "cpu" and _empty_on_cpu:
        return _empty_on_cpu
    if device.type == "cuda" and _empty_on_gpu and torch.cuda.device_count() == 1:  # It takes no device.
        return _empty_on_gpu
    return lambda shape, strides, dtype: torch.empty_strided(shape, strides, dtype=dtype, device=device)


def is_watched() -> bool:
    """Say whether a compiler, a transform, a mode, a trace or a profiler may want to see a call."""
    return (
        not HAS_SHORTCUT
        or torch.compiler.is_compiling()
        or is_watched_in_python()
        or _transform() is not None
        or _is_tracing()
    )


def is_watched_in_python() -> bool:
    """Say whether a mode or a profiler is on. Unlike a transform or a trace, it may escape a `guard`."""
    return bool(
        _mode_count()
        or _has_function_mode()
        or profiler._is_profiler_enabled
        or forward_ad._current_level >= 0
    )


def is_plain(tensor: Tensor) -> bool:
    """Say whether the tensor's values can be read without disturbing a transform or a trace."""
    if torch.compiler.is_compiling() or torch.jit.is_tracing() or type(tensor) not in PLAIN_TYPES:
        return False
    return not (is_wrapped(tensor) or (_transform and _transform()) or dispatch_modes())


def dispatch_modes() -> list[Any]:
    return [_mode_at(index) for index in range(_mode_count())] if _mode_count and _mode_at else []


def will_run(node: Any) -> bool:
    """Say whether the running backward pass uses the gradient that goes to ``node``."""
    if node is None or _will_execute is None:
        return node is not None
    try:
        return _will_execute(node)
    except RuntimeError:  # a leaf that autograd.grad asks for, or a pass outside the engine
        return True


def owned(view: Tensor) -> Tensor:
    """Turn a view of a result that nothing else holds into a tensor in its own right.

    Autograd refuses some edits of a view, such as ``detach_()``.
    """
    return view.clone() if _unsafe_view is None or torch.jit.is_tracing() else _unsafe_view(view, view.shape)


def caller_locals(package: str, *names: str) -> list[Any]:
    """Collect these local variables from the package's functions up the call stack, nearest first."""
    found, frame = [], inspect.currentframe()
    while frame is not None:
        if f"{frame.f_globals.get('__name__')}.".startswith(f"{package}."):
            found += [frame.f_locals[name] for name in names if name in frame.f_locals]
        frame = frame.f_back
    return found
