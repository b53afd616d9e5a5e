"""Computing in a wider type than a node's own, where that one overflows or PyTorch lacks it."""

import functools
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

HALVES = (torch.float16, torch.bfloat16)
_WIDE_UNSIGNED = (torch.uint16, torch.uint32, torch.uint64)


def real(x: Tensor) -> Tensor:
    """Cast floats to at least float32 and integers to float64, so that sums neither overflow nor truncate."""
    return x.to(torch.promote_types(x.dtype, torch.float32)) if x.is_floating_point() else x.double()


def in_float32(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """Compute 16-bit floats in float32 and round once, for a ``function`` of several steps."""

    @functools.wraps(function)
    def extended(*inputs: Tensor, **attributes: object) -> Tensor:
        wide = [x.float() if isinstance(x, Tensor) and x.dtype in HALVES else x for x in inputs]
        result = function(*wide, **attributes)
        if inputs[0].dtype not in HALVES:
            return result
        # Under autocast, inputs of 16 bits meet others of 32.
        dtypes = [x.dtype for x in inputs if isinstance(x, Tensor)]
        return result.to(functools.reduce(torch.promote_types, dtypes))

    return extended


def signed(value: Tensor, wrap: bool = False) -> Tensor:
    """Cast to int64 a tensor of an unsigned type that PyTorch stores but cannot compute in."""
    if not isinstance(value, Tensor) or value.dtype not in _WIDE_UNSIGNED:
        return value
    wide = value.to(torch.int64)
    if not wrap and value.dtype == torch.uint64 and bool((wide < 0).any()):
        raise OverflowError("this operator supports uint64 values only below 2**63")
    return wide


def with_unsigned(function: Callable[..., Any], *, wrap: bool = False) -> Callable[..., Any]:
    """Extend ``function`` to all unsigned types, by way of int64. Values from 2⁶³ on ``wrap``, or raise."""

    @functools.wraps(function)
    def extended(*inputs: Tensor, **attributes: object) -> object:
        result = function(*[signed(x, wrap) for x in inputs], **attributes)
        if inputs[0].dtype in _WIDE_UNSIGNED:
            if isinstance(result, tuple):
                return result[0].to(inputs[0].dtype), *result[1:]
            if result.dtype == torch.int64:
                return result.to(inputs[0].dtype)
        return result

    return extended


def modular(function: Callable[..., Any]) -> Callable[..., Any]:
    """Extend to all unsigned values a ``function`` that only moves, adds and multiplies them."""
    return with_unsigned(function, wrap=True)


def where(condition: Tensor, a: Tensor, b: Tensor) -> Tensor:
    return modular(torch.Tensor.where)(a, condition, b)


def by_parts(function: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
    """Apply a weighted average to complex numbers too. A value that it fills in is real."""
    if not x.is_complex():
        return function(x)
    return torch.complex(function(x.real), function(x.imag) - function(torch.zeros_like(x.imag)))


def blend(function: Callable[[Tensor], Tensor], x: Tensor, truncate: bool = False) -> Tensor:
    """Apply a weighted average to any type. Integers are rounded to even or truncated, and saturate."""
    if x.is_floating_point() or x.is_complex():
        return by_parts(function, x)
    if x.dtype.itemsize == 8:
        return _blend_halves(function, x, truncate)
    result = _snapped(function(x.double()))
    if x.dtype == torch.bool:
        return result != 0 if truncate else result.round() > 0
    limits = torch.iinfo(x.dtype)
    return (result.trunc() if truncate else result.round()).clamp(limits.min, limits.max).to(x.dtype)


def _blend_halves(function: Callable[[Tensor], Tensor], x: Tensor, truncate: bool) -> Tensor:
    """Average 64-bit integers as their high and low 32 bits apart, since no float holds them whole."""
    unit, bits = 2**32, x.to(torch.int64)
    high = torch.div(bits, unit, rounding_mode="trunc") if x.dtype.is_signed else (bits >> 32) & (unit - 1)
    low = _snapped(function((bits - high * unit).double()))
    high = _snapped(function(high.double()) - function(torch.zeros_like(x, dtype=torch.float64)))
    high, low = high.round(), low + (high - high.round()) * unit
    low = torch.where(high * unit + low < 0, low.ceil(), low.floor()) if truncate else low.round()
    high, low = high + (low / unit).floor(), low.remainder(unit)
    bottom = -unit // 2 if x.dtype.is_signed else 0
    low = low.masked_fill(high < bottom, 0).masked_fill(high >= bottom + unit, unit - 1)
    return (high.clamp(bottom, bottom + unit - 1).long() * unit + low.long()).to(x.dtype)


def _snapped(x: Tensor) -> Tensor:
    """Round to the nearest half where a float64 misses it only by the rounding of the weights."""
    near = (2 * x).round() / 2
    return torch.where((x - near).abs() <= 2**-46 * near.abs().clamp(min=1), near, x)


def within(number: Any, dtype: torch.dtype) -> Any:
    """Round an attribute beyond the range of a 16-bit ``dtype`` as a cast would. PyTorch would refuse it."""
    if not isinstance(number, float) or dtype not in HALVES:
        return number
    limits = torch.finfo(dtype)
    if not abs(number) > limits.max:
        return number
    return math.copysign(limits.max if abs(number) < limits.max * (1 + limits.eps / 4) else math.inf, number)
