"""All communication between the ranks of one store.

A collective whose sizes differ between ranks hangs or aborts the process. So every step begins with
`Channel.agree`, which exchanges headers of one fixed size, and data moves only after all ranks have announced
the same thing. Data is received into scratch tensors: a step that fails has changed nothing.
"""

import hashlib
import math
import os
import struct
import weakref
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from datetime import timedelta
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from subpixel.frameworks.torch.releases import group_store
from subpixel.sparse.rows import Rows, summed

# A number, whether the rank refuses, a hash of the whole text, and as much of the text as fits.
HEADER = struct.Struct("<q?16s487s")
DEVICES = ("cpu", "cuda")  # whose tensors Gloo or NCCL can carry

# The connections made from each process group. They live as long as it does, like those of `new_group`:
# closing one resets its sockets, which would cut off a slower rank that is still receiving.
_connections: "weakref.WeakKeyDictionary[dist.ProcessGroup, list[dict[str, Any]]]"
_connections = weakref.WeakKeyDictionary()


class Channel:
    """A group of the store's own, with its own timeout. For a single rank, every step is local."""

    def __init__(self, group: "dist.ProcessGroup | None", timeout: timedelta) -> None:
        self.rank: int = 0 if group is None else group.rank()
        self.size: int = 1 if group is None else group.size()
        self._timeout = timeout
        self._failure: str | None = None
        self._backends: dict[str, Any] = {}
        # Kept between rounds: faulting in fresh pages would cost more than receiving the rows.
        self._inbox = torch.empty(0, dtype=torch.uint8)
        if group is not None and self.size > 1:
            with self.communicating():
                self._connect(group)

    def _connect(self, group: "dist.ProcessGroup") -> None:
        """Connect over Gloo, and for CUDA tensors over NCCL if ``group`` uses it.

        `new_group` cannot serve: called by a subgroup's members alone, it puts their count of groups out of
        step with the other ranks', and the program's next `new_group` hangs.
        """
        siblings = _connections.setdefault(group, [])
        siblings.append(self._backends)
        meeting = dist.PrefixStore(f"subpixel/{len(siblings)}", group_store(group))
        membership: tuple[Any, ...] = (self.rank, self.size, self._timeout)
        with _patient_threads():
            self._backends["cpu"] = dist.ProcessGroupGloo(dist.PrefixStore("cpu", meeting), *membership)
        if "cuda:nccl" in dist.get_backend_config(group):
            self._backends["cuda"] = dist.ProcessGroupNCCL(dist.PrefixStore("cuda", meeting), *membership)

    def check_device(self, name: str, device: torch.device) -> None:
        """Refuse a device before its first transfer, whose failure would close the channel."""
        if self.size > 1 and device.type not in DEVICES:
            raise ValueError(
                f"{name} is on device {device}, but only {' and '.join(DEVICES)} tensors can travel between "
                "ranks. Keep the key on the CPU: pushes, and the out of a pull, may be on any device"
            )

    def agree(self, call: str, number: int = 0) -> list[int]:
        """Wait until every rank has announced ``call``; return each rank's ``number``."""
        numbers, refusals, hashes, texts = zip(*self._exchange_headers(call, number, False), strict=True)
        if any(refusals) or len(set(hashes)) > 1:
            problem = "another rank failed" if any(refusals) else "the ranks disagree"
            told: dict[str, list[str]] = {}
            for rank, text in enumerate(texts):
                told.setdefault(text.rstrip(b"\0").decode(errors="replace"), []).append(str(rank))
            lines = (f"\n  rank {', '.join(ranks)}: {text}" for text, ranks in told.items())
            raise RuntimeError(f"KVStore: {problem}:{''.join(lines)}")
        return list(numbers)

    @contextmanager
    def reporting(self, call: str) -> Iterator[None]:
        """Guard the local work before an `agree`: if it raises, the ranks that wait there are told why."""
        try:
            yield
        except Exception as error:
            with suppress(RuntimeError):
                self._exchange_headers(f"{call} raised {type(error).__name__}: {error}", 0, True)
            raise

    @contextmanager
    def communicating(self) -> Iterator[None]:
        """Guard the transfers below, with the work between them. Any failure here leaves the ranks out of
        step, so it closes the channel for good."""
        if self._failure is not None:
            raise RuntimeError(self._failure)
        try:
            yield
        except BaseException as error:
            if self.size == 1:
                raise
            self._failure = (
                f"KVStore: rank {self.rank} lost contact with the others: one has died, or did not answer "
                f"within {self._timeout.total_seconds():g} s. Every key still holds a whole round, and pull, "
                f"row_sparse_pull and state_dict still work. The cause: {error!r}"
            )
            if isinstance(error, Exception):
                raise RuntimeError(self._failure) from error
            raise

    def broadcast(self, tensor: Tensor) -> Tensor:
        """Overwrite a contiguous scratch tensor with rank 0's, and return it."""
        if self.size > 1:
            self._backend(tensor).broadcast(tensor, 0).wait(self._timeout)
        return tensor

    def all_reduce(self, tensor: Tensor) -> Tensor:
        """Overwrite a contiguous scratch tensor with the sum, the same bits on all ranks, and return it."""
        if self.size > 1:
            self._backend(tensor).allreduce(tensor).wait(self._timeout)
        return tensor

    def sum_rows(self, own: Rows, counts: list[int]) -> Rows:
        """Return the sum of every rank's rows, in new memory. Each sends just its ``counts[rank]`` rows."""
        gathered = Rows(own.ids.new_empty(sum(counts)), self.scratch(sum(counts), own.values))
        self._gather(own, gathered, counts)
        total = summed(gathered, counts)
        return Rows(total.ids, total.values.clone()) if total.values is gathered.values else total

    def scratch(self, count: int, like: Tensor) -> Tensor:
        """Lend room for ``count`` rows like those of ``like``, until the next call of this or `sum_rows`."""
        shape = (count, *like.shape[1:])
        size = math.prod(shape) * like.itemsize
        if self._inbox.device != like.device or len(self._inbox) < size:
            self._inbox = like.new_empty(size, dtype=torch.uint8)
        return self._inbox[:size].view(like.dtype).view(shape)

    def _exchange_headers(
        self, text: str, number: int, refusal: bool
    ) -> list[tuple[int, bool, bytes, bytes]]:
        encoded = text.encode(errors="replace")
        header = HEADER.pack(number, refusal, hashlib.blake2b(encoded, digest_size=16).digest(), encoded)
        with self.communicating():
            own = torch.frombuffer(bytearray(header), dtype=torch.uint8)
            headers = own.new_empty(HEADER.size * self.size)
            self._gather([own], [headers], [HEADER.size] * self.size)
        return list(HEADER.iter_unpack(np.from_dlpack(headers).tobytes()))

    def _gather(self, tensors: Sequence[Tensor], results: Sequence[Tensor], counts: list[int]) -> None:
        """Concatenate each tensor over the ranks, where it has ``counts[rank]`` rows, into its result."""
        pending = []
        for tag, (tensor, result) in enumerate(zip(tensors, results, strict=True)):
            parts = result.split(counts)
            parts[self.rank].copy_(tensor)
            for rank, part in enumerate(parts):
                if self.size > 1 and part.numel():
                    pending += self._spread(part, rank, tag)
        for work in pending:
            work.wait(self._timeout)

    def _spread(self, tensor: Tensor, source: int, tag: int) -> list["dist.Work"]:
        """Start to broadcast ``tensor``. On Gloo, direct messages are quicker than the collective."""
        backend = self._backend(tensor)
        if not tensor.is_cpu:
            return [backend.broadcast(tensor, source)]
        if source != self.rank:
            return [backend.recv([tensor], source, tag)]
        return [backend.send([tensor], rank, tag) for rank in range(self.size) if rank != source]

    def _backend(self, tensor: Tensor) -> Any:
        return self._backends.get(tensor.device.type, self._backends["cpu"])


@contextmanager
def _patient_threads() -> Iterator[None]:
    """Keep the threads that start in this block from preempting others when they wake, on Linux.

    Gloo's socket thread spins while a caller holds a connection's lock. If it has just taken that caller's
    core, it spins until the scheduler's next tick: milliseconds, for a message of microseconds.
    """
    with ExitStack() as restore:
        with suppress(AttributeError, OSError):
            if os.sched_getscheduler(0) == os.SCHED_OTHER:
                os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
                restore.callback(os.sched_setscheduler, 0, os.SCHED_OTHER, os.sched_param(0))
        yield
