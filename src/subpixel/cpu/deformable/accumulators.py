"""Windows: where one task adds up its share of an image's gradient, away from all other tasks.

With offsets a window spans the whole image, but only the pixels that samples reach are ever touched.
"""

from typing import Any, NamedTuple

from subpixel.cpu.kernels.bridge import kernel
from subpixel.cpu.kernels.copy import add_rows, fill_rows
from subpixel.cpu.kernels.move import move


class Window(NamedTuple):
    """[slice][pixel][channel], for the channels from ``channel`` on."""

    start: Any
    channel: int
    slices: int
    width: int  # channels of a slice
    step: int  # from pixel to pixel
    slice_step: int


@kernel
def window_of(s: Any, g: Any, slot: int, image: int) -> Window:
    bounds = s.parts + 3 * (slot % s.part_count)
    channel, channels = bounds[1], bounds[4] - bounds[1]
    if g.in_place:
        return Window(
            g.windows + (image * s.pixels * s.channels + channel), channel, 1, channels, s.channels, 0
        )
    width, first = s.slice or channels, s.firsts[slot // s.part_count % s.bands]
    start = g.windows + (slot * s.held * s.widest - first * width)
    return Window(start, channel, channels // width, width, width, s.held * width)


@kernel
def prepare(w: Any, blank: Any, first: int, last: int) -> None:
    """Give these pixels their starting values."""
    for index in range(w.slices if first < last else 0):
        target = w.start + (index * w.slice_step + first * w.step)
        fill_rows(target, w.step, blank + (w.channel + index * w.width), last - first, w.width)


@kernel
def deliver(w: Any, view: Any, image: int, first: int, last: int) -> None:
    """Write finished pixels to the gradient."""
    while first < last:
        for index in range(w.slices):
            source, count = w.start + (index * w.slice_step + first * w.step), min(256, last - first)
            move(view, image, w.channel + index * w.width, w.width, first, count, source, 1, w.step)
        first += 256


@kernel
def slid(w: Any, first: int, last: int, distance: int) -> Window:
    """Move the unfinished pixels back over ``distance`` delivered ones, so that the window stays in cache."""
    start = w.start + -distance * w.step
    for pixel in range(first, last):
        fill_rows(start + pixel * w.step, 0, w.start + pixel * w.step, 1, w.width)
    return Window(start, w.channel, w.slices, w.width, w.step, w.slice_step)


@kernel
def merge(s: Any, g: Any, m: Any, task: int) -> None:
    """Sum the bands' windows, in order, into one tile of the image's gradient."""
    tiles = (s.pixels + m.tile - 1) // m.tile
    image, first = task // tiles, task % tiles * m.tile
    count = min(m.tile, s.pixels - first)
    fill_rows(m.rows, s.channels, g.blank, count, s.channels)
    for slot in range(image * s.bands * s.part_count, (image + 1) * s.bands * s.part_count):
        w = window_of(s, g, slot, image)
        low, high = max(g.spans[2 * slot], first), min(g.spans[2 * slot + 1], first + count)
        for index in range(w.slices if low < high else 0):
            target = m.rows + ((low - first) * s.channels + w.channel + index * w.width)
            source = w.start + (index * w.slice_step + low * w.step)
            add_rows(target, s.channels, source, w.step, high - low, w.width)
    move(g.image, image, 0, s.channels, first, count, m.rows, 1, s.channels)
