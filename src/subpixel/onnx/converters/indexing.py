"""Operators that read or write chosen elements."""

import math
from typing import Literal

import torch
from torch import Tensor

from subpixel.onnx.converters.table import Fixed, Ints, axis_index, converts, scalar
from subpixel.onnx.converters.widening import in_float32, modular, signed, where, with_unsigned
from subpixel.onnx.sizes import slices

Reduction = Literal["none", "add", "mul", "max", "min", "mean"]
_REDUCTIONS = {"add": "sum", "mul": "prod", "max": "amax", "min": "amin", "mean": "mean"}


def _from_front(indices: Tensor, length: int) -> Tensor:
    indices = indices.long()
    return torch.where(indices < 0, indices + length, indices)


@converts("Slice")
@modular
def slice_(
    x: Tensor, starts: Ints, ends: Ints, axes: Ints | None = None, steps: Ints | None = None
) -> Tensor:
    for axis, part in slices(x.shape, starts, ends, axes, steps):
        if part.step < 0:  # PyTorch has no negative strides
            x, part = x.flip(axis), slice(-1 - part.start, -1 - part.stop, -part.step)
        x = x[(slice(None),) * axis + (part,)]
    return x


@converts("Gather")
@modular
def gather(x: Tensor, indices: Fixed, *, axis: int) -> Tensor:
    axis = axis_index(axis, x.ndim)
    chosen = x.index_select(axis, _from_front(indices, x.shape[axis]).reshape(-1))
    return chosen.reshape((*x.shape[:axis], *indices.shape, *x.shape[axis + 1 :]))


@converts("GatherElements")
@modular
def gather_elements(x: Tensor, indices: Fixed, *, axis: int) -> Tensor:
    return x.gather(axis, _from_front(indices, x.shape[axis]))


@converts("GatherND")
@modular
def gather_nd(x: Tensor, indices: Fixed, *, batch_dims: int = 0) -> Tensor:
    batches = [
        torch.arange(x.shape[axis], device=x.device).reshape(-1, *[1] * (indices.ndim - 2 - axis))
        for axis in range(batch_dims)
    ]
    return x[(*batches, *indices.long().unbind(-1))]


@converts("Scatter", "ScatterElements")
def scatter_elements(
    x: Tensor, indices: Fixed, updates: Tensor, *, axis: int, reduction: Reduction = "none"
) -> Tensor:
    indices = _from_front(indices, x.shape[axis])
    if reduction == "none":
        return modular(torch.scatter)(x, axis, indices, updates)
    if reduction == "mean" and not x.is_floating_point():  # the sum needs more bits than the mean
        return signed(x).long().scatter_reduce(axis, indices, signed(updates).long(), "mean").to(x.dtype)
    combine = in_float32(lambda a, b: a.scatter_reduce(axis, indices, b, _REDUCTIONS[reduction]))
    return with_unsigned(combine, wrap=reduction in ("add", "mul"))(x, updates)


@converts("ScatterND")
def scatter_nd(x: Tensor, indices: Fixed, updates: Tensor, *, reduction: Reduction = "none") -> Tensor:
    indexed, rest = x.shape[: indices.shape[-1]], x.shape[indices.shape[-1] :]
    numbers = torch.arange(math.prod(indexed), device=x.device).reshape(indexed)
    rows = numbers[indices.long().unbind(-1)].expand(indices.shape[:-1]).reshape(-1, 1)
    updates = updates.reshape(rows.shape[0], math.prod(rest))
    flat = x.reshape(math.prod(indexed), math.prod(rest))
    result = scatter_elements(flat, rows.expand_as(updates), updates, axis=0, reduction=reduction)
    return result.reshape(x.shape)


@converts("Compress")
@modular
def compress(x: Tensor, condition: Fixed, *, axis: int | None = None) -> Tensor:
    chosen = condition.nonzero()[:, 0]
    return x.flatten()[chosen] if axis is None else x.index_select(axis, chosen)


@converts("NonZero")
def non_zero(x: Fixed) -> Tensor:
    return signed(x, wrap=True).nonzero().T


@converts("OneHot")
def one_hot(indices: Fixed, depth: int, values: Fixed, *, axis: int) -> Tensor:
    depth = int(scalar(depth))
    hot = _from_front(indices, depth)[..., None] == torch.arange(depth, device=indices.device)
    return where(hot.movedim(-1, axis), values[1], values[0])
