"""Plan a pass that goes through the kernel row by row."""

from subpixel.cpu import views, work
from subpixel.ops.conv_transpose.cpu.problem import Pass, Problem, ceil, is_planar
from subpixel.ops.conv_transpose.cpu.records import Rows

_BLOCK, _SPAN = 48, 272  # whole vectors, and the first also whole blocks of registers


class Plan:
    def __init__(self, problem: Problem) -> None:
        self.problem, self.channels = problem, problem.input.shape[1] // problem.groups

    @property
    def cost(self) -> float:
        """Roughly, in multiplications of vectors."""
        problem, (down, across), channels = self.problem, self.problem.axes, self.channels
        vectors, pixels = ceil(across.kernel, problem.lanes), ceil(across.n, 6) * 6
        product = channels * vectors
        if problem.step is Pass.INPUT:
            product = across.kernel * ceil(channels, problem.lanes)
        landing = 60 + 4 * (vectors if across.dilation == 1 else across.kernel)
        row = (2 * pixels + 8) * product + across.n * (landing + channels) + 400
        lines = len(problem.input) * problem.result.shape[1]
        written = 200 + (ceil(4 * across.m, problem.lanes) if is_planar(problem.result) else 4 * across.m)
        return lines * (down.n * down.kernel * row + (problem.step is Pass.FORWARD) * down.m * written)

    def write(self) -> None:
        """Add the launch to the program."""
        problem, (down, across), real, own = (
            self.problem,
            self.problem.axes,
            self.problem.real,
            work.Private(),
        )
        images, outputs, blocks = len(problem.input), problem.result.shape[1], ceil(self.channels, _BLOCK)
        name, tasks = {
            Pass.FORWARD: ("spread", images * down.m * outputs),
            Pass.INPUT: ("gather", images * down.n * ceil(across.n, _BLOCK) * problem.groups * blocks),
            Pass.WEIGHT: ("correlate", outputs * blocks * down.kernel * ceil(across.kernel, _SPAN)),
        }[problem.step]
        forward = problem.step is Pass.FORWARD
        sizes = _BLOCK * _BLOCK, _BLOCK * _SPAN, _BLOCK * _SPAN, forward * across.m
        inputs, weights, terms, line = (own.take(size * real.itemsize) for size in sizes)
        record = Rows(
            views.view(problem.input, real, problem.step is Pass.INPUT),
            views.view(problem.weight, real, problem.step is Pass.WEIGHT),
            views.view(problem.result, real, forward), views.for_every_pixel(problem.bias, real),
            images, problem.groups, self.channels, problem.weight.shape[1], _BLOCK, _SPAN,
            inputs, weights, terms, line,
        )  # fmt: skip
        problem.launch(f"rows:{name}", tasks, record, down, across, private=own.size, zeroed=line)
