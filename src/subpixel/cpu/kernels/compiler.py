"""Build one self-contained LLVM module, with a function ``entry``, for a kernel and its primitives."""

import contextlib
import pkgutil
import re
import threading
from collections.abc import Iterator
from typing import Any, get_args

import llvmlite.binding as llvm
from llvmlite import ir
from numba import types
from numba.core import config

from subpixel.cpu.isa import Isa
from subpixel.cpu.kernels import bridge, crew, move, vector
from subpixel.cpu.kernels.vector import F32, F64, I8, I32, I64, Pointer, Value, when
from subpixel.cpu.records import COUNTER_WORDS, Address, Header, fields


def build(
    name: str, real: str, traits: Any, records: tuple[type, ...], isa: Isa, machine: llvm.TargetMachine
) -> llvm.ModuleRef:
    """Build "move", "help" or the kernel of this full name. ``real`` is NumPy's letter for the float type."""
    vector.build.isa, vector.build.real, vector.build.traits = isa, F64 if real == "d" else F32, traits
    if name in ("move", "help"):
        source = ir.Module()
        if name == "move":
            move.write_mover(ir.Function(source, move.SIGNATURE, "entry"), *traits)
        else:
            crew.write_helper(ir.Function(source, crew.SIGNATURE, "entry"))
        return _optimised(_parsed(source, machine), machine)

    kernel = pkgutil.resolve_name(name)
    float_type = types.float64 if real == "d" else types.float32
    signature = (*[bridge.numba_type(record, float_type) for record in records], types.int64)
    with _jit_enabled():
        kernel.compile(signature)
    module = _parsed(_with_short_labels(kernel.inspect_llvm(signature)), machine)

    source = ir.Module()
    _write_entry(source, kernel.overloads[signature].fndesc.llvm_func_name, signature, records)
    for needed in module.functions:
        if needed.name in bridge.declared:
            bridge.declared[needed.name].write(source, needed.name)
    module.link_in(_parsed(source, machine))
    return _optimised(module, machine)


class _InOtherThreads:
    """True in every thread but the one that made it."""

    def __init__(self) -> None:
        self._thread = threading.get_ident()

    def __bool__(self) -> bool:
        return threading.get_ident() != self._thread


@contextlib.contextmanager
def _jit_enabled() -> Iterator[None]:
    """``NUMBA_DISABLE_JIT`` is for the user's functions. It would also stop Numba from compiling ``min``."""
    config.reload_config()  # Compiling would do so, and undo what follows.
    settings = vars(config)
    if not (disabled := settings["DISABLE_JIT"]):
        yield
        return
    settings["DISABLE_JIT"] = ours = _InOtherThreads()
    try:
        yield
    finally:
        if settings["DISABLE_JIT"] is ours:
            settings["DISABLE_JIT"] = disabled


def _write_entry(
    module: ir.Module, kernel: str, kinds: tuple[types.Type, ...], records: tuple[type, ...]
) -> None:
    """Each thread runs ``entry(words)``: it does its own stretch of the tasks, then helps with the others'.

    So a core keeps meeting the same part of an array, and a slow one holds nobody up. A thread that
    is given ``words + 1`` announces the launch, and returns only once every task is finished.
    """
    pointer = I8.as_pointer()
    scalars = [scalar for kind in kinds for scalar in bridge.llvm_types(kind)]
    body = ir.Function(module, ir.FunctionType(I32, [pointer, pointer, *scalars]), kernel)
    entry = ir.Function(module, crew.SIGNATURE, "entry")
    bridge.begin(entry)
    builder, tagged = vector.build.builder, Pointer(entry.args[0], I8).address()
    words = Pointer.at(tagged - tagged % 2, I64)
    header, first_field = crew.pointers_to(Header._fields, words), len(Header._fields)

    def claim(counter: Pointer) -> Value:
        return Value(builder.atomic_rmw("add", counter.raw, I64(1), "monotonic"))

    unused = builder.bitcast(builder.alloca(I64, 2), pointer)  # for Numba's result and exception
    identity = vector.Cell(claim(header.arrivals))
    leads, post = tagged % 2 > 0, crew.post_at(header.post[0])
    with when(leads):
        crew.announce(post, entry, words)
    with when(header.thread_number[0] > 0):
        number = builder.inttoptr(header.thread_number[0].raw, ir.FunctionType(I32, []).as_pointer())
        identity.value = Value(builder.call(number, [])).to(I64)
    worker, workers, tasks = identity.value, header.workers[0], header.tasks[0]
    with when(worker < workers):
        private = header.private[0] + worker * header.private_size[0]
        started = vector.Cell(vector.constant(0))
        arguments = []
        for index, field in enumerate(field for record in records for field in fields(record)):
            word = words[first_field + index]
            word = word + private if "own" in get_args(field) else word
            arguments.append(
                word.raw if field in (int, Address) else builder.inttoptr(word.raw, scalars[index])
            )
        counters = words + (first_field + len(arguments))
        for turn in vector.loop(worker, worker + workers):
            owner = turn % workers
            first, last = owner * tasks // workers, (owner + 1) * tasks // workers
            taking = vector.Cell(last)
            for _ in vector.loop(first, taking):
                task = first + claim(counters + (owner + 1) * COUNTER_WORDS)
                taking.value = vector.select(task < last, last, first)
                with when(task < last):
                    with when(started.value < 1):
                        Pointer.at(private, I8).clear(header.zeroed[0])
                    builder.call(body, [unused, unused, *arguments, task.raw])
                    started.value = vector.constant(1)
    with when(leads):
        crew.retract(post)
    builder.ret_void()


def _with_short_labels(text: str) -> str:
    """LLVM 15 cuts local names at 1,024 characters as it reads them, which merges inlined blocks."""
    numbers: dict[str, int] = {}
    return re.sub(
        r"(?m)(?:^|(?<=%))[\w.]{1000,}",
        lambda name: f"long.{numbers.setdefault(name[0], len(numbers))}",
        text,
    )


def _parsed(source: ir.Module | str, machine: llvm.TargetMachine) -> llvm.ModuleRef:
    module = llvm.parse_assembly(str(source))
    module.triple, module.data_layout = machine.triple, str(machine.target_data)
    return module


def _optimised(module: llvm.ModuleRef, machine: llvm.TargetMachine) -> llvm.ModuleRef:
    for symbol in (*module.functions, *module.global_variables):
        if not symbol.is_declaration and symbol.name != "entry" and not symbol.name.startswith("llvm."):
            symbol.linkage = "internal"
    module.verify()
    options = llvm.create_pipeline_tuning_options(speed_level=2)
    options.loop_unrolling = options.loop_vectorization = options.slp_vectorization = False  # done by hand
    passes = llvm.create_pass_builder(machine, options)
    passes.getModulePassManager().run(module, passes)
    return module
