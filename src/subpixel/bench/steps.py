"""What is timed, as calls that return the result and then any gradients."""

import dataclasses
from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor

from subpixel.bench.results import NCHW
from subpixel.catalog import Case
from subpixel.core.record import Array

Step = Callable[[], Sequence[Tensor]]


def prepared(case: Case, layout: str, device: torch.device, *dtypes: str) -> Case:
    """Return a workload's tensors, cast to each of ``dtypes`` in turn.

    Channels-last includes the weight, as ``Module.to(memory_format=torch.channels_last)`` does.
    """
    last = "NHWC" if case.default_format == "NHWC" else "channels_last"
    case = case.to("torch", "float32", device=device, layout="NCHW" if layout == NCHW else last)
    arrays = dict(case.arrays)
    if layout != NCHW and "weight" in arrays:
        arrays["weight"] = arrays["weight"].movedim(1, -1).contiguous().movedim(-1, 1)
    for dtype in dtypes:
        arrays = {name: array.to(getattr(torch, dtype)) for name, array in arrays.items()}
    return dataclasses.replace(case, arrays=arrays)


def in_nchw(case: Case, results: Sequence[Tensor]) -> list[Tensor]:
    """Return a step's results with the channels second, whatever the case's ``data_format``."""
    return [case.to_nchw(*named) for named in zip(("output", *case.differentiable), results, strict=False)]


def forward(case: Case) -> Step:
    function, arguments = case.function, case.arrays | case.options
    return lambda: [function(**arguments)]


def training(case: Case, penalty: bool = False) -> Step:
    """Make a step of both passes. With ``penalty``, the loss includes the input gradient's square."""
    leaves = {name: case.arrays[name].detach().requires_grad_() for name in case.differentiable}
    function, arguments, wanted = case.function, case.arrays | leaves | case.options, list(leaves.values())
    incoming: list[Tensor] = []  # made by the first call, which is never timed

    def step() -> list[Tensor]:
        result = function(**arguments)
        if not incoming:
            incoming.append(_incoming_gradient(case, result))
        if not penalty:
            return [result, *torch.autograd.grad(result, wanted, incoming)]
        (slope,) = torch.autograd.grad(result, leaves["input"], incoming, create_graph=True)
        term = slope.square().sum()
        return [result, *torch.autograd.grad([result, term], wanted, [*incoming, torch.ones_like(term)])]

    return step


def jax_training(case: Case) -> Callable[[], Sequence[Array]]:
    """Make the step of `training` for JAX, as one jitted function."""
    import jax

    @jax.jit
    def step(arrays: dict[str, Array], incoming: Array) -> list[Array]:
        result, pullback = jax.vjp(
            case.changed(**arrays).positional, *[arrays[name] for name in case.differentiable]
        )
        return [result, *pullback(incoming)]

    result = jax.eval_shape(lambda arrays: case.run(**arrays), case.arrays)
    incoming = jax.numpy.asarray(_incoming_gradient(case, torch.empty(result.shape)))
    return lambda: jax.block_until_ready(step(case.arrays, incoming))


def jax_in_nchw(case: Case, results: Sequence[Array]) -> list[Tensor]:
    return in_nchw(case, [torch.from_numpy(np.array(result)) for result in results])


def _incoming_gradient(case: Case, result: Tensor) -> Tensor:
    """Make a gradient laid out like ``result``, the same for all contestants and exact in every dtype."""
    gradient = torch.empty_like(result)
    view = case.to_nchw("output", gradient)
    view.copy_(torch.randint(-128, 129, view.shape, generator=torch.Generator().manual_seed(0)) / 128)
    return gradient
