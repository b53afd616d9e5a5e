"""How work is cut into programs and launches: pure functions of sizes, with no tuning at run time."""

from typing import NamedTuple

# Every launch has one axis. CUDA allows 2³¹ − 1 blocks on it, but ROCm only 2³² − 1 threads.
MAX_BLOCKS = 2**22
VECTOR_BYTES = 16  # the widest load of one thread
BUSY_PROGRAMS = 512  # enough to fill a large GPU


class Tile(NamedTuple):
    """What one program holds at a time. Each distinct tile is compiled once for each dtype."""

    pixels: int
    channels: int
    outputs: int = 0
    threads: int = 128
    registers: int = 128  # a thread's limit, so that several programs share a multiprocessor


NARROW_PRODUCT = Tile(64, 16, 64, threads=256)
WIDE_PRODUCT = Tile(32, 32, 128, threads=256)
GATHER = Tile(32, 16, registers=96)
SPREAD = GATHER._replace(registers=168)
# Averages hold more channels a thread, to share the work of placing a sample.
MAXIMUM_BINS = Tile(16, 32)
AVERAGE_BINS = Tile(16, 64)
SPREAD_BINS = Tile(16, 128, threads=256)
RESIZE = Tile(512, 1, registers=64)


class Plan(NamedTuple):
    programs: int
    tile: Tile


class ConvSizes(NamedTuple):
    images: int
    pixels: int  # of one output image
    channels: int
    outputs: int
    groups: int
    offset_groups: int
    taps: int
    run: int  # how many consecutive channels share both a weight group and an offset group


def launches(programs: int) -> list[tuple[int, int]]:
    """The first program and the number of blocks of each launch."""
    return [(first, min(MAX_BLOCKS, programs - first)) for first in range(0, programs, MAX_BLOCKS)]


def blocks(length: int, block: int) -> int:
    return -(-length // block)


def conv_forward(sizes: ConvSizes) -> Plan:
    """A program for each tile of pixels and block of one group's outputs."""
    tile = _product_tile(sizes)
    output_blocks = sizes.groups * blocks(sizes.outputs // sizes.groups, tile.outputs)
    return Plan(_pixel_tiles(sizes, tile) * output_blocks, tile)


def conv_backward(sizes: ConvSizes) -> Plan:
    """A program for each tile of pixels, offset group and tap: it alone writes those offsets' gradients."""
    tile = _product_tile(sizes)
    return Plan(_pixel_tiles(sizes, tile) * sizes.offset_groups * sizes.taps, tile)


def conv_weight(sizes: ConvSizes) -> tuple[Plan, int]:
    """A program for each block of the weight and share of the pixels; and the number of shares.

    Each share sums into a copy of the weight, so there are only as many as it takes to fill a GPU.
    """
    tile = _product_tile(sizes)
    channel_blocks = sizes.channels // sizes.run * blocks(sizes.run, tile.channels)
    weight_blocks = sizes.taps * channel_blocks * blocks(sizes.outputs // sizes.groups, tile.outputs)
    shares = min(blocks(BUSY_PROGRAMS, weight_blocks), blocks(_pixel_tiles(sizes, tile), 4))
    return Plan(shares * weight_blocks, tile), shares


def gather_forward(images: int, pixels: int, groups: int, run: int) -> Plan:
    """A program for each tile of pixels and block of one group's channels."""
    return Plan(gather_backward(images, pixels, groups).programs * blocks(run, GATHER.channels), GATHER)


def gather_backward(images: int, pixels: int, groups: int) -> Plan:
    """A program for each tile of pixels and group."""
    return Plan(images * blocks(pixels, SPREAD.pixels) * groups, SPREAD)


def roi_align(boxes: int, bins: int, channels: int, mode: str, backward: bool) -> Plan:
    """A program for each box, tile of bins and block of channels."""
    tile = MAXIMUM_BINS if mode != "avg" else SPREAD_BINS if backward else AVERAGE_BINS
    return Plan(boxes * blocks(bins, tile.pixels) * blocks(channels, tile.channels), tile)


def resize(elements: int) -> Plan:
    """A program for each block of the result."""
    return Plan(blocks(elements, RESIZE.pixels), RESIZE)


def _product_tile(sizes: ConvSizes) -> Tile:
    wide = sizes.run > NARROW_PRODUCT.channels and sizes.outputs // sizes.groups > NARROW_PRODUCT.outputs
    return WIDE_PRODUCT if wide else NARROW_PRODUCT


def _pixel_tiles(sizes: ConvSizes, tile: Tile) -> int:
    return sizes.images * blocks(sizes.pixels, tile.pixels)
