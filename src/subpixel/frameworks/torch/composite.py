"""Operators made of PyTorch's own, which PyTorch differentiates: the paths without our kernels."""

import contextlib
import functools
import importlib
import warnings
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from subpixel.frameworks.torch.layout import laid_out
from subpixel.geometry.layout import result_is_channels_last
from subpixel.geometry.options import ConvTranspose


def _reference(operator: str, arrays: Sequence[Any], options: Any) -> Tensor:
    import subpixel.reference as references

    if operator == "roi_align":
        arrays = arrays[:2]  # only the kernels' derivative rules pass a jet
    with _without_autocast(arrays[0]):
        result = getattr(references, operator)(*arrays, options)
    return laid_out(result, result_is_channels_last(operator, arrays[0].stride(), options))


def instead_of_kernels(operator: str, arrays: Sequence[Any], options: Any, backend: str) -> Tensor | None:
    """The result where the backend has no kernel for the call or PyTorch's serves; else None."""
    input = arrays[0]
    if backend == "reference":
        return _reference(operator, arrays, options)
    if input.is_meta or (input.is_cpu and backend != "triton"):
        return None
    if backend == "cpu":
        raise RuntimeError(f"backend 'cpu' cannot take tensors on device {input.device}")
    if backend == "triton":
        _require_triton(input)
    result = None
    with _without_autocast(input):
        if operator == "conv_transpose2d":
            result = _conv_transpose(*arrays, options)  # type: ignore[call-arg]
        elif operator == "resize" and input.is_cuda and backend == "auto":
            from subpixel.gpu.host_resize import host_resize

            result = host_resize(input, options)
    if result is not None:
        return laid_out(result, result_is_channels_last(operator, input.stride(), options))
    if backend == "triton" or (input.is_cuda and _triton_or_warn()):
        return None
    return _reference(operator, arrays, options)


def is_autocast(input: Tensor) -> bool:
    if input.is_cpu:
        return torch.is_autocast_enabled("cpu")
    return torch.amp.is_autocast_available(input.device.type) and torch.is_autocast_enabled(input.device.type)


def _without_autocast(input: Tensor) -> contextlib.AbstractContextManager[Any]:
    return (
        torch.autocast(input.device.type, enabled=False) if is_autocast(input) else contextlib.nullcontext()
    )


def _conv_transpose(input: Tensor, weight: Tensor, bias: Tensor | None, options: ConvTranspose) -> Tensor:
    """PyTorch pads both sides alike and extends by less than a stride; other cases crop afterwards."""
    dtype = torch.promote_types(input.dtype, weight.dtype)
    top, bottom, left, right = options.padding
    extra = top - bottom, left - right
    stride, dilation = tuple(options.stride), tuple(options.dilation)
    operands = input.to(dtype), weight.to(dtype)
    bias = None if bias is None else bias.to(dtype)
    if 0 <= extra[0] < stride[0] and 0 <= extra[1] < stride[1]:
        result = F.conv_transpose2d(*operands, bias, stride, (top, left), extra, options.groups, dilation)
    else:
        result = F.conv_transpose2d(*operands, None, stride, 0, 0, options.groups, dilation)
        result = F.pad(result, (-left, -right, -top, -bottom))
        result = result if bias is None else result + bias[:, None, None]
    return result.to(input.dtype)


def _import_triton() -> Any:
    try:
        return importlib.import_module("triton")
    except ImportError:
        return None


@functools.cache
def _triton_or_warn() -> bool:
    if _import_triton() is None:
        warnings.warn(
            "Triton is not installed, so subpixel runs its slower reference on the GPU", stacklevel=2
        )
        return False
    return True


def _require_triton(input: Tensor) -> None:
    triton = _import_triton()
    if triton is None:
        raise RuntimeError("backend 'triton' needs the triton package")
    if not (input.is_cuda or (input.is_cpu and triton.knobs.runtime.interpret)):
        raise RuntimeError(
            f"backend 'triton' cannot take tensors on device {input.device}: "
            "it needs a GPU, or TRITON_INTERPRET=1 for CPU tensors"
        )
