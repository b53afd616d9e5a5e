"""Plan ``mode="label"``: one launch, whose tasks each take some rows of the result."""

import math
from collections.abc import Sequence

import numpy as np

from subpixel.core.layout import memory_order
from subpixel.core.program import ceil_div
from subpixel.cpu import isa, memory, threads, views, work
from subpixel.cpu.program import Program
from subpixel.ops.resize.ballots import Ballot, total_weight
from subpixel.ops.resize.cpu.records import RUN_BYTES, Rule, VoteAxis, VoteTraits, Voting

_MOST_RANK = 4  # with more axes that vote, there are too many taps for vectors
_LONG_PIXEL = 32  # a pixel with so many values is a row of its own
_MARGIN = 2.0**-17  # a total in float32 is closer than half of this to the true one, as a share of all weight


def plan(
    program: Program, out: np.ndarray, input: np.ndarray, ballots: Sequence[Ballot], rule: Rule = "nearest"
) -> None:
    """Plan the vote. Weights in float64 are multiplied and added as they are, in the order of the taps."""
    out, source, axes, inner = _as_rows(program, out, input, ballots)
    *outer, columns = axes
    size, lanes = source.itemsize, isa.current().lanes(4)
    length, count = source.shape[-1], len(columns.low)
    last, strides = len(outer), [*source.strides[:-1], size]
    steps = [*source.strides[:-1], inner * size * columns.votes]
    steps = [step * (n > 1) for step, n in zip(steps, (*source.shape[:-1], length // inner), strict=True)]
    ends = np.cumsum([len(axis.low) for axis in axes]).tolist()
    table = [VoteAxis(end - len(a.low), end, step) for a, end, step in zip(axes, ends, steps, strict=True)]
    voters = [*[i for i, axis in enumerate(outer) if axis.votes], last]

    def entries(arrays: Sequence[np.ndarray], dtype: type) -> int:
        """Join the axes' tables. A vector may start at the last column, so that is repeated."""
        return program.table(np.concatenate([*arrays, *[arrays[-1][-1:]] * lanes]).astype(dtype, order="C"))

    total, is_float = total_weight(ballots), any(ballot.weights.dtype.kind == "f" for ballot in ballots)
    is_exact = total <= 2**24 and not is_float  # in float32
    repeats = [np.zeros(len(axis.low), bool) if axis.repeats is None else axis.repeats for axis in axes]
    shares = [
        np.where(same[:, None], np.eye(2)[axis.nearest], axis.weights / (1 if is_exact else axis.total))
        for axis, same in zip(axes, repeats, strict=True)
    ]
    lowest, highest, span = _extents(columns.low, lanes)
    reach, windows = steps[-1] // size, ceil_div(span, lanes)
    has_runs = length * size >= RUN_BYTES and span * size <= 2 * lanes * RUN_BYTES
    reached = np.searchsorted(highest + reach, np.arange(length + 1)) if has_runs else lowest[:1]
    rows = out.size // count
    own, taps = work.Private(), 2 ** len(voters)
    bits = 0 if is_float else 64 * ceil_div(total.bit_length() + 1, 64)
    job = Voting(
        source=memory.address(source), target=memory.address(out), length=length, columns=count, rows=rows,
        task_rows=max(min((64 << 10) // (count * size), rows // 16), 1),
        axes=program.table(np.array(table, np.int64)), outer_axes=last,
        voters=program.table(np.array(voters, np.int64)), rank=len(voters),
        offsets=entries([axis.low * stride for axis, stride in zip(axes, strides, strict=True)], np.int64),
        nearest=entries([axis.nearest for axis in axes], np.int32), repeats=entries(repeats, np.uint8),
        weights=entries([axis.weights for axis in axes], np.float64 if is_float else np.int64),
        low_shares=entries([share[:, 0] for share in shares], np.float32),
        high_shares=entries([share[:, 1] for share in shares], np.float32),
        limits=program.table(np.array([total / 2, 0] if is_exact else [0.5, _MARGIN], np.float32)),
        lowest=program.table(lowest.astype(np.int64)), reached=program.table(reached.astype(np.int64)),
        has_runs=has_runs, windows=windows if windows <= 2 and windows * lanes + reach <= length else 0,
        is_unsigned=source.dtype.kind != "i",
        places=own.take(8 * len(axes)), row=own.take(count * size + 8 * RUN_BYTES), keys=own.take(8 * taps),
        products=own.take(2 * max(bits // 8, 8) * taps),
    )  # fmt: skip
    traits = VoteTraits(size, len(voters) if len(voters) <= _MOST_RANK else 0, bits, rule)
    workers, tasks = views.workers(threads.count(), out.size // 2), ceil_div(rows, job.task_rows)
    name = f"{__package__}.vote:vote"
    program.add(
        work.prepare(name, views.FLOAT32, tasks, (job,), workers=workers, private=own.size, traits=traits)
    )


def _as_rows(
    program: Program, out: np.ndarray, input: np.ndarray, ballots: Sequence[Ballot]
) -> tuple[np.ndarray, np.ndarray, list[Ballot], int]:
    """Put both arrays in the result's order in memory, with the source's inner axes joined into dense rows.

    Also return a ballot for each axis of that source, and the number of values in a pixel.
    """
    order = memory_order(out.ndim, channels_last=not out.flags.c_contiguous)
    out, input = out.transpose(order), input.transpose(order)
    given = {order.index(ballot.axis): ballot for ballot in ballots}
    last = max(given, default=-1) + 1  # the axes from here on stay as they are
    inner = math.prod(out.shape[last:])
    if given and inner < _LONG_PIXEL:
        last -= 1
        columns = _for_each_value(given[last], inner)
    else:
        columns = Ballot.of_picks(last, np.arange(inner, dtype=np.int64))
    source = program.flat(input, last)
    if source.strides[-1] != source.itemsize:
        source = program.dense(source)
    outer = [given.get(i) or Ballot.of_picks(i, np.arange(out.shape[i], dtype=np.int64)) for i in range(last)]
    return out, source, [*outer, columns], inner


def _extents(low: np.ndarray, lanes: int) -> tuple[np.ndarray, np.ndarray, int]:
    """Return the lowest first tap from each column on, the highest up to it, and a vector's widest span."""
    lowest, highest = np.minimum.accumulate(low[::-1])[::-1], np.maximum.accumulate(low)
    vector_ends = np.minimum(np.arange(len(low)) + lanes - 1, len(low) - 1)
    return lowest, highest, int((highest[vector_ends] - lowest).max()) + 1


def _for_each_value(ballot: Ballot, inner: int) -> Ballot:
    """Restate an axis for rows in which each pixel is ``inner`` columns."""
    if inner == 1:
        return ballot
    low = (ballot.low[:, None] * inner + np.arange(inner)).ravel()
    return ballot._replace(
        low=low, weights=ballot.weights.repeat(inner, 0), nearest=ballot.nearest.repeat(inner)
    )
