"""Plain SGD on many scattered rows, on the CPU.

PyTorch's sparse step makes a library call for each row, and so waits for one cache miss at a time. It would
be half the cost of a large sparse push. This loop does the same multiply-add, and fetches rows ahead.
"""

import functools
import sys
from collections.abc import Callable
from typing import Any

from torch import Tensor
from torch.optim import SGD, Optimizer

from subpixel.sparse.rows import Rows

MIN_ELEMENTS = 2**18  # fewer do not repay the compiling
LOOKAHEAD = 8  # rows


def applies(optimizer: Optimizer, table: Tensor, gradient: Rows) -> bool:
    """Whether `step` can stand in for an optimizer that has neither momentum nor weight decay."""
    if type(optimizer) is not SGD or gradient.values.numel() < MIN_ELEMENTS:
        return False
    hooked = (  # a hook would expect to find the gradient
        optimizer._optimizer_step_pre_hooks
        or optimizer._optimizer_step_post_hooks
        or sys.modules[Optimizer.__module__]._global_optimizer_pre_hooks
    )
    return not hooked and table.is_cpu and table.is_contiguous()


def step(optimizer: Optimizer, table: Tensor, gradient: Rows) -> Tensor:
    """Update the rows of ``table``, and return their new values. ``gradient`` is used up."""
    optimizer.step()  # with no gradient, it only tells a scheduler that a step was taken
    (group,) = (group for group in optimizer.param_groups if group["params"])
    rate = float(group["lr"]) * (1 if group["maximize"] else -1)
    values = gradient.values.contiguous()
    rows = values.view(len(values), -1).numpy()
    _kernel()(table.detach().view(len(table), -1).numpy(), gradient.ids.numpy(), rows, rows.dtype.type(rate))
    return values


@functools.cache
def _kernel() -> Callable[..., None]:
    import numba
    from llvmlite import ir
    from numba.core import cgutils

    @numba.extending.intrinsic
    def prefetch(_: Any, address: Any) -> Any:
        def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
            pointer, flag = builder.inttoptr(arguments[0], cgutils.voidptr_t), cgutils.int32_t
            kind = ir.FunctionType(ir.VoidType(), [pointer.type, flag, flag, flag])
            function = cgutils.get_or_insert_function(builder.module, kind, "llvm.prefetch.p0")
            builder.call(function, [pointer, flag(0), flag(3), flag(1)])  # to read, into all caches, data

        return numba.void(numba.intp), generate

    @numba.njit(nogil=True, fastmath={"contract"})
    def descend(table: Any, ids: Any, values: Any, rate: Any) -> None:
        for i in range(len(ids)):
            ahead = numba.intp(table.ctypes.data) + ids[min(i + LOOKAHEAD, len(ids) - 1)] * table.strides[0]
            for offset in range(0, min(table.strides[0], 512), 64):
                prefetch(ahead + offset)
            row, value = table[ids[i]], values[i]
            for j in range(len(row)):
                row[j] = value[j] = row[j] + rate * value[j]

    return descend
