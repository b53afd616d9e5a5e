"""Steps made of PyTorch's own operators, which PyTorch differentiates: the paths without our kernels."""

import contextlib
from collections.abc import Callable

import torch
from torch import Tensor

from subpixel.core.layout import memory_order
from subpixel.core.record import Array, Step
from subpixel.frameworks.torch.layout import laid_out, layouts, with_gradient_order
from subpixel.rules.hessian import RuleOps, Slots

_CHANNELS_LAST = {4: torch.channels_last, 5: torch.channels_last_3d}


def run(backend: str, ops: RuleOps, step: Step, point: Slots) -> list[Array]:
    """Compute a step with ``"host"`` or ``"reference"``, and lay out the results as the kernels do."""
    operator, point = step.operator, list(point)
    # A gradient that is channels-last whatever the input's own strides must be asked for.
    if (
        backend == "reference"
        and step.is_forward
        and operator.operands[0].gradient_layout(point[1].shape, ())
    ):
        point[1] = with_gradient_order(point[1], memory_order(point[1].ndim, True))
    results: list[Array] = [None] * len(point)
    with without_autocast(point[int(step.is_forward)]):
        if backend == "host" and step.is_forward:
            results[0] = operator.module(backend).forward(*point[1:], step.options)
        else:
            results = operator.rule(ops, step).by_reference(point, torch.func)
    for slot, channels_last in layouts(step, point).items():
        results[slot] = laid_out(results[slot], channels_last)
    return results


def by_host(step: Step, point: Slots) -> Callable[[Slots], Tensor]:
    """Return a function that has PyTorch's own kernel compute the result, for plain tensors like these."""
    forward, channels_last = step.operator.module("host").forward, layouts(step, point)[0]
    order = memory_order(point[1].ndim, channels_last)

    def compute(point: Slots) -> Tensor:
        with without_autocast(point[1]):
            result = forward(*point[1:], step.options)
        is_ready = result.is_contiguous(memory_format=form) if form else result.permute(order).is_contiguous()
        return result if is_ready else laid_out(result, channels_last)

    form = _CHANNELS_LAST.get(len(order)) if channels_last else torch.contiguous_format
    return compute


def is_autocast(input: Tensor) -> bool:
    if input.is_cpu:
        return torch.is_autocast_enabled("cpu")
    return torch.amp.is_autocast_available(input.device.type) and torch.is_autocast_enabled(input.device.type)


def without_autocast(input: Tensor) -> contextlib.AbstractContextManager[object]:
    return (
        torch.autocast(input.device.type, enabled=False) if is_autocast(input) else contextlib.nullcontext()
    )
