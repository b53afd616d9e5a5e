"""Argument checks that the operators share. Every error names the argument."""

import math
import numbers
import sys
from collections.abc import Sequence
from typing import Any, Literal, TypeGuard, TypeVar, cast, get_args

from subpixel.core.annotations import DataFormat
from subpixel.core.call import Adapter, Framework
from subpixel.core.record import Array
from subpixel.core.window import same_padding
from subpixel.frameworks import adapters

FLOATS = ("float32", "float64", "float16", "bfloat16")
INTEGERS = tuple(f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64))
LIMIT = 2**31 - 8  # of an axis and of an integer option: kernels hold coordinates in 32 bits

# A default for ``data_format``. It equals "NCHW" but is not that object, so a call shows if it was given.
UNSTATED = cast(DataFormat, "".join(["NC", "HW"]))
DATA_FORMATS = get_args(DataFormat)

IntOrPair = int | Sequence[int]
Padding = int | Sequence[int] | Sequence[Sequence[int]]
PaddingName = Literal["same", "valid", "SAME", "VALID"]
_PADDING_NAMES = tuple(filter(str.islower, get_args(PaddingName)))
Choice = TypeVar("Choice", bound=str)

# How messages name things, by the number of spatial axes.
_AXES = {1: "L", 2: "H, W", 3: "D, H, W"}
_PER_AXIS = {1: "a sequence of one", 2: "a pair (height, width)", 3: "a triple (depth, height, width)"}
_PADDINGS = {
    1: "(left, right) or ((left, right),)",
    2: "(h, w), (top, bottom, left, right) or ((top, bottom), (left, right))",
    3: "(d, h, w), (front, back, top, bottom, left, right) or ((front, back), (top, bottom), (left, right))",
}


def float_arrays(
    required: dict[str, Array], optional: dict[str, Array | None] | None = None, others: Sequence[object] = ()
) -> Framework:
    """Check that the arrays are floats of one framework and device; return that framework.

    ``others`` are arguments that the caller checks, but that have a say in the framework.
    """
    first_name, first = next(iter(required.items()))
    framework = adapters.of(first_name, first, (*required.values(), *(optional or {}).values(), *others))
    device, may_hide = framework.device(first), framework.NAME != "torch"
    for name, array in (*required.items(), *(optional or {}).items()):
        if array is None and name not in required:
            continue
        if not framework.accepts(array) or framework.device(array) != device:
            companion(framework, name, array, first_name, first)
        if framework.dtype_name(array) not in FLOATS:
            raise TypeError(f"{name} must have a dtype among {FLOATS}, got {framework.dtype_name(array)}")
        if may_hide:
            unmasked(name, array)
    return framework


def unmasked(name: str, array: object) -> None:
    """Refuse a NumPy masked array that hides values, which would be used like any others."""
    if adapters.is_masked(array):
        raise TypeError(
            f"{name} is a masked array with hidden values: fill them first, as in {name}.filled(0)"
        )


def companion(framework: Adapter, name: str, array: Array, first_name: str, first: Array) -> None:
    """Check that ``array`` is of the same kind as ``first``, and on its device."""
    if not framework.accepts(array):
        raise TypeError(f"{name} must be {framework.KIND} like {first_name}, got {type(array).__name__}")
    device, expected = framework.device(array), framework.device(first)
    if device != expected:
        raise ValueError(f"{name} is on device {device}, expected {expected} like {first_name}")
    unmasked(name, array)


def rank(name: str, array: Array, expected: int, axes: str) -> None:
    if array.ndim != expected:
        raise ValueError(f"{name} must have {expected} axes ({axes}), got shape {tuple(array.shape)}")


def shape(name: str, array: Array, expected: tuple[int, ...], axes: str) -> None:
    if tuple(array.shape) != expected:
        raise ValueError(f"{name} has shape {tuple(array.shape)}, expected {expected} ({axes})")


def choice(name: str, value: Choice, choices: tuple[str, ...]) -> Choice:
    if not isinstance(value, str) or value not in choices:
        raise ValueError(f"{name} must be one of {choices}, got {value!r}")
    return value


def is_nhwc(data_format: str) -> bool:
    return choice("data_format", data_format, DATA_FORMATS) == "NHWC"


def image(name: str, array: Array, nhwc: bool, spatial: int = 2) -> tuple[int, ...]:
    """Check that ``array`` is a batch of images, and return its N, C and spatial lengths."""
    if array.ndim != spatial + 2:
        rank(name, array, spatial + 2, f"N, {_AXES[spatial]}, C" if nhwc else f"N, C, {_AXES[spatial]}")
    lengths = tuple(array.shape)
    return (lengths[0], lengths[-1], *lengths[1:-1]) if nhwc else lengths


def has_pixels(*size: int) -> None:
    for length in size:
        if length == 0:
            raise ValueError(f"input must have at least one pixel on each spatial axis, got {size}")


def refuse_unstated_channels_last(name: str, shape: Sequence[int], spatial: int, data_format: str) -> None:
    """Raise if ``data_format`` is ``UNSTATED`` and the last ``spatial`` axes seem to end in channels."""
    if data_format is not UNSTATED or len(shape) <= spatial or not _is_fixed(shape[-1]):
        return
    channels = int(shape[-1])
    if not 0 < channels <= 4:
        return
    for length in shape[-1 - spatial : -1]:
        if not _is_fixed(length) or length < max(5, 2 * channels):
            return
    raise ValueError(
        f"{name} of shape {tuple(shape)} looks channels-last, but its last axis would be taken for a spatial "
        "one. Pass data_format='NHWC'; or data_format='NCHW' if that is meant"
    )


def _is_fixed(length: int) -> bool:
    """Say whether a length can be compared without constraining a dynamic size."""
    if adapters.is_concrete():
        return isinstance(length, int) or adapters.is_tracing()
    shapes = sys.modules["torch"].fx.experimental.symbolic_shapes
    return hasattr(shapes, "has_static_value") and shapes.has_static_value(length)


def no_effect(name: str, condition: str) -> ValueError:
    """Return the error for an option that would be ignored. ``condition`` is what it takes effect with."""
    return ValueError(f"{name} has no effect here: it goes with {condition}")


def is_sequence(value: object) -> TypeGuard[Sequence[Any]]:
    return isinstance(value, (list, tuple, range)) or _ndim(value) > 0


def _ndim(value: Any) -> int:
    """Return the rank of an array or a NumPy scalar, and −1 for anything else."""
    if isinstance(value, (int, float)):
        return -1
    return value.ndim if adapters.is_tensor(value) else getattr(value, "ndim", -1)


def integer(name: str, value: object, low: int = -LIMIT) -> int:
    """Check that ``value`` is an int from ``low`` on. A symbolic or traced size stays as it is."""
    if type(value) is int and value >= low and (not adapters.is_concrete() or value <= LIMIT):
        return value
    number = unwrapped(name, value)
    symbolic = not isinstance(number, int) and type(number).__name__ in ("SymInt", "_DimExpr")
    if isinstance(number, bool) or not (symbolic or isinstance(number, int)):
        raise TypeError(f"{name} must hold integers, got {number!r}")
    if number < low or (not symbolic and adapters.is_concrete() and number > LIMIT):
        raise ValueError(f"{name} must be from {low} to {LIMIT}, got {number}")
    return value if _is_traced(value) else number


def real(name: str, value: Any) -> float:
    """Check that ``value`` is a finite number, and return it as a float. A traced one stays as it is."""
    if type(value) in (int, float) and -math.inf < value < math.inf:
        return float(value)
    number = unwrapped(name, value)
    if isinstance(number, bool) or not (
        isinstance(number, (float, int, numbers.Real)) or type(number).__name__ in ("SymInt", "SymFloat")
    ):
        raise TypeError(f"{name} must be a number, got {number!r}")
    if not -math.inf < float(number) < math.inf:
        raise ValueError(f"{name} must be finite, got {number}")
    return value if _is_traced(value) else float(number)


def fill_value(name: str, value: Any) -> float:
    """Check that ``value`` is a number, which may be infinite or NaN, and return it as a float."""
    if type(value) is float:
        return value
    value = value.item() if _ndim(value) == 0 else value
    return float(value) if isinstance(value, (float, int)) else real(name, value)


def unwrapped(name: str, value: Any) -> Any:
    """Take the number out of an array without axes. Anything else stays as it is."""
    if _ndim(value) != 0:
        return value
    unmasked(name, value)
    return value.item()


def _is_traced(value: object) -> TypeGuard[int]:
    """Say whether it is a tensor that stands for a number under ``torch.jit.trace``."""
    return not isinstance(value, (int, float)) and adapters.is_tracing() and hasattr(value, "requires_grad")


def flag(name: str, value: object) -> bool:
    if is_sequence(value) or value not in (False, True):
        raise TypeError(f"{name} must be True or False, got {value!r}")
    return bool(value)


def per_axis(name: str, value: object, spatial: int, low: int = 1) -> tuple[int, ...]:
    """Take an int or one for each spatial axis, and return one for each."""
    if type(value) is int or not is_sequence(value):
        return (integer(name, value, low),) * spatial
    if len(value) not in (1, spatial):
        raise ValueError(f"{name} must be an integer or {_PER_AXIS[spatial]}, got {value!r}")
    return tuple([integer(name, value[axis % len(value)], low) for axis in range(spatial)])


def pair(name: str, value: object, low: int = 1) -> tuple[int, int]:
    """Take an int or (height, width), and return the pair."""
    height, width = per_axis(name, value, 2, low)
    return height, width


def padding(value: object, spatial: int = 2) -> tuple[int, ...]:
    """Turn any numeric form of padding into the two sides of each axis: (top, bottom, left, right)."""
    if type(value) is int:
        return (integer("padding", value, 0),) * (2 * spatial)
    sides: list[Any] = list(value) if is_sequence(value) else [value]
    if len(sides) == spatial and all(is_sequence(axis) and len(axis) == 2 for axis in sides):
        sides = [side for axis in sides for side in axis]
    elif len(sides) in (1, spatial):
        sides = [sides[index // 2 % len(sides)] for index in range(2 * spatial)]
    if len(sides) != 2 * spatial or any(isinstance(side, str) or is_sequence(side) for side in sides):
        raise ValueError(f"padding must be an integer, {_PADDINGS[spatial]}, got {value!r}")
    return tuple([integer("padding", side, 0) for side in sides])


def padding_form(value: object, spatial: int = 2) -> str | tuple[int, ...]:
    """Return a convolution's padding as its sides, or as ``"same"``, which depends on the sizes."""
    if not isinstance(value, str):
        return padding(value, spatial)
    return padding(0, spatial) if choice("padding", value.lower(), _PADDING_NAMES) == "valid" else "same"


def window_padding(
    value: object, size: Sequence[int], kernel: Sequence[int], stride: Sequence[int], dilation: Sequence[int]
) -> tuple[int, ...]:
    """Return the sides of a convolution's padding, which may be given by name."""
    form = padding(value, len(kernel)) if type(value) is int else padding_form(value, len(kernel))
    if not isinstance(form, str):
        return form
    axes = [same_padding(size[i], dilation[i] * (kernel[i] - 1) + 1, stride[i]) for i in range(len(kernel))]
    return tuple([side for axis in axes for side in axis])


def window_fits(size: Sequence[int], kernel: Sequence[int], result: Sequence[int], options: Any) -> None:
    """Check that a convolution's window fits its padded input at least once."""
    for length in result:
        if length < 1:
            raise ValueError(
                f"input of size {tuple(size)} with padding {options.padding} is smaller than the kernel "
                f"{tuple(kernel)} at dilation {options.dilation}"
            )


def integer_array(framework: Adapter, name: str, value: Array) -> Array:
    """Turn integers, given as an array or as nested lists, into an array of ``framework``."""
    unmasked(name, value)
    if not framework.accepts(value):
        items = _nested_integers(name, value)
        if is_sequence(items) and len({len(item) if is_sequence(item) else -1 for item in items}) > 1:
            raise ValueError(f"{name} must have rows of one length, got {value!r}")
        return framework.integers(items)
    if not framework.dtype_name(value).startswith(("int", "uint")):
        raise TypeError(f"{name} must hold integers, got {framework.dtype_name(value)}")
    return value


def _nested_integers(name: str, item: object) -> object:
    return [_nested_integers(name, part) for part in item] if is_sequence(item) else integer(name, item)
