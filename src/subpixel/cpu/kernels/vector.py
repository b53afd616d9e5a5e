"""A small language for inner loops. Running Python code that uses it writes LLVM instructions.

Python's own loops and conditions unroll and specialise; :func:`loop` and :func:`when` are the ones
that remain at run time.
"""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias, TypeVar

from llvmlite import ir

from subpixel.cpu.isa import Isa

Key = TypeVar("Key")
Operand: TypeAlias = "Value | float"  # a Python number becomes a constant
Span: TypeAlias = list[tuple[Any, int]]  # for each of a few vectors, its offset (a Value or an int) and lanes

I1, I8, I16, I32, I64 = (ir.IntType(bits) for bits in (1, 8, 16, 32, 64))
F16, F32, F64 = ir.HalfType(), ir.FloatType(), ir.DoubleType()
_PERMUTES = {"avx2": "llvm.x86.avx2.permps", "avx512": "llvm.x86.avx512.permvar.sf.512"}
_GATHERS = {
    ("avx512", 8): "llvm.x86.avx512.mask.gather3siv8.sf",
    ("avx512", 16): "llvm.x86.avx512.mask.gather.dps.512",
}
_PAIRED_PRODUCTS = {
    "sse2": "llvm.x86.sse2.pmadd.wd",
    "avx2": "llvm.x86.avx2.pmadd.wd",
    "avx512": "llvm.x86.avx512.pmaddw.d.512",
}
_FLOAT_BITS = {F16: 16, F32: 32, F64: 64}


@dataclass
class Build:
    """What is being built. The loader's lock lets one kernel build at a time."""

    isa: Isa
    real: ir.Type
    traits: Any
    builder: ir.IRBuilder
    functions: dict[object, tuple[ir.Function, Any]]  # those written so far, each with its result

    @property
    def lanes(self) -> int:
        return self.isa.lanes(size_of(self.real))


build = Build(Isa("", 0, 0, 0, 0), F32, None, None, {})


def size_of(kind: ir.Type) -> int:
    return (_FLOAT_BITS.get(kind) or kind.width) // 8


def _typed(kind: ir.Type, lanes: int) -> ir.Type:
    return kind if lanes == 1 else ir.VectorType(kind, lanes)


def _binary(for_int: str, for_float: str = "", swap: bool = False) -> Callable[["Value", Operand], "Value"]:
    def method(self: "Value", other: Operand) -> "Value":
        a, b = _alike(other, self) if swap else _alike(self, other)
        return Value(getattr(build.builder, for_float if a.is_float else for_int)(a.raw, b.raw))

    return method


def _comparison(relation: str) -> Callable[["Value", Operand], "Value"]:
    def method(self: "Value", other: Operand) -> "Value":
        a, b = _alike(self, other)
        compare = build.builder.fcmp_ordered if a.is_float else build.builder.icmp_signed
        return Value(compare(relation, a.raw, b.raw))

    return method


class Value:
    """A scalar or a vector. Scalars and Python numbers spread to the other operand's lanes."""

    def __init__(self, raw: ir.Value) -> None:
        self.raw = raw
        vector = isinstance(raw.type, ir.VectorType)
        self.kind = raw.type.element if vector else raw.type
        self.lanes: int = raw.type.count if vector else 1
        self.is_float = self.kind in _FLOAT_BITS

    __add__ = __radd__ = _binary("add", "fadd")
    __mul__ = __rmul__ = _binary("mul", "fmul")
    __sub__, __rsub__ = _binary("sub", "fsub"), _binary("sub", "fsub", swap=True)
    __truediv__ = _binary("", "fdiv")
    __floordiv__, __mod__ = _binary("udiv"), _binary("urem")  # of what is not negative
    __and__, __or__, __lshift__, __rshift__ = _binary("and_"), _binary("or_"), _binary("shl"), _binary("lshr")
    __lt__, __le__, __gt__, __ge__ = (_comparison(relation) for relation in ("<", "<=", ">", ">="))
    equals = _comparison("==")

    def __invert__(self) -> "Value":
        return self.equals(0)

    def __bool__(self) -> bool:
        raise TypeError("a run-time value needs `when` or `select`")

    def __getitem__(self, lane: int) -> "Value":
        return Value(build.builder.extract_element(self.raw, I32(lane)))

    def all(self) -> "Value":
        """Say whether every lane of a comparison holds."""
        return Value(build.builder.bitcast(self.raw, ir.IntType(self.lanes))).equals(-1)

    def is_nan(self) -> "Value":
        return Value(build.builder.fcmp_unordered("uno", self.raw, self.raw))

    def to(self, kind: ir.Type, signed: bool = True) -> "Value":
        """Convert each lane's value."""
        if kind == self.kind:
            return self
        if self.is_float and kind in _FLOAT_BITS:
            step = "fpext" if size_of(kind) > size_of(self.kind) else "fptrunc"
        elif self.is_float or kind in _FLOAT_BITS:
            step = ("fptosi" if signed else "fptoui") if self.is_float else "sitofp" if signed else "uitofp"
        else:
            step = "trunc" if kind.width < self.kind.width else "sext" if signed else "zext"
        return Value(getattr(build.builder, step)(self.raw, _typed(kind, self.lanes)))

    def bits_as(self, kind: ir.Type) -> "Value":
        return Value(build.builder.bitcast(self.raw, _typed(kind, self.lanes)))

    def as_vector_of(self, kind: ir.Type) -> "Value":
        """Return the same bits, in as many lanes as they fill."""
        lanes = self.lanes * size_of(self.kind) // size_of(kind)
        return Value(build.builder.bitcast(self.raw, _typed(kind, lanes)))

    def spread(self, lanes: int) -> "Value":
        if self.lanes == lanes:
            return self
        return shuffle(self, self, [0] * lanes)

    def widened(self, lanes: int) -> "Value":
        """Return the same lanes, followed by zeros."""
        if self.lanes == lanes:
            return self
        return shuffle(self, constant(0, self.kind, self.lanes), [min(i, self.lanes) for i in range(lanes)])


def constant(number: float, kind: ir.Type = I64, lanes: int = 1) -> Value:
    number = float(number) if kind in _FLOAT_BITS else int(number)
    return Value(ir.Constant(_typed(kind, lanes), number if lanes == 1 else [number] * lanes))


def as_value(operand: Operand, like: Operand = 0) -> Value:
    """Make a number a constant. A record's ``int`` field is a value already, which this tells mypy."""
    if isinstance(operand, Value):
        return operand
    return constant(operand, like.kind, like.lanes) if isinstance(like, Value) else constant(operand)


def _alike(a: Operand, b: Operand) -> tuple[Value, Value]:
    a, b = as_value(a, b), as_value(b, a)
    lanes = max(a.lanes, b.lanes)
    return a.spread(lanes), b.spread(lanes)


def shuffle(a: Value, b: Value, picks: Sequence[int]) -> Value:
    """Return the lanes of ``a`` and then ``b`` that ``picks`` numbers."""
    builder, raws = build.builder, [a.raw, b.raw]
    if a.lanes == 1:
        raws = [builder.insert_element(ir.VectorType(a.kind, 1)(ir.Undefined), raw, I32(0)) for raw in raws]
    result = builder.shuffle_vector(*raws, ir.Constant(ir.VectorType(I32, len(picks)), list(picks)))
    return Value(builder.extract_element(result, I32(0)) if len(picks) == 1 else result)


def permuted(value: Value, picks: Value) -> Value:
    """Return the float32 lanes that ``picks`` numbers at run time."""
    name = _PERMUTES.get(build.isa.name)
    if name and not build.isa.borrowed and value.kind == F32:
        return Value(_call(name, value.raw.type, [value.raw, picks.raw]))
    builder, result = build.builder, value.raw.type(ir.Undefined)
    for lane in map(I32, range(value.lanes)):
        picked = builder.extract_element(value.raw, builder.extract_element(picks.raw, lane))
        result = builder.insert_element(result, picked, lane)
    return Value(result)


def joined(parts: Sequence[Value]) -> Value:
    """Put equal vectors end to end. Their number is a power of two."""
    if len(parts) == 1:
        return parts[0]
    low, high = joined(parts[: len(parts) // 2]), joined(parts[len(parts) // 2 :])
    return shuffle(low, high, range(2 * low.lanes))


def lanes_of(scalars: Sequence[Value]) -> Value:
    result = ir.VectorType(scalars[0].kind, len(scalars))(ir.Undefined)
    for lane, scalar in enumerate(scalars):
        result = build.builder.insert_element(result, scalar.raw, I32(lane))
    return Value(result)


def folded(value: Value, lanes: int, combine: Callable[[Value, Value], Value]) -> Value:
    """Combine the halves of a vector until ``lanes`` are left."""
    while value.lanes > lanes:
        half = value.lanes // 2
        value = combine(shuffle(value, value, range(half)), shuffle(value, value, range(half, 2 * half)))
    return value


def totals(vectors: Sequence[Value]) -> Value:
    """Return the sums of two or four vectors of at least four lanes, a lane for each."""

    def pair(a: Value, b: Value, first: tuple[int, ...], second: tuple[int, ...]) -> Value:
        starts = range(0, a.lanes, 4)
        one, other = (
            [at + i % 4 + i // 4 * a.lanes for at in starts for i in picks] for picks in (first, second)
        )
        return shuffle(a, b, one) + shuffle(a, b, other)

    twos = [pair(vectors[i], vectors[i + 1], (0, 4, 1, 5), (2, 6, 3, 7)) for i in range(0, len(vectors), 2)]
    mixed = pair(twos[0], twos[1], (0, 1, 4, 5), (2, 3, 6, 7)) if len(twos) > 1 else twos[0]
    return folded(mixed, len(vectors), Value.__add__)


def transposed(rows: Sequence[Value]) -> list[Value]:
    """Transpose four vectors within each group of four lanes."""

    def mix(a: Value, b: Value, picks: Sequence[int]) -> Value:
        return shuffle(a, b, [at + i % 4 + i // 4 * a.lanes for at in range(0, a.lanes, 4) for i in picks])

    low = [mix(rows[i], rows[i + 1], (0, 4, 1, 5)) for i in (0, 2)]
    high = [mix(rows[i], rows[i + 1], (2, 6, 3, 7)) for i in (0, 2)]
    return [mix(pair[0], pair[1], picks) for pair in (low, high) for picks in ((0, 1, 4, 5), (2, 3, 6, 7))]


def select(condition: Value, a: Operand, b: Operand) -> Value:
    a, b = (operand.spread(max(operand.lanes, condition.lanes)) for operand in _alike(a, b))
    return Value(build.builder.select(condition.raw, a.raw, b.raw))


def minimum(a: Value, b: Operand) -> Value:
    return select(a < b, a, b)


def maximum(a: Value, b: Operand) -> Value:
    return select(a > b, a, b)


def _call(name: str, result: ir.Type, raws: Sequence[ir.Value]) -> ir.Value:
    module = build.builder.module
    kind = ir.FunctionType(result, [raw.type for raw in raws])
    return build.builder.call(module.globals.get(name) or ir.Function(module, kind, name), raws)


def fma(a: Value, b: Value, c: Value | None) -> Value:
    """Return ``a·b + c``, fused where the processor can; without ``c``, the product."""
    if c is None:
        return a * b
    a, b = _alike(a, b)
    return intrinsic("fmuladd", a, b, c.spread(a.lanes))


def intrinsic(name: str, a: Value, *others: Value) -> Value:
    name = f"llvm.{name}.{f'v{a.lanes}' if a.lanes > 1 else ''}f{8 * size_of(a.kind)}"
    return Value(_call(name, a.raw.type, [value.raw for value in (a, *others)]))


def paired_products(a: Value, b: Value) -> Value:
    """Multiply 16-bit integers, and add each two neighbouring products into 32 bits."""
    if not build.isa.borrowed and (name := _PAIRED_PRODUCTS.get(build.isa.name)):
        return Value(_call(name, _typed(I32, a.lanes // 2), [a.raw, b.raw]))
    products = a.to(I32) * b.to(I32)
    even, odd = (shuffle(products, products, range(first, a.lanes, 2)) for first in range(2))
    return even + odd


def absolute(value: Value) -> Value:
    return intrinsic("fabs", value)


def floor(value: Value) -> Value:
    if build.isa.name != "sse2":
        return intrinsic("floor", value)
    whole = 2.0 ** (52 if value.kind == F64 else 23)  # adding this rounds; SSE2 would call a library
    near = intrinsic("copysign", (absolute(value) + whole) - whole, value)
    return select(absolute(value) < whole, select(near > value, near - 1, near), value)


class Pointer:
    """Adding to a pointer moves it by elements."""

    def __init__(self, raw: ir.Value, kind: ir.Type) -> None:
        self.raw, self.kind = raw, kind

    @classmethod
    def at(cls, address: Value, kind: ir.Type) -> "Pointer":
        return cls(build.builder.inttoptr(address.raw, kind.as_pointer()), kind)

    def __add__(self, elements: Operand) -> "Pointer":
        return Pointer(build.builder.gep(self.raw, [as_value(elements).raw]), self.kind)

    def __getitem__(self, index: Operand) -> Value:
        return (self + index).load(1)

    def address(self) -> Value:
        return Value(build.builder.ptrtoint(self.raw, I64))

    def of(self, kind: ir.Type) -> "Pointer":
        return Pointer(build.builder.bitcast(self.raw, kind.as_pointer()), kind)

    def load(self, lanes: int) -> Value:
        return Value(build.builder.load(self.of(_typed(self.kind, lanes)).raw, align=1))

    def gathered(self, offsets: Value) -> Value:
        """Load the elements that lie so many bytes further on."""
        lanes, start = offsets.lanes, self.of(I8)
        name = None if build.isa.borrowed else _GATHERS.get((build.isa.name, lanes))
        if name is None or size_of(self.kind) != 4 or offsets.kind != I32:
            return lanes_of([(start + offsets[lane].to(I64)).of(self.kind)[0] for lane in range(lanes)])
        blank, every = constant(0, F32, lanes).raw, constant(1, I1, lanes).raw
        floats = Value(_call(name, blank.type, [blank, start.raw, offsets.raw, every, I32(1)]))
        return floats.bits_as(self.kind)

    def store(self, value: Value) -> None:
        if build.isa.name == "avx2" and value.is_float and isinstance(value.raw, ir.SelectInstr):
            # LLVM would turn a choice between new and old lanes into a masked store, which is slow on AMD.
            value = intrinsic("arithmetic.fence", value)
        build.builder.store(value.raw, self.of(value.raw.type).raw, align=1)

    def prefetch(self, far: bool = False) -> None:
        """Ask for this cache line early. One that is ``far`` from its use stays out of the first cache."""
        _call("llvm.prefetch.p0", ir.VoidType(), [self.of(I8).raw, I32(0), I32(3 - far), I32(1)])

    def clear(self, size: Value) -> None:
        _call("llvm.memset.p0.i64", ir.VoidType(), [self.of(I8).raw, I8(0), size.raw, I1(0)])

    def copy_from(self, source: "Pointer", size: Value) -> None:
        _call("llvm.memcpy.p0.p0.i64", ir.VoidType(), [self.of(I8).raw, source.of(I8).raw, size.raw, I1(0)])


class Cell:
    """A variable that loops may change. LLVM keeps it in a register."""

    def __init__(self, value: Value) -> None:
        with build.builder.goto_entry_block():
            self._slot = build.builder.alloca(value.raw.type)
        self.value = value

    @property
    def value(self) -> Value:
        return Value(build.builder.load(self._slot))

    @value.setter
    def value(self, value: Value) -> None:
        build.builder.store(value.raw, self._slot)


def loop(start: Operand, stop: "Operand | Cell", step: Operand = 1) -> Iterator[Value]:
    """Loop at run time, with a positive step. A :class:`Cell` as ``stop`` is read before every round."""
    builder, index = build.builder, Cell(as_value(start))
    test, body, done = (builder.append_basic_block() for _ in range(3))
    builder.branch(test)
    builder.position_at_end(test)
    current = index.value
    builder.cbranch((current < (stop.value if isinstance(stop, Cell) else stop)).raw, body, done)
    builder.position_at_end(body)
    yield current
    index.value = Value(builder.add(current.raw, as_value(step).raw, flags=["nsw"]))
    builder.branch(test)
    builder.position_at_end(done)


def set_lanes(holds: Value) -> Iterator[Value]:
    """Loop over the numbers of the lanes in which a comparison holds."""
    bits = Cell(Value(build.builder.bitcast(holds.raw, ir.IntType(holds.lanes))).to(I64, signed=False))
    for _ in loop(0, Value(_call("llvm.ctpop.i64", I64, [bits.value.raw]))):
        yield Value(_call("llvm.cttz.i64", I64, [bits.value.raw, I1(1)]))
        bits.value = bits.value & (bits.value - 1)


def when(condition: Value) -> contextlib.AbstractContextManager[object]:
    return build.builder.if_then(condition.raw)


def cases(*options: tuple[Key, Value | bool | None]) -> Iterator[Key]:
    """Write the body once for each (key, condition). The first that holds runs; None always holds.

    A condition is a run-time value, though mypy takes one on a record's ``int`` field for a ``bool``.
    """
    builder = build.builder
    done = builder.append_basic_block()
    for key, condition in options:
        body, other = builder.append_basic_block(), builder.append_basic_block()
        builder.cbranch(I1(1) if condition is None else as_value(condition).raw, body, other)
        builder.position_at_end(body)
        yield key
        builder.branch(done)
        builder.position_at_end(other)
    builder.branch(done)
    builder.position_at_end(done)


def spans(count: Value | int, vectors: int = 1) -> Iterator[Span]:
    """Cover ``count`` elements exactly, with spans of up to ``vectors`` vectors.

    Whole spans come from a loop, and the rest in halving sizes. A Python int is unrolled.
    """
    size = vectors * build.lanes

    def span(start: Operand, length: int) -> Span:
        lanes = min(length, build.lanes)
        return [(start + offset, lanes) for offset in range(0, length, lanes)]

    if isinstance(count, int):
        for offset in range(0, count, size):
            yield span(offset, min(size, count))
        return
    for start in loop(0, count & -size, size):
        yield span(start, size)
    with when((count & (size - 1)) > 0):
        while size := size // 2:
            with when((count & size) > 0):
                yield span(count & (-2 * size), size)


def pieces(count: Value, most: int) -> Iterator[tuple[Value, int]]:
    """Cover ``count`` with (start, size). The body is written for each size up to ``most``."""
    for start in loop(0, count, most):
        for size in up_to(count - start, most):
            yield start, size


def up_to(count: Value, most: int) -> Iterator[int]:
    """Write the body for each value of ``min(count, most)`` from 1 up, as a Python int."""
    return cases(*[(size, count >= size) for size in range(most, 1, -1)], (1, None))


def common_counts(count: Value, *sizes: int) -> Iterator[Value | int]:
    """Write the body for each of these powers of two as a Python int, and for any other count."""
    return cases(*[(size, count.equals(size)) for size in sizes], (count, None))
