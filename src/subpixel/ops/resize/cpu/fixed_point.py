"""Resample the columns of pictures of bytes with 16-bit weights, which take half the work of floats.

The rows are transposed first, so that each lane is a row and every lane is used, whatever the number of
channels. A lane holds a *pair*: one channel of two neighbouring pixels. So one instruction multiplies and
adds two taps in all rows, and a pixel is unpacked once, however many outputs read it.
"""

from collections.abc import Sequence

from subpixel.cpu.kernels.bridge import row_of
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
    cases,
    constant,
    joined,
    loop,
    maximum,
    minimum,
    paired_products,
    select,
    shuffle,
    transposed,
)
from subpixel.ops.resize.cpu.records import LOAD_BYTES, Chunk, FixedPointSummary, PictureBlending


def across(job: PictureBlending, ring: Pointer, lines: Sequence[Value], rounding: Value) -> None:
    """Resample these rows into the ring. With ``rounding``, they become whole numbers from 0 to 255."""
    channels, tables = build.traits.channels, job.fixed_point
    summary = row_of(FixedPointSummary, tables.summary, 0)
    bits = as_value(summary.bits).to(I32)
    unit = constant(1, I32) << bits
    half, scale = rounding.to(I32) << bits - 1, constant(1, F32) / unit.to(F32)
    for colours in cases(*[(3, job.is_padded > 0)] * (channels == 4), (channels, None)):
        together = 2 if colours == 4 else 4  # pixels whose sums fit the registers
        for index in loop(0, summary.chunks):
            chunk, following = (row_of(Chunk, tables.chunks, index + i) for i in range(2))
            for load in loop(0, following.first_load - chunk.first_load):
                vectors = _pairs(lines, tables.loads[chunk.first_load + load], colours)
                for number, pairs in enumerate(vectors):
                    (job.pairs.of(I32) + (load * len(vectors) + number) * build.lanes).store(pairs)
            for first in loop(chunk.first_pixel, following.first_pixel, together):
                _prefetch_next_rows(job, lines, first, together)
                sums = _sums(job, summary, [first + i for i in range(together)], colours, half)
                for rounds in cases((True, rounding > 0), (False, None)):
                    if rounds:
                        values = [(minimum(maximum(total, 0), unit * 255) >> bits).to(F32) for total in sums]
                    else:
                        values = [total.to(F32) * scale for total in sums]
                    _store(job, ring + first * colours, values)


def _prefetch_next_rows(job: PictureBlending, lines: Sequence[Value], first: Value, count: int) -> None:
    """If the rows lie end to end, ask for the share of the next ones that falls to ``count`` outputs."""
    is_dense = (lines[-1] - lines[0]).equals((len(lines) - 1) * job.source_bytes)
    share = select(is_dense, job.source_bytes // job.blocks + 1, 0)
    for at in loop(0, count * share, 64):
        Pointer.at(lines[-1] + job.source_bytes + first * share + at, I8).prefetch(far=True)


def _pairs(lines: Sequence[Value], offset: Value, colours: int) -> list[Value]:
    """Load a few pixels of each row, and return their vectors as [pair][colour]."""
    channels, rows = build.traits.channels, [Pointer.at(line, I8) + offset for line in lines]
    quads = LOAD_BYTES // channels // 4  # groups of four pixels
    # Each word gets one channel of four pixels, so that its even bytes are a pair, and so are its odd ones.
    words = [(min(word // channels, quads - 1), word % channels) for word in range(4)]
    picks = [(4 * quad + pixel) * channels + channel for quad, channel in words for pixel in (0, 2, 1, 3)]
    picks = [at + pick for at in range(0, 4 * build.lanes, LOAD_BYTES) for pick in picks]
    loaded = [joined([row.load(LOAD_BYTES) for row in rows[first::4]]) for first in range(4)]
    columns = transposed([shuffle(each, each, picks).as_vector_of(F32) for each in loaded])
    halves = [(column.as_vector_of(I16) & 255, column.as_vector_of(I16) >> 8) for column in columns]
    return [
        halves[quad * channels + colour][pair]
        for quad in range(quads)
        for pair in range(2)
        for colour in range(colours)
    ]


def _sums(
    job: PictureBlending, summary: FixedPointSummary, outputs: Sequence[Value], colours: int, initial: Value
) -> list[Value]:
    """Return the weighted sums of these outputs as [output][colour]."""
    lanes = build.lanes
    starts = [job.pairs.of(I32) + job.starts[output] * (colours * lanes) for output in outputs]
    sums = [[Cell(initial.spread(lanes)) for _ in range(colours)] for _ in outputs]
    for step in loop(0, summary.steps):
        for output, start, totals in zip(outputs, starts, sums, strict=True):
            weights = job.across.of(I32)[output * job.steps + step].spread(lanes).as_vector_of(I16)
            for colour, total in enumerate(totals):
                pairs = (start + (step * colours + colour) * lanes).load(lanes)
                total.value += paired_products(pairs.as_vector_of(I16), weights)
    return [total.value for totals in sums for total in totals]


def _store(job: PictureBlending, place: Pointer, values: Sequence[Value]) -> None:
    """Transpose successive values of all rows back into the ring."""
    for at in range(0, len(values), 4):
        for first, vector in enumerate(transposed(values[at : at + 4])):
            for lane in range(0, build.lanes, 4):
                row = place + (lane + first) * job.ring_step
                (row + at).store(shuffle(vector, vector, range(lane, lane + 4)))
