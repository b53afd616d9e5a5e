"""Tolerances, and the element that fares worst against one."""

import math
import numbers
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

# Allowed error, in units of the dtype's eps. A 16-bit kernel sums in float32 and rounds once, so it
# gets little room; the wide types also pay for the order of their sums.
ROUNDINGS = {torch.float64: 4096, torch.float32: 128, torch.float16: 2, torch.bfloat16: 2}


class Tolerance(NamedTuple):
    atol: float
    rtol: float


class Difference(NamedTuple):
    """The worst element of a comparison."""

    at: tuple[int, ...]
    actual: float
    expected: float
    tolerance: Tolerance
    share: float  # of the allowed error that it takes; above 1 it fails
    largest_error: float  # over all elements

    @property
    def failed(self) -> bool:
        return self.share > 1

    def describe(self, actual: str, expected: str) -> str:
        atol, rtol = self.tolerance
        allowed = atol + rtol * abs(self.expected)
        return (
            f"{actual} gives {self.actual:.10g}, {expected} {self.expected:.10g}. The difference is "
            f"{abs(self.actual - self.expected):.3g} and the tolerance {allowed:.3g} "
            f"(atol {atol:.3g}, rtol {rtol:.3g})."
        )


def worst(actual: Tensor, expected: Tensor, tolerance: Tolerance) -> Difference:
    """Compare two tensors of one shape. NaN matches NaN, and an overflow that must happen matches."""
    if actual.numel() == 0:
        return Difference((), 0.0, 0.0, tolerance, 0.0, 0.0)
    got, wanted = actual.detach().cpu().double(), expected.detach().cpu().double()
    matched = (got.isnan() & wanted.isnan()) | (got.isinf() & (got == wanted.to(actual.dtype)))
    error = (got - wanted).abs().nan_to_num(math.inf, math.inf).masked_fill(matched, 0)
    allowed = tolerance.atol + tolerance.rtol * wanted.abs().nan_to_num(0, 0)
    share = (error / allowed).masked_fill(error == 0, 0).nan_to_num(math.inf, math.inf)
    index = unravel(int(share.argmax()), share)
    return Difference(
        index, float(got[index]), float(wanted[index]), tolerance, float(share[index]), float(error.max())
    )


def unravel(position: int, tensor: Tensor) -> tuple[int, ...]:
    return tuple(int(i) for i in np.unravel_index(position, tensor.shape))


def element(name: str, index: tuple[int, ...]) -> str:
    return f"{name}{list(index)}" if index else name


def magnitude(tensors: Iterable[Tensor]) -> float:
    """Return the largest finite absolute value."""
    sizes = (x.detach().cpu().double().abs().nan_to_num(0, 0) for x in tensors if x.numel())
    return max((float(size.max()) for size in sizes), default=0.0)


def scale_of(expected: Tensor, beside: float) -> float:
    """Return the largest value of a float64 result, or ``beside`` if it is only rounding noise."""
    own = magnitude([expected])
    return own if own > 1e-12 * beside else beside


def precision(dtype: torch.dtype, scale: float) -> Tolerance:
    """Return the default tolerance for a result of this dtype whose largest value is ``scale``."""
    info = torch.finfo(dtype)
    relative = ROUNDINGS[dtype] * info.eps
    return Tolerance(relative * min(max(scale, info.smallest_normal), info.max), relative)


def checked_bound(name: str, value: object) -> float:
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise TypeError(f"{name} must be a number, got {value!r}")
    if not 0 <= float(value) < math.inf:
        raise ValueError(f"{name} must be finite and not negative, got {value}")
    return float(value)
