"""Dense tensors of any rank, contiguous or channels-last."""

from collections.abc import Sequence

import torch
from torch import Tensor

from subpixel.geometry.layout import memory_order


def empty(like: Tensor, shape: Sequence[int], channels_last: bool) -> Tensor:
    """An uninitialised tensor with the dtype and device of ``like``."""
    if not channels_last:
        return like.new_empty(shape)
    order = memory_order(len(shape), True)
    return torch.empty_permuted(shape, order, dtype=like.dtype, device=like.device)


def laid_out(tensor: Tensor, channels_last: bool) -> Tensor:
    """``tensor`` in the given layout, copied only if need be."""
    return tensor.movedim(1, -1).contiguous().movedim(-1, 1) if channels_last else tensor.contiguous()
