"""One key's value and optimizer on one rank. Nothing here communicates."""

import copy
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.optim import SGD, Adagrad, Optimizer, SparseAdam

from subpixel.distributed import sgd
from subpixel.sparse import checks
from subpixel.sparse.rows import densify, pack, row_major, stored, sum_dtype

MakeOptimizer = Callable[[list[Tensor]], Optimizer]
GRID_WIDTH = 1021  # of a checksum: a prime, so that no pattern in a value lines up with it


@dataclass
class Entry:
    """What a store holds under a key."""

    data: Tensor
    """With an optimizer, its parameter: a float32 master for half precision. Else the last sum as it
    came, so that replacing a table by a row-sparse sum does not cost a pass over the table."""
    dtype: torch.dtype
    """Of pushes and pulls."""
    rounds: int = 0
    optimizer: Optimizer | None = None

    def describe(self) -> str:
        """Describe, as text, all that the ranks must have in common to take a step together."""
        text = f"{self.dtype} {tuple(self.data.shape)} on {self.data.device.type} after {self.rounds} rounds"
        if self.optimizer is None:
            return f"{text}, no optimizer"
        return f"{text}, {type(self.optimizer).__name__} by {'rows' if self._steps_by_rows() else 'tensor'}"

    def optimized_by(self, make: MakeOptimizer | None) -> "Entry":
        """Return a copy with a new optimizer. An entry of integers has no gradients, and stays as it is."""
        if make is None or not self.dtype.is_floating_point:
            return self
        parameter = torch.nn.Parameter(row_major(densify(self.data).to(sum_dtype(self.dtype))))
        optimizer = make([parameter])
        if not isinstance(optimizer, Optimizer):
            raise TypeError(f"make must return a torch.optim.Optimizer, got {type(optimizer).__name__}")
        held = [id(p) for group in optimizer.param_groups for p in group["params"]]
        if held != [id(parameter)]:
            raise ValueError("make must return an optimizer of just the parameters that it is given")
        if isinstance(optimizer, SparseAdam) and parameter.ndim == 0:
            raise ValueError("make returned SparseAdam for a value with no rows (shape ())")
        return replace(self, data=parameter, optimizer=optimizer)

    def apply(
        self, total: Tensor, scratch: Callable[[int, Tensor], Tensor]
    ) -> tuple[Tensor | None, Tensor | None]:
        """Finish a round with its sum, a scratch tensor.

        Returns the ids of the rows that an optimizer may have changed, or None for all, and their new
        values, or None if there is no optimizer. ``scratch`` lends the room for rows.
        """
        ids = values = None
        if self.optimizer is None:
            self.data = total.to(self.dtype)
        elif total.is_sparse and self._steps_by_rows():
            ids = stored(total).ids
            values = scratch(len(ids), self.data)
            with self._gradient(total):
                sgd.step_rows(self.optimizer, self.data, ids, values)
        else:
            values, before = self.data, self.data.clone()
            try:
                with self._gradient(self._whole_gradient(total)):
                    self.optimizer.step()
            except BaseException:
                self.data.copy_(before)
                raise
        self.rounds += 1
        return ids, values

    @contextmanager
    def _gradient(self, gradient: Tensor) -> Iterator[None]:
        self.data.grad = gradient
        try:
            yield
        finally:
            self.data.grad = None

    def _steps_by_rows(self) -> bool:
        """Say whether the optimizer takes a sparse gradient, and then leaves all other rows alone.

        Trying it is no way to find out: some refuse only after changing their state, and SGD with momentum
        accepts one, only to refuse the next dense one.
        """
        if isinstance(self.optimizer, SparseAdam):
            return True
        if self.optimizer is None or type(self.optimizer) not in (SGD, Adagrad):
            return False
        options = ("momentum", "weight_decay", "fused")
        return not any(group.get(option) for group in self.optimizer.param_groups for option in options)

    def _whole_gradient(self, total: Tensor) -> Tensor:
        if isinstance(self.optimizer, SparseAdam):
            return pack(torch.arange(len(total), device=total.device), total, total.shape)
        return densify(total) if total.is_sparse else total

    def state_dict(self) -> dict[str, Any]:
        """Return a snapshot, of types that ``torch.load`` accepts by default."""
        return {
            "value": self.data.detach().clone(),
            "dtype": self.dtype,
            "rounds": self.rounds,
            "optimizer": self.optimizer and type(self.optimizer).__name__,
            "optimizer_state": self.optimizer and copy.deepcopy(self.optimizer.state_dict()),
        }

    @classmethod
    def from_saved(
        cls, name: str, saved: object, current: "Entry | None", make: MakeOptimizer | None
    ) -> "Entry":
        """Return the entry that ``saved``, from `state_dict`, describes; ``current`` lends its device."""
        fields = ("value", "dtype", "rounds", "optimizer", "optimizer_state")
        if not isinstance(saved, dict) or set(saved) != set(fields) or saved["dtype"] not in checks.DTYPES:
            raise ValueError(f"{name} must be a dict with the fields {fields}, from KVStore.state_dict")
        value, dtype, rounds, kind, optimizer_state = (saved[field] for field in fields)
        checks.operand(name, value)
        if current is not None:
            shaped = torch.empty(value.shape, dtype=dtype, device="meta")
            checks.alike(name, shaped, current.data.shape, current.dtype, "the stored value")
        device = value.device if current is None else current.data.device
        entry = cls(value.detach().to(device, copy=True), dtype, rounds).optimized_by(make)
        if kind is not None:
            if entry.optimizer is None or type(entry.optimizer).__name__ != kind:
                raise ValueError(
                    f"{name} was saved with the optimizer {kind}: call set_optimizer with it first"
                )
            entry.optimizer.load_state_dict(copy.deepcopy(optimizer_state))
        return entry

    def become(self, other: "Entry") -> "Entry":
        """Take on the state of ``other``, but keep this optimizer object: a scheduler may hold it."""
        if self.optimizer is None or other.optimizer is None:
            return other
        self.optimizer.load_state_dict(other.optimizer.state_dict())
        self.data.copy_(other.data)
        self.rounds = other.rounds
        return self


def checksum(tensor: Tensor) -> int:
    """Compute a CRC over the bits of a dense or row-sparse tensor.

    The bits are first laid out as a grid of 64-bit words and reduced to its row and column sums, which is
    several times faster and leaves little to fetch from a GPU. A difference hides only if it cancels along
    every row and every column.
    """
    crc = 0
    for part in stored(tensor) if tensor.is_sparse else (tensor,):
        if part.numel():
            flat = row_major(part.detach().resolve_neg().reshape(-1))
            raw = (flat.clone() if flat.storage_offset() else flat).view(torch.uint8)  # aligned for words
            end = len(raw) - len(raw) % (8 * GRID_WIDTH)
            grid = raw[:end].view(torch.int64).view(end // (8 * GRID_WIDTH), GRID_WIDTH)
            for digest in (grid.sum(0), grid.sum(1), raw[end:]):
                crc = zlib.crc32(np.from_dlpack(digest.cpu()).tobytes(), crc)
    return crc
