"""Sequences, which are lists that no node changes, and optionals, which are a value or None."""

from typing import Literal

import torch
from torch import Tensor

from subpixel.onnx.converters.casts import unknown_type
from subpixel.onnx.converters.table import Fixed, Ints, axis_index, converts, scalar
from subpixel.onnx.sizes import Sizes


def listed(sequence: object) -> list[Tensor]:
    if not isinstance(sequence, list):
        raise TypeError(f"the first input must be a sequence, got {type(sequence).__name__}")
    return sequence


def _place(position: int | None, sequence: object, past_end: bool = False) -> int:
    """Check a position in a sequence, and count it from the front. None means the last."""
    length = len(listed(sequence))
    last = length - 1 + past_end
    position = last if position is None else scalar(position)
    if not -length <= position <= last:
        raise IndexError(f"position {position} is out of range for a sequence of {length}")
    return position + length if position < 0 else position


@converts("SequenceEmpty", objection=unknown_type("dtype"))
def sequence_empty(*, dtype: int | None = None) -> list[Tensor]:
    return []


@converts("SequenceConstruct")
def sequence_construct(*tensors: Tensor) -> list[Tensor]:
    return list(tensors)


@converts("SequenceLength")
def sequence_length(sequence: Fixed) -> Sizes:
    return Sizes.of(len(listed(sequence)))


@converts("SequenceAt")
def sequence_at(sequence: Tensor, position: int) -> Tensor:
    return sequence[_place(position, sequence)]


@converts("SequenceInsert")
def sequence_insert(sequence: Tensor, tensor: Tensor, position: int | None = None) -> list[Tensor]:
    place = _place(position, sequence, past_end=True)
    return [*sequence[:place], tensor, *sequence[place:]]


@converts("SequenceErase")
def sequence_erase(sequence: Tensor, position: int | None = None) -> list[Tensor]:
    place = _place(position, sequence)
    return [*sequence[:place], *sequence[place + 1 :]]


@converts("SplitToSequence")
def split_to_sequence(
    x: Tensor, split: Ints | int | None = None, *, axis: int, keepdims: int
) -> list[Tensor]:
    axis = axis_index(axis, x.ndim)
    if split is None:
        return [part.unsqueeze(axis) if keepdims else part for part in x.unbind(axis)]
    if isinstance(split, list):
        return list(x.split(split, axis))
    if split < 1:
        raise ValueError(f"split must be positive, got {split}")
    return list(x.split(split, axis)) if x.shape[axis] else []


@converts("ConcatFromSequence")
def concat_from_sequence(sequence: Tensor, *, axis: int, new_axis: Literal[0, 1]) -> Tensor:
    if not (tensors := listed(sequence)):
        raise ValueError("an empty sequence cannot be concatenated")
    return torch.stack(tensors, axis) if new_axis else torch.cat(tensors, axis)


@converts("Optional")
def optional(value: Tensor | None = None, *, type: object = None) -> Tensor | None:
    return value


@converts("OptionalHasElement")
def optional_has_element(value: Fixed | None = None) -> Sizes:
    return Sizes.of(value is not None, torch.bool)


@converts("OptionalGetElement")
def optional_get_element(value: Tensor | None) -> Tensor:
    if value is None:
        raise ValueError("the optional is empty")
    return value
