"""Plain SGD on many scattered rows, on the CPU.

PyTorch's sparse step makes a library call for each row, and so waits for one cache miss at a time. It would
be half the cost of a large sparse push. This loop does the same multiply-add, and fetches rows ahead.

It stands in for that one ``add_``, inside the optimizer's own step. So hooks, wrappers and options work as
they always do, and nothing here has to know of them.
"""

import functools
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.optim import SGD, Optimizer
from torch.overrides import TorchFunctionMode

from subpixel.frameworks.torch.internals import is_eager
from subpixel.frameworks.torch.launch import array
from subpixel.sparse.rows import Rows, stored

MIN_ELEMENTS = 2**18  # fewer do not repay the compiling
LOOKAHEAD = 8  # rows


def step_rows(optimizer: Optimizer, table: Tensor, ids: Tensor, out: Tensor) -> None:
    """Step ``table``, whose gradient has the rows ``ids``, and put their new values in ``out``."""
    mode = _AddRows(table, ids, out)
    with mode if type(optimizer) is SGD and table.is_cpu and out.numel() >= MIN_ELEMENTS else nullcontext():
        optimizer.step()
    if not mode.out_is_current:
        torch.index_select(table, 0, ids, out=out)


class _AddRows(TorchFunctionMode):
    """Takes over ``table.add_(row_sparse, alpha=rate)``."""

    def __init__(self, table: Tensor, ids: Tensor, out: Tensor) -> None:
        self.table, self.ids, self.out = table, ids, out
        self.out_is_current = False  # which saves fetching the rows a second time

    def __torch_function__(self, func: Any, types: object, args: Any = (), kwargs: Any = None) -> object:
        kwargs = kwargs or {}
        is_update = func is Tensor.add_ and len(args) == 2 and "alpha" in kwargs
        if is_update and self._suits(args[0], args[1], kwargs["alpha"]):
            add_rows(self.table, stored(args[1]), float(kwargs["alpha"]), self.out)
            self.out_is_current = True
            return self.table
        if kwargs or any(isinstance(argument, (Tensor, list, tuple)) for argument in args):
            self.out_is_current = False  # a hook may be changing the table
        return func(*args, **kwargs)

    def _suits(self, table: Tensor, other: object, rate: float) -> bool:
        """Say whether `add_rows` does all that PyTorch would, and no profiler or mode is watching."""
        return (
            not torch.compiler.is_compiling()
            and not torch.is_grad_enabled()
            and table is self.table
            and table.is_contiguous()
            and type(other) is Tensor
            and other.is_sparse
            and (other.sparse_dim(), other.shape, other.dtype) == (1, table.shape, table.dtype)
            and is_eager([table, *stored(other)])
            and torch.equal(stored(other).ids, self.ids)
            and torch.finfo(table.dtype).tiny <= abs(rate) <= torch.finfo(table.dtype).max  # BLAS may skip 0
        )


def add_rows(table: Tensor, gradient: Rows, rate: float, out: Tensor) -> None:
    """Add ``rate`` times the gradient to its rows of ``table``, and copy the sums to ``out``."""
    dense = [x.contiguous().view(len(x), -1) for x in (table, gradient.values, out)]
    (rows, values, sums), ids = map(array, dense), gradient.ids.contiguous()
    _kernel()(rows, array(ids), values, rows.dtype.type(rate), sums)
    torch.autograd.graph.increment_version(table)


@functools.cache
def _kernel() -> Callable[..., None]:
    import numba
    from llvmlite import ir
    from numba.core import cgutils

    @numba.extending.intrinsic
    def prefetch(_: object, address: object) -> tuple[object, Callable[..., None]]:
        def generate(
            context: object, builder: ir.IRBuilder, _type: object, arguments: list[ir.Value]
        ) -> None:
            pointer, flag = builder.inttoptr(arguments[0], cgutils.voidptr_t), cgutils.int32_t
            kind = ir.FunctionType(ir.VoidType(), [pointer.type, flag, flag, flag])
            function = cgutils.get_or_insert_function(builder.module, kind, "llvm.prefetch.p0")
            builder.call(function, [pointer, flag(0), flag(3), flag(1)])  # to read, into all caches, data

        return numba.void(numba.intp), generate

    @numba.njit(nogil=True, fastmath={"contract"})
    def descend(table: np.ndarray, ids: np.ndarray, values: np.ndarray, rate: float, out: np.ndarray) -> None:
        for i in range(len(ids)):
            ahead = numba.intp(table.ctypes.data) + ids[min(i + LOOKAHEAD, len(ids) - 1)] * table.strides[0]
            for offset in range(0, min(table.strides[0], 512), 64):
                prefetch(ahead + offset)
            row, value, copy = table[ids[i]], values[i], out[i]
            for j in range(len(row)):
                row[j] = copy[j] = row[j] + rate * value[j]

    return descend
