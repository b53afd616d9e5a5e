"""Run a step on the GPU kernels. From its third time on, a call of the same layout replays a tape."""

import contextlib
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from subpixel.core import cache
from subpixel.core.record import Step
from subpixel.gpu import device, tape
from subpixel.rules.hessian import Slots


def run(
    step: Step, point: Slots, allocate: Callable[[Step, Slots], list[Any]], fill: Callable[..., Any]
) -> list[Any]:
    """The results, from ``allocate(step, point)`` and ``fill("gpu", step, results, point)`` or as by them."""
    tensors = [item for item in point if isinstance(item, Tensor)]
    first, index = tensors[0], device.index()
    if first.is_cuda and first.get_device() != index and not device.INTERPRETED:
        with torch.cuda.device(first.device):
            return run(step, point, allocate, fill)
    key = step, index, torch.are_deterministic_algorithms_enabled(), *_layouts(point)
    if known := cache.get(key):
        replay, layouts = known
        results = [like and first.new_empty_strided(like[0], like[1], dtype=like[2]) for like in layouts]
        replay(device.stream(index), *[result for result in results if result is not None], *tensors)
        return results

    results = allocate(step, point)
    every = [*[result for result in results if result is not None], *tensors]
    records = known is None and tape.comes_again(key) and all(tensor.numel() for tensor in every)
    with tape.recording(every) if records else contextlib.nullcontext() as recorder:
        fill("gpu", step, results, point)
    if recorder is not None:
        layouts = [None if x is None else (x.shape, x.stride(), x.dtype) for x in results]
        cache.put(key, (replay, layouts) if (replay := recorder.program()) else ())
    return results


def _layouts(point: Slots) -> list[Any]:
    """All but the addresses: of those, only the alignment, and the distances within one storage."""
    layouts: list[Any] = []
    firsts: dict[int, tuple[int, int]] = {}
    for slot, item in enumerate(point):
        if isinstance(item, Tensor):
            storage, start = item.untyped_storage().data_ptr(), item.data_ptr()
            owner, origin = firsts.setdefault(storage, (slot, start))
            item = (
                item.shape,
                item.stride(),
                item.dtype,
                item.get_device(),
                not storage,
                owner,
                start - origin,
                start % 16,
            )
        layouts.append(item)
    return layouts
