"""Resample the columns of pictures of bytes with 16-bit weights, which take half the work of floats.

The slots are those of ``pictures``. A lane takes two taps in a step, and one load serves two steps.
"""

import operator
from collections.abc import Sequence

from subpixel.cpu.kernels.vector import (
    F32,
    I8,
    I16,
    I32,
    Cell,
    Pointer,
    Value,
    as_value,
    build,
    constant,
    joined,
    loop,
    maximum,
    minimum,
    paired_products,
    shuffle,
    when,
)
from subpixel.ops.resize.cpu.records import PictureBlending
from subpixel.ops.resize.cpu.sums import combined


def across(job: PictureBlending, ring: Pointer, lines: Sequence[Value]) -> None:
    """Resample these rows into the ring, and round them to whole numbers."""
    channels, lanes, bits = build.traits.channels, build.lanes, job.bits[0].to(I32)
    half, highest = constant(1, I32) << bits - 1, constant(255, I32) << bits
    together = 1 if channels == 4 else 4  # vectors of slots that are combined into whole vectors of pixels
    for first in loop(0, 4 * job.blocks, together):
        sums = zip(*[_sums(job, lines, first + index) for index in range(together)], strict=True)
        for row, vectors in enumerate(sums):
            for index, total in enumerate(combined(vectors, operator.add)):
                value = (minimum(maximum(total + half, 0), highest) >> bits).to(F32)
                (ring + row * job.ring_step + first * (channels * lanes // 4) + index * lanes).store(value)


def _sums(job: PictureBlending, lines: Sequence[Value], vector: Value) -> list[Value]:
    """Return each line's sums for a vector of slots."""
    channels, lanes = build.traits.channels, build.lanes
    slots, pairs = lanes // 4, 4 // channels  # of taps, in a slot
    starts = [job.starts[vector * slots + slot] for slot in range(slots)]
    sums, zeros = [Cell(constant(0, I32, lanes)) for _ in lines], constant(0, I8, 4 * lanes)
    places = [(lane // 4, *divmod(lane % 4, 4 // pairs)) for lane in range(lanes)]  # slot, pair and channel

    def add(first: Value, steps: int) -> None:
        for line, total in zip(lines, sums, strict=True):
            row = Pointer.at(line, I8) + first * (2 * pairs * channels)
            window = joined([(row + start).load(16) for start in starts])
            for step in range(steps):
                weights = (job.across + (vector * job.steps + first + step) * (slots * pairs)).load(
                    slots * pairs
                )
                weights = shuffle(weights, weights, [slot * pairs + pair for slot, pair, _ in places])
                firsts = [
                    16 * slot + 2 * (step * pairs + pair) * channels + channel
                    for slot, pair, channel in places
                ]
                picks = [pick for at in firsts for pick in (at, zeros.lanes, at + channels, zeros.lanes)]
                values = shuffle(window, zeros, picks).as_vector_of(I16)
                total.value += paired_products(values, weights.as_vector_of(I16))

    for line in lines:  # The processor does not foresee the jump to the next rows.
        Pointer.at(line + len(lines) * (lines[1] - lines[0]) + starts[0], I8).prefetch()
    for first in loop(0, job.steps - 1, 2):
        add(first, 2)
    with when(as_value(job.steps & 1) > 0):
        add(as_value(job.steps - 1), 1)
    return [total.value for total in sums]
