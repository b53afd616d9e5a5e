"""Load kernels, compiling them if the cache has none."""

import contextlib
import ctypes
import sys
from collections.abc import Sequence
from typing import Any

import numpy as np

from subpixel.core import first_use
from subpixel.cpu import cache, isa

_Entry = ctypes.CFUNCTYPE(None, ctypes.c_void_p)
_loaded: dict[Any, tuple[int, Any, Any]] = {}  # address, callable, and the engine that owns the code
_announced = False


def kernel(name: str, real: np.dtype, traits: Any, records: Sequence[Any]) -> Any:
    """The entry of the kernel "<package>.<module>:<function>", which takes records of these types."""
    key = (name, real.char, traits)
    return (_loaded.get(key) or first_use.run(_load, key, tuple(type(record) for record in records)))[1]


def mover(stored: str, real: np.dtype, writes: bool) -> int:
    """The address of the function that copies between an array of dtype ``stored`` and a tile."""
    key = ("move", real.char, (stored, writes))
    return (_loaded.get(key) or first_use.run(_load, key, ()))[0]


def helper() -> Any:
    """The function in which one of our threads serves a ``Post``."""
    return first_use.run(_load, ("help", "f", None), ())[1]


def assembled(source: str) -> Any:
    """An engine with the machine code of a few lines of LLVM's assembly. Call it in ``first_use.run``."""
    import llvmlite.binding as llvm

    engine = llvm.create_mcjit_compiler(llvm.parse_assembly(source), machine(isa.current()))
    engine.finalize_object()
    return engine


def _load(key: tuple[str, str, Any], records: tuple[type, ...]) -> tuple[int, Any, Any]:
    import llvmlite
    import llvmlite.binding as llvm

    if key not in _loaded:
        target = isa.current()
        label = repr((key, target, llvmlite.__version__, llvm.get_process_triple()))
        modules = _built_from(key[0], (*records, type(key[2])))
        code = cache.read(label, modules)
        if code is None:
            _announce()
            from subpixel.cpu.kernels import compiler

            code = machine(target).emit_object(compiler.build(*key, records, target, machine(target)))
            cache.write(label, modules, code)
        engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), machine(target))
        engine.add_object_file(llvm.ObjectFileRef.from_data(code))
        engine.finalize_object()
        address = engine.get_function_address("entry")
        _loaded[key] = address, _Entry(address), engine
    return _loaded[key]


def _built_from(name: str, kinds: Sequence[type]) -> list[str]:
    """Name this module, which imports the compiler, the kernel's, and those of its records and traits."""
    return [__name__, *name.split(":")[:-1], *[kind.__module__ for kind in kinds if hasattr(kind, "_fields")]]


def machine(target: isa.Isa, triple: str | None = None) -> Any:
    """LLVM's code generator for this instruction set."""
    import llvmlite.binding as llvm

    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    triple = triple or llvm.get_process_triple()
    return llvm.Target.from_triple(triple).create_target_machine(
        cpu=target.cpu,
        features=target.features,
        opt=2,
        reloc="static" if triple.startswith("x86") else "default",
        codemodel="jitdefault",
        jit=True,
    )


def _announce() -> None:
    global _announced
    # The stream may be None, closed, or any object that can write.
    with contextlib.suppress(AttributeError, OSError, ValueError):
        if not _announced and sys.stderr.isatty():
            print("subpixel: compiling CPU kernels for this machine; later runs reuse them", file=sys.stderr)
    _announced = True
