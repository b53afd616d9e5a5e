"""The key-value store."""

import numbers
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from numpy.typing import ArrayLike
from torch import Tensor

from subpixel.distributed.channel import Channel
from subpixel.distributed.entry import Entry, MakeOptimizer, checksum
from subpixel.ops import arguments
from subpixel.sparse import checks
from subpixel.sparse.rows import Rows, deliver, densify, pack, row_major, stored, sum_dtype, summed, take

Key = int | str
DENSE = -1  # announced in place of a number of rows
MAX_TIMEOUT = 2_000_000  # seconds; the backends count milliseconds in 32 bits


@contextmanager
def _untracked() -> Iterator[None]:
    """Turn off autograd, and inference mode too, whose tensors could not be updated later."""
    with torch.inference_mode(False), torch.no_grad():
        yield


class KVStore:
    """A synchronous key-value store, with the semantics of MXNet's ``dist_sync``.

    There are no servers: each rank holds every value, so pulls and `state_dict` are local. The constructor,
    `init`, `push`, `barrier` and `load_state_dict` are collective: all ranks call them, in the same order.
    If ranks disagree, or one passes a bad argument, all raise and the store is unchanged. If one dies, the
    others raise ``RuntimeError`` within the timeout, and each still holds a whole round, old or new.

    Args:
        group: the process group whose ranks take part; the store opens connections of its own between them.
            By default it is the default group, and without one the store works alone.
        timeout: how long to wait for the other ranks, in seconds.

    >>> store = sp.distributed.KVStore()
    >>> store.init("weight", torch.ones(2))
    >>> store.set_optimizer(lambda parameters: torch.optim.SGD(parameters, lr=0.5))
    >>> store.push("weight", torch.tensor([1.0, 2.0]))
    >>> store.pull("weight")
    tensor([0.5000, 0.0000])
    """

    def __init__(self, group: "dist.ProcessGroup | None" = None, timeout: float | timedelta = 60) -> None:
        seconds = timeout.total_seconds() if isinstance(timeout, timedelta) else timeout
        if not 0.001 <= arguments.real("timeout", seconds) <= MAX_TIMEOUT:
            raise ValueError(f"timeout must be from 0.001 to {MAX_TIMEOUT} seconds, got {timeout}")
        if group is None:
            group = dist.group.WORLD if dist.is_available() else None
        elif not isinstance(group, dist.ProcessGroup):
            raise TypeError(f"group must be a process group that this rank belongs to, got {group!r}")
        self._channel = Channel(group, timedelta(seconds=float(seconds)))
        self._entries: dict[Key, Entry] = {}
        self._make: MakeOptimizer | None = None

    @property
    def rank(self) -> int:
        """This process's number within the group."""
        return self._channel.rank

    @property
    def num_workers(self) -> int:
        """The number of processes in the group."""
        return self._channel.size

    def init(self, key: Key, value: Tensor) -> None:
        """Store a copy of rank 0's ``value`` under a new key, on the device of this rank's ``value``.

        Keys are all integers or all strings. Every rank's value has the same shape and dtype. With
        several ranks, it is on the CPU or a CUDA device.
        """
        with _untracked():
            with self._channel.reporting(f"init({key!r})"):
                key = _checked_key(key, self._entries)
                if key in self._entries:
                    raise ValueError(f"key {key!r} is already initialised")
                checks.tensor("value", value)
                self._channel.check_device(f"the value of key {key!r}", value.device)
                checks.operand("value", value)
                entry = Entry(row_major(densify(value)), value.dtype)
            call = f"init({key!r})"
            self._channel.agree(f"{call}: {entry.describe()}")
            with self._channel.communicating():
                self._channel.broadcast(entry.data)
            with self._channel.reporting(call):
                entry = entry.optimized_by(self._make)
            self._channel.agree(f"end of {call}")
        self._entries[key] = entry

    def push(self, key: Key, value: Tensor | Sequence[Tensor]) -> None:
        """Run one round: sum every rank's ``value``, and wait for the result.

        With an optimizer, the sum is the gradient of one step; without one, it replaces the stored value.
        ``value`` is dense or row-sparse, with the key's shape and dtype, or a list of such tensors to sum.
        Half precision is summed in float32. If every rank's push is row-sparse, only stored rows are sent.
        """
        with _untracked():
            with self._channel.reporting(f"push({key!r})"):
                key, entry = self._find(key)
                own = _local_sum(key, entry, value)
            call = f"push({key!r})"
            count = len(own.ids) if isinstance(own, Rows) else DENSE
            counts = self._channel.agree(f"{call}: {entry.describe()}", count)
            with self._channel.communicating():
                total = self._sum_over_ranks(own, counts, entry.data.shape)
            self._finish_round(call, entry, total)

    def _sum_over_ranks(self, own: Rows | Tensor, counts: list[int], shape: torch.Size) -> Tensor:
        """Return the round's sum, in new memory: row-sparse if every push was."""
        if isinstance(own, Rows):
            if DENSE not in counts:
                return pack(*self._channel.sum_rows(own, counts), shape)
            own = own.values.new_zeros(shape).index_copy_(0, *own)
        return self._channel.all_reduce(own)

    def _finish_round(self, call: str, entry: Entry, total: Tensor) -> None:
        """Apply the sum, and make sure that it led to the same bits everywhere.

        An optimizer rounds differently with other instruction sets or thread counts, and may draw random
        numbers. Ranks compare a checksum of what it changed; only if they differ does rank 0 send its result.
        """
        with self._channel.reporting(call):
            ids, values = entry.apply(total, self._channel.scratch)
            crc = checksum(values) if values is not None and self.num_workers > 1 else 0
        if len(set(self._channel.agree(f"end of {call}", crc))) > 1 and values is not None:
            with self._channel.communicating():
                values = self._channel.broadcast(values.clone(memory_format=torch.contiguous_format))
                entry.data[... if ids is None else ids] = values
            self._channel.agree(f"end of {call}")

    def pull(self, key: Key, out: Tensor | None = None) -> Tensor:
        """Return a dense copy of the latest value, or ``out`` (dense, on any device) filled with it."""
        key, entry = self._find(key)
        if out is not None:
            checks.destination(out, entry.data.shape, entry.dtype, f"key {key!r}", dense=True)
        with torch.no_grad():
            value = densify(entry.data) if entry.data.is_sparse else entry.data
            return value.to(entry.dtype, copy=value is entry.data) if out is None else out.copy_(value)

    def row_sparse_pull(self, key: Key, row_ids: Tensor | ArrayLike, out: Tensor | None = None) -> Tensor:
        """Return just the rows ``row_ids`` of the value as a row-sparse tensor, or write them to ``out``.

        The ids may have any shape and order, repeat, or be empty. Floating-point ids are truncated.
        """
        key, entry = self._find(key)
        shape = entry.data.shape
        if not shape:
            raise ValueError(f"key {key!r} has the shape (), and so no rows")
        if out is not None:
            checks.destination(out, shape, entry.dtype, f"key {key!r}", dense=False)
        with torch.no_grad():
            ids = checks.numbers("row_ids", row_ids)
            ids = ids.trunc() if ids.is_floating_point() else ids.long()
            checks.in_range("row_ids", ids, shape[0])
            ids = ids.to(entry.data.device, torch.int64).unique()
            result = pack(ids, take(entry.data, ids).to(entry.dtype), shape)
            return deliver(result if out is None else result.to(out.device), out)

    def barrier(self) -> None:
        """Wait for all ranks."""
        self._channel.agree("barrier()")

    def set_optimizer(self, make: MakeOptimizer) -> None:
        """From now on, treat each round's sum as a gradient. Every rank calls this.

        ``make`` takes a list of parameters and returns a ``torch.optim`` optimizer. It is called for each
        floating-point key, present or future, so each has its own state. Half-precision values are
        optimized as float32 master copies. Calling this again keeps the values and starts new optimizers.
        """
        if not callable(make):
            raise TypeError(f"make must be a function from parameters to an optimizer, got {make!r}")
        with _untracked():
            self._entries = {key: entry.optimized_by(make) for key, entry in self._entries.items()}
        self._make = make

    def state_dict(self) -> dict[Key, dict[str, Any]]:
        """Return a snapshot of every key's value (or master copy), optimizer state and count of rounds."""
        return {key: entry.state_dict() for key, entry in self._entries.items()}

    def load_state_dict(self, state: dict[Key, dict[str, Any]]) -> None:
        """Resume from a `state_dict`. Every rank loads the same one, after `set_optimizer` if it had one.

        Keys need no `init` first. Those that had one must be in ``state``, and keep their device.
        """
        call = "load_state_dict"
        loaded: dict[Key, Entry] = {}
        with _untracked():
            with self._channel.reporting(call):
                if not isinstance(state, dict):
                    raise TypeError(f"state must be a dict from state_dict, got {type(state).__name__}")
                if missing := [key for key in self._entries if key not in state]:
                    raise ValueError(f"state lacks the keys {missing}")
                for key, saved in state.items():
                    entry = Entry.from_saved(f"state[{key!r}]", saved, self._entries.get(key), self._make)
                    self._channel.check_device(f"state[{key!r}]", entry.data.device)
                    loaded[_checked_key(key, loaded)] = entry
                summary = [
                    f"{key!r}: {entry.describe()}, checksum {checksum(entry.data):08x}"
                    for key, entry in sorted(loaded.items())
                ]
            self._channel.agree(f"{call}: {'; '.join(summary)}")
            for key, entry in loaded.items():
                self._entries[key] = self._entries[key].become(entry) if key in self._entries else entry

    def _find(self, key: Key) -> tuple[Key, Entry]:
        key = _checked_key(key, {})
        if key not in self._entries:
            raise KeyError(f"key {key!r} is not initialised: call init first")
        return key, self._entries[key]


def _checked_key(key: object, entries: dict[Key, Entry]) -> Key:
    """Check that ``key`` is of the same kind as those of ``entries``, and return it as an int or str."""
    if isinstance(key, bool) or not isinstance(key, (str, numbers.Integral)):
        raise TypeError(f"key must be an integer or a string, got {key!r}")
    key = str(key) if isinstance(key, str) else int(key)
    other = next(iter(entries), key)
    if type(other) is not type(key):
        raise TypeError(f"keys must be all integers or all strings, got {key!r} after {other!r}")
    return key


def _local_sum(key: Key, entry: Entry, value: Tensor | Sequence[Tensor]) -> Rows | Tensor:
    """Sum what this rank pushes, in the dtype of sums, into rows or a dense scratch tensor."""
    values: list[Any] = list(value) if isinstance(value, (list, tuple)) else [value]
    if not values:
        raise ValueError("value is an empty list; to push nothing, push a row-sparse tensor with no rows")
    dense: list[Tensor] = []
    sparse: list[Tensor] = []
    for item in values:
        checks.operand("value", item)
        checks.alike("value", item, entry.data.shape, entry.dtype, f"key {key!r}")
        (sparse if item.is_sparse else dense).append(item.to(entry.data.device))
    rows = None
    if sparse:
        parts = [stored(item) for item in sparse]
        rows = summed(parts[0] if len(parts) == 1 else Rows(*map(torch.cat, zip(*parts, strict=True))))
    if rows is not None and not dense:
        return rows
    total = dense[0].to(sum_dtype(entry.dtype), copy=True, memory_format=torch.contiguous_format)
    for item in dense[1:]:
        total += item
    return total if rows is None else total.index_add_(0, *rows)
