"""Describe a call's tensors and PyTorch's state, as part of a key in the cache.

Asking each tensor for its layout and dispatch keys takes longer than a small kernel. So a description that
comes up twice in a row for some shapes is kept with one of PyTorch's own guards, which ``torch.compile`` uses
to recognise its inputs in a single native call.
"""

from collections.abc import Callable, Sequence
from operator import attrgetter

import torch
from torch import Tensor

from subpixel import settings
from subpixel.cpu import threads
from subpixel.frameworks.torch import internals

_MOST_RECENT = 1 << 10
_shape, _address, _storage = attrgetter("shape"), Tensor.data_ptr, Tensor.untyped_storage
_size = torch.UntypedStorage.nbytes

# By the tensors' shapes: their latest layouts, and any guard for those.
_recent: dict[tuple[object, ...], tuple[tuple[object, ...], Callable[..., bool] | None]] = {}


def describe(tensors: Sequence[Tensor], on_gpu: bool, only_plain: bool = True) -> tuple[object, ...] | None:
    """Return all that a pass depends on besides its step. The first item has the layout of each tensor.

    With ``only_plain``, return None unless the tensors are ordinary. The caller has then made sure that
    nothing watches the call.
    """
    if (layouts := _plain_layouts(tensors, on_gpu) if only_plain else _layouts(tensors)) is None:
        return None
    threads.borrow(count := torch.get_num_threads(), internals.LIBRARY)
    addresses = [*map(_address, tensors)]
    return (
        layouts,
        settings.num_threads(count),
        torch.is_grad_enabled(),
        on_gpu and (torch.are_deterministic_algorithms_enabled(), *[at % 16 for at in addresses]),
        *map(addresses.index, addresses),
        *map(bool, map(_size, map(_storage, tensors))),
    )


def _plain_layouts(tensors: Sequence[Tensor], on_gpu: bool) -> tuple[object, ...] | None:
    try:
        shapes = on_gpu, *map(_shape, tensors)
        earlier, recognises = _recent.get(shapes, (None, None))
    except (RuntimeError, TypeError):  # A nested tensor has no shape, and a symbolic one has no hash.
        return None
    if recognises and recognises(*tensors):
        return earlier
    if not internals.are_ordinary(tensors, on_gpu):
        return None
    if len(_recent) > _MOST_RECENT:
        _recent.clear()
    layouts = _layouts(tensors)
    _recent[shapes] = layouts, internals.guard(tensors) if layouts == earlier else None
    return layouts


def _layouts(tensors: Sequence[Tensor]) -> tuple[object, ...]:
    return tuple([(x.shape, x.stride(), x.dtype, x.get_device(), x.requires_grad) for x in tensors])
