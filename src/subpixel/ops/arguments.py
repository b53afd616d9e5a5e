"""Argument checks that the operators share. Every error names the argument."""

import math
import numbers
from collections.abc import Sequence
from typing import Any

from subpixel import frameworks
from subpixel.frameworks import Array

FLOATS = ("float32", "float64", "float16", "bfloat16")
LIMIT = 2**31 - 8  # of an axis and of an integer option: kernels hold coordinates in 32 bits

IntOrPair = int | Sequence[int]
Padding = int | Sequence[int] | Sequence[Sequence[int]]


def float_arrays(required: dict[str, Array], optional: dict[str, Array | None] | None = None) -> Any:
    """Check that the arrays are floats of one framework and device; return that framework."""
    first_name, first = next(iter(required.items()))
    framework = frameworks.of(first_name, first)
    device = framework.device(first)
    for name, array in (*required.items(), *(optional or {}).items()):
        if array is None and name not in required:
            continue
        if not framework.accepts(array) or framework.device(array) != device:
            companion(framework, name, array, first_name, first)
        if framework.dtype_name(array) not in FLOATS:
            raise TypeError(f"{name} must have a dtype among {FLOATS}, got {framework.dtype_name(array)}")
    return framework


def companion(framework: Any, name: str, array: Array, first_name: str, first: Array) -> None:
    """Check that ``array`` is of the same kind as ``first``, and on its device."""
    if not framework.accepts(array):
        raise TypeError(f"{name} must be {framework.KIND} like {first_name}, got {type(array).__name__}")
    device, expected = framework.device(array), framework.device(first)
    if device != expected:
        raise ValueError(f"{name} is on device {device}, expected {expected} like {first_name}")


def rank(name: str, array: Array, expected: int, axes: str) -> None:
    if array.ndim != expected:
        raise ValueError(f"{name} must have {expected} axes ({axes}), got shape {tuple(array.shape)}")


def shape(name: str, array: Array, expected: tuple[int, ...], axes: str) -> None:
    if tuple(array.shape) != expected:
        raise ValueError(f"{name} has shape {tuple(array.shape)}, expected {expected} ({axes})")


def choice(name: str, value: Any, choices: tuple[str, ...]) -> str:
    if not isinstance(value, str) or value not in choices:
        raise ValueError(f"{name} must be one of {choices}, got {value!r}")
    return value


def is_nhwc(data_format: str) -> bool:
    return choice("data_format", data_format, ("NCHW", "NHWC")) == "NHWC"


def image(framework: Any, name: str, array: Array, nhwc: bool) -> Array:
    """Check that ``array`` is a batch of images, and view it as NCHW."""
    rank(name, array, 4, "N, H, W, C" if nhwc else "N, C, H, W")
    return framework.permute(array, (0, 3, 1, 2)) if nhwc else array


def has_pixels(input: Array) -> None:
    if input.shape[2] == 0 or input.shape[3] == 0:
        raise ValueError(f"input must be at least one pixel high and wide, got {tuple(input.shape[2:])}")


def is_sequence(value: Any) -> bool:
    return isinstance(value, (list, tuple, range)) or _axes(value) > 0


def _axes(value: Any) -> int:
    """The rank of an array or a NumPy scalar; −1 for anything else."""
    return -1 if isinstance(value, (int, float)) else getattr(value, "ndim", -1)


def integer(name: str, value: Any, low: int = -LIMIT) -> int:
    """``value`` as an int from ``low`` on. PyTorch's symbolic sizes stay symbolic."""
    if _axes(value) == 0:
        value = value.item()
    symbolic = type(value).__name__ == "SymInt"
    if isinstance(value, bool) or not (symbolic or isinstance(value, int)):
        raise TypeError(f"{name} must hold integers, got {value!r}")
    if value < low or (not symbolic and frameworks.is_concrete() and value > LIMIT):
        raise ValueError(f"{name} must be from {low} to {LIMIT}, got {value}")
    return value


def real(name: str, value: Any) -> float:
    """``value`` as a finite float."""
    if _axes(value) == 0:
        value = value.item()
    if isinstance(value, bool) or not isinstance(value, (float, int, numbers.Real)):
        raise TypeError(f"{name} must be a number, got {value!r}")
    if not -math.inf < float(value) < math.inf:
        raise ValueError(f"{name} must be finite, got {value}")
    return float(value)


def flag(name: str, value: Any) -> bool:
    if is_sequence(value) or value not in (False, True):
        raise TypeError(f"{name} must be True or False, got {value!r}")
    return bool(value)


def pair(name: str, value: Any, low: int = 1) -> tuple[int, int]:
    """An int or (height, width), as a pair."""
    if type(value) is int or not is_sequence(value):
        value = integer(name, value, low)
        return value, value
    if len(value) not in (1, 2):
        raise ValueError(f"{name} must be an integer or a pair (height, width), got {value!r}")
    return integer(name, value[0], low), integer(name, value[-1], low)


def padding(value: Any) -> tuple[int, int, int, int]:
    """Any numeric form of padding, as (top, bottom, left, right)."""
    if type(value) is int:
        return (integer("padding", value, 0),) * 4
    sides = list(value) if is_sequence(value) else [value]
    if len(sides) == 2 and all(is_sequence(axis) and len(axis) == 2 for axis in sides):
        sides = [*sides[0], *sides[1]]
    elif len(sides) in (1, 2):
        sides = [sides[0], sides[0], sides[-1], sides[-1]]
    if len(sides) != 4 or any(isinstance(side, str) or is_sequence(side) for side in sides):
        raise ValueError(
            "padding must be an integer, (h, w), (top, bottom, left, right) or "
            f"((top, bottom), (left, right)), got {value!r}"
        )
    top, bottom, left, right = (integer("padding", side, 0) for side in sides)
    return top, bottom, left, right


def window_fits(size: Sequence[int], kernel: Sequence[int], result: Sequence[int], options: Any) -> None:
    """Check that a convolution's window fits its padded input at least once."""
    if result[0] < 1 or result[1] < 1:
        raise ValueError(
            f"input of size {tuple(size)} with padding {options.padding} is smaller than the kernel "
            f"{tuple(kernel)} at dilation {options.dilation}"
        )


def integer_array(framework: Any, name: str, value: Any) -> Array:
    """Integers, given as an array or as (nested) lists, as an array of ``framework``."""

    if not framework.accepts(value):
        items = _nested_integers(name, value)
        if is_sequence(items) and len({len(item) if is_sequence(item) else -1 for item in items}) > 1:
            raise ValueError(f"{name} must have rows of one length, got {value!r}")
        return framework.integers(items)
    if not framework.dtype_name(value).startswith(("int", "uint")):
        raise TypeError(f"{name} must hold integers, got {framework.dtype_name(value)}")
    return value


def _nested_integers(name: str, item: Any) -> Any:
    return [_nested_integers(name, part) for part in item] if is_sequence(item) else integer(name, item)
