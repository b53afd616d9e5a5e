"""The primitives behind row-sparse tensors. Arguments are already checked.

``ids`` are always int64 and strictly increasing. `take` and `pack` are each other's adjoint, which gives
gradients of any order; PyTorch's own COO constructor stops at the first.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor


class Rows(NamedTuple):
    """Row numbers and their contents."""

    ids: Tensor
    values: Tensor


def sum_dtype(dtype: torch.dtype) -> torch.dtype:
    """Return the dtype in which values of ``dtype`` are summed."""
    return torch.float32 if dtype in (torch.float16, torch.bfloat16) else dtype


def row_major(tensor: Tensor) -> Tensor:
    """Return ``tensor.contiguous()``, with the usual strides on axes of size 1 too.

    ``contiguous`` leaves those as they are. But PyTorch's sparse kernels take the values' first stride for
    the length of a row, and with any other they skip elements or write out of bounds.
    """
    strides = torch.empty(tensor.shape, device="meta").stride()
    return tensor if tensor.stride() == strides else tensor.contiguous().as_strided(tensor.shape, strides)


def stored(sparse: Tensor) -> Rows:
    """Return the rows as ``sparse`` holds them, perhaps unsorted and repeated: no copy and no gradient."""
    ids = sparse._indices().reshape(-1)
    return Rows(ids, sparse._values().reshape(len(ids), *sparse.shape[1:]))


def summed(rows: Rows, runs: Sequence[int] = ()) -> Rows:
    """Sort ``rows`` and sum the repeated ones, in `sum_dtype`. With nothing to do, the result aliases them.

    ``runs`` are the lengths of consecutive stretches without repeats. They are added one after the other,
    which gives the same bits on every device; without them, a GPU adds in any order.
    """
    values = rows.values.to(sum_dtype(rows.values.dtype))
    if bool((rows.ids[1:] > rows.ids[:-1]).all()):
        return Rows(rows.ids, values)
    ids, order = rows.ids.sort(stable=True)
    is_first = torch.cat([ids.new_ones(1, dtype=torch.bool), ids[1:] != ids[:-1]])
    first, later = is_first.nonzero()[:, 0], (~is_first).nonzero()[:, 0]
    ids, total = ids.index_select(0, first), values.index_select(0, order.index_select(0, first))
    repeats = order[later].sort().values
    for run in repeats.tensor_split(torch.searchsorted(repeats, ids.new_tensor(runs).cumsum(0)).tolist()):
        total.index_add_(0, torch.searchsorted(ids, rows.ids[run]), values.index_select(0, run))
    return Rows(ids, total)


def pack(ids: Tensor, values: Tensor, shape: Sequence[int]) -> Tensor:
    """Return the row-sparse tensor with ``values`` in the rows ``ids``. It may share their memory."""
    return _Pack.apply(ids, values, tuple(shape))


def take(tensor: Tensor, ids: Tensor) -> Tensor:
    """Return a dense copy of the rows ``ids`` of a dense or row-sparse tensor."""
    return _Take.apply(tensor, ids) if tensor.is_sparse else tensor.index_select(0, ids)


def densify(tensor: Tensor) -> Tensor:
    """Return a dense copy of a dense or row-sparse tensor."""
    if not tensor.is_sparse:
        return tensor.clone()
    ids = stored(tensor).ids.unique()
    zeros = torch.zeros(tensor.shape, dtype=tensor.dtype, device=tensor.device)
    return zeros.index_copy_(0, ids, take(tensor, ids))


def deliver(result: Tensor, out: Tensor | None) -> Tensor:
    """Return ``result``, which shares no memory with ``out``, or make ``out`` equal to it."""
    if out is None:
        return result
    if out.is_sparse and (out.grad_fn is not None or (result.requires_grad and not out.requires_grad)):
        return _Overwrite.apply(out, result)
    return out.copy_(result if out.is_sparse or not result.is_sparse else densify(result))


class _Pack(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, ids: Tensor, values: Tensor, shape: tuple[int, ...]) -> Tensor:
        ctx.ids = ids.clone()
        indices, values = row_major(ids[None]), row_major(values)
        return torch.sparse_coo_tensor(
            indices, values, shape, device=ids.device, is_coalesced=True, check_invariants=False
        )

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[None, Tensor, None]:
        if grad.is_sparse and grad.sparse_dim() != 1 and grad._nnz():
            grad = _scattered(grad.coalesce())
        return None, take(grad, ctx.ids), None


def _scattered(coo: Tensor) -> Tensor:
    """Return ``coo.to_dense()``, correctly even if its values are not `row_major`."""
    values = coo.values()
    if coo.sparse_dim() == 0:
        return values.sum(0)
    return values.new_zeros(coo.shape).index_put_(tuple(coo.indices()), values)


class _Take(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, sparse: Tensor, ids: Tensor) -> Tensor:
        held = summed(stored(sparse))
        found = torch.isin(ids, held.ids, assume_unique=True).nonzero()[:, 0]
        ctx.found, ctx.found_ids, ctx.shape = found, ids[found], sparse.shape
        ctx.dense_gradient = _needs_dense_gradient(sparse)
        slots = torch.searchsorted(held.ids.contiguous(), ctx.found_ids)
        values = held.values.index_select(0, slots).to(sparse.dtype)
        if len(found) == len(ids):
            return values
        return values.new_zeros((len(ids), *sparse.shape[1:])).index_copy_(0, found, values)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        sparse = pack(ctx.found_ids.clone(), grad.index_select(0, ctx.found), ctx.shape)
        return (densify(sparse) if ctx.dense_gradient else sparse), None


def _needs_dense_gradient(sparse: Tensor) -> bool:
    """Say whether this use of ``sparse`` must hand back its gradient as a dense tensor.

    Autograd sums the gradients of all uses, and on the CPU, PyTorch cannot add two sparse float16 tensors.
    But some of its own operators, such as ``half()``, take only a sparse gradient: their first use gives one.
    """
    if not (sparse.requires_grad and sparse.dtype == torch.float16 and sparse.is_cpu):
        return False
    node = sparse.grad_fn
    if node is None or node.name() in ("_PackBackward", "_OverwriteBackward"):
        return True
    notes: Any = node.metadata
    notes["subpixel.uses"] = notes.get("subpixel.uses", 0) + 1
    return notes["subpixel.uses"] > 1


class _Overwrite(torch.autograd.Function):
    """``out.copy_(result)``, whose backward fails for a sparse ``out`` with a history or dense gradient."""

    @staticmethod
    def forward(ctx: Any, out: Tensor, result: Tensor) -> Tensor:
        ctx.mark_dirty(out)
        return out.copy_(result)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[None, Tensor]:
        return None, grad
