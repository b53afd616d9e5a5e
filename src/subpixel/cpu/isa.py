"""The instruction set that kernels are built for, and the register block that suits it."""

import functools
import os
from typing import NamedTuple

from subpixel.core import first_use


class Isa(NamedTuple):
    name: str
    vector_bytes: int
    block_rows: int  # the tile product keeps block_rows × block_vectors sums in registers
    block_vectors: int
    unroll: int  # steps of the product in one round of its loop
    cpu: str = ""  # LLVM's names for the processor and its features
    features: str = ""
    borrowed: bool = False  # whether the processor lacks this set

    @property
    def is_zen(self) -> bool:
        """AMD's processors and Intel's favour different choices in a few places."""
        return self.cpu.startswith("znver")

    def lanes(self, itemsize: int) -> int:
        return self.vector_bytes // itemsize


KNOWN = {
    "avx512": Isa("avx512", 64, 6, 4, 4, "x86-64-v4"),
    "avx2": Isa("avx2", 32, 6, 2, 4, "x86-64-v3"),
    "sse2": Isa("sse2", 16, 6, 2, 1, "x86-64"),
    "neon": Isa("neon", 16, 6, 4, 1, "generic"),
}
_X86 = ("sse2", "avx2", "avx512")


@functools.cache
def current() -> Isa:
    """The host's instruction set, or the one that ``SUBPIXEL_ISA`` names.

    A narrower set than the host's is used as such. One that the host lacks only lends its vector
    width and register block, which LLVM then maps to the host's instructions.
    """
    return first_use.run(_detected)


def _detected() -> Isa:
    import llvmlite.binding as llvm

    try:
        features = llvm.get_host_cpu_features()
    except RuntimeError:
        features = llvm.FeatureMap()
    x86 = llvm.get_process_triple().startswith("x86")
    if not x86:
        host = "neon"
    elif features.get("avx512f") and features.get("avx512dq"):
        host = "avx512"
    else:
        host = "avx2" if all(features.get(name) for name in ("avx2", "fma", "f16c")) else "sse2"
    name = os.environ.get("SUBPIXEL_ISA") or host
    if name not in KNOWN:
        raise ValueError(f"SUBPIXEL_ISA must be one of {tuple(KNOWN)}, got {name!r}")
    if x86 and name in _X86[: _X86.index(host)]:
        return KNOWN[name]
    return KNOWN[name]._replace(
        cpu=llvm.get_host_cpu_name(), features=features.flatten(), borrowed=name != host
    )


@functools.cache
def multiplies_bfloat16() -> bool:
    """Whether the processor has instructions for that, which our kernels do not use."""
    return "+avx512bf16" in current().features
