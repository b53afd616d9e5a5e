"""Allocate an operator's results and have the CPU or GPU kernels fill them."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from subpixel.cpu import memory, threads
from subpixel.frameworks import kernels
from subpixel.frameworks.torch.layout import empty
from subpixel.geometry.layout import is_channels_last, result_is_channels_last
from subpixel.geometry.results import result_shape

_LIBRARY = torch._C.__file__  # links to the OpenMP runtime that PyTorch uses
_MOST_PROGRAMS = 256
_programs: dict[Any, Any] = {}
_SAME_BITS = {1: torch.uint8, 2: torch.int16}


def result(operator: str, tensors: Sequence[Any], options: Any) -> Tensor:
    input = tensors[0]
    channels_last = result_is_channels_last(operator, input.stride(), options)
    return empty(input, result_shape(operator, tensors, options), channels_last)


def gradient(operator: str, tensor: Tensor) -> Tensor:
    image = tensor.ndim == 4 and operator != "deform_attention"
    return empty(tensor, tensor.shape, image and is_channels_last(tensor.stride()))


def forward(operator: str, out: Tensor, tensors: Sequence[Any], options: Any, backend: str) -> Any:
    if out.is_cpu and backend != "triton":
        threads.use_host(torch.get_num_threads(), _LIBRARY)
        return kernels.forward("cpu", operator, _destination(out), [_array(t) for t in tensors], options)
    return kernels.forward("gpu", operator, out, [_resolved(t) for t in tensors], options)


def eager(operator: str, tensors: Sequence[Any], options: Any) -> Tensor:
    """The result for plain CPU tensors. A call like an earlier one replays that call's program."""
    threads.use_host(torch.get_num_threads(), _LIBRARY)
    layouts = [None if t is None else (t.shape, t.stride(), t.dtype) for t in tensors]
    key, pointers = (
        (operator, options, threads.count(), *layouts),
        [t.data_ptr() for t in tensors if t is not None],
    )
    known = _programs.get(key)
    if known is not None:
        program, shape, strides, size = known
        out = tensors[0].new_empty_strided(shape, strides)
        memory.prefer_huge_pages(start := out.data_ptr(), size)
        program.replay([start, *pointers])
        return out
    out = result(operator, tensors, options)
    done = forward(operator, out, tensors, options, "cpu")
    if done is not None and done[1] == [out.data_ptr(), *pointers]:
        if len(_programs) >= _MOST_PROGRAMS:
            _programs.clear()
        _programs[key] = done[0], out.shape, out.stride(), out.nbytes
    return out


def backward(operator: str, grads: Sequence[Any], tensors: Sequence[Any], options: Any, backend: str) -> None:
    """``tensors`` starts with the incoming gradient."""
    if tensors[0].is_cpu and backend != "triton":
        threads.use_host(torch.get_num_threads(), _LIBRARY)
        destinations = [_destination(grad) for grad in grads]
        kernels.backward("cpu", operator, destinations, [_array(t) for t in tensors], options)
    else:
        kernels.backward("gpu", operator, grads, [_resolved(t) for t in tensors], options)


def _resolved(tensor: Tensor | None) -> Tensor | None:
    return None if tensor is None else tensor.detach()


def _array(tensor: Tensor | None) -> Any:
    """A NumPy view of the tensor's memory."""
    if tensor is None:
        return None
    if tensor.dtype is torch.bfloat16:
        return tensor.detach().view(torch.int16).numpy().view(memory.BFLOAT16)
    try:
        return (tensor.detach() if tensor.requires_grad else tensor).numpy()
    except TypeError:  # a dtype that NumPy lacks: nearest resizing copies its bits
        return tensor.detach().view(_SAME_BITS.get(tensor.itemsize, torch.int32)).numpy()


def _destination(tensor: Tensor | None) -> Any:
    array = _array(tensor)
    if array is not None:
        memory.prefer_huge_pages(memory.address(array), array.nbytes)
    return array
