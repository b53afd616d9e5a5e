"""How work is cut into programs and launches: pure functions of sizes, with no tuning at run time."""

from typing import NamedTuple

# Every launch has one axis. CUDA allows 2³¹ − 1 blocks on it, but ROCm only 2³² − 1 threads.
MAX_BLOCKS = 2**22
VECTOR_BYTES = 16  # the widest load of one thread


class Tile(NamedTuple):
    """What one program holds at a time. Each distinct tile is compiled once for each dtype."""

    pixels: int
    channels: int
    outputs: int = 0
    threads: int = 128
    registers: int = 128  # a thread's limit, so that several programs share a multiprocessor


GATHER = Tile(32, 16, registers=96)
SPREAD = GATHER._replace(registers=168)


class Plan(NamedTuple):
    programs: int
    tile: Tile


def launches(programs: int) -> list[tuple[int, int]]:
    """The first program and the number of blocks of each launch."""
    return [(first, min(MAX_BLOCKS, programs - first)) for first in range(0, programs, MAX_BLOCKS)]


def blocks(length: int, block: int) -> int:
    return -(-length // block)


def gather_forward(images: int, pixels: int, groups: int, run: int) -> Plan:
    """A program for each tile of pixels and block of one group's channels."""
    return Plan(gather_backward(images, pixels, groups).programs * blocks(run, GATHER.channels), GATHER)


def gather_backward(images: int, pixels: int, groups: int) -> Plan:
    """A program for each tile of pixels and group."""
    return Plan(images * blocks(pixels, SPREAD.pixels) * groups, SPREAD)
