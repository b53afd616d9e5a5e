"""SciPy's loose arguments, as numbers and as arrays of the input's framework."""

import itertools
import math
import numbers
import sys
from collections.abc import Iterable, Sequence, Sized
from typing import TypeAlias

import numpy as np

from subpixel import settings
from subpixel.core.record import Array
from subpixel.cpu import memory, threads
from subpixel.frameworks import adapters
from subpixel.ops import arguments as check

Number: TypeAlias = Array
"""A float, or a tensor or JAX array without axes, which may have a gradient."""

REALS = (*check.FLOATS, *check.INTEGERS, "bool")
PARTS = {"complex64": "float32", "complex128": "float64"}
_SHORT = 64  # a longer list is data, and is not searched for arrays


class Arrays:
    """Converts arguments for the framework of ``input``, which is JAX if a JAX array is among ``others``."""

    def __init__(self, input: Array, others: object) -> None:
        if type(input) is not np.ndarray and not _is_foreign(input):
            if is_dask(input):
                raise TypeError(
                    "input is a Dask array, which this function would load whole: pass input.compute() if it "
                    "fits in memory. zoom, shift, rotate and affine_transform keep it lazy"
                )
            input = _numpy("input", input)
        self.framework = adapters.of("input", input, _leaves(others) if "jax" in sys.modules else ())
        self.library = self.framework.NAME
        self.xp = sys.modules["jax.numpy" if self.library == "jax" else self.library]
        # JAX may read a NumPy array's memory long after the call has returned, so that is copied.
        self.input = self.xp.array(input) if self.library == "jax" and not _is_foreign(input) else input
        self.dtype = self.framework.dtype_name(self.input)
        if self.dtype not in REALS and self.dtype not in PARTS:
            raise TypeError(f"input must hold numbers of up to 64 bits, got {self.dtype}")
        if self.library == "jax":
            self.widest = self.xp.result_type(float).name
        else:
            self.widest = "float32" if self.library == "torch" and input.is_mps else "float64"

    def cast(self, array: Array, dtype: str) -> Array:
        return array if self.framework.dtype_name(array) == dtype else self.framework.cast(array, dtype)

    def empty(self, shape: Sequence[int], dtype: str | np.dtype) -> Array:
        """Return a tensor beside an input that is one, and otherwise a NumPy array."""
        if self.library == "torch":
            return self.input.new_empty(shape, dtype=getattr(self.xp, str(dtype)))
        try:
            return memory.empty(shape, dtype)
        except ValueError as error:  # NumPy's answer to a size past 2**63 bytes
            raise MemoryError(f"a result of shape {shape} does not fit in memory") from error

    def complex(self, real: Array, imaginary: Array) -> Array:
        if self.library == "numpy":
            return np.stack([real, imaginary], -1).view(np.result_type(real, np.complex64))[..., 0]
        return (self.xp if self.library == "torch" else sys.modules["jax.lax"]).complex(real, imaginary)

    def convert(self, name: str, value: Array) -> Array:
        """Turn all that SciPy takes, such as ``np.matrix`` or a dict's values, into arrays and lists."""
        if value is None or isinstance(value, (float, int, str, np.generic)):
            return value
        if isinstance(value, (list, tuple)):
            if len(value) > _SHORT:
                return value
            return [part if type(part) in (float, int) else self.convert(name, part) for part in value]
        if adapters.is_tensor(value) and self.library != "torch":
            if value.requires_grad:
                raise TypeError(f"{name} is a tensor that needs a gradient, so input must be a tensor too")
            value = value.float() if value.dtype == sys.modules["torch"].bfloat16 else value
            return value.numpy(force=True)
        if _is_foreign(value):
            return value
        if isinstance(value, np.ndarray) or hasattr(value, "__array__"):
            return _numpy(name, value)
        if isinstance(value, Iterable):
            items = value if isinstance(value, Sized) else itertools.islice(value, _SHORT)
            return self.convert(name, list(items))
        return value

    def in_memory(self, *arrays: Array | None) -> list[Array] | None:
        """Return NumPy views for the CPU kernels, if those are to run and nothing records the call."""
        if not adapters.is_concrete() or settings.choice.backend not in ("auto", "cpu"):
            return None
        present = [array for array in arrays if array is not None]
        if self.library == "torch":
            adapter = sys.modules["subpixel.frameworks.torch.adapter"]
            internals, launch = adapter.internals, adapter.launch
            is_recorded = self.xp.is_grad_enabled() and any(tensor.requires_grad for tensor in present)
            if is_recorded or not internals.is_eager(present):
                return None
            if not all(tensor.untyped_storage().nbytes() for tensor in present):
                return None
            launch.borrow_threads()
            return [launch.array(array) for array in arrays]
        if self.library == "jax" and not all(map(_is_on_one_cpu, present)):
            return None
        threads.use_own("NumPy")
        views = [None if array is None else np.asarray(array) for array in arrays]
        return [x.view(memory.BFLOAT16) if x is not None and x.dtype.kind == "V" else x for x in views]

    def floats(self, name: str, value: Array) -> Array:
        """Turn real numbers in any form into a float array on the input's device."""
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

    def coordinates(self, value: object) -> Array:
        array, rank = self.convert("coordinates", value), self.input.ndim
        if not (self.framework.accepts(array) and self.framework.dtype_name(array) in check.INTEGERS):
            array = self.floats("coordinates", array)
        elif self.library == "torch":  # integers stay, since float32 would round them
            array = array.to(self.input.device)
        if array.ndim < 2 or array.shape[0] != rank:
            raise ValueError(
                f"coordinates has shape {tuple(array.shape)}, expected ({rank}, ...): "
                "an array for each axis of input"
            )
        return array

    def number(self, name: str, value: object) -> Number:
        if type(value) is float:
            return plain(value)
        if check.is_sequence(value):
            raise TypeError(f"{name} must be a number, got {value!r}")
        if _is_foreign(value):
            return self.cast(self.floats(name, value), self.widest)
        if not isinstance(value, (float, int, numbers.Real)):
            value = self.floats(name, value)
        return plain(value)

    def numbers(self, name: str, value: object, count: int) -> list[Number]:
        items = _each(name, value, count)
        if adapters.is_concrete() and {*map(type, items)} == {float}:
            return items
        return [self.number(name, item) for item in items]

    def known(self, row: Sequence[Number]) -> list[float] | None:
        """Return the values, or None if reading them would stop a trace or wait for a device."""
        values: list[Number] = [x if isinstance(x, float) else self.framework.values(x) for x in row]
        return None if any(value is None for value in values) else [float(value) for value in values]

    def factors(self, name: str, value: object, count: int) -> list[Number]:
        """Check finite numbers that decide a shape. NumPy's keep their type, in which SciPy multiplies."""
        found = []
        for item in _each(name, value, count):
            if _is_foreign(item):
                try:
                    item = float(adapters.of(name, item).stop_gradient(item))
                except (TypeError, RuntimeError) as error:
                    raise TypeError(f"{name} decides the result's shape, so it cannot be traced") from error
            number = check.real(name, int(item) if isinstance(item, (bool, np.bool_)) else item)
            found.append(item if isinstance(item, np.floating) else plain(number))
        return found


def is_dask(value: object) -> bool:
    if type(value) is np.ndarray or adapters.is_tensor(value):
        return False
    return adapters.is_instance(value, "dask.array", "Array")


def plain(value: Number) -> float:
    """Return a float that an operator's options can hold. A symbolic one of ``torch.compile`` is fixed."""
    if not adapters.is_concrete():
        import subpixel.frameworks.torch.releases as releases

        value = releases.fixed(float(value))
    return float(value) if value == value else math.nan  # this NaN equals itself in a cache's key


def _each(name: str, value: object, count: int) -> list[Number]:
    if not check.is_sequence(value):
        return [value] * count
    if len(value) != count:
        raise ValueError(f"{name} must be a number or {count} of them, got {len(value)}")
    return list(value) if type(value) is list else [value[index] for index in range(count)]


def _is_on_one_cpu(array: Array) -> bool:
    """Say whether a NumPy or JAX array has its values in this process's memory, in one piece."""
    if isinstance(array, (np.ndarray, sys.modules["jax"].core.Tracer)):
        return isinstance(array, np.ndarray)
    return [device.platform for device in array.devices()] == ["cpu"]


def _is_foreign(value: object) -> bool:
    """Say whether it is a tensor or a JAX array."""
    if "torch" in sys.modules and isinstance(value, getattr(sys.modules["torch"], "Tensor", ())):
        return True
    return "jax" in sys.modules and isinstance(value, getattr(sys.modules["jax"], "Array", ()))


def _leaves(value: object) -> list[object]:
    """Return the items of nested lists that may be arrays."""
    if not isinstance(value, (list, tuple)):
        return [] if type(value) is float else [value]
    return [leaf for part in value[:_SHORT] if type(part) is not float for leaf in _leaves(part)]


def _numpy(name: str, value: object) -> np.ndarray:
    check.unmasked(name, value)
    try:
        return np.asarray(value)
    except ValueError as error:
        raise ValueError(f"{name} must be an array, or lists of one length: {error}") from error
