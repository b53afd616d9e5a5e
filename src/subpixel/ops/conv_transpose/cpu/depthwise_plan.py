"""Plan a pass of a depthwise convolution, with vectors across its channels."""

import itertools

import numpy as np

from subpixel.cpu import views, work
from subpixel.ops.conv_transpose.cpu.problem import MOST_BYTES, Pass, Problem, ceil, even, is_planar
from subpixel.ops.conv_transpose.cpu.records import Axis, Depthwise, Pixels

_TILE_BYTES = 256 << 10
_MOST_TAPS = 1 << 16  # in the table of an axis

Taps = list[tuple[int, int]]  # the index in the kernel, and in the source


def _taps(axis: Axis, forward: bool) -> list[Taps]:
    """Of each index of the target."""
    found: list[Taps] = [[] for _ in range(axis.m if forward else axis.n)]
    for tap, start in enumerate(axis.starts):
        for index in range(max(ceil(-start, axis.stride), 0), min(ceil(axis.m - start, axis.stride), axis.n)):
            target, source = (start + index * axis.stride, index)[:: 1 if forward else -1]
            found[target].append((tap, source))
    return found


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
        problem, (down, across), size = self.problem, self.problem.axes, self.problem.real.itemsize
        (channels, _, taps), own = problem.weight.shape, work.Private()
        step, rows = ceil(channels, 16) * 16, _taps(down, self.forward)
        turn = 1 if self.forward else -1
        arrays, widths = (problem.input, problem.result)[::turn], (across.n, across.m)[::turn]
        strides = (1, across.stride)[::turn]

        height = _TILE_BYTES * len(rows) // (arrays[0].shape[2] * step * size)
        height = even(len(rows), min(height, len(rows) * len(problem.input) // (4 * problem.workers)))
        bands = []
        for first in range(0, len(rows), height):
            read = [source for row in rows[first : first + height] for _, source in row] or [0]
            bands.append((first, min(first + height, len(rows)), min(read), max(read) + 1))
        sides = []
        for array, width, held in zip(arrays, widths, (max(b[3] - b[2] for b in bands), 1), strict=True):
            in_place = views.is_usable(array, problem.real)
            view = views.view(array, problem.real, array is arrays[1] and problem.step is not Pass.WEIGHT)
            tile = own.take(0 if in_place else held * width * step * size)
            sides.append(Pixels(view, in_place, width, array.strides[2] // size if in_place else step, tile))

        runs, column_taps = self._runs(strides[1], step)
        jobs = len(problem.input) * len(bands)
        teams = problem.teams(jobs) if problem.step is Pass.WEIGHT else 1
        weights = problem.program.take((teams * taps + 1) * step * size)
        record = Depthwise(
            sides[0], sides[1], channels, len(problem.input), len(bands), problem.table(bands),
            problem.table([0, *itertools.accumulate(map(len, rows))]),
            problem.table([(tap * across.kernel * step, source) for row in rows for tap, source in row]),
            len(runs), problem.table(runs), problem.table(column_taps), strides[0], strides[1],
            weights, step, taps, teams, own.take(32 * size),
        )  # fmt: skip
        by_tap = problem.weight.transpose(1, 0, 2)
        if problem.step is Pass.WEIGHT:
            problem.launch("depthwise:correlate", teams, record, private=own.size)
            problem.add_up(problem.weight.transpose(2, 1, 0), weights, teams, step)
            return
        bias = problem.bias
        if bias is None:
            problem.program.plan.append(bias := np.zeros(channels, problem.real))
        problem.program.run(views.copying(bias[None, :, None], weights, problem.real, 1))
        problem.program.run(views.copying(by_tap, weights + step * size, problem.real, 1, step=step))
        problem.launch("depthwise:convolve", jobs, record, private=own.size)

    def _runs(self, stride: int, step: int) -> tuple[list[tuple[int, ...]], Taps]:
        """Target columns that are ``stride`` apart and have the same taps, with those of each first one."""
        columns = _taps(self.problem.axes[1], self.forward)
        runs: list[tuple[int, ...]] = []
        taps: Taps = []
        for phase in range(min(stride, len(columns))):
            indices = range(phase, len(columns), stride)
            for _, run in itertools.groupby(indices, lambda index: [tap[0] for tap in columns[index]]):
                first, *others = run
                runs.append((first, 1 + len(others), len(taps), len(taps) + len(columns[first])))
                taps += [(tap * step, source) for tap, source in columns[first]]
        return runs, taps
