"""Joins the two layers: Numba's types for pointers and records, and calls to primitives.

Numba sees a primitive only as a declared function. The compiler writes its body afterwards, once
for each kernel, so that Numba does not optimise it again at every level of calls.
"""

import hashlib
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, TypeVar, cast, get_args

import llvmlite.binding as llvm
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.datamodel.models import PointerModel
from numba.core.registry import CPUDispatcher
from numba.core.typing import Signature
from numba.core.typing.templates import AbstractTemplate, AttributeTemplate, infer_getattr, infer_global
from numba.extending import intrinsic, lower_builtin, lower_getattr_generic, register_model, type_callable

from subpixel.cpu.kernels.vector import F32, F64, I8, I64, Pointer, Value, build
from subpixel.cpu.records import Address, Ints

_Function = TypeVar("_Function", bound=Callable[..., object])
_Row = TypeVar("_Row", bound=NamedTuple)

_KINDS = {types.float32: F32, types.float64: F64, types.int64: I64, types.uint8: I8}
_OPTIONS = {
    "nopython": True,
    "error_model": "numpy",
    "no_cpython_wrapper": True,
    "no_cfunc_wrapper": True,
    "boundscheck": False,
    "debug": False,
    "_nrt": False,
}


class _Kernel(CPUDispatcher):
    def get_call_template(self, args: Sequence[types.Type], kws: object) -> object:
        """Numba would otherwise compile a helper again for every constant that it is called with."""
        return super().get_call_template([types.unliteral(kind) for kind in args], kws)


def kernel(function: _Function) -> _Function:
    """Compile ``function`` with Numba, free of the interpreter and of Numba's own runtime."""
    return cast(_Function, _Kernel(function, targetoptions=dict(_OPTIONS)))


def inlined_kernel(function: _Function) -> _Function:
    """Have Numba copy ``function`` into the kernels that call it, so that it costs no call."""
    return cast(_Function, _Kernel(function, targetoptions=_OPTIONS | {"inline": "always"}))


class PointerType(types.CPointer):
    """A pointer that can be moved with ``+``."""

    def __init__(self, dtype: types.Type) -> None:
        super().__init__(dtype)
        self.name = f"subpixel_{dtype}*"


register_model(PointerType)(PointerModel)


@infer_global(operator.add)
class _Add(AbstractTemplate):
    def generic(self, args: Sequence[types.Type], kws: object) -> Signature | None:
        if len(args) == 2 and isinstance(args[0], PointerType) and isinstance(args[1], types.Integer):
            return args[0](args[0], types.int64)
        return None


@lower_builtin(operator.add, PointerType, types.int64)
def _add(_: object, builder: ir.IRBuilder, signature: Signature, args: Sequence[ir.Value]) -> ir.Value:
    return builder.gep(args[0], [args[1]])


@intrinsic
def pointer_at(typing: object, address: types.Integer, like: PointerType) -> tuple[Signature, object]:
    """In a kernel, return an address as a pointer of the same type as ``like``."""
    return like(types.int64, like), lambda context, builder, _, args: builder.inttoptr(args[0], args[1].type)


def row_of(record: type[_Row], table: Ints, index: int | Value) -> _Row:
    """Return a row of a table whose columns are the fields of ``record``.

    In a kernel the row is a pointer, and each use of a field reads the table. A primitive gets the values.
    """
    return record._make(table[len(record._fields) * index + column] for column in range(len(record._fields)))


class _RowType(PointerType):
    def __init__(self, dtype: types.Type, record: type[NamedTuple]) -> None:
        super().__init__(dtype)
        self.record, self.name = record, f"{self.name}{record.__name__}"

    @property
    def key(self) -> object:
        return self.dtype, self.record


register_model(_RowType)(PointerModel)
type_callable(row_of)(lambda _: lambda record, table, index: _RowType(table.dtype, record.instance_class))


@lower_builtin(row_of, types.NamedTupleClass, PointerType, types.Integer)
def _row(_: object, builder: ir.IRBuilder, signature: Signature, args: Sequence[ir.Value]) -> ir.Value:
    return builder.gep(args[1], [builder.mul(args[2], I64(len(signature.return_type.record._fields)))])


@infer_getattr
class _Columns(AttributeTemplate):
    key = _RowType

    def generic_resolve(self, row: _RowType, name: str) -> object:
        return row.dtype if name in row.record._fields else None


@lower_getattr_generic(_RowType)
def _column(_: object, builder: ir.IRBuilder, row: _RowType, raw: ir.Value, name: str) -> ir.Value:
    return builder.load(builder.gep(raw, [I64(row.record._fields.index(name))]))


def numba_type(annotation: Any, real: types.Float) -> types.Type:
    """Return Numba's type for a record, or for one of its fields."""
    if hasattr(annotation, "_fields"):
        fields = [numba_type(field, real) for field in annotation.__annotations__.values()]
        return types.BaseTuple.from_types(fields, annotation)
    if annotation in (int, Address):
        return types.int64
    element = get_args(annotation)[1]
    return PointerType(real if element == "real" else getattr(types, element))


def llvm_types(kind: types.Type) -> Iterator[ir.Type]:
    """Yield the scalars that a value of this Numba type is passed as."""
    if isinstance(kind, types.BaseTuple):
        for field in kind:
            yield from llvm_types(field)
    else:
        yield _KINDS[kind.dtype].as_pointer() if isinstance(kind, PointerType) else _KINDS[kind]


def _flattened(builder: ir.IRBuilder, kind: types.Type, raw: ir.Value) -> Iterator[ir.Value]:
    if isinstance(kind, types.BaseTuple):
        for index, field in enumerate(kind):
            yield from _flattened(builder, field, builder.extract_value(raw, index))
    else:
        yield raw


def _rebuilt(kind: types.Type, raws: Iterator[ir.Value]) -> object:
    if isinstance(kind, types.BaseTuple):
        return kind.instance_class(*[_rebuilt(field, raws) for field in kind])
    if isinstance(kind, _RowType):
        return row_of(kind.record, Pointer(next(raws), _KINDS[kind.dtype]), 0)
    return Pointer(next(raws), _KINDS[kind.dtype]) if isinstance(kind, PointerType) else Value(next(raws))


class Declared(NamedTuple):
    """A primitive that some kernel calls with these types, and whose body is still to be written."""

    writer: Callable[..., Value | None]
    kinds: tuple[types.Type, ...]
    signature: ir.FunctionType
    inline: bool

    def write(self, module: ir.Module, name: str) -> None:
        function = ir.Function(module, self.signature, name)
        function.attributes.add("alwaysinline" if self.inline else "noinline")
        begin(function)
        raws = iter(function.args)
        result = self.writer(*[_rebuilt(kind, raws) for kind in self.kinds])
        build.builder.ret(I64(0) if result is None else result.raw)


declared: dict[str, Declared] = {}


def begin(function: ir.Function) -> None:
    """Point the vector language at a new function."""
    function.attributes.add("nounwind")
    build.builder = ir.IRBuilder(function.append_basic_block())
    body = function.append_basic_block()
    build.builder.branch(body)
    build.builder.position_at_end(body)


def primitive(writer: Callable[..., Value | None], inline: bool = False) -> Any:
    """Let kernels call the code that ``writer`` writes. It returns a 64-bit integer or nothing."""

    def handle(*args: object) -> None:
        raise TypeError(f"{writer.__name__} runs only inside a kernel")

    class Typing(AbstractTemplate):
        key = handle

        def generic(self, args: Sequence[types.Type], kws: object) -> Signature | None:
            whole = (types.Integer, types.Boolean)
            return types.int64(*[types.int64 if isinstance(kind, whole) else kind for kind in args])

    infer_global(handle, types.Function(Typing))

    @lower_builtin(handle, types.VarArg(types.Any))
    def call(_: object, builder: ir.IRBuilder, signature: Signature, args: Sequence[ir.Value]) -> ir.Value:
        pairs = zip(signature.args, args, strict=True)
        raws = [part for kind, raw in pairs for part in _flattened(builder, kind, raw)]
        digest = hashlib.sha256(f"{writer.__module__}{signature}".encode()).hexdigest()[:12]
        name = f"subpixel_{writer.__name__}_{digest}"
        kind = ir.FunctionType(I64, [raw.type for raw in raws])
        declared[name] = Declared(writer, signature.args, kind, inline)
        llvm.add_symbol(name, 1)  # Numba links its own copy of the kernel, which never runs
        return builder.call(cgutils.get_or_insert_function(builder.module, kind, name), raws)

    return handle


def inlined(writer: Callable[..., Value | None]) -> Any:
    """Make a primitive that is too small to be worth a call."""
    return primitive(writer, inline=True)
