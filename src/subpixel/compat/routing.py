"""Which calls subpixel takes, and which stay with the original."""

import contextlib
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

import subpixel.frameworks.torch.operators  # noqa: F401  # not in the middle of someone's trace
from subpixel.compat.edits import state


class Original(NamedTuple):
    """What the library's own implementation can do here."""

    works: bool = True
    lacks: tuple[str, ...] = ()  # device types without a kernel


def takes_over(tensor: Any, original: Original) -> bool:
    if not state.active or not isinstance(tensor, Tensor) or tensor.is_quantized:
        return False
    if not original.works:
        return True
    if torch.jit.is_tracing() or torch.onnx.is_in_onnx_export():
        return False
    device = tensor.device.type
    return device == "cpu" or device in original.lacks or (device == "cuda" and state.cuda)


def route(theirs: Callable[..., Any], ours: Callable[..., Any], original: Original) -> Callable[..., Any]:
    """A function that picks by its first tensor. ``ours`` may decline by returning None.

    It goes back to ``theirs`` after ``unpatch()``, wherever a reference to it has been kept.
    """

    def routed(*args: Any, **kwargs: Any) -> Any:
        tensors = [value for value in (*args, *kwargs.values()) if isinstance(value, Tensor)]
        result = ours(*args, **kwargs) if tensors and takes_over(tensors[0], original) else None
        return theirs(*args, **kwargs) if result is None else result

    routed.__doc__ = theirs.__doc__
    return routed


def under_autocast(tensor: Tensor) -> bool:
    return tensor.device.type != "meta" and torch.is_autocast_enabled(tensor.device.type)


def without_autocast(tensor: Tensor) -> contextlib.AbstractContextManager[Any]:
    """Our convolution follows autocast; the originals pick their result's dtype themselves."""
    if under_autocast(tensor):
        return torch.autocast(tensor.device.type, enabled=False)
    return contextlib.nullcontext()
