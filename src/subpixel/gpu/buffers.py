"""Tensors in the few forms that the kernels take.

Images are *packed*: channels-last, with each run of channels padded to whole 16-byte vectors. All
the channels of a sample then come in wide, coalesced loads. A channels-last tensor with ordinary
channel counts is packed as it stands; any other is copied once.
"""

import contextlib
import functools
from collections.abc import Iterator

import torch
from torch import Tensor

from subpixel.core.layout import is_view, merged
from subpixel.core.program import ceil_div
from subpixel.gpu import program
from subpixel.gpu.copying import copy
from subpixel.gpu.plans import VECTOR_BYTES


def operand_dtype(operands: list[Tensor | None], others: list[Tensor | None]) -> torch.dtype:
    """Choose the one dtype in which kernels read ``operands``. Of ``others``, only a float64 matters."""
    if any(other is not None and other.dtype == torch.float64 for other in others):
        return torch.float64
    return functools.reduce(torch.promote_types, [tensor.dtype for tensor in operands if tensor is not None])


def sum_dtype(dtype: torch.dtype) -> torch.dtype:
    """Return the dtype of the coordinates and sums that go with operands of ``dtype``."""
    return torch.float64 if dtype == torch.float64 else torch.float32


def vector(dtype: torch.dtype) -> int:
    """Count the elements of ``dtype`` in one vector."""
    return VECTOR_BYTES // dtype.itemsize


def padded(length: int, dtype: torch.dtype) -> int:
    return ceil_div(length, vector(dtype)) * vector(dtype)


def runs_last(image: Tensor, run: int) -> Tensor:
    """View an (N, C, ...) image as (N, ..., C / run, run)."""
    return image.movedim(1, -1).unflatten(-1, (-1, run))


def pack(view: Tensor, dtype: torch.dtype, kept_as: torch.dtype | None = None) -> Tensor:
    """Make ``view`` contiguous, with its last axis padded with zeros to whole vectors of ``dtype``."""
    packed = _room(view, dtype, kept_as or dtype)
    if packed.shape != view.shape:
        program.call(Tensor.zero_, packed)
    if packed is not view:
        copy(_unpadded(packed, view), view)
    return packed


@contextlib.contextmanager
def filled(view: Tensor, dtype: torch.dtype, kept_as: torch.dtype | None = None) -> Iterator[Tensor]:
    """Yield an uninitialised tensor like that of `pack`, and copy it to ``view`` once it is filled."""
    yield (packed := _room(view, dtype, kept_as or dtype))
    if packed is not view:
        copy(view, _unpadded(packed, view))


def _room(view: Tensor, dtype: torch.dtype, kept_as: torch.dtype) -> Tensor:
    *rest, length = view.shape
    is_whole = length % vector(dtype) == 0 and program.offset(view) % VECTOR_BYTES == 0
    if is_whole and view.dtype == kept_as and view.is_contiguous():
        return view
    return program.scratch((*rest, padded(length, dtype)), kept_as)


def _unpadded(packed: Tensor, like: Tensor) -> Tensor:
    return packed if packed.shape == like.shape else packed[..., : like.shape[-1]]


def contiguous(tensor: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    if tensor.is_contiguous() and dtype in (None, tensor.dtype):
        return tensor
    result = program.scratch(tensor.shape, dtype or tensor.dtype)
    copy(result, tensor)
    return result


def flat(tensor: Tensor, first: int, last: int = -1) -> Tensor:
    """Merge the axes from ``first`` to ``last``. A dense tensor's spatial axes are never copied."""
    shape = merged(tensor.shape, first, last)
    return (tensor if is_view(tensor.shape, tensor.stride(), shape) else contiguous(tensor)).view(shape)
