"""Plan a pass with vectors across pixels."""

import math
from typing import NamedTuple

import numpy as np

from subpixel.core.program import ceil_div
from subpixel.cpu import isa, memory, views, work
from subpixel.ops.conv_transpose.cpu.problem import MOST_BYTES, Pass, Problem, Strategy, even_size, is_planar
from subpixel.ops.conv_transpose.cpu.records import ConvAxis, Packing, Parts, Phased, Planes, Sums

_TILE_BYTES = 256 << 10
_FEWEST_PIXELS, _MOST_PIXELS = 192, 4096  # of a tile
_PART_CHANNELS = 64
_CHECKING = 200_000  # the cost of looking at the weight's gradient in Python, which a margin calls for


class _PhasedAxis(NamedTuple):
    length: int  # of a phase of the target
    first: int  # where the source's tile starts,
    halo: int  # and by how much it is longer than the target's

    @classmethod
    def of(cls, axis: ConvAxis, forward: bool) -> "_PhasedAxis":
        low, high = ((tap * axis.dilation - axis.padding) // axis.stride for tap in (0, axis.kernel - 1))
        length = ceil_div(axis.result, axis.stride) if forward else axis.input
        return cls(length, first=-high if forward else low, halo=high - low)


class PlanesStrategy(Strategy):
    name = "planes"

    def __init__(self, problem: Problem) -> None:
        super().__init__(problem)
        self.arrays = problem.source_and_target(problem.input, problem.result)
        self.strides = problem.source_and_target([1, 1], [axis.stride for axis in problem.axes])
        self.axes = down, across = [_PhasedAxis.of(axis, problem.is_forward) for axis in problem.axes]
        self.sources, self.targets = (array.shape[1] // problem.groups for array in self.arrays)
        self.source_phases, self.target_phases = map(math.prod, self.strides)
        self.terms, area = self.sources * problem.weight.shape[2], down.length * across.length

        self.part_channels = min(ceil_div(even_size(self.targets, _PART_CHANNELS), 16) * 16, self.targets)
        planes = self.sources * self.source_phases + self.part_channels * self.target_phases  # of one group
        pixel_bytes = planes * problem.real.itemsize
        fewest = 1 if all(map(is_planar, self.arrays)) else ceil_div(32, min(self.sources, self.targets))
        most = max(_TILE_BYTES // 4 // (pixel_bytes * area), fewest)
        self.part_groups = 1 if self.part_channels < self.targets else min(most, problem.groups)
        if self.part_groups > max(problem.groups // 2, 1):  # leave no sliver
            self.part_groups = problem.groups if fewest > 1 else even_size(problem.groups, self.part_groups)
        self.group_parts = ceil_div(self.targets, self.part_channels)
        self.parts = ceil_div(problem.groups, self.part_groups) * self.group_parts

        pixels = min(max(_TILE_BYTES // (pixel_bytes * self.part_groups), _FEWEST_PIXELS), _MOST_PIXELS)
        if problem.workers > 1:
            each = len(problem.input) * self.parts * area // (4 * problem.workers)
            pixels = min(pixels, max(each, _FEWEST_PIXELS // 2))
        widest = max(pixels // min(down.length, 3), 96)
        self.columns = min(ceil_div(even_size(across.length, widest), 16) * 16, across.length)
        self.rows = even_size(down.length, ceil_div(pixels, self.columns))
        self.pitch = self.columns + across.halo
        self.tiles_down = ceil_div(down.length, self.rows)
        self.tiles_across = ceil_div(across.length, self.columns)
        self.tiles = len(problem.input) * self.tiles_down * self.tiles_across
        self.bytes = self.part_groups * pixel_bytes * ((self.rows + down.halo) * self.pitch + 48)
        # Whether some lanes hold no pixel of the target.
        self.has_margin = bool(self.columns % problem.lanes or across.length % self.columns)
        result, (_, columns) = problem.result, problem.axes
        self.zips = (
            problem.is_forward
            and (self.targets, columns.stride, self.tiles_across) == (1, 2, 1)
            and columns.result % 2 == 0
            and columns.result >= 2 * problem.lanes
            and (result.dtype, result.strides[2]) == (problem.real, problem.real.itemsize)
        )

    def declines(self) -> str | None:
        fits = 2 * self.bytes <= MOST_BYTES and self.terms <= MOST_BYTES // 16
        return None if fits else "a tile or its table of taps would take too much memory"

    def cost(self) -> float:
        problem, lanes, for_weight = self.problem, self.problem.lanes, self.problem.step is Pass.WEIGHT
        vectors = min(self.rows * ceil_div(self.columns, lanes), ceil_div(self.rows * self.pitch, lanes))
        moved = self.sources * self.source_phases * self.group_parts + self.targets * self.target_phases
        tile = self.targets * self.terms * (vectors + 2 * for_weight) + moved * (5 * vectors + 4 * self.rows)
        checking = _CHECKING * (for_weight and self.has_margin)
        return self.tiles * problem.groups * tile + 3 * problem.weight.size + checking

    def add_launches(self) -> None:
        problem, own, real = self.problem, work.Private(), self.problem.real
        source, target = self._phased(own, is_target=False), self._phased(own, is_target=True)
        strided = target if problem.is_forward else source
        chunk, starts, counts = strided.chunk * strided.stride_y * strided.stride_x * strided.plane, [0], [0]
        for row in range(self.rows):
            first = max(row * self.pitch, starts[-1] + problem.lanes)
            starts += range(first, row * self.pitch + self.columns, problem.lanes)
            counts.append(len(starts))
        planes = Planes(
            source=source, target=target, pitch=self.pitch, tiles_down=self.tiles_down,
            tiles_across=self.tiles_across, images=len(problem.input), vector_starts=problem.table(starts),
            vector_counts=problem.table(counts), interleaved=own.take(chunk * real.itemsize),
            reader=views.real_mover(real), writer=views.real_mover(real, True), zips=self.zips,
        )  # fmt: skip
        parts, order = self._parts(source)
        private = {"private": own.size, "zeroed": target.tile if problem.is_forward else own.size}
        if problem.step is Pass.WEIGHT:
            teams = problem.teams(self.tiles, self.parts)
            sums = Sums(start=problem.program.take(teams * problem.weight.size * real.itemsize), teams=teams)
            problem.launch("planes:correlate", teams * self.parts, planes, parts, sums, **private)
            problem.add_up(problem.weight, sums.start, teams)
        else:
            parts = self._add_packing(parts, order)
            problem.launch("planes:convolve", self.tiles * self.parts, planes, parts, **private)

    def _phased(self, own: work.Private, is_target: bool) -> Phased:
        problem, array, (stride_y, stride_x) = self.problem, self.arrays[is_target], self.strides[is_target]
        height, width = (axis.input if array is problem.input else axis.result for axis in problem.axes)
        down, across = [_PhasedAxis(0, first=0, halo=0)] * 2 if is_target else self.axes
        rows, phases = self.rows + down.halo, stride_y * stride_x
        plane = memory.unaliased(rows * self.pitch + 16)
        held = self.part_groups * (self.part_channels if is_target else self.sources)
        return Phased(
            array=problem.view(array), height=height, width=width, stride_y=stride_y, stride_x=stride_x,
            top=down.first, left=across.first, rows=rows, columns=self.columns + across.halo, plane=plane,
            channels=array.shape[1] // problem.groups,
            chunk=min(held, max(4096 // (plane * phases), 1) if is_planar(array) else 32),
            tile=own.take(held * phases * plane * problem.real.itemsize),
        )  # fmt: skip

    def _parts(self, source: Phased) -> tuple[Parts, np.ndarray]:
        """Return the record, and the order in which it lists the terms, numbered by (source channel, tap)."""
        problem, (down, across), sign = self.problem, self.axes, -1 if self.problem.is_forward else 1
        (dy, row), (dx, column) = (np.divmod(axis.starts, axis.stride) for axis in problem.axes)
        phase = np.add.outer(row * problem.axes[1].stride, column).ravel()
        offset = np.add.outer((sign * dy - down.first) * self.pitch, sign * dx - across.first).ravel()
        channel = np.arange(self.sources)[:, None]
        if problem.is_forward:
            offsets, phase = channel * source.plane + offset, np.tile(phase, self.sources)
            order = np.argsort(phase, kind="stable")
            first_terms = np.searchsorted(phase[order], np.arange(self.target_phases + 1))
        else:
            offsets = (channel * self.source_phases + phase) * source.plane + offset
            order, first_terms = np.arange(self.terms), np.array([0, self.terms])
        return Parts(
            groups=problem.groups, part_groups=self.part_groups, part_channels=self.part_channels,
            group_parts=self.group_parts, terms=self.terms, first_terms=problem.table(first_terms),
            offsets=problem.table(offsets.ravel()[order]), packed=0,
        ), order  # fmt: skip

    def _add_packing(self, parts: Parts, order: np.ndarray) -> Parts:
        """Add the launches that pack the weights, and return ``parts`` with their address."""
        problem, weight, size = self.problem, self.problem.weight, self.problem.real.itemsize
        start, steps = memory.address(weight), [stride // size for stride in weight.strides]
        workers = views.workers(problem.threads, 2 * weight.size)
        if weight.dtype != problem.real:
            start, steps = problem.program.take(weight.size * size), [weight[0].size, 1, weight.shape[1]]
            problem.program.add(views.copying(weight, start, problem.real, workers))
        source_step, target_step = problem.source_and_target(steps[0], steps[1])
        channel, tap = np.divmod(order, weight.shape[2])
        parts = parts._replace(packed=problem.program.take((weight.size + self.arrays[1].shape[1]) * size))
        packing = Packing(
            weight=start, group_step=len(weight) // problem.groups * steps[0], target_step=target_step,
            targets=self.targets, blocks=ceil_div(self.part_channels, isa.current().block_rows),
            offsets=problem.table(channel * source_step + tap * steps[2]),
            bias=views.for_every_pixel(problem.bias, problem.real),
        )  # fmt: skip
        problem.launch("planes:pack", self.parts * packing.blocks, parts, packing, workers=workers)
        return parts
