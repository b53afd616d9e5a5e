"""Sending small host tables to a GPU without waiting for it."""

from collections.abc import Callable, Hashable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from subpixel.core import cache
from subpixel.gpu.plans import VECTOR_BYTES, blocks


class _Staged(NamedTuple):
    data: Tensor  # the bytes of all the arrays
    parts: list[tuple[slice, Tensor]]  # where each lies, and a tensor of its dtype and shape


_captured: dict[int, Tensor] = {}  # a CUDA graph reads these at every replay, so they are never freed


def upload(key: Hashable, build: Callable[[], list[np.ndarray]], device: torch.device) -> list[Tensor]:
    """The arrays of ``build()`` on ``device``, by one copy on its current stream.

    What is cached under ``key`` is the pinned source of that copy. A cached copy on the device would
    need guarding against use from other streams.
    """
    pinned = device.type == "cuda"
    staged = cache.get((upload, key, pinned))
    if staged is None:
        staged = cache.put((upload, key, pinned), _stage(build(), pinned))
    if pinned:
        with torch.cuda.device(device):
            if torch.cuda.is_current_stream_capturing():
                _captured[id(staged.data)] = staged.data
    data = staged.data.to(device, non_blocking=True)
    return [data[place].view(like.dtype).view(like.shape) for place, like in staged.parts]


def _stage(arrays: list[np.ndarray], pinned: bool) -> _Staged:
    lengths = [blocks(array.nbytes, VECTOR_BYTES) * VECTOR_BYTES for array in arrays]
    data = torch.zeros(sum(lengths), dtype=torch.uint8, device="cpu", pin_memory=pinned)
    parts, start = [], 0
    for array, length in zip(arrays, lengths, strict=True):
        place, source = slice(start, start + array.nbytes), torch.tensor(array, device="cpu")
        parts.append((place, data[place].view(source.dtype).view(source.shape).copy_(source)))
        start += length
    return _Staged(data, parts)
