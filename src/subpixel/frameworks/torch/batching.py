"""``vmap`` rules: fold the mapped axis into one that the kernel already loops over, or else loop."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from subpixel.frameworks.torch.multilinear import Form

Rule = Callable[..., tuple[Any, Any]]


def multilinear(form: Form, backward: bool) -> Rule:
    """Fold into the batch axis, unless a weight is mapped or each item needs its own weight gradient."""
    op = form.backward if backward else form.forward
    per_sample = backward + form.slots - form.has_bias

    def rule(info: Any, dims: Sequence[Any], *arguments: Any) -> tuple[Any, Any]:
        size = info.batch_size
        weight_gradient = backward and form.has_bias and arguments[-1][-1]
        if weight_gradient or any(isinstance(dim, int) for dim in dims[per_sample:]):
            return _loop(op, size, dims, arguments)
        tensors = [_mapped_first(*pair, size) for pair in zip(arguments[:per_sample], dims, strict=False)]
        batch, axes = tensors[0].shape[1], [0] * per_sample
        if form.components is not None and tensors[-1] is not None:
            position, mask = tensors[-2:]
            axes[-1] = mask.ndim - 1 - form.components(position[0])[0].ndim if size else 0  # 1 for a jet
        folded = [_fold(tensor, axis) for tensor, axis in zip(tensors, axes, strict=True)]
        result = op(*folded, *arguments[per_sample:])
        if not backward:
            return result.unflatten(0, (size, batch)), 0
        places = [axis if want else None for axis, want in zip([*axes[1:], 0], arguments[-1], strict=False)]
        grads = [
            r if at is None else r.unflatten(at, (size, batch)) for r, at in zip(result, places, strict=True)
        ]
        return tuple(grads), tuple(places)

    return rule


def resize(op: Any, backward: bool) -> Rule:
    """Fold into the first axis, unless that is resized. A higher rank could change the pixels picked."""

    def rule(
        info: Any, dims: Sequence[Any], input: Tensor, axes: Sequence[int], *rest: Any
    ) -> tuple[Any, Any]:
        size = info.batch_size
        if 0 in axes or size == 0:
            return _loop(op, size, dims, (input, axes, *rest))
        if backward:
            rest = (*rest[:-2], [size * rest[-2][0], *rest[-2][1:]], rest[-1])
        result = op(_fold(input.movedim(dims[0], 0), 0), axes, *rest)
        return result.unflatten(0, (size, result.shape[0] // size)), 0

    return rule


def roi_align(op: Any, backward: bool) -> Rule:
    """Fold into the channels, unless the boxes are mapped."""

    def rule(info: Any, dims: Sequence[Any], *arguments: Any) -> tuple[Any, Any]:
        size = info.batch_size
        if dims[1] is not None or dims[2] is not None or size == 0:
            return _loop(op, size, dims, arguments)
        first, selector = (_fold(_mapped_first(arguments[i], dims[i], size), 1) for i in (0, 3))
        settings = list(arguments[4:])
        if backward:
            batch, channels, *pixels = settings[-2]
            settings[-2] = [batch, size * channels, *pixels]
        result = op(first, *arguments[1:3], selector, *settings)
        return result.unflatten(1, (size, result.shape[1] // size)), 1

    return rule


def _mapped_first(tensor: Tensor | None, dim: int | None, size: int) -> Any:
    if tensor is None:
        return None
    return tensor.expand(size, *tensor.shape) if dim is None else tensor.movedim(dim, 0)


def _fold(tensor: Tensor | None, axis: int) -> Tensor | None:
    """Merge the leading mapped axis into ``axis`` of an item, as its outer part."""
    return None if tensor is None else tensor.movedim(0, axis).flatten(axis, axis + 1)


def _loop(op: Any, size: int, dims: Sequence[Any], arguments: Sequence[Any]) -> tuple[Any, Any]:
    def item(argument: Any, dim: Any, index: int) -> Any:
        if not isinstance(dim, int):
            return argument
        return argument.select(dim, index) if size else argument.sum(dim)  # zeros, to learn the shape

    results = [op(*map(item, arguments, dims, [i] * len(dims))) for i in range(max(size, 1))]
    if isinstance(results[0], Tensor):
        return torch.stack(results)[:size], 0
    return tuple(torch.stack(parts)[:size] for parts in zip(*results, strict=True)), (0,) * len(results[0])
