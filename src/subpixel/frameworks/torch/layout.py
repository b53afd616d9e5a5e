"""Dense tensors of any rank, contiguous or channels-last."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from subpixel.core.layout import is_channels_last, memory_order
from subpixel.core.record import Like, Step
from subpixel.frameworks.torch import internals
from subpixel.rules.hessian import Slots


def layouts(step: Step, point: Slots) -> dict[int, bool]:
    """Map each wanted slot to whether its result is channels-last."""
    operator = step.operator
    if step.is_forward:
        return {0: operator.channels_last(step.options, point[1].stride())}
    return {
        slot: item.channels_last
        if isinstance(item, Like)
        else operand.gradient_layout(item.shape, item.stride())
        for slot, (operand, item) in enumerate(zip(operator.operands, point[1:], strict=True), 1)
        if step.wanted[slot]
    }


def empty(like: Tensor, shape: Sequence[int], channels_last: bool) -> Tensor:
    """Allocate an uninitialised tensor with the dtype and device of ``like``."""
    if not channels_last:
        return like.new_empty(shape)
    order = memory_order(len(shape), True)
    return torch.empty_permuted(shape, order, dtype=like.dtype, device=like.device)


def laid_out(tensor: Tensor, channels_last: bool) -> Tensor:
    """Return a fresh result in the given layout, copying it only if need be."""
    dense = tensor.movedim(1, -1).contiguous().movedim(-1, 1) if channels_last else tensor.contiguous()
    return internals.owned(dense)


def with_gradient_order(tensor: Tensor, order: Sequence[int]) -> Tensor:
    """Return a view that hands ``tensor`` a dense gradient, with these axes from outermost inwards."""
    if not (torch.is_grad_enabled() and tensor.requires_grad):
        return tensor
    # The backward pass of indexing copies into a new contiguous tensor.
    return tensor.permute(*order)[None][0].permute(*[order.index(axis) for axis in range(len(order))])


def with_contiguous_gradient(tensor: Any) -> Any:
    """Return a view of a channels-last image that hands it a contiguous gradient."""
    if isinstance(tensor, Tensor) and is_channels_last(tensor.stride()):
        return with_gradient_order(tensor, list(range(tensor.ndim)))
    return tensor
