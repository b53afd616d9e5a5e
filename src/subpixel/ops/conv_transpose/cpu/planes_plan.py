"""Plan a pass with vectors across pixels."""

from typing import NamedTuple

import numpy as np

from subpixel.cpu import isa, memory, views, work
from subpixel.cpu.memory import unaliased
from subpixel.ops.conv_transpose.cpu.problem import MOST_BYTES, Pass, Problem, ceil, even, is_planar
from subpixel.ops.conv_transpose.cpu.records import Axis, Packing, Parts, Planes, Side, Sums

_TILE_BYTES = 256 << 10
_PIXELS = 192, 4096  # the fewest and the most of a tile
_SHARE = 64  # target channels
_CHECKING = 200_000  # the cost of looking at the weight's gradient in Python, which a margin calls for


class _Line(NamedTuple):
    """An axis in phases."""

    length: int  # of a phase of the target
    first: int  # where the source's tile starts,
    halo: int  # and by how much it is longer than the target's

    @classmethod
    def of(cls, axis: Axis, forward: bool) -> "_Line":
        low, high = ((tap * axis.dilation - axis.padding) // axis.stride for tap in (0, axis.kernel - 1))
        return cls(ceil(axis.m, axis.stride), -high, high - low) if forward else cls(axis.n, low, high - low)


class Plan:
    def __init__(self, problem: Problem) -> None:
        self.problem, self.forward = problem, problem.step is Pass.FORWARD
        self.arrays = (problem.input, problem.result)[:: 1 if self.forward else -1]
        self.strides = ((1, 1), tuple(axis.stride for axis in problem.axes))[:: 1 if self.forward else -1]
        self.lines = down, across = [_Line.of(axis, self.forward) for axis in problem.axes]
        self.sources, self.targets = (array.shape[1] // problem.groups for array in self.arrays)
        self.depth, size = self.sources * problem.weight.shape[2], problem.real.itemsize

        self.share = min(ceil(even(self.targets, _SHARE), 16) * 16, self.targets)
        phases = [y * x for y, x in self.strides]
        pixel = (self.sources * phases[0] + self.share * phases[1]) * size  # of one group
        fewest = 1 if all(map(is_planar, self.arrays)) else ceil(32, min(self.sources, self.targets))
        most = max(_TILE_BYTES // 4 // (pixel * down.length * across.length), fewest)
        self.bundle = 1 if self.share < self.targets else min(most, problem.groups)
        if 1 < self.bundle > problem.groups // 2:  # leave no sliver
            self.bundle = problem.groups if fewest > 1 else even(problem.groups, self.bundle)
        self.splits = ceil(self.targets, self.share)
        self.parts = ceil(problem.groups, self.bundle) * self.splits

        pixels = min(max(_TILE_BYTES // (pixel * self.bundle), _PIXELS[0]), _PIXELS[1])
        if problem.workers > 1:
            each = len(problem.input) * self.parts * down.length * across.length // (4 * problem.workers)
            pixels = min(pixels, max(each, _PIXELS[0] // 2))
        widest = max(pixels // min(down.length, 3), 96)
        self.columns = min(ceil(even(across.length, widest), 16) * 16, across.length)
        self.rows = even(down.length, ceil(pixels, self.columns))
        self.pitch, self.tiles = self.columns + across.halo, ceil(across.length, self.columns)
        self.jobs = len(problem.input) * ceil(down.length, self.rows) * self.tiles
        self.bytes = self.bundle * pixel * ((self.rows + down.halo) * self.pitch + 48)

    @property
    def has_margin(self) -> bool:
        """Whether some lanes hold no pixel of the target."""
        return bool(self.columns % self.problem.lanes or self.lines[1].length % self.columns)

    @property
    def cost(self) -> float:
        """Roughly, in multiplications of vectors."""
        problem, lanes = self.problem, self.problem.lanes
        if 2 * self.bytes > MOST_BYTES or self.depth > MOST_BYTES // 16:
            return np.inf
        vectors = min(self.rows * ceil(self.columns, lanes), ceil(self.rows * self.pitch, lanes))
        phases = [y * x for y, x in self.strides]
        moved = self.sources * phases[0] * self.splits + self.targets * phases[1]
        each = self.targets * (self.depth * (vectors + 2 * (problem.step is Pass.WEIGHT))) + moved * (
            5 * vectors + 4 * self.rows
        )
        checking = _CHECKING * (problem.step is Pass.WEIGHT and self.has_margin)
        return self.jobs * problem.groups * each + 3 * problem.weight.size + checking

    def write(self) -> None:
        """Add the launches to the program."""
        problem, own = self.problem, work.Private()
        source, target = (self._side(index, own) for index in (0, 1))
        strided = target if self.forward else source
        woven = own.take(
            strided.chunk * strided.down * strided.across * strided.plane * problem.real.itemsize
        )
        spots, covering, lanes = [0], [0], problem.lanes
        for row in range(self.rows):
            start = max(row * self.pitch, spots[-1] + lanes)
            spots += range(start, row * self.pitch + self.columns, lanes)
            covering.append(len(spots))
        planes = Planes(
            source, target, self.pitch, ceil(self.lines[0].length, self.rows), self.tiles, len(problem.input),
            problem.table(spots), problem.table(covering), woven,
            views.real_mover(problem.real), views.real_mover(problem.real, True),
        )  # fmt: skip
        parts, order = self._parts(source)
        private = {"private": own.size, "zeroed": target.tile if self.forward else own.size}
        if problem.step is Pass.WEIGHT:
            teams = problem.teams(self.jobs, self.parts)
            start = problem.program.take(teams * problem.weight.size * problem.real.itemsize)
            problem.launch(
                "planes:correlate", teams * self.parts, planes, parts, Sums(start, teams), **private
            )
            problem.add_up(problem.weight, start, teams)
        else:
            problem.launch(
                "planes:convolve", self.jobs * self.parts, planes, self._packed(parts, order), **private
            )

    def _side(self, index: int, own: work.Private) -> Side:
        problem, array, strides, (down, across) = (
            self.problem,
            self.arrays[index],
            self.strides[index],
            self.lines,
        )
        height, width = (axis.n if array is problem.input else axis.m for axis in problem.axes)
        corner, rows, columns = (0, 0), self.rows, self.columns
        if index == 0:
            corner, rows, columns = (down.first, across.first), rows + down.halo, self.pitch
        plane, channels = unaliased(rows * self.pitch + 16), self.bundle * (self.sources, self.share)[index]
        return Side(
            views.view(array, problem.real, index == 1 and problem.step is not Pass.WEIGHT),
            height, width, strides[0], strides[1], *corner,
            rows, columns, plane, array.shape[1] // problem.groups,
            min(channels, max(4096 // (plane * strides[0] * strides[1]), 1) if is_planar(array) else 32),
            own.take(channels * strides[0] * strides[1] * plane * problem.real.itemsize),
        )  # fmt: skip

    def _parts(self, source: Side) -> tuple[Parts, np.ndarray]:
        """With the order of the terms, which are numbered by (source channel, tap)."""
        problem, (down, across), strides = self.problem, self.lines, self.strides[self.forward]
        turn = -1 if self.forward else 1
        (dy, row), (dx, column) = (np.divmod(axis.starts, axis.stride) for axis in problem.axes)
        phase = np.add.outer(row * strides[1], column).ravel()
        offset = np.add.outer((turn * dy - down.first) * self.pitch, turn * dx - across.first).ravel()
        channel, count = np.arange(self.sources)[:, None], strides[0] * strides[1]
        if self.forward:
            reach, phase = (channel * source.plane + offset).ravel(), np.tile(phase, self.sources)
            order = np.argsort(phase, kind="stable")
            starts = np.searchsorted(phase[order], np.arange(count + 1))
        else:
            reach, order = ((channel * count + phase) * source.plane + offset).ravel(), np.arange(self.depth)
            starts = np.array([0, self.depth])
        fields = problem.groups, self.bundle, self.share, self.splits, self.depth
        return Parts(*fields, problem.table(starts), problem.table(reach[order]), 0), order

    def _packed(self, parts: Parts, order: np.ndarray) -> Parts:
        problem, weight, size = self.problem, self.problem.weight, self.problem.real.itemsize
        start, steps = memory.address(weight), [stride // size for stride in weight.strides]
        workers = views.workers(problem.threads, 2 * weight.size)
        if weight.dtype != problem.real:
            start, steps = problem.program.take(weight.size * size), [weight[0].size, 1, weight.shape[1]]
            problem.program.add(views.copying(weight, start, problem.real, workers))
        source_step, target_step = steps[:2][:: 1 if self.forward else -1]
        channel, tap = np.divmod(order, weight.shape[2])
        places = problem.table(channel * source_step + tap * steps[2])
        group_step = len(weight) // problem.groups * steps[0]
        parts = parts._replace(packed=problem.program.take((weight.size + self.arrays[1].shape[1]) * size))
        blocks = ceil(self.share, isa.current().block_rows)
        packing = Packing(
            start,
            group_step,
            target_step,
            self.targets,
            blocks,
            places,
            views.for_every_pixel(problem.bias, problem.real),
        )
        problem.launch("planes:pack", self.parts * blocks, parts, packing, workers=workers)
        return parts
