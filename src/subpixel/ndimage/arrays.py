"""SciPy's loose arguments, as numbers and as arrays of the input's framework."""

import math
import numbers
import sys
from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np

from subpixel.core.record import Array
from subpixel.frameworks import adapters
from subpixel.ops import arguments as check

Number: TypeAlias = Any
"""A float, or a tensor or JAX array without axes, which may have a gradient."""

INTEGERS = tuple(f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64))
REALS = (*check.FLOATS, *INTEGERS, "bool")
PARTS = {"complex64": "float32", "complex128": "float64"}
_MODULES = {"a NumPy array": "numpy", "a PyTorch tensor": "torch", "a JAX array": "jax.numpy"}


class Arrays:
    """The framework of ``input``. As in JAX itself, a JAX array among ``others`` makes that JAX."""

    def __init__(self, input: Any, others: Any) -> None:
        if not _is_foreign(input):
            input = _numpy("input", input)
        self.framework = adapters.of("input", input, _leaves(others))
        self.library = _MODULES[self.framework.KIND]
        self.xp: Any = sys.modules[self.library]
        self.input = self.xp.asarray(input) if self.library == "jax.numpy" else input
        self.dtype = self.framework.dtype_name(self.input)
        if self.dtype not in REALS and self.dtype not in PARTS:
            raise TypeError(f"input must hold numbers of up to 64 bits, got {self.dtype}")
        if self.library == "jax.numpy":
            self.widest = self.xp.result_type(float).name
        else:
            self.widest = "float32" if self.library == "torch" and input.is_mps else "float64"

    def cast(self, array: Array, dtype: str) -> Array:
        return array if self.framework.dtype_name(array) == dtype else self.framework.cast(array, dtype)

    def contiguous(self, array: Array) -> Array:
        if self.library == "numpy":
            return np.ascontiguousarray(array)
        return array.contiguous() if self.library == "torch" else array

    def complex(self, real: Array, imaginary: Array) -> Array:
        if self.library == "numpy":
            return np.stack([real, imaginary], -1).view(np.result_type(real, np.complex64))[..., 0]
        return (self.xp if self.library == "torch" else sys.modules["jax.lax"]).complex(real, imaginary)

    def floats(self, name: str, value: Any) -> Array:
        """Real numbers in any form, as a float array beside the input."""
        if isinstance(value, (list, tuple)) and any(_is_foreign(leaf) for leaf in _leaves(value)):
            parts = [self.floats(name, part) for part in value]
            if any(part.shape != parts[0].shape for part in parts):
                raise ValueError(
                    f"{name} must have parts of one shape, got {[tuple(x.shape) for x in parts]}"
                )
            return self.xp.stack(parts)
        if isinstance(value, float) and self.library == "torch":
            return self.input.new_full((), value, dtype=getattr(self.xp, self.widest))
        if not _is_foreign(value):
            value = _numpy(name, value)
            if value.dtype.name in REALS and self.library == "torch":
                value = self.xp.from_numpy(np.array(value, self.widest))
        elif not self.framework.accepts(value):
            raise TypeError(f"{name} must be numbers, or {self.framework.KIND} like input, got {type(value)}")
        dtype = value.dtype.name if isinstance(value, np.ndarray) else self.framework.dtype_name(value)
        if dtype not in REALS:
            raise TypeError(f"{name} must hold real numbers, got {dtype}")
        value = value if dtype in check.FLOATS else self.cast(value, self.widest)
        return value.to(self.input.device) if self.library == "torch" else value

    def coordinates(self, value: Any) -> Array:
        array, rank = self.floats("coordinates", value), self.input.ndim
        if array.ndim < 2 or array.shape[0] != rank:
            raise ValueError(
                f"coordinates has shape {tuple(array.shape)}, expected ({rank}, ...): "
                "an array for each axis of input"
            )
        return array

    def number(self, name: str, value: Any) -> Number:
        if check.is_sequence(value):
            raise TypeError(f"{name} must be a number, got {value!r}")
        if _is_foreign(value):
            return self.cast(self.floats(name, value), self.widest)
        if not isinstance(value, (float, int, numbers.Real)):
            value = self.floats(name, value)
        return plain(value)

    def numbers(self, name: str, value: Any, count: int) -> list[Number]:
        return [self.number(name, item) for item in _each(name, value, count)]

    def known(self, row: Sequence[Number]) -> list[float] | None:
        """The values, unless reading them would stop a trace or wait for a device."""
        values = [x if isinstance(x, float) else self.framework.values(x) for x in row]
        return None if any(value is None for value in values) else [float(value) for value in values]

    def factors(self, name: str, value: Any, count: int) -> list[Any]:
        """Finite numbers that decide a shape. NumPy's keep their type, in which SciPy multiplies them."""
        found = []
        for item in _each(name, value, count):
            if _is_foreign(item):
                try:
                    item = float(adapters.of(name, item).stop_gradient(item))
                except (TypeError, RuntimeError) as error:
                    raise TypeError(f"{name} decides the result's shape, so it cannot be traced") from error
            number = check.real(name, item)
            found.append(item if isinstance(item, np.floating) else plain(number))
        return found


def plain(value: Any) -> float:
    """A float that an operator's options can hold, which a symbolic one of ``torch.compile`` is not."""
    if not adapters.is_concrete():
        import subpixel.frameworks.torch.releases as releases

        value = releases.fixed(float(value))
    return float(value) if value == value else math.nan  # this NaN equals itself in a cache's key


def _each(name: str, value: Any, count: int) -> list[Any]:
    if not check.is_sequence(value):
        return [value] * count
    if len(value) != count:
        raise ValueError(f"{name} must be a number or {count} of them, got {len(value)}")
    return [value[index] for index in range(count)]


def _is_foreign(value: Any) -> bool:
    """Whether it is a tensor or a JAX array."""
    if "torch" in sys.modules and isinstance(value, getattr(sys.modules["torch"], "Tensor", ())):
        return True
    return "jax" in sys.modules and isinstance(value, getattr(sys.modules["jax"], "Array", ()))


def _leaves(value: Any) -> list[Any]:
    """The arrays in nested lists. A long list is data, and is not searched."""
    if not isinstance(value, (list, tuple)):
        return [value]
    return [leaf for part in value[:64] for leaf in _leaves(part)]


def _numpy(name: str, value: Any) -> np.ndarray:
    check.unmasked(name, value)
    try:
        return np.asarray(value)
    except ValueError as error:
        raise ValueError(f"{name} must be an array, or lists of one length: {error}") from error
