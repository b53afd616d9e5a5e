"""An accumulator is where one task adds up its share of an image's gradient, away from all other tasks.

With offsets it spans the whole image, but only the pixels that samples reach are ever touched. Without
them it holds a few rows, and slides down the image.
"""

from typing import NamedTuple

from subpixel.cpu.deformable.records import Geometry, Gradients, Merge, Part, Range, ResultAxis, Split
from subpixel.cpu.kernels.bridge import kernel, row_of
from subpixel.cpu.kernels.copy import add_rows, fill_rows
from subpixel.cpu.kernels.move import move
from subpixel.cpu.records import Reals, View


class Accumulator(NamedTuple):
    """Sums laid out as [slice][pixel][channel], for the channels from ``channel`` on."""

    start: Reals  # where pixel 0 would be
    initial: Reals  # what each of the image's channels starts from
    channel: int
    slices: int
    width: int  # channels of a slice
    step: int  # from pixel to pixel
    slice_step: int


@kernel
def in_slot(split: Split, gradients: Gradients, slot: int, image: int, initial: Reals) -> Accumulator:
    """Find an accumulator. Slots run over [image][band][part], or over [team][part] if there is one band."""
    part = row_of(Part, split.parts, slot % split.part_count)
    channel, channels = part.first_channel, part.end_channel - part.first_channel
    if gradients.in_place:
        start = gradients.accumulators + (image * split.pixels * split.channels + channel)
        return Accumulator(start, initial, channel, 1, channels, split.channels, 0)
    width, first = split.slice or channels, split.first_pixels[slot // split.part_count % split.bands]
    start = gradients.accumulators + (slot * split.capacity * split.part_channels - first * width)
    return Accumulator(start, initial, channel, channels // width, width, width, split.capacity * width)


@kernel
def initialise(sums: Accumulator, first: int, end: int) -> None:
    """Give these pixels their starting values."""
    for index in range(sums.slices if first < end else 0):
        target = sums.start + (index * sums.slice_step + first * sums.step)
        row = sums.initial + (sums.channel + index * sums.width)
        fill_rows(target, sums.step, row, end - first, sums.width)


@kernel
def flush(sums: Accumulator, view: View, image: int, first: int, end: int) -> None:
    """Write these finished pixels to the image's gradient."""
    while first < end:
        for index in range(sums.slices):
            source, count = sums.start + (index * sums.slice_step + first * sums.step), min(256, end - first)
            channel = sums.channel + index * sums.width
            move(view, image, channel, sums.width, first, count, source, 1, sums.step)
        first += 256


@kernel
def first_reached(geometry: Geometry, pixel: int) -> int:
    """Return the first pixel of the image that taps without offsets reach, from this result pixel on."""
    down, across = row_of(ResultAxis, geometry.axes, 0), row_of(ResultAxis, geometry.axes, 1)
    top, height, width = int(geometry.tap_reals[0]), geometry.tap_ints[0], geometry.tap_ints[1]  # of tap 0
    return min(pixel // across.length * down.stride + top, height) * width


@kernel
def slide(sums: Accumulator, view: View, image: int, first: int, finished: int, end: int) -> Accumulator:
    """Flush the pixels from ``first`` to ``finished``, and move those from there to ``end`` into their place.

    So the accumulator stays in the cache. It has a single slice.
    """
    initialise(sums, end, finished)
    flush(sums, view, image, first, finished)
    start = sums.start + (first - finished) * sums.step
    for pixel in range(finished, end):
        fill_rows(start + pixel * sums.step, 0, sums.start + pixel * sums.step, 1, sums.width)
    return Accumulator(start, sums.initial, sums.channel, sums.slices, sums.width, sums.step, sums.slice_step)


@kernel
def merge(split: Split, gradients: Gradients, job: Merge, task: int) -> None:
    """Sum the bands' accumulators, in a fixed order, into one tile of the image's gradient:

    d_image[pixel] = initial + sum(accumulator[pixel] for each accumulator that has the pixel)
    """
    tiles, channels = (split.pixels + job.tile - 1) // job.tile, split.channels
    image, first = task // tiles, task % tiles * job.tile
    pixels, slots = min(job.tile, split.pixels - first), split.bands * split.part_count
    fill_rows(job.sums, channels, gradients.initial, pixels, channels)
    for slot in range(image * slots, (image + 1) * slots):
        band = in_slot(split, gradients, slot, image, gradients.initial)
        filled = row_of(Range, gradients.filled, slot)
        low, high = max(filled.first, first), min(filled.end, first + pixels)
        for index in range(band.slices if low < high else 0):
            target = job.sums + ((low - first) * channels + band.channel + index * band.width)
            source = band.start + (index * band.slice_step + low * band.step)
            add_rows(target, channels, source, band.step, high - low, band.width)
    move(gradients.image, image, 0, channels, first, pixels, job.sums, 1, channels)
