"""Plan a pass that goes through the kernel row by row. It declines none."""

from subpixel.core.program import ceil_div
from subpixel.cpu import views, work
from subpixel.ops.conv_transpose.cpu.problem import Pass, Strategy, is_planar
from subpixel.ops.conv_transpose.cpu.records import KernelRows

_BLOCK, _SPAN = 48, 272  # whole vectors, and the first also whole blocks of registers


class RowsStrategy(Strategy):
    name = "rows"

    def cost(self) -> float:
        problem, (down, across), lanes = self.problem, self.problem.axes, self.problem.lanes
        channels, vectors = len(problem.weight) // problem.groups, ceil_div(across.kernel, lanes)
        product = channels * vectors
        if problem.step is Pass.INPUT:
            product = across.kernel * ceil_div(channels, lanes)
        adding = 60 + 4 * (vectors if across.dilation == 1 else across.kernel)
        row = (12 * ceil_div(across.input, 6) + 8) * product + across.input * (adding + channels) + 400
        writing = 200 + ceil_div(4 * across.result, lanes if is_planar(problem.result) else 1)
        planes = len(problem.input) * problem.result.shape[1]
        return planes * (down.input * down.kernel * row + problem.is_forward * down.result * writing)

    def add_launches(self) -> None:
        problem, (down, across), own = self.problem, self.problem.axes, work.Private()
        (images, outputs, _), channels = problem.result.shape, len(problem.weight) // problem.groups
        blocks, pixel_blocks = ceil_div(channels, _BLOCK), ceil_div(across.input, _BLOCK)
        name, tasks = {
            Pass.FORWARD: ("spread", images * down.result * outputs),
            Pass.INPUT: ("gather", images * down.input * pixel_blocks * problem.groups * blocks),
            Pass.WEIGHT: ("correlate", outputs * blocks * down.kernel * ceil_div(across.kernel, _SPAN)),
        }[problem.step]
        sizes = _BLOCK * _BLOCK, _BLOCK * _SPAN, _BLOCK * _SPAN, problem.is_forward * across.result
        inputs, weights, columns, line = (own.take(size * problem.real.itemsize) for size in sizes)
        record = KernelRows(
            input=problem.view(problem.input), weight=problem.view(problem.weight),
            result=problem.view(problem.result), bias=views.for_every_pixel(problem.bias, problem.real),
            images=images, groups=problem.groups, channels=channels, outputs=problem.weight.shape[1],
            block=_BLOCK, span=_SPAN, inputs=inputs, weights=weights, columns=columns, line=line,
        )  # fmt: skip
        problem.launch(f"rows:{name}", tasks, record, down, across, private=own.size, zeroed=line)
