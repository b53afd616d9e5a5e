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

from subpixel.gpu.plans import VECTOR_BYTES, blocks
from subpixel.gpu.tiles import Layout


def operand_dtype(operands: list[Tensor | None], others: list[Tensor | None]) -> torch.dtype:
    """The one dtype in which kernels read ``operands``. Of ``others``, only a float64 matters."""
    if any(other is not None and other.dtype == torch.float64 for other in others):
        return torch.float64
    return functools.reduce(torch.promote_types, [tensor.dtype for tensor in operands if tensor is not None])


def sum_dtype(dtype: torch.dtype) -> torch.dtype:
    """The dtype of coordinates and sums."""
    return torch.float64 if dtype == torch.float64 else torch.float32


def vector(dtype: torch.dtype) -> int:
    """The elements in a vector."""
    return VECTOR_BYTES // dtype.itemsize


def padded(length: int, dtype: torch.dtype) -> int:
    return blocks(length, vector(dtype)) * vector(dtype)


def runs_last(image: Tensor, run: int) -> Tensor:
    """An (N, C, H, W) image viewed as (N, H, W, C / run, run)."""
    return image.permute(0, 2, 3, 1).unflatten(3, (-1, run))


def is_packed(view: Tensor, shape: tuple[int, ...], dtype: torch.dtype) -> bool:
    aligned = view.data_ptr() % VECTOR_BYTES == 0
    return view.shape == shape and view.dtype == dtype and view.is_contiguous() and aligned


def pack(view: Tensor, dtype: torch.dtype, axes: int = 1) -> Tensor:
    """``view`` in ``dtype``, contiguous, and with its last ``axes`` padded with zeros to whole vectors."""
    shape = (*view.shape[:-axes], *(padded(length, dtype) for length in view.shape[-axes:]))
    if is_packed(view, shape, dtype):
        return view
    packed = view.new_empty(shape, dtype=dtype) if shape == view.shape else view.new_zeros(shape, dtype=dtype)
    unpadded(packed, view).copy_(view)
    return packed


def unpadded(packed: Tensor, like: Tensor) -> Tensor:
    return packed if packed.shape == like.shape else packed[tuple(map(slice, like.shape))]


def layout_of(images: Tensor) -> Layout:
    """The layout of a dense (N, C, H, W) tensor."""
    return Layout(images.shape[1], images.shape[2] * images.shape[3], images.is_contiguous())


def dense(images: Tensor, dtype: torch.dtype) -> Tensor:
    """An (N, C, H, W) tensor in ``dtype``, and contiguous unless it is channels-last."""
    images = images.to(dtype)
    return images if images.is_contiguous(memory_format=torch.channels_last) else images.contiguous()


@contextlib.contextmanager
def written_as(destination: Tensor, dtype: torch.dtype) -> Iterator[Tensor]:
    """A tensor of ``dtype`` to fill in place of the dense ``destination``."""
    if destination.dtype == dtype:
        yield destination
    else:
        yield (scratch := torch.empty_like(destination, dtype=dtype))
        destination.copy_(scratch)
