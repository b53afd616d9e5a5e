"""Sending small host tables to a GPU without waiting for it."""

from collections.abc import Callable, Hashable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from subpixel.core import cache
from subpixel.gpu import buffers, tape
from subpixel.gpu.plans import VECTOR_BYTES, blocks


class _Staged(NamedTuple):
    data: Tensor  # the bytes of all the arrays
    parts: list[tuple[slice, Tensor]]  # where each lies, and a tensor of its dtype and shape


_captured: dict[int, Tensor] = {}  # a CUDA graph reads these at every replay, so they are never freed


class _Sender:
    def __init__(self, pinned: Tensor) -> None:
        self.holdings = (pinned,)

    def __call__(self, destination: Tensor) -> None:
        (pinned,) = self.holdings
        if destination.is_cuda and torch.cuda.is_current_stream_capturing():
            _captured[id(pinned)] = pinned
        destination.copy_(pinned, non_blocking=True)


def upload(key: Hashable, build: Callable[[], list[np.ndarray]], like: Tensor) -> list[Tensor]:
    """The arrays of ``build()`` on the device of ``like``, by one copy on its current stream.

    What is cached under ``key`` is the pinned source of that copy. A cached copy on the device would
    need guarding against use from other streams, and must not lie in a CUDA graph's pool.
    """
    staged = _staged(key, build, like.is_cuda)
    data = tape.scratch(like, staged.data.shape, torch.uint8)
    tape.do(_Sender(staged.data), data)
    return [data[place].view(part.dtype).view(part.shape) for place, part in staged.parts]


def beside(like: Tensor, integers: Tensor) -> Tensor:
    """A few integers, as contiguous int64 on the device of ``like``. The host reads only its own."""
    if integers.device == like.device:
        return buffers.contiguous(integers, torch.int64)
    result = tape.scratch(like, integers.shape, torch.int64)
    tape.do(send_integers if integers.is_cpu else Tensor.copy_, result, integers)
    return result


def send_integers(result: Tensor, integers: Tensor) -> None:
    key = integers.shape, *integers.flatten().tolist()
    staged = _staged(key, lambda: [np.array(key[1:], np.int64).reshape(key[0])], result.is_cuda)
    _Sender(staged.parts[0][1])(result)


def _staged(key: Hashable, build: Callable[[], list[np.ndarray]], pinned: bool) -> _Staged:
    return cache.get((upload, key, pinned)) or cache.put((upload, key, pinned), _stage(build(), pinned))


def _stage(arrays: list[np.ndarray], pinned: bool) -> _Staged:
    lengths = [blocks(array.nbytes, VECTOR_BYTES) * VECTOR_BYTES for array in arrays]
    data = torch.zeros(sum(lengths), dtype=torch.uint8, device="cpu", pin_memory=pinned)
    parts, start = [], 0
    for array, length in zip(arrays, lengths, strict=True):
        place, source = slice(start, start + array.nbytes), torch.tensor(array, device="cpu")
        parts.append((place, data[place].view(source.dtype).view(source.shape).copy_(source)))
        start += length
    return _Staged(data, parts)
