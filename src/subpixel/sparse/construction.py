"""Building a row-sparse tensor."""

import math
import operator
from collections.abc import Sequence

import torch
from numpy.typing import ArrayLike
from torch import Tensor

from subpixel.sparse import checks
from subpixel.sparse.rows import Rows, pack, summed


def row_sparse(indices: Tensor | ArrayLike, values: Tensor | ArrayLike, shape: Sequence[int]) -> Tensor:
    """Return the tensor of ``shape`` that has ``values[i]`` in row ``indices[i]`` and zeros elsewhere.

    Args:
        indices: (r,) integers in [0, shape[0]), in any order; r may be 0. Repeated rows are summed,
            half precision in float32.
        values: ``(r, *shape[1:])``. Gives the result its dtype and device. Lists of floats take PyTorch's
            default dtype. Gradients of any order reach it.
        shape: the size of the equivalent dense tensor.

    Returns:
        A coalesced COO tensor with one sparse dimension, sharing no memory with the arguments.

    >>> sp.sparse.row_sparse([2, 0], [[1, 2], [3, 4]], (3, 2)).to_dense().tolist()
    [[3, 4], [0, 0], [1, 2]]
    """
    sizes = _sizes(shape)
    ids = checks.numbers("indices", indices)
    if ids.is_floating_point() and ids.numel():
        raise TypeError(f"indices must hold integers, got {ids.dtype}")
    if ids.ndim != 1:
        raise ValueError(f"indices must have one axis, got shape {tuple(ids.shape)}")
    ids = ids.long()
    checks.in_range("indices", ids, sizes[0])

    data = checks.numbers("values", values)
    expected = (len(ids), *sizes[1:])
    if isinstance(values, (list, tuple)):
        data = data.to(torch.get_default_dtype()) if data.is_floating_point() else data
        data = data if values or len(ids) else data.reshape(expected)
    checks.tensor("values", data)
    checks.alike("values", data, expected, data.dtype, "(len(indices), *shape[1:])")

    rows = summed(Rows(ids.to(data.device, copy=True), data))
    return pack(rows.ids, rows.values.to(data.dtype, copy=rows.values is data), sizes)


def _sizes(shape: Sequence[int]) -> tuple[int, ...]:
    try:
        sizes = tuple(operator.index(size) for size in shape)
    except TypeError:
        raise TypeError(f"shape must be a sequence of integers, got {shape!r}") from None
    if not sizes or min(sizes) < 0 or math.prod(max(size, 1) for size in sizes) >= 2**63:
        raise ValueError(f"shape must have an axis, no negative size and under 2**63 elements, got {sizes}")
    return sizes
