"""Load kernels, compiling them if the cache has none."""

import contextlib
import ctypes
import json
import sys
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from subpixel.core import first_use
from subpixel.cpu import cache, isa

_COMPILER = "subpixel.cpu.kernels.compiler"
_Entry = ctypes.CFUNCTYPE(None, ctypes.c_void_p)
_loaded: dict[Any, tuple[int, Any, Any]] = {}  # address, callable, and the engine that owns the code
_announced = False


class Kernel(NamedTuple):
    """All that decides a kernel's machine code, but for the target."""

    name: str  # "<package>.<module>:<function>", "move", "help" or "sequence"
    real: str  # NumPy's letter for the float type
    traits: Any
    records: tuple[type, ...]

    def entry_name(self, target: isa.Isa) -> str:
        """Name its entry in the cache.

        The code calls only the C library, and its loader is part of every LLVM. So the name depends on no
        release of Python, NumPy or llvmlite, and not on the model of the processor.
        """
        key = self.name, self.real, self.traits, target._replace(is_zen=False)
        return cache.entry_name(json.dumps(key, default=_plain), self.modules())

    def modules(self) -> list[str]:
        """Name the compiler, the kernel's module, and those of its records and traits."""
        kinds = [kind for kind in (*self.records, type(self.traits)) if hasattr(kind, "_fields")]
        return [_COMPILER, *self.name.split(":")[:-1], *[kind.__module__ for kind in kinds]]

    def compile(self, target: isa.Isa) -> bytes:
        """Return its object file."""
        target = target._replace(is_zen=False)
        return isa.machine(target).emit_object(first_use.module(_COMPILER).build(*self, target))


def _plain(trait: object) -> object:
    return trait.item() if isinstance(trait, np.generic) else repr(trait)


def kernel(name: str, real: np.dtype, traits: Any, records: Sequence[Any]) -> Any:
    """Return the entry of the kernel "<package>.<module>:<function>", which takes records of these types."""
    key = (name, real.char, traits)
    return (_loaded.get(key) or first_use.run(_load, key, tuple(type(record) for record in records)))[1]


def mover(stored: str, real: np.dtype, writes: bool) -> int:
    """Return the address of the function that copies between an array of dtype ``stored`` and a tile."""
    key = ("move", real.char, (stored, writes))
    return (_loaded.get(key) or first_use.run(_load, key, ()))[0]


def helper() -> Any:
    """Return the function in which one of our threads serves a ``Post``."""
    return first_use.run(_load, ("help", "f", None), ())[1]


def sequence() -> Any:
    """Return the function that runs several launches on the calling thread."""
    key = ("sequence", "f", None)
    return (_loaded.get(key) or first_use.run(_load, key, ()))[1]


def address_of(entry: Any) -> int:
    return ctypes.c_size_t.from_buffer(entry).value


def assembled(source: str) -> Any:
    """Compile a few lines of LLVM's assembly, and return the engine. Call it in ``first_use.run``."""
    import llvmlite.binding as llvm

    engine = llvm.create_mcjit_compiler(llvm.parse_assembly(source), isa.machine(isa.current()))
    engine.finalize_object()
    return engine


def _load(key: tuple[str, str, Any], records: tuple[type, ...]) -> tuple[int, Any, Any]:
    import llvmlite.binding as llvm

    if key not in _loaded:
        wanted, target = Kernel(*key, records), isa.current()
        name = wanted.entry_name(target)
        if (code := cache.find(name)) is None:
            _announce()
            code = wanted.compile(target)
            with contextlib.suppress(OSError, RuntimeError):
                cache.write(cache.folder() / name, code)
        engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), isa.machine(target))
        engine.add_object_file(llvm.ObjectFileRef.from_data(code))
        engine.finalize_object()
        address = engine.get_function_address("entry")
        _loaded[key] = address, _Entry(address), engine
    return _loaded[key]


def _announce() -> None:
    global _announced
    # The stream may be None, closed, or any object that can write.
    with contextlib.suppress(AttributeError, OSError, ValueError):
        if not _announced and sys.stderr.isatty():
            print("subpixel: compiling CPU kernels for this machine; later runs reuse them", file=sys.stderr)
    _announced = True
