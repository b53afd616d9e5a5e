"""Elementwise arithmetic on any mix of dense and row-sparse tensors."""

from collections.abc import Callable

import torch
from torch import Tensor

from subpixel.sparse import checks
from subpixel.sparse.rows import deliver, pack, stored, take

Operation = Callable[[Tensor, Tensor], Tensor]


def add(a: Tensor, b: Tensor, out: Tensor | None = None) -> Tensor:
    """Return ``a + b`` for dense or row-sparse tensors of one shape, dtype and device.

    The result is row-sparse, on the rows of either, if both are; otherwise it is dense. ``out`` is filled
    and returned, and may be an operand. If it is the dense one, only the other's rows are touched.

    >>> sp.sparse.add(torch.ones(3), sp.sparse.row_sparse([1], [5.0], [3]))
    tensor([1., 6., 1.])
    """
    return _combine(torch.add, a, b, out)


def subtract(a: Tensor, b: Tensor, out: Tensor | None = None) -> Tensor:
    """Return ``a - b``, with the rules of `add`. A dense ``b`` changes sign, so all of it is touched.

    >>> sp.sparse.subtract(torch.ones(3), sp.sparse.row_sparse([1], [5.0], [3]))
    tensor([ 1., -4.,  1.])
    """
    return _combine(torch.sub, a, b, out)


def multiply(a: Tensor, b: Tensor, out: Tensor | None = None) -> Tensor:
    """Return ``a * b`` for dense or row-sparse tensors of one shape, dtype and device.

    The result is row-sparse if either is, on the rows that every sparse operand stores. Other rows are
    never read, so they are zero even against an infinity. ``out`` is filled and returned; it may be
    dense, and may be an operand.

    >>> sp.sparse.multiply(torch.full([3], 2.0), sp.sparse.row_sparse([1], [5.0], [3])).to_dense()
    tensor([ 0., 10.,  0.])
    """
    _check(a, b, out, sparse_if=any)
    held = [stored(operand).ids.unique() for operand in (a, b) if operand.is_sparse]
    if not held:
        if out is not None and torch.is_grad_enabled() and (a.requires_grad or b.requires_grad):
            a, b = a.clone(), b.clone()  # the backward pass reads them, and `out` may be either
        return deliver(a * b, out)
    ids = held[0] if len(held) == 1 else held[0][torch.isin(held[0], held[1], assume_unique=True)]
    return deliver(pack(ids, take(a, ids) * take(b, ids), a.shape), out)


def _combine(operation: Operation, a: Tensor, b: Tensor, out: Tensor | None) -> Tensor:
    """Apply ``torch.add`` or ``torch.sub`` to any mix of dense and row-sparse operands."""
    _check(a, b, out, sparse_if=all)
    held = [stored(operand).ids for operand in (a, b) if operand.is_sparse]
    if not held:
        return deliver(operation(a, b), out)
    ids = torch.cat(held).unique()
    values = operation(take(a, ids), take(b, ids))  # a copy: from here on, aliasing does no harm
    if len(held) == 2:
        return deliver(pack(ids, values, a.shape), out)
    dense = b if a.is_sparse else a
    if a.is_sparse and operation is torch.sub:
        result = torch.rsub(dense, 0)
    elif out is not None and _same_elements(out, dense):
        return out.index_copy_(0, ids, values)
    else:
        result = dense.clone()
    return deliver(result.index_copy_(0, ids, values), out)


def _same_elements(out: Tensor, dense: Tensor) -> bool:
    """Say whether copying ``dense`` to ``out`` would change nothing, for autograd either."""
    if out is dense:
        return True
    tracked = torch.is_grad_enabled() and (out.requires_grad or dense.requires_grad)
    return not tracked and out.data_ptr() == dense.data_ptr() and out.stride() == dense.stride()


def _check(a: Tensor, b: Tensor, out: Tensor | None, sparse_if: Callable[[list[bool]], bool]) -> None:
    """Check a call whose result is row-sparse if ``any``, or ``all``, of its operands are."""
    checks.operand("a", a)
    checks.operand("b", b)
    checks.alike("b", b, a.shape, a.dtype, "a")
    if out is not None:
        checks.destination(out, a.shape, a.dtype, "a", dense=not sparse_if([a.is_sparse, b.is_sparse]))
    for name, other in (("b", b), ("out", out)):
        if other is not None and other.device != a.device:
            raise ValueError(f"{name} is on device {other.device}, expected {a.device} like a")
