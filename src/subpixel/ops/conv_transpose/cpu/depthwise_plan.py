"""Plan a pass of a depthwise convolution, with vectors across its channels."""

from typing import NamedTuple

import numpy as np

from subpixel.cpu import views, work
from subpixel.ops.conv_transpose.cpu.problem import MOST_BYTES, Pass, Problem, ceil, even, is_planar
from subpixel.ops.conv_transpose.cpu.records import Axis, Depthwise, Pixels

_TILE_BYTES = 256 << 10
_MOST_TAPS = 1 << 16  # in the table of an axis


class _Taps(NamedTuple):
    """Those of one axis, sorted by their index in the target."""

    starts: np.ndarray  # [target + 1]: the first tap
    places: np.ndarray  # [tap]: in the kernel,
    sources: np.ndarray  # and in the source

    @classmethod
    def of(cls, axis: Axis, forward: bool) -> "_Taps":
        results = np.add.outer(axis.starts, np.arange(axis.n, dtype=np.int64) * axis.stride)
        places, inputs = np.nonzero((results >= 0) & (results < axis.m))
        targets, sources = (results[places, inputs], inputs)[:: 1 if forward else -1]
        order, length = targets.argsort(kind="stable"), axis.m if forward else axis.n
        return cls(targets[order].searchsorted(np.arange(length + 1)), places[order], sources[order])

    def table(self, step: int) -> np.ndarray:
        return np.stack([self.places * step, self.sources], 1)

    def runs(self, stride: int) -> np.ndarray:
        """Targets that are ``stride`` apart and have the same taps, as ``Depthwise.runs``."""
        order = (np.arange(len(self.starts) - 1) % stride).argsort(kind="stable")
        first, last = self.starts[order], self.starts[order + 1]
        kinds = np.stack([order % stride, last - first, np.append(self.places, 0)[first] * (first < last)])
        at = np.flatnonzero(np.append(True, np.diff(kinds).any(0)))
        return np.stack([order[at], np.diff(at, append=len(order)), first[at], last[at]], 1)


class Plan:
    def __init__(self, problem: Problem) -> None:
        self.problem, self.forward = problem, problem.step is Pass.FORWARD

    @property
    def cost(self) -> float:
        """Roughly, in multiplications of vectors."""
        problem, (down, across), channels = self.problem, self.problem.axes, self.problem.groups
        span = down.dilation * down.kernel + down.stride + 1
        if (
            problem.weight.shape[:2] != (channels, 1)
            or channels < problem.lanes
            or max(max(axis.n * axis.kernel, axis.m) for axis in problem.axes) > _MOST_TAPS
            or span * max(across.n, across.m) * (channels + 16) * problem.real.itemsize > MOST_BYTES
        ):
            return np.inf
        moved = sum(x.size * (8 if is_planar(x) else 1) for x in (problem.input, problem.result))
        return (
            (problem.input.size * problem.weight.shape[2] + moved) // channels * ceil(channels, problem.lanes)
        )

    def write(self) -> None:
        """Add the launches to the program."""
        problem, across, size = self.problem, self.problem.axes[1], self.problem.real.itemsize
        (channels, _, taps), own = problem.weight.shape, work.Private()
        rows, columns = (_Taps.of(axis, self.forward) for axis in problem.axes)
        step, count, turn = ceil(channels, 16) * 16, len(rows.starts) - 1, 1 if self.forward else -1
        arrays, widths = (problem.input, problem.result)[::turn], (across.n, across.m)[::turn]
        strides = (1, across.stride)[::turn]

        height = _TILE_BYTES * count // (arrays[0].shape[2] * step * size)
        height = even(count, min(height, count * len(problem.input) // (4 * problem.workers)))
        bands = []
        for first in range(0, count, height):
            last = min(first + height, count)
            read = rows.sources[rows.starts[first] : rows.starts[last]].tolist() or [0]
            bands.append((first, last, min(read), max(read) + 1))
        sides = []
        for array, width, held in zip(arrays, widths, (max(b[3] - b[2] for b in bands), 1), strict=True):
            in_place = views.is_usable(array, problem.real)
            view = views.view(array, problem.real, array is arrays[1] and problem.step is not Pass.WEIGHT)
            tile = own.take(0 if in_place else held * width * step * size)
            sides.append(Pixels(view, in_place, width, array.strides[2] // size if in_place else step, tile))

        runs = columns.runs(strides[1])
        jobs = len(problem.input) * len(bands)
        teams = problem.teams(jobs) if problem.step is Pass.WEIGHT else 1
        weights = problem.program.take((teams * taps + 1) * step * size)
        record = Depthwise(
            sides[0], sides[1], channels, len(problem.input), len(bands), problem.table(bands),
            problem.table(rows.starts), problem.table(rows.table(across.kernel * step)),
            len(runs), problem.table(runs), problem.table(columns.table(step)), strides[0], strides[1],
            weights, step, taps, teams, own.take(32 * size),
        )  # fmt: skip
        by_tap = problem.weight.transpose(1, 0, 2)
        if problem.step is Pass.WEIGHT:
            problem.launch("depthwise:correlate", teams, record, private=own.size)
            problem.add_up(problem.weight.transpose(2, 1, 0), weights, teams, step)
            return
        bias = problem.bias
        if bias is None:
            bias = problem.program.keep(np.zeros(channels, problem.real))
        problem.program.add(views.copying(bias[None, :, None], weights, problem.real, 1))
        problem.program.add(views.copying(by_tap, weights + step * size, problem.real, 1, step=step))
        problem.launch("depthwise:convolve", jobs, record, private=own.size)
