"""Python's operators and built-in functions, on the scalars of a kernel.

A number is a bool, an int64, a float32 or a float64; a Python number stands for a constant. An integer that
meets a float32 makes a float64, and so does a Python float. Nothing raises: integers that are divided by
zero give zero, and floats give what IEEE 754 says.
"""

import contextlib
import functools
import math
import operator
from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from llvmlite import ir

from subpixel.cpu.kernels import bridge, vector
from subpixel.cpu.kernels.vector import F32, F64, I1, I64, Pointer, Value, build, constant, select

Number: TypeAlias = Value | float


class Row(NamedTuple):
    """What ``bridge.row_of`` gives in a kernel."""

    record: Any
    start: Pointer


def is_number(value: object) -> bool:
    return isinstance(value, (Value, int, float))


def kind_of(*numbers: Number) -> ir.Type:
    """Return the type that these numbers have in common."""
    if not all(map(is_number, numbers)):
        raise TypeError(f"expected numbers, got {', '.join(type(x).__name__ for x in numbers)}")
    kinds = [
        x.kind if isinstance(x, Value) else I1 if isinstance(x, bool) else I64 if isinstance(x, int) else F64
        for x in numbers
    ]
    kinds = [kind for kind in kinds if kind != I1]
    if all(isinstance(kind, ir.IntType) for kind in kinds):
        return I64 if kinds else I1
    return F32 if all(kind == F32 for kind in kinds) else F64


def converted(number: Number, kind: ir.Type | None = None) -> Value:
    """Return the number as a value of this type, or of its own. A float is truncated to an integer."""
    own = kind_of(number)
    kind = kind or own
    if not isinstance(number, Value):
        return constant(number, kind)
    return number.to(kind, signed=number.kind not in (I1, vector.I8))  # Bytes have no sign.


def widened(number: Number) -> Value:
    """Return the number as a value, which is not a bool."""
    return converted(number, I64 if kind_of(number) == I1 else None)


def truth(number: Number) -> Value | bool:
    if isinstance(number, (Pointer, tuple)):
        raise TypeError("a condition must be a number")
    if not isinstance(number, Value):
        return bool(number)
    return number if number.kind == I1 else _unequal(number, 0)


def load(pointer: Pointer, index: Number) -> Value:
    return widened(_moved(pointer, index)[0])


def store(pointer: Pointer, index: Number, number: Number) -> None:
    _moved(pointer, index).store(converted(number, pointer.kind))


def _moved(pointer: Pointer, elements: Number) -> Pointer:
    if kind_of(elements) not in (I1, I64):
        raise TypeError("an index must be an integer")
    return pointer + widened(elements)


def _alike(a: Number, b: Number) -> tuple[Value, Value]:
    kind = I64 if kind_of(a, b) == I1 else kind_of(a, b)
    return converted(a, kind), converted(b, kind)


def _plain(function: Callable[[Value, Value], Value]) -> Callable[[Number, Number], Value]:
    return lambda a, b: function(*_alike(a, b))


def _bitwise(name: str) -> Callable[[Number, Number], Value]:
    return lambda a, b: Value(
        getattr(build.builder, name)(*[converted(x, kind_of(a, b)).raw for x in (a, b)])
    )


def _sum(name: str, a: Number | Pointer, b: Number) -> Value | Pointer:
    if isinstance(a, Pointer):
        return _moved(a, b if name == "add" else _negative(b))
    a, b = _alike(a, b)
    if a.is_float:
        return a + b if name == "add" else a - b
    return Value(getattr(build.builder, name)(a.raw, b.raw, flags=["nsw"]))


def _negative(number: Number) -> Value:
    number = widened(number)
    return Value(build.builder.fneg(number.raw)) if number.is_float else 0 - number


def _unequal(a: Number, b: Number) -> Value:
    return ~_plain(Value.equals)(a, b)


def _quotient(a: Number, b: Number) -> Value:
    kind = F32 if kind_of(a, b) == F32 else F64
    return converted(a, kind) / converted(b, kind)


def _divmod(a: Number, b: Number) -> tuple[Value, Value]:
    a, b = _alike(a, b)
    if a.is_float:
        raise TypeError("// and divmod take integers")
    traps = b.equals(0) | (b.equals(-1) & a.equals(-(2**63)))
    a, b = select(traps, 0, a), select(traps, 1, b)
    whole, rest = Value(build.builder.sdiv(a.raw, b.raw)), Value(build.builder.srem(a.raw, b.raw))
    rounded_up = ~rest.equals(0) & (Value(build.builder.xor(rest.raw, b.raw)) < 0)
    return whole - widened(rounded_up), select(rounded_up, rest + b, rest)


def _remainder(a: Number, b: Number) -> Value:
    a, b = _alike(a, b)
    if not a.is_float:
        return _divmod(a, b)[1]
    rest = Value(build.builder.frem(a.raw, b.raw))
    rest = select(~rest.equals(0) & _unequal(rest < 0, b < 0), rest + b, rest)
    return vector.intrinsic("copysign", rest, b)


def _power(base: Number, exponent: int) -> Value:
    if not isinstance(exponent, int) or exponent < 1:
        raise TypeError("an exponent must be a positive integer constant")
    return functools.reduce(operator.mul, [widened(base)] * exponent)


def _extreme(beats: Callable[[Value, Value], Value], *numbers: Number) -> Value:
    """As in Python, the first of two stays unless the second beats it."""
    values = [converted(number, kind_of(*map(widened, numbers))) for number in numbers]
    return functools.reduce(lambda best, other: select(beats(other, best), other, best), values)


def _absolute(number: Number) -> Value:
    number = widened(number)
    return vector.absolute(number) if number.is_float else select(number < 0, 0 - number, number)


def _as_float(number: Number) -> Value:
    return converted(number, F32 if kind_of(number) == F32 else F64)


def _floor(number: Number) -> Value:
    return vector.floor(_as_float(number))


def _ceiling(number: Number) -> Value:
    return _negative(_floor(_negative(number)))


FUNCTIONS: dict[object, Callable[..., object]] = {
    operator.add: functools.partial(_sum, "add"),
    operator.sub: functools.partial(_sum, "sub"),
    operator.truediv: _quotient,
    operator.floordiv: lambda a, b: _divmod(a, b)[0],
    operator.mod: _remainder,
    operator.pow: _power,
    operator.pos: widened,
    operator.neg: _negative,
    operator.not_: lambda a: ~converted(truth(a)),
    operator.invert: lambda a: Value(build.builder.not_(a.raw)),
    operator.rshift: lambda a, b: Value(build.builder.ashr(*[x.raw for x in _alike(a, b)])),
    operator.and_: _bitwise("and_"),
    operator.or_: _bitwise("or_"),
    operator.xor: _bitwise("xor"),
    operator.eq: _plain(Value.equals),
    operator.ne: _unequal,
    **{each: _plain(each) for each in (operator.lt, operator.le, operator.gt, operator.ge)},
    **{each: _plain(each) for each in (operator.mul, operator.lshift)},
    divmod: _divmod,
    min: functools.partial(_extreme, operator.lt),
    max: functools.partial(_extreme, operator.gt),
    abs: _absolute,
    bool: truth,
    int: lambda a: converted(a, I64),
    float: lambda a: converted(a, F64),
    len: lambda a: len(a.record._fields if isinstance(a, Row) else a),
    np.int64: lambda a: converted(a, I64),
    np.float32: lambda a: converted(a, F32),
    np.float64: lambda a: converted(a, F64),
    np.floor: _floor,
    np.ceil: _ceiling,
    math.floor: lambda a: converted(_floor(a), I64),
    math.ceil: lambda a: converted(_ceiling(a), I64),
    math.isnan: lambda a: _as_float(a).is_nan(),
    math.isinf: lambda a: _absolute(_as_float(a)).equals(math.inf),
    math.isfinite: lambda a: _absolute(_as_float(a)) < math.inf,
    math.sqrt: lambda a: vector.intrinsic("sqrt", _as_float(a)),
    math.sin: lambda a: vector.intrinsic("sin", _as_float(a)),
    math.cos: lambda a: vector.intrinsic("cos", _as_float(a)),
    bridge.pointer_at: lambda address, like: Pointer.at(widened(address), like.kind),
    bridge.row_of: lambda record, table, index: Row(record, table + widened(index) * len(record._fields)),
}
"""For each function that a kernel may call, the one that writes its instructions."""


def apply(function: Callable[..., Any], *operands: object) -> Any:
    """Write a call of one of ``FUNCTIONS``. If all operands are constants, Python computes it."""
    if function not in FUNCTIONS:
        raise TypeError(f"a kernel cannot call {function!r}")
    is_numpys = function in (np.int64, np.float32, np.float64, np.floor, np.ceil)
    if not is_numpys and not any(isinstance(operand, (Value, Pointer, tuple)) for operand in operands):
        with contextlib.suppress(ZeroDivisionError):
            return function(*operands)
    return FUNCTIONS[function](*operands)
