"""The instruction set that kernels are built for, and the register block that suits it."""

import functools
import itertools
import os
import sys
from typing import TYPE_CHECKING, NamedTuple

from subpixel.core import first_use

if TYPE_CHECKING:
    import llvmlite.binding as llvm


class Isa(NamedTuple):
    name: str
    vector_bytes: int
    block_rows: int  # the tile product keeps block_rows × block_vectors sums in registers
    block_vectors: int
    unroll: int  # steps of the product in one round of its loop
    cpu: str = ""  # LLVM's name for a processor that has this set and no more
    borrowed: bool = False  # whether the processor lacks this set
    triple: str = ""  # LLVM's name for the architecture and the system
    is_zen: bool = False  # for planners, as AMD's processors and Intel's favour different choices

    def lanes(self, itemsize: int) -> int:
        return self.vector_bytes // itemsize


KNOWN = {
    "avx512": Isa("avx512", 64, 6, 4, 4, "x86-64-v4"),
    "avx2": Isa("avx2", 32, 6, 2, 4, "x86-64-v3"),
    "sse2": Isa("sse2", 16, 6, 2, 1, "x86-64"),
    "neon": Isa("neon", 16, 6, 4, 1, "generic"),
}
SYSTEMS = {"linux": "unknown-linux-gnu", "windows": "pc-windows-msvc", "macos": "apple-macosx11.0"}
SYSTEM = {"linux": "linux", "win32": "windows", "darwin": "macos"}.get(sys.platform)

# What each level of x86-64 adds to the one before, and LLVM may use.
_LEVELS = {
    "sse2": "",
    "avx2": "sse3 ssse3 sse4.1 sse4.2 popcnt avx avx2 bmi bmi2 f16c fma lzcnt movbe",
    "avx512": "avx512f avx512bw avx512cd avx512dq avx512vl",
}


def named(name: str, system: str) -> Isa:
    """Return the target that every processor with this set shares under one of ``SYSTEMS``."""
    return KNOWN[name]._replace(triple=f"{'x86_64' if name in _LEVELS else 'aarch64'}-{SYSTEMS[system]}")


@functools.cache
def current() -> Isa:
    """Return the host's instruction set, or the one that ``SUBPIXEL_ISA`` names.

    A narrower set than the host's is used as such. One that the host lacks only lends its vector
    width and register block, which LLVM then maps to the host's instructions.
    """
    return first_use.run(_detected)


def _detected() -> Isa:
    import llvmlite.binding as llvm

    triple, processor, usable = llvm.get_process_triple(), llvm.get_host_cpu_name(), ["neon"]
    if triple.startswith("x86"):
        usable = [*itertools.takewhile(lambda level: _features() >= {*_LEVELS[level].split()}, _LEVELS)]
    name = os.environ.get("SUBPIXEL_ISA") or usable[-1]
    if name not in KNOWN:
        raise ValueError(f"SUBPIXEL_ISA must be one of {tuple(KNOWN)}, got {name!r}")
    host = KNOWN[name if name in usable else usable[-1]]._replace(triple=triple)
    if not triple.startswith(("x86", "aarch64", "arm64")):
        host = host._replace(cpu=processor)
    elif SYSTEM:  # The process's own triple also names a vendor, or the system's release.
        host = named(host.name, SYSTEM)
    return KNOWN[name]._replace(
        cpu=host.cpu, borrowed=name not in usable, triple=host.triple, is_zen=processor.startswith("znver")
    )


@functools.cache
def _features() -> set[str]:
    import llvmlite.binding as llvm

    try:
        return {name for name, present in llvm.get_host_cpu_features().items() if present}
    except RuntimeError:
        return set()


@functools.cache
def multiplies_bfloat16() -> bool:
    """Say whether the processor has instructions for that, which our kernels do not use."""
    return current().name == "avx512" and "avx512bf16" in _features()


def machine(target: Isa) -> "llvm.TargetMachine":
    """Return LLVM's code generator, which makes the same code for a target on every host."""
    import llvmlite.binding as llvm

    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    # LLVM loads only ELF objects on Windows. Where it runs there, llvmlite adds that itself.
    suffix = "-elf" if "windows" in target.triple and os.name != "nt" else ""
    return llvm.Target.from_triple(target.triple + suffix).create_target_machine(
        cpu=target.cpu,
        opt=2,
        reloc="static" if target.triple.startswith("x86") else "default",
        codemodel="jitdefault",
        jit=True,
    )
