"""Steps that several layers share. Those that branch on a tensor are single nodes to ``torch.fx``."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from subpixel.core.annotations import DataFormat
from subpixel.frameworks.torch import internals
from subpixel.ops import arguments as check


def data_format(value: DataFormat) -> DataFormat:
    return check.choice("data_format", value, check.DATA_FORMATS)


def divisor(name: str, value: int, **totals: int) -> int:
    """Check that ``value`` is a positive integer that divides each of ``totals``."""
    value = check.integer(name, value, 1)
    for total_name, total in totals.items():
        if check.integer(total_name, total, 1) % value != 0:
            raise ValueError(f"{name} must be a divisor of {total_name} = {total}, got {value}")
    return value


@torch.fx.wrap
def check_channels(
    input: Tensor, data_format: str, channels: int, ranks: tuple[int, ...] = (4,), name: str = "input"
) -> None:
    if input.ndim not in ranks or (
        not torch.jit.is_tracing() and input.shape[1 if data_format == "NCHW" else -1] != channels
    ):
        raise ValueError(
            f"{name} has shape {tuple(input.shape)}, expected {data_format} with {channels} channels"
        )


@torch.fx.wrap
def channels_first(result: Tensor) -> Tensor:
    return internals.owned(result.movedim(result.ndim - 1, 1))


@torch.fx.wrap
def split_last(tensor: Tensor, *leading: int) -> Tensor:
    """Do ``unflatten(-1, (*leading, -1))``, which the TorchScript exporter would tie to one batch size."""
    return tensor.reshape(*tensor.shape[:-1], *leading, tensor.shape[-1] // math.prod(leading))


def shortest_padding(sides: str | tuple[int, ...]) -> Any:
    """Keep one number an axis where the sides are symmetric, as code written for PyTorch's layers expects."""
    return sides[::2] if not isinstance(sides, str) and sides[::2] == sides[1::2] else sides


def init_zero(layer: nn.Module) -> None:
    for parameter in layer.parameters():
        nn.init.zeros_(parameter)


def init_xavier(layer: nn.Linear) -> None:
    init_zero(layer)
    nn.init.xavier_uniform_(layer.weight)


def describe(module: nn.Module, *always: str, **defaults: object) -> str:
    """Write an ``extra_repr`` of the attributes in ``always``, and those that differ from ``defaults``."""
    changed = [name for name, default in defaults.items() if getattr(module, name) != default]
    return ", ".join(f"{name}={getattr(module, name)!r}" for name in (*always, *changed))


def plain_padding(padding: object) -> dict[str, object]:
    """Make :func:`for_torchscript` refuse any padding but (h, w), which is all that the originals take."""
    return {} if isinstance(padding, tuple) and len(padding) == 2 else {"padding": None}


def for_torchscript(layer: nn.Module, original: Callable[[], nn.Module], **defaults: object) -> nn.Module:
    """Build the layer that ours replaces, with our parameters, for TorchScript to compile in its place.

    ``defaults`` are the attributes that the original lacks.
    """
    if changed := describe(layer, **defaults):
        raise NotImplementedError(
            f"TorchScript cannot compile a {type(layer).__name__} with {changed}: trace it"
        )
    with torch.device("meta"):
        twin = original().train(layer.training)
    for name, parameter in layer.named_parameters(recurse=False):
        setattr(twin, name, parameter)
    return twin
