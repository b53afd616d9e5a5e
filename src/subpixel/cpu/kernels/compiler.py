"""Build one self-contained LLVM module, with a function ``entry``, for a kernel and its primitives."""

import contextlib
import dataclasses
import gc
import pkgutil
from collections.abc import Iterator
from typing import Any, get_args

import llvmlite.binding as llvm
from llvmlite import ir

from subpixel.cpu.isa import Isa, machine
from subpixel.cpu.kernels import bridge, crew, move, sequence, translator, vector
from subpixel.cpu.kernels.vector import F32, F64, I8, I32, I64, Pointer, Value, when
from subpixel.cpu.records import COUNTER_WORDS, Address, Header, fields


def build(name: str, real: str, traits: Any, records: tuple[type, ...], isa: Isa) -> llvm.ModuleRef:
    """Build the kernel of this name, as ``native.Kernel`` describes it."""
    vector.build.isa, vector.build.real, vector.build.traits = isa, F64 if real == "d" else F32, traits
    with _without_collections():
        text = str(_written(name, traits, records))
    generator, module = machine(isa), llvm.parse_assembly(text)
    module.triple, module.data_layout = generator.triple, str(generator.target_data)
    return _optimised(module, generator)


@contextlib.contextmanager
def _without_collections() -> Iterator[None]:
    """llvmlite makes so many objects that Python would often search all of the process's for garbage."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        vector.build.builder, vector.build.functions = None, {}
        if was_enabled:
            gc.enable()


def _written(name: str, traits: Any, records: tuple[type, ...]) -> ir.Module:
    entry = ir.Function(ir.Module(), move.SIGNATURE if name == "move" else crew.SIGNATURE, "entry")
    if name == "move":
        move.write_mover(entry, *traits)
    elif name == "help":
        crew.write_helper(entry)
    elif name == "sequence":
        sequence.write(entry)
    else:
        _write_entry(entry, pkgutil.resolve_name(name), records)
    return entry.module


def _write_entry(entry: ir.Function, kernel: bridge.Native, records: tuple[type, ...]) -> None:
    """Each thread runs ``entry(words)``: it does its own stretch of the tasks, then helps with the others'.

    So a core keeps meeting the same part of an array, and a slow one holds nobody up. A thread that
    is given ``words + 1`` announces the launch, and returns only once every task is finished.
    """
    bridge.begin(entry)
    builder, tagged = vector.build.builder, Pointer(entry.args[0], I8).address()
    words = Pointer.at(tagged - tagged % 2, I64)
    header, first_field = crew.pointers_to(Header._fields, words), len(Header._fields)

    def claim(counter: Pointer) -> Value:
        return Value(builder.atomic_rmw("add", counter.raw, I64(1), "monotonic"))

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
        count = sum(len(fields(record)) for record in records)
        given = (words[first_field + index] for index in range(count))
        arguments = [_read(record, given, private) for record in records]
        counters = words + (first_field + count)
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
                    translator.call(dataclasses.replace(kernel, inline=True), *arguments, task)
                    started.value = vector.constant(1)
    with when(leads):
        crew.retract(post)
    builder.ret_void()


def _read(annotation: Any, words: Iterator[Value], private: Value) -> Any:
    """Make a record, or one of its fields, of the next words."""
    if hasattr(annotation, "_fields"):
        return annotation._make(_read(field, words, private) for field in annotation.__annotations__.values())
    if annotation in (int, Address):
        return next(words)
    _, element, *own = get_args(annotation)
    kind = vector.build.real if element == "real" else move.HELD_AS[element]
    return Pointer.at(next(words) + private if own else next(words), kind)


def _optimised(module: llvm.ModuleRef, generator: llvm.TargetMachine) -> llvm.ModuleRef:
    for symbol in (*module.functions, *module.global_variables):
        if not symbol.is_declaration and symbol.name != "entry" and not symbol.name.startswith("llvm."):
            symbol.linkage = "internal"
    module.verify()
    options = llvm.create_pipeline_tuning_options(speed_level=2)
    options.loop_unrolling = options.loop_vectorization = options.slp_vectorization = False  # done by hand
    passes = llvm.create_pass_builder(generator, options)
    passes.getModulePassManager().run(module, passes)
    return module
