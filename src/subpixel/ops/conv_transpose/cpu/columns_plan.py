"""Plan a pass that leaves the weights where they lie."""

import math
from typing import Any

import numpy as np

from subpixel.cpu import isa, views, work
from subpixel.cpu.deformable import unpacked_plan
from subpixel.cpu.memory import unaliased
from subpixel.ops.conv_transpose.cpu.problem import MOST_BYTES, Pass, Problem, ceil, even
from subpixel.ops.conv_transpose.cpu.records import Columns, Gathering, Outer

_PIXELS = 256  # of a task, if it has several images
_FEW = 24  # pixels, which do not repay a copy of the weights
_DEPTH = 128
_STREAMS = 32  # rows of weights that the processor can follow through memory at once
_SHARE, _CHUNK = 48, 512  # of the weight's gradient


class Forward:
    def __init__(self, problem: Problem) -> None:
        self.problem, weight, lanes = problem, problem.weight, problem.lanes
        (images, _, pixels), (_, outputs, self.taps) = problem.input.shape, weight.shape
        self.wide, size = isa.current().block_vectors * lanes, weight.itemsize
        self.taps_inner = self.taps > 1 and weight.strides[1:] == (self.taps * size, size)
        self.is_dense = self.taps_inner or weight.strides[1] == size
        block = (
            max(self.wide // math.gcd(self.wide, self.taps), min(lanes, 16)) if self.taps_inner else self.wide
        )
        self.block = min(block, ceil(outputs, lanes) * lanes)
        while (
            self.block >= 2 * lanes and images * problem.groups * ceil(outputs, self.block) < problem.workers
        ):
            self.block = ceil(self.block, 2 * lanes) * lanes
        if (
            weight.strides[2] == outputs * size
            and outputs % lanes
            and outputs <= 4 * self.wide
            and images >= problem.workers
        ):
            self.block = outputs  # then a channel's weights are one run, and no lanes are idle
        self.is_run = self.taps_inner or (self.block == outputs and weight.strides[2] == outputs * size)
        self.blocks = problem.groups * ceil(outputs, self.block)
        self.bundle = even(images, min(_PIXELS // pixels, images * self.blocks // (2 * problem.workers)))
        self.step = unaliased(self.block * self.taps + lanes)
        held = (
            _DEPTH * self.wide,
            self.bundle * pixels * self.step,
            self.step,
            problem.result.shape[2] * self.block,
        )
        self.sizes = [count * problem.real.itemsize for count in held]

    @property
    def cost(self) -> float:
        """Roughly, in multiplications of vectors."""
        problem, lanes = self.problem, self.problem.lanes
        if problem.step is not Pass.FORWARD or not self.is_dense or sum(self.sizes) > MOST_BYTES:
            return np.inf
        (images, channels, pixels), outputs = problem.input.shape, problem.weight.shape[1]
        vectors = ceil(outputs * self.taps, lanes) if self.is_run else ceil(outputs, lanes) * self.taps
        each = vectors * (channels + 12 * problem.groups) + self.blocks * (60 + 20 * problem.axes[0].kernel)
        moved = 3 * problem.weight.size * ceil(images, self.bundle) + 6 * problem.result.size
        tasks, workers = ceil(images, self.bundle) * self.blocks, problem.workers
        idling = ceil(tasks, workers) * workers / tasks
        return (images * pixels * each + (moved + 4 * problem.input.size) / lanes) * idling

    def write(self) -> None:
        """Add the launches to the program."""
        problem, real, own = self.problem, self.problem.real, work.Private()
        (images, channels, pixels), weight = problem.input.shape, problem.weight
        step, channels = unaliased(channels), channels // problem.groups
        input = problem.program.take(images * pixels * step * real.itemsize)
        problem.program.add(views.copying(problem.input, input, real, problem.threads, step=step))
        panel, products, turned, sums = map(own.take, self.sizes)
        in_place = weight.dtype == real and self.bundle * pixels <= _FEW
        depth = even(channels, _STREAMS if in_place else _DEPTH)
        record = Columns(
            input, step, views.view(weight, real), weight.itemsize, in_place, self.taps_inner, self.is_run,
            views.for_every_pixel(problem.bias, real), views.view(problem.result, real, True),
            images, self.bundle, problem.groups, channels, weight.shape[1], self.block,
            depth, views.real_mover(real), panel, products, self.step, turned, sums,
        )  # fmt: skip
        tasks = ceil(images, self.bundle) * self.blocks
        problem.launch("columns:spread", tasks, record, *problem.axes, private=own.size, zeroed=self.sizes[0])


class Backward:
    def __init__(self, problem: Problem) -> None:
        self.problem, self.matrix = problem, unpacked_plan.as_matrix(problem.weight)
        self.total = len(problem.input) * problem.input.shape[2]

    @property
    def cost(self) -> float:
        """Roughly, in multiplications of vectors."""
        problem, depth = self.problem, self.problem.weight[0].size
        if problem.step is Pass.FORWARD or self.matrix is None or problem.groups > 1:
            return np.inf
        columns = self.total * (depth + 48) * problem.real.itemsize
        if (
            columns > max(MOST_BYTES // 2, problem.weight.nbytes)
            or max(depth, _SHARE * self.total) > MOST_BYTES // 16
        ):
            return np.inf
        each = (problem.input.shape[1] + 10) * (ceil(depth, problem.lanes) + 3 * (problem.step is Pass.INPUT))
        moved = 4 * problem.weight.size + 5 * (problem.input.size + problem.result.size)
        return self.total * (1.05 * each + 25 * problem.weight.shape[2] + 60) + moved / problem.lanes

    def write(self) -> None:
        """Add the launches to the program."""
        problem, real, program, size = (
            self.problem,
            self.problem.real,
            self.problem.program,
            self.problem.real.itemsize,
        )
        (images, channels, pixels), depth = problem.input.shape, problem.weight[0].size
        grad, columns = (
            program.take(problem.result.size * size),
            unpacked_plan.columns(program, problem.weight, self.total, real),
        )
        program.add(views.copying(problem.result, grad, real, problem.threads))
        record: Any = Gathering(grad, problem.weight.shape[1], columns, 0)
        workers = views.workers(problem.threads, self.total * depth)
        tasks = images * problem.axes[0].n
        problem.launch("columns:gather", tasks, record, *problem.axes, private=depth * size, workers=workers)
        assert self.matrix is not None
        if problem.step is Pass.INPUT:
            return unpacked_plan.multiply(program, problem.input, self.matrix, columns, views.ABSENT, real)
        own = work.Private()
        record = Outer(
            views.view(problem.input, real), images, pixels, columns.address, columns.image // size,
            views.view(self.matrix, real, True), channels, depth, _SHARE, _CHUNK,
            own.take(_SHARE * self.total * size), own.take(_SHARE * (_CHUNK + 16) * size),
        )  # fmt: skip
        tasks = ceil(channels, _SHARE) * ceil(depth, _CHUNK)
        problem.launch("columns:correlate", tasks, record, private=own.size, zeroed=record.sums)
