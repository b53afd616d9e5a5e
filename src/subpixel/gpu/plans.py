"""How work is cut into programs and launches: pure functions of sizes, with no tuning at run time."""

from typing import NamedTuple

# Every launch has one axis. CUDA allows 2³¹ − 1 blocks on it, but ROCm only 2³² − 1 threads.
MAX_BLOCKS = 2**22
VECTOR_BYTES = 16  # the widest load of one thread
BUSY_THREADS = 2**19  # enough to fill any GPU


class Tile(NamedTuple):
    """What one program holds at a time. Each distinct tile is compiled once for each dtype."""

    rows: int
    channels: int
    threads: int = 128
    all_registers: bool = False  # Otherwise NVIDIA's assembler spills a little, to fit more programs.


class Grid(NamedTuple):
    """The programs of one kernel. As in Triton, a program here is one block of threads."""

    programs: int
    tile: Tile


def launches(programs: int) -> list[tuple[int, int]]:
    """Cut the programs into launches, and list the first program and the number of blocks of each."""
    return [(first, min(MAX_BLOCKS, programs - first)) for first in range(0, programs, MAX_BLOCKS)]
