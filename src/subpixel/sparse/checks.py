"""Argument checks for row-sparse tensors and their dense companions. Every error names the argument."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

DTYPES = (
    *(torch.float16, torch.bfloat16, torch.float32, torch.float64),
    *(torch.uint8, torch.int8, torch.int32, torch.int64),
)


def tensor(name: str, value: object) -> None:
    """Check that ``value`` is a dense or COO tensor of a supported dtype."""
    if not isinstance(value, Tensor):
        raise TypeError(f"{name} must be a PyTorch tensor, got {type(value).__name__}")
    if value.layout not in (torch.strided, torch.sparse_coo):
        raise TypeError(f"{name} must be dense or row-sparse, got the layout {value.layout}")
    if value.dtype not in DTYPES:
        raise TypeError(f"{name} must have a dtype among {DTYPES}, got {value.dtype}")
    if value.is_sparse and value.sparse_dim() != 1 and (value._nnz() or not value.ndim):
        raise ValueError(
            f"{name} has {value.sparse_dim()} sparse dimensions, expected 1 (as from to_sparse(1))"
        )


def operand(name: str, value: Tensor) -> None:
    """Check a tensor that will be read. PyTorch lets a COO tensor hold any index."""
    tensor(name, value)
    if value.is_sparse:
        in_range(f"the indices of {name}", value._indices(), len(value))


def alike(name: str, value: Tensor, shape: Sequence[int], dtype: torch.dtype, model: str) -> None:
    """Check that ``value`` has the shape and dtype of what ``model`` describes."""
    if tuple(value.shape) != tuple(shape):
        raise ValueError(f"{name} has shape {tuple(value.shape)}, expected {tuple(shape)} like {model}")
    if value.dtype != dtype:
        raise TypeError(f"{name} has dtype {value.dtype}, expected {dtype} like {model}")


def destination(out: Tensor, shape: Sequence[int], dtype: torch.dtype, model: str, *, dense: bool) -> None:
    """Check that ``out`` can take a result, which is ``dense`` or row-sparse."""
    tensor("out", out)
    alike("out", out, shape, dtype, model)
    if out.is_sparse:
        if dense:
            raise TypeError("out is row-sparse, but the result is dense")
    elif out.numel() and any(n > 1 and step == 0 for n, step in zip(out.shape, out.stride(), strict=True)):
        raise ValueError(f"out is expanded (strides {out.stride()}): its elements share memory")


def in_range(name: str, ids: Tensor, rows: int) -> None:
    """Check that every id names one of ``rows`` rows."""
    for extreme in (ids.min().item(), ids.max().item()) if ids.numel() else ():
        if not 0 <= extreme < rows:
            raise ValueError(f"{name} must lie in [0, {rows}), got {extreme}")


def numbers(name: str, value: object) -> Tensor:
    """Return a dense tensor as it is, and an array or nested lists as a tensor of the same precision."""
    if not isinstance(value, Tensor):
        if _hides_values(value):
            raise TypeError(
                f"{name} has masked elements, which a tensor cannot hold: fill them, as with "
                f"np.ma.filled({name}, 0), or leave them out"
            )
        try:
            value = torch.from_numpy(np.array(value))
        except (TypeError, ValueError, RuntimeError) as error:
            raise TypeError(f"{name} must be a tensor, an array or a list of numbers: {error}") from None
    if value.layout != torch.strided or value.is_complex() or value.dtype == torch.bool:
        raise TypeError(f"{name} must be dense and hold real numbers, got {value.layout}, {value.dtype}")
    return value


def _hides_values(value: object) -> bool:
    """Say whether ``value`` is, or nests, an array with a masked element. ``np.array`` would unmask it."""
    if isinstance(value, Sequence) and not isinstance(value, str):
        return not set(map(type, value)) <= {int, float} and any(map(_hides_values, value))
    return isinstance(value, np.ma.MaskedArray) and np.ma.is_masked(value)
