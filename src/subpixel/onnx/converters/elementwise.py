"""Arithmetic, logic and activations."""

import functools
import math
from collections.abc import Callable
from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor

from subpixel.frameworks.torch.releases import is_exporting
from subpixel.onnx.converters.table import Fixed, Setting, converts, register_all
from subpixel.onnx.converters.widening import in_float32, modular, real, signed, where, with_unsigned, within

Elementwise = Callable[..., Tensor]


def _unary(function: Elementwise) -> Elementwise:
    return lambda x: function(x)


def _binary(function: Elementwise) -> Elementwise:
    return lambda a, b: function(a, b)


def _variadic(function: Elementwise) -> Elementwise:
    return lambda *inputs: functools.reduce(function, inputs)


def _comparison(function: Elementwise, wrap: bool = False) -> Elementwise:
    def compare(a: Fixed, b: Fixed) -> Tensor:
        return function(a, b)

    return with_unsigned(compare, wrap=wrap)


def _divide(a: Tensor, b: Tensor) -> Tensor:
    if a.is_floating_point():
        return a / b
    if not b.dtype.is_signed or is_exporting():
        return torch.div(a, b, rounding_mode="trunc")
    # The processor stops the program if the lowest integer is divided by −1.
    return torch.where(b == -1, -a, torch.div(a, b.where(b != -1, 1), rounding_mode="trunc"))


def _sign(x: Tensor) -> Tensor:
    if not x.dtype.is_signed:
        return (signed(x, wrap=True) != 0).to(x.dtype)
    return torch.where(x.isnan(), x.detach(), x.sign()) if x.is_floating_point() else x.sign()


def _power(base: Tensor, exponent: Setting) -> Tensor:
    if base.dtype == exponent.dtype:
        return torch.pow(base, exponent)
    # Neither may take the other's type, which can be narrower.
    wide = real(base) if base.is_floating_point() or exponent.is_floating_point() else base.long()
    result = torch.pow(wide, exponent.to(wide.dtype)).to(base.dtype)
    if base.is_floating_point() or not exponent.is_floating_point():
        return result
    is_whole = (exponent >= 0) & (exponent % 1 == 0)  # then no float need hold the result
    return torch.where(is_whole, _power(base, exponent.where(is_whole, 0).long()), result)


def _modulo(a: Tensor, b: Tensor, *, fmod: Literal[0, 1]) -> Tensor:
    if fmod:
        return torch.fmod(a, b)
    rest = torch.remainder(a, b)
    return torch.where(rest == 0, rest.copysign(b), rest) if rest.is_floating_point() else rest


def _clip(x: Tensor, min: Setting | None = None, max: Setting | None = None) -> Tensor:
    return x if min is None and max is None else torch.clamp(x, within(min, x.dtype), within(max, x.dtype))


def _is_nan(x: Fixed) -> Tensor:
    return x.isnan()


def _is_infinite(x: Fixed, *, detect_negative: int, detect_positive: int) -> Tensor:
    x = x.float() if x.dtype.itemsize == 1 else x
    return (x.isposinf() & bool(detect_positive)) | (x.isneginf() & bool(detect_negative))


def _shrink(x: Tensor, *, bias: float, lambd: float) -> Tensor:
    wide = real(x)
    if x.is_floating_point():
        return torch.where(wide < -lambd, wide + bias, torch.where(wide > lambd, wide - bias, 0)).to(x.dtype)

    def moved(step: float) -> Tensor:
        """Add ``step`` to the integers and truncate, without a float that would lose their bits."""
        return x.long() + math.floor(step) + ((wide + step < 0) & (step % 1 != 0))

    return torch.where(wide < -lambd, moved(bias), torch.where(wide > lambd, moved(-bias), 0)).to(x.dtype)


@converts("Gelu")
def gelu(x: Tensor, *, approximate: Literal["none", "tanh"]) -> Tensor:
    if approximate == "tanh" or is_exporting():
        return F.gelu(x, approximate=approximate)
    wide = real(x)  # PyTorch's adds 1 to erf, which leaves the negative tail few digits
    return (wide * torch.erfc(wide * -(0.5**0.5)) * 0.5).to(x.dtype)


_SAME_NAME = (
    *("Acos", "Acosh", "Asin", "Asinh", "Atan", "Atanh", "Ceil", "Cos", "Cosh", "Exp", "Expm1"),
    *("Floor", "Log", "Log1p", "Neg", "Reciprocal", "Relu", "Round", "Sigmoid", "Sin", "Sinh", "Sqrt"),
    *("Tan", "Tanh"),
)
register_all({name: _unary(getattr(torch, name.lower())) for name in _SAME_NAME})
register_all(
    {
        # Arithmetic
        "Abs": lambda x: x.abs() if x.dtype.is_signed else x,
        "Sign": _sign,
        "Add": modular(_binary(torch.add)),
        "Sub": modular(_binary(torch.sub)),
        "Mul": modular(_binary(torch.mul)),
        "Div": with_unsigned(_divide),
        "Mod": with_unsigned(_modulo),
        "Pow": with_unsigned(_power),
        "Clip": with_unsigned(_clip),
        "Max": with_unsigned(_variadic(torch.maximum)),
        "Min": with_unsigned(_variadic(torch.minimum)),
        "Sum": in_float32(_variadic(torch.add)),
        "Mean": in_float32(lambda *inputs: functools.reduce(torch.add, inputs) / len(inputs)),
        "Erf": lambda x: torch.erf(x).to(x.dtype),
        # Logic
        "Equal": _comparison(torch.eq, wrap=True),
        "Greater": _comparison(torch.gt),
        "GreaterOrEqual": _comparison(torch.ge),
        "Less": _comparison(torch.lt),
        "LessOrEqual": _comparison(torch.le),
        "IsInf": _is_infinite,
        "IsNaN": _is_nan,
        "Not": _unary(torch.logical_not),
        "And": _binary(torch.logical_and),
        "Or": _binary(torch.logical_or),
        "Xor": _binary(torch.logical_xor),
        "BitwiseNot": modular(_unary(torch.bitwise_not)),
        "BitwiseAnd": modular(_binary(torch.bitwise_and)),
        "BitwiseOr": modular(_binary(torch.bitwise_or)),
        "BitwiseXor": modular(_binary(torch.bitwise_xor)),
        "Where": where,
        # Activations
        "Celu": lambda x, *, alpha: F.celu(x, alpha),
        "Elu": lambda x, *, alpha: F.elu(x, alpha),
        "HardSigmoid": in_float32(lambda x, *, alpha, beta: (alpha * x + beta).clamp(0, 1)),
        "HardSwish": _unary(F.hardswish),
        "LeakyRelu": lambda x, *, alpha: F.leaky_relu(x, alpha),
        "Mish": _unary(F.mish),
        "PRelu": lambda x, slope: torch.where(x < 0, x * slope, x) if x.dtype.is_signed else x,
        "Selu": in_float32(lambda x, *, alpha, gamma: gamma * F.elu(x, alpha)),
        "Shrink": _shrink,
        "Softplus": lambda x: F.softplus(x, threshold=40),  # from there on it is x, even in float64
        "Softsign": in_float32(_unary(F.softsign)),
        "Swish": in_float32(lambda x, *, alpha: x * torch.sigmoid(alpha * x)),
        "ThresholdedRelu": lambda x, *, alpha: torch.where(real(x) > alpha, x, 0),
    }
)
