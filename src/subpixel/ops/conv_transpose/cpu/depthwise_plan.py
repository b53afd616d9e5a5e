"""Plan a pass of a depthwise convolution, with vectors across its channels."""

from typing import NamedTuple

import numpy as np

from subpixel.core.program import ceil_div
from subpixel.cpu import views, work
from subpixel.ops.conv_transpose.cpu.problem import MOST_BYTES, Pass, Strategy, even_size, is_planar
from subpixel.ops.conv_transpose.cpu.records import Band, ConvAxis, Depthwise, DepthwiseArray

_TILE_BYTES = 256 << 10
_MOST_TAPS = 1 << 16  # in the table of an axis


class _AxisTaps(NamedTuple):
    """The taps of all pixels on one axis, sorted by their index in the target."""

    starts: np.ndarray  # [target + 1]: the first tap
    places: np.ndarray  # [tap]: in the kernel,
    sources: np.ndarray  # and in the source

    @classmethod
    def of(cls, axis: ConvAxis, forward: bool) -> "_AxisTaps":
        results = np.add.outer(axis.starts, np.arange(axis.input, dtype=np.int64) * axis.stride)
        places, inputs = np.nonzero((results >= 0) & (results < axis.result))
        reached = results[places, inputs]
        targets, sources = (reached, inputs) if forward else (inputs, reached)
        order, length = targets.argsort(kind="stable"), axis.result if forward else axis.input
        return cls(targets[order].searchsorted(np.arange(length + 1)), places[order], sources[order])

    def table(self, step: int) -> np.ndarray:
        """Return rows of ``Tap``, for weights that are ``step`` apart."""
        return np.stack([self.places * step, self.sources], 1)

    def column_sets(self, stride: int) -> np.ndarray:
        """Return rows of ``ColumnSet``, whose targets are ``stride`` apart."""
        order = (np.arange(len(self.starts) - 1) % stride).argsort(kind="stable")
        first, end = self.starts[order], self.starts[order + 1]
        kinds = np.stack([order % stride, end - first, np.append(self.places, 0)[first] * (first < end)])
        at = np.flatnonzero(np.append(True, np.diff(kinds).any(0)))
        return np.stack([order[at], np.diff(at, append=len(order)), first[at], end[at]], 1)

    def band(self, first: int, height: int) -> Band:
        end = min(first + height, len(self.starts) - 1)
        read = self.sources[self.starts[first] : self.starts[end]].tolist() or [0]
        return Band(first=first, end=end, source_first=min(read), source_end=max(read) + 1)


class DepthwiseStrategy(Strategy):
    name = "depthwise"

    def declines(self) -> str | None:
        problem, (down, across), channels = self.problem, self.problem.axes, self.problem.groups
        if problem.weight.shape[:2] != (channels, 1):
            return "a group has more than one channel or output"
        if channels < problem.lanes:
            return "the channels do not fill a vector"
        taps = max(max(axis.input * axis.kernel, axis.result) for axis in problem.axes)
        pixels = (down.dilation * down.kernel + down.stride + 1) * max(across.input, across.result)
        fits = taps <= _MOST_TAPS and pixels * (channels + 16) * problem.real.itemsize <= MOST_BYTES
        return None if fits else "its rows or their table of taps would take too much memory"

    def cost(self) -> float:
        problem, vectors = self.problem, ceil_div(self.problem.groups, self.problem.lanes)
        moved = sum(x.size * (8 if is_planar(x) else 1) for x in (problem.input, problem.result))
        return (problem.input.size * problem.weight.shape[2] + moved) // problem.groups * vectors

    def add_launches(self) -> None:
        problem, across, real, own = self.problem, self.problem.axes[1], self.problem.real, work.Private()
        (channels, _, taps), images, size = problem.weight.shape, len(problem.input), real.itemsize
        rows, columns = (_AxisTaps.of(axis, problem.is_forward) for axis in problem.axes)
        step, row_count = ceil_div(channels, 16) * 16, len(rows.starts) - 1
        source, target = problem.source_and_target(problem.input, problem.result)
        source_stride, target_stride = problem.source_and_target(1, across.stride)

        def pixels(array: np.ndarray, held_rows: int) -> DepthwiseArray:
            in_place = views.is_usable(array, real)
            width = across.input if array is problem.input else across.result
            return DepthwiseArray(
                array=problem.view(array), in_place=in_place, width=width,
                step=array.strides[2] // size if in_place else step,
                tile=own.take(0 if in_place else held_rows * width * step * size),
            )  # fmt: skip

        height = _TILE_BYTES * row_count // (source.shape[2] * step * size)
        height = even_size(row_count, min(height, row_count * images // (4 * problem.workers)))
        bands = [rows.band(first, height) for first in range(0, row_count, height)]
        column_sets, jobs = columns.column_sets(target_stride), images * len(bands)
        teams = problem.teams(jobs) if problem.step is Pass.WEIGHT else 1
        weights = problem.program.take((teams * taps + 1) * step * size)
        record = Depthwise(
            source=pixels(source, max(band.source_end - band.source_first for band in bands)),
            target=pixels(target, 1), channels=channels, images=images, band_count=len(bands),
            bands=problem.table(bands), row_starts=problem.table(rows.starts),
            row_taps=problem.table(rows.table(across.kernel * step)), set_count=len(column_sets),
            column_sets=problem.table(column_sets), column_taps=problem.table(columns.table(step)),
            source_stride=source_stride, target_stride=target_stride, weights=weights, weight_step=step,
            taps=taps, teams=teams, spare=own.take(32 * size),
        )  # fmt: skip
        if problem.step is Pass.WEIGHT:
            problem.launch("depthwise:correlate", teams, record, private=own.size)
            return problem.add_up(problem.weight.transpose(2, 1, 0), weights, teams, step)
        bias = problem.program.keep(np.zeros(channels, real)) if problem.bias is None else problem.bias
        by_tap = problem.weight.transpose(1, 0, 2)
        problem.program.add(views.copying(bias[None, :, None], weights, real, 1))
        problem.program.add(views.copying(by_tap, weights + step * size, real, 1, step=step))
        problem.launch("depthwise:convolve", jobs, record, private=own.size)
