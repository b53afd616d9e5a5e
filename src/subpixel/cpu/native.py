"""Load kernels, compiling them if the cache has none, and launch them."""

import ctypes
import functools
import os
import struct
import sys
import threading
from collections.abc import Sequence
from typing import Any

import numpy as np

from subpixel.cpu import cache, isa, memory, threads
from subpixel.cpu.records import COUNTER_WORDS, Header

_Entry = ctypes.CFUNCTYPE(None, ctypes.c_void_p)
_loaded: dict[Any, tuple[int, Any, Any]] = {}  # address, callable, and the engine that owns the code
_words, _first_byte = struct.Struct(f"{len(Header._fields)}q").pack, ctypes.c_char.from_buffer
_lock = threading.Lock()
_announced = False


class Private:
    """Lays out the scratch memory of which each worker gets a copy."""

    def __init__(self) -> None:
        self.size = 0

    def take(self, size: int) -> int:
        """The offset of ``size`` more bytes."""
        offset = self.size
        self.size += size + -size % 64
        return offset


def launch(
    name: str,
    real: np.dtype,
    tasks: int,
    records: Sequence[Any],
    *,
    workers: int,
    private: int = 0,
    zeroed: int = 0,
    traits: Any = None,
) -> None:
    """Call the kernel ``name(*records, task)`` once for each task, in any order.

    Each worker has ``private`` bytes of scratch memory, of which the first ``zeroed`` start as zeros.
    """
    key = (name, real.char, traits)
    entry = (_loaded.get(key) or _load(key, tuple(type(record) for record in records)))[1]
    workers = min(workers, tasks) or 1
    team = threads.team(workers)
    with memory.scratch() as scratch:
        number = 0 if team is None else team.thread_number
        header = _words(0, number, tasks, workers, scratch.take(workers * private), private, zeroed)
        block = bytearray().join([header, *map(_packed, records), bytes(8 * COUNTER_WORDS * (workers + 2))])
        threads.run(entry, ctypes.addressof(_first_byte(block)), workers, team)


def _packed(record: Any) -> bytes:
    nested, pack = _layout(type(record))
    if nested:
        record = list(record)
        for index in nested:
            record[index : index + 1] = record[index]
    return pack(*record)


@functools.cache
def _layout(kind: Any) -> tuple[list[int], Any]:
    """Where a record holds other records, last first, and the function that packs its words."""
    sizes = [len(getattr(field, "_fields", "1")) for field in kind.__annotations__.values()]
    return [index for index, size in enumerate(sizes) if size > 1][::-1], struct.Struct(f"{sum(sizes)}q").pack


def mover(stored: str, real: np.dtype, writes: bool) -> int:
    """The address of the function that copies between an array of dtype ``stored`` and a tile."""
    key = ("move", real.char, (stored, writes))
    return (_loaded.get(key) or _load(key, ()))[0]


def _load(key: tuple[str, str, Any], records: tuple[type, ...]) -> tuple[int, Any, Any]:
    import llvmlite
    import llvmlite.binding as llvm

    with _lock:
        if key not in _loaded:
            target = isa.current()
            label = repr((key, target, llvmlite.__version__, llvm.get_process_triple()))
            code = cache.read(label)
            if code is None:
                _announce()
                from subpixel.cpu.kernels import compiler

                code = machine(target).emit_object(compiler.build(*key, records, target, machine(target)))
                cache.write(label, code)
            engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), machine(target))
            engine.add_object_file(llvm.ObjectFileRef.from_data(code))
            engine.finalize_object()
            address = engine.get_function_address("entry")
            _loaded[key] = address, _Entry(address), engine
        return _loaded[key]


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
    if not _announced and sys.stderr is not None and sys.stderr.isatty():
        print("subpixel: compiling CPU kernels for this machine; later runs reuse them", file=sys.stderr)
    _announced = True


if hasattr(os, "register_at_fork"):  # a child must not inherit a compiler that is half-way through
    os.register_at_fork(before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release)
