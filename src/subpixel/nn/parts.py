"""Steps that several constructors share."""

from torch import nn

from subpixel.ops import arguments as check


def data_format(value: str) -> str:
    check.is_nhwc(value)
    return value


def divisor(name: str, value: int, **totals: int) -> int:
    """Check that ``value`` is a positive integer that divides each of ``totals``."""
    value = check.integer(name, value, 1)
    for total_name, total in totals.items():
        if check.integer(total_name, total, 1) % value != 0:
            raise ValueError(f"{name} must be a divisor of {total_name} = {total}, got {value}")
    return value


def shortest_padding(sides: tuple[int, int, int, int]) -> tuple[int, ...]:
    """(h, w) where the sides are symmetric, as code written for PyTorch's layers expects."""
    return sides[::2] if sides[::2] == sides[1::2] else sides


def init_zero(layer: nn.Linear | nn.Conv2d) -> None:
    for parameter in layer.parameters():
        nn.init.zeros_(parameter)


def init_xavier(layer: nn.Linear) -> None:
    init_zero(layer)
    nn.init.xavier_uniform_(layer.weight)


def describe(module: nn.Module, *always: str, **defaults: object) -> str:
    """An ``extra_repr``: the attributes in ``always``, and those that differ from ``defaults``."""
    changed = [name for name, default in defaults.items() if getattr(module, name) != default]
    return ", ".join(f"{name}={getattr(module, name)!r}" for name in (*always, *changed))
