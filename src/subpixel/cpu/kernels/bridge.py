"""What a module of kernels imports: the decorators of both layers, and access to tables."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar, cast

from llvmlite import ir

from subpixel.cpu.kernels.vector import Pointer, Value, build
from subpixel.cpu.records import Ints

_Function = TypeVar("_Function", bound=Callable[..., object])
_Row = TypeVar("_Row", bound=NamedTuple)


@dataclass(frozen=True)
class Native:
    """A function that kernels can call."""

    function: Callable[..., object]
    is_primitive: bool
    inline: bool

    def __call__(self, *arguments: object) -> None:
        raise TypeError(f"{self.function.__name__} runs only inside a kernel")


def kernel(function: _Function) -> _Function:
    """Have ``function`` translated to native code. ``translator`` lists the Python that it may use."""
    return cast(_Function, Native(function, is_primitive=False, inline=False))


def inlined_kernel(function: _Function) -> _Function:
    """Have ``function`` translated within each kernel that calls it, so that it costs no call."""
    return cast(_Function, Native(function, is_primitive=False, inline=True))


def primitive(writer: Callable[..., Value | Pointer | None], inline: bool = False) -> Any:
    """Let kernels call the code that ``writer`` writes. It gets each number as a ``Value``."""
    return Native(writer, is_primitive=True, inline=inline)


def inlined(writer: Callable[..., Value | Pointer | None]) -> Any:
    """Make a primitive that is too small to be worth a call. A constant result prunes branches."""
    return primitive(writer, inline=True)


def pointer_at(address: int, like: Any) -> Any:
    """In a kernel, return an address as a pointer of the same type as ``like``."""
    return Pointer.at(cast(Value, address), like.kind)


def row_of(record: type[_Row], table: Ints, index: int | Value) -> _Row:
    """Return a row of a table whose columns are the fields of ``record``.

    In a kernel the row is a pointer, and each use of a field reads the table. A primitive gets the values.
    """
    return record._make(table[len(record._fields) * index + column] for column in range(len(record._fields)))


def begin(function: ir.Function) -> None:
    """Point the vector language at a new function."""
    function.attributes.add("nounwind")
    build.builder = ir.IRBuilder(function.append_basic_block())
    body = function.append_basic_block()
    build.builder.branch(body)
    build.builder.position_at_end(body)
