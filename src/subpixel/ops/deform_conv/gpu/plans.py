"""How the three kernels' work is cut into programs."""

from typing import NamedTuple

from subpixel.gpu.plans import Plan, Tile, blocks

BUSY_PROGRAMS = 512  # enough to fill a large GPU
NARROW_PRODUCT = Tile(64, 16, 64, threads=256)
WIDE_PRODUCT = Tile(32, 32, 128, threads=256)


class ConvSizes(NamedTuple):
    images: int
    pixels: int  # of one output image
    channels: int
    outputs: int
    groups: int
    offset_groups: int
    taps: int
    run: int  # how many consecutive channels share both a weight group and an offset group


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


def _product_tile(sizes: ConvSizes) -> Tile:
    wide = sizes.run > NARROW_PRODUCT.channels and sizes.outputs // sizes.groups > NARROW_PRODUCT.outputs
    return WIDE_PRODUCT if wide else NARROW_PRODUCT


def _pixel_tiles(sizes: ConvSizes, tile: Tile) -> int:
    return sizes.images * blocks(sizes.pixels, tile.pixels)
