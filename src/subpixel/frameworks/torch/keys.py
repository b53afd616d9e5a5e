"""Describe a call's tensors and PyTorch's state, as part of a key in the cache.

That takes longer than a small kernel. So a repeated call gets a *guard*, which only tells whether its
description still holds. Most of that is the native call with which ``torch.compile`` recognises its inputs.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from subpixel import settings
from subpixel.core.source import Source
from subpixel.cpu import threads
from subpixel.frameworks.torch import internals
from subpixel.gpu.plans import VECTOR_BYTES


class State(NamedTuple):
    """All that a call or a pass depends on, besides its options."""

    layouts: tuple[tuple[Any, ...], ...]  # each starts with a shape and strides
    first_views: tuple[int, ...]  # for each tensor, the first one that has the same address
    have_memory: tuple[bool, ...]
    alignments: tuple[int, ...]  # only on a GPU, whose kernels are compiled for them
    is_deterministic: bool  # likewise
    threads: int
    backend: str
    is_recorded: bool
    autocast: torch.dtype | None


def describe(tensors: Sequence[Tensor], on_gpu: bool) -> State:
    """Return the state, and lend PyTorch's threads to the kernels that follow."""
    threads.borrow(count := torch.get_num_threads(), internals.LIBRARY)
    addresses = [x.data_ptr() for x in tensors]
    return State(
        tuple([(x.shape, x.stride(), x.dtype, x.get_device(), x.requires_grad) for x in tensors]),
        tuple(map(addresses.index, addresses)),
        tuple([x.untyped_storage().nbytes() > 0 for x in tensors]),
        tuple([at % VECTOR_BYTES for at in addresses]) if on_gpu else (),
        on_gpu and torch.are_deterministic_algorithms_enabled(),
        settings.num_threads(count),
        settings.choice.backend,
        torch.is_grad_enabled(),
        _autocast(tensors[0]) if internals.may_autocast() else None,
    )


def _autocast(tensor: Tensor) -> torch.dtype | None:
    kind = "cuda" if tensor.is_cuda else "cpu"
    return torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else None


def describe_eager(tensors: Sequence[Tensor], on_gpu: bool) -> State | None:
    """Return the state if the tensors are ordinary and nothing watches the call, and otherwise None."""
    if internals.is_watched() or not internals.are_ordinary(tensors, on_gpu):
        return None
    return describe(tensors, on_gpu)


def add_guard(source: Source, tensors: dict[str, Tensor], state: State) -> None:
    """Have a generated function give up unless `describe_eager` would give this state for these variables."""
    name, have_layouts = source.name, internals.guard([*tensors.values()])
    if not (have_layouts and all(state.have_memory)):
        return source.give_up_unless("False")
    first, count = next(iter(tensors)), torch.get_num_threads()
    source.give_up_unless(
        f"not {name(internals.is_watched_in_python)}()",
        f"{name(have_layouts)}({', '.join(tensors)})",
        *[f"{variable}.untyped_storage().nbytes()" for variable in tensors],
        f"{name(torch.get_num_threads)}() == {count}",
        f"{name(settings)}.chosen_threads == {settings.chosen_threads}",
        f"{name(settings.choice)}.backend == {name(state.backend)}",
        f"{name(torch.is_grad_enabled)}() is {state.is_recorded}",
    )
    if state.autocast:
        source.give_up_unless(f"{name(_autocast)}({first}) is {name(state.autocast)}")
    addresses = [f"address{index}" for index in range(len(tensors))]
    source.lines += [f"{at} = {variable}.data_ptr()" for at, variable in zip(addresses, tensors, strict=True)]
    source.give_up_unless(
        f"len({{{', '.join(addresses)}}}) == {len({*state.first_views})}",
        *[f"{addresses[i]} == {addresses[same]}" for i, same in enumerate(state.first_views) if same != i],
        *[f"{addresses[i]} % {VECTOR_BYTES} == {rest}" for i, rest in enumerate(state.alignments)],
    )
    if state.alignments:
        source.give_up_unless(
            f"{name(torch.are_deterministic_algorithms_enabled)}() is {state.is_deterministic}"
        )
