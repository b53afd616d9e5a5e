"""Arithmetic, logic and activations."""

import functools
from collections.abc import Callable
from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor

from subpixel.onnx.converters.casts import with_unsigned
from subpixel.onnx.converters.table import Fixed, converts, register_all

Elementwise = Callable[..., Tensor]


def _unary(function: Elementwise) -> Elementwise:
    return lambda x: function(x)


def _binary(function: Elementwise) -> Elementwise:
    return lambda a, b: function(a, b)


def _variadic(function: Elementwise) -> Elementwise:
    return lambda *inputs: functools.reduce(function, inputs)


def _comparison(function: Elementwise) -> Elementwise:
    def compare(a: Fixed, b: Fixed) -> Tensor:
        return function(a, b)

    return with_unsigned(compare)


def _divide(a: Tensor, b: Tensor) -> Tensor:
    return a / b if a.is_floating_point() else torch.div(a, b, rounding_mode="trunc")


def _power(base: Tensor, exponent: Fixed) -> Tensor:
    if not base.is_floating_point() and exponent.is_floating_point():
        return torch.pow(base.double(), exponent).to(base.dtype)
    return torch.pow(base, exponent).to(base.dtype)


def _modulo(a: Tensor, b: Tensor, *, fmod: Literal[0, 1]) -> Tensor:
    if fmod:
        return torch.fmod(a, b)
    rest = torch.remainder(a, b)
    return torch.where(rest == 0, rest.copysign(b), rest) if rest.is_floating_point() else rest


def _clip(x: Tensor, min: Fixed | None = None, max: Fixed | None = None) -> Tensor:
    return x if min is None and max is None else torch.clamp(x, min, max)


def _is_nan(x: Fixed) -> Tensor:
    return x.isnan()


def _is_infinite(x: Fixed, *, detect_negative: int, detect_positive: int) -> Tensor:
    x = x.float() if x.dtype.itemsize == 1 else x
    return (x.isposinf() & bool(detect_positive)) | (x.isneginf() & bool(detect_negative))


def _shrink(x: Tensor, *, bias: float, lambd: float) -> Tensor:
    return torch.where(x < -lambd, x + bias, torch.where(x > lambd, x - bias, 0)).to(x.dtype)


@converts("Gelu")
def gelu(x: Tensor, *, approximate: Literal["none", "tanh"]) -> Tensor:
    return F.gelu(x, approximate=approximate)


_SAME_NAME = (
    *("Acos", "Acosh", "Asin", "Asinh", "Atan", "Atanh", "Ceil", "Cos", "Cosh", "Erf", "Exp", "Expm1"),
    *("Floor", "Log", "Log1p", "Neg", "Reciprocal", "Relu", "Round", "Sigmoid", "Sin", "Sinh", "Sqrt"),
    *("Tan", "Tanh"),
)
register_all({name: _unary(getattr(torch, name.lower())) for name in _SAME_NAME})
register_all(
    {
        # Arithmetic
        "Abs": with_unsigned(_unary(torch.abs)),
        "Sign": with_unsigned(_unary(torch.sign)),
        "Add": with_unsigned(_binary(torch.add), modular=True),
        "Sub": with_unsigned(_binary(torch.sub), modular=True),
        "Mul": with_unsigned(_binary(torch.mul), modular=True),
        "Div": with_unsigned(_divide),
        "Mod": with_unsigned(_modulo),
        "Pow": with_unsigned(_power),
        "Clip": with_unsigned(_clip),
        "Max": with_unsigned(_variadic(torch.maximum)),
        "Min": with_unsigned(_variadic(torch.minimum)),
        "Sum": _variadic(torch.add),
        "Mean": lambda *inputs: functools.reduce(torch.add, inputs) / len(inputs),
        # Logic
        "Equal": _comparison(torch.eq),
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
        "BitwiseNot": with_unsigned(_unary(torch.bitwise_not), modular=True),
        "BitwiseAnd": with_unsigned(_binary(torch.bitwise_and), modular=True),
        "BitwiseOr": with_unsigned(_binary(torch.bitwise_or), modular=True),
        "BitwiseXor": with_unsigned(_binary(torch.bitwise_xor), modular=True),
        "Where": lambda condition, a, b: torch.where(condition, a, b),
        # Activations
        "Celu": lambda x, *, alpha: F.celu(x, alpha),
        "Elu": lambda x, *, alpha: F.elu(x, alpha),
        "HardSigmoid": lambda x, *, alpha, beta: (alpha * x + beta).clamp(0, 1),
        "HardSwish": _unary(F.hardswish),
        "LeakyRelu": lambda x, *, alpha: F.leaky_relu(x, alpha),
        "Mish": _unary(F.mish),
        "PRelu": lambda x, slope: torch.where(x < 0, x * slope, x),
        "Selu": lambda x, *, alpha, gamma: gamma * F.elu(x, alpha),
        "Shrink": _shrink,
        "Softplus": lambda x: F.softplus(x, threshold=40),  # from there on it is x, even in float64
        "Softsign": _unary(F.softsign),
        "Swish": lambda x, *, alpha: x * torch.sigmoid(alpha * x),
        "ThresholdedRelu": lambda x, *, alpha: torch.where(x > alpha, x, 0),
    }
)
