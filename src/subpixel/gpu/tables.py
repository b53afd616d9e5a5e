"""Sending small tables to a GPU without waiting for it."""

from collections.abc import Callable, Hashable

import numpy as np
import torch
from torch import Tensor

from subpixel.core import cache
from subpixel.core.program import ceil_div
from subpixel.gpu import buffers, device, program
from subpixel.gpu.plans import VECTOR_BYTES

_captured: dict[int, Tensor] = {}  # a CUDA graph reads these at every replay, so they are never freed


class _Table:
    """Some arrays in pinned memory, and a copy on the device for its default stream.

    Any other stream gets a copy in each call. It could run ahead of the kept one, and it may allocate from
    a CUDA graph's pool, in which nothing may stay behind.
    """

    def __init__(self, arrays: list[np.ndarray], where: torch.device) -> None:
        lengths = [ceil_div(array.nbytes, VECTOR_BYTES) * VECTOR_BYTES for array in arrays]
        self.device, is_cuda = where, where.type == "cuda"
        self.pinned = torch.zeros(sum(lengths), dtype=torch.uint8, device="cpu", pin_memory=is_cuda)
        self.holdings, self.parts, start = [self.pinned], [], 0
        for array, length in zip(arrays, lengths, strict=True):
            place, source = slice(start, start + array.nbytes), torch.tensor(array, device="cpu")
            self.parts.append((place, self.pinned[place].view(source.dtype).view(source.shape).copy_(source)))
            start += length
        self._stream = device.stream_getter() if is_cuda else int  # The default stream is 0.
        self._kept: Tensor | None = None

    def fetch(self) -> Tensor:
        """Return the table's bytes on the device."""
        if self._stream():
            if torch.cuda.is_current_stream_capturing():
                _captured[id(self.pinned)] = self.pinned
            return self.pinned.to(self.device, non_blocking=True)
        if self._kept is None:
            self._kept = self.pinned.to(self.device, non_blocking=True)
        return self._kept


def upload(key: Hashable, build: Callable[[], list[np.ndarray]]) -> list[Tensor]:
    """Return stand-ins for the arrays of ``build()`` on the program's device, cached under ``key``."""
    written = program.current()
    table = written.keep(_table(key, build, written.device))
    data = written.fetched(table.fetch, torch.empty(table.pinned.shape, dtype=torch.uint8, device="meta"))
    return [data[place].view(part.dtype).view(part.shape) for place, part in table.parts]


def on_device(integers: Tensor) -> Tensor:
    """Return a few integers as contiguous int64 on the program's device. The host reads only its own."""
    if integers.is_meta:
        return buffers.contiguous(integers, torch.int64)
    written, like = program.current(), torch.empty(integers.shape, dtype=torch.int64, device="meta")
    return written.fetched(_send if integers.is_cpu else _move, like, integers, written.device)


def _send(integers: Tensor, where: torch.device) -> Tensor:
    values = tuple(map(tuple, integers.tolist()))
    return (
        _table(values, lambda: [np.array(values, np.int64)], where)
        .fetch()
        .view(torch.int64)
        .view(integers.shape)
    )


def _move(integers: Tensor, where: torch.device) -> Tensor:
    return integers.to(where, torch.int64, memory_format=torch.contiguous_format)


def _table(key: Hashable, build: Callable[[], list[np.ndarray]], where: torch.device) -> _Table:
    return cache.get((_Table, key, where)) or cache.put((_Table, key, where), _Table(build(), where))
