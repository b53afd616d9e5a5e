"""Plan a pass that leaves the weights where they lie."""

import math

from subpixel.core.program import ceil_div
from subpixel.cpu import isa, views, work
from subpixel.cpu.deformable import unpacked_plan
from subpixel.cpu.memory import unaliased
from subpixel.ops.conv_transpose.cpu.problem import MOST_BYTES, Pass, Problem, Strategy, even_size
from subpixel.ops.conv_transpose.cpu.records import Columns, Gathering, WeightProduct

_PIXELS = 256  # of a task, if it has several images
_FEW = 24  # pixels, which do not repay a copy of the weights
_CHUNK = 128
_STREAMS = 32  # rows of weights that the processor can follow through memory at once
_TASK_CHANNELS, _TASK_TERMS = 48, 512  # of the weight's gradient


class ForwardColumnsStrategy(Strategy):
    name = "forward columns"

    def __init__(self, problem: Problem) -> None:
        super().__init__(problem)
        weight, lanes, workers = problem.weight, problem.lanes, problem.workers
        (images, _, pixels), (_, outputs, taps), size = problem.input.shape, weight.shape, weight.itemsize
        panel, taps_adjoin = isa.current().block_vectors * lanes, weight.strides[2] == outputs * size
        self.taps_inner = taps > 1 and weight.strides[1:] == (taps * size, size)
        block = max(panel // math.gcd(panel, taps), min(lanes, 16)) if self.taps_inner else panel
        block = min(block, ceil_div(outputs, lanes) * lanes)
        while block >= 2 * lanes and images * problem.groups * ceil_div(outputs, block) < workers:
            block = ceil_div(block, 2 * lanes) * lanes
        if taps_adjoin and outputs % lanes and outputs <= 4 * panel and images >= workers:
            block = outputs  # then a channel's weights have no gaps, and no lanes are idle
        self.is_contiguous = self.taps_inner or (block == outputs and taps_adjoin)
        self.task_outputs, self.blocks = block, problem.groups * ceil_div(outputs, block)
        self.task_images = even_size(images, min(_PIXELS // pixels, images * self.blocks // (2 * workers)))
        self.batches, self.step = ceil_div(images, self.task_images), unaliased(block * taps + lanes)
        products, sums = self.task_images * pixels * self.step, problem.result.shape[2] * block
        self.sizes = [count * problem.real.itemsize for count in (_CHUNK * panel, products, self.step, sums)]

    def declines(self) -> str | None:
        if not self.problem.is_forward:
            return "this is a backward pass"
        if not self.taps_inner and self.problem.weight.strides[1] != self.problem.weight.itemsize:
            return "the weights are not contiguous"
        return "the columns would take too much memory" if sum(self.sizes) > MOST_BYTES else None

    def cost(self) -> float:
        problem, lanes, tasks = self.problem, self.problem.lanes, self.batches * self.blocks
        (images, channels, pixels), (_, outputs, taps) = problem.input.shape, problem.weight.shape
        vectors = ceil_div(outputs * taps, lanes) if self.is_contiguous else ceil_div(outputs, lanes) * taps
        each = vectors * (channels + 12 * problem.groups) + self.blocks * (60 + 20 * problem.axes[0].kernel)
        moved = 3 * problem.weight.size * self.batches + 6 * problem.result.size + 4 * problem.input.size
        idling = ceil_div(tasks, problem.workers) * problem.workers / tasks
        return (images * pixels * each + moved / lanes) * idling

    def add_launches(self) -> None:
        problem, real, own = self.problem, self.problem.real, work.Private()
        (images, channels, pixels), weight = problem.input.shape, problem.weight
        step, channels = unaliased(channels), channels // problem.groups
        input = problem.program.take(images * pixels * step * real.itemsize)
        problem.program.add(views.copying(problem.input, input, real, problem.threads, step=step))
        panel, products, transposed, sums = map(own.take, self.sizes)
        in_place = weight.dtype == real and self.task_images * pixels <= _FEW
        record = Columns(
            input=input, input_step=step, weight=problem.view(weight), itemsize=weight.itemsize,
            in_place=in_place, taps_inner=self.taps_inner, is_contiguous=self.is_contiguous,
            bias=views.for_every_pixel(problem.bias, real), result=problem.view(problem.result),
            images=images, task_images=self.task_images, groups=problem.groups, channels=channels,
            outputs=weight.shape[1], task_outputs=self.task_outputs,
            chunk=even_size(channels, _STREAMS if in_place else _CHUNK), reader=views.real_mover(real),
            panel=panel, products=products, product_step=self.step, transposed=transposed, sums=sums,
        )  # fmt: skip
        tasks = self.batches * self.blocks
        problem.launch("columns:spread", tasks, record, *problem.axes, private=own.size, zeroed=self.sizes[0])


class BackwardColumnsStrategy(Strategy):
    name = "backward columns"

    def __init__(self, problem: Problem) -> None:
        super().__init__(problem)
        self.matrix, self.terms = unpacked_plan.as_matrix(problem.weight), problem.weight[0].size
        self.pixels = len(problem.input) * problem.input.shape[2]  # of all images

    def declines(self) -> str | None:
        problem, longest = self.problem, max(self.terms, _TASK_CHANNELS * self.pixels)
        if problem.is_forward or problem.groups > 1:
            return "this is the forward pass" if problem.is_forward else "there are several groups"
        columns = self.pixels * (self.terms + 48) * problem.real.itemsize
        if columns > max(MOST_BYTES // 2, problem.weight.nbytes) or longest > MOST_BYTES // 16:
            return "the columns would take too much memory"
        return "the weights are not contiguous" if self.matrix is None else None

    def cost(self) -> float:
        problem, vectors = self.problem, ceil_div(self.terms, self.problem.lanes)
        each = (problem.input.shape[1] + 10) * (vectors + 3 * (problem.step is Pass.INPUT))
        moved = 4 * problem.weight.size + 5 * (problem.input.size + problem.result.size)
        return self.pixels * (1.05 * each + 25 * problem.weight.shape[2] + 60) + moved / problem.lanes

    def add_launches(self) -> None:
        assert self.matrix is not None
        problem, real, program, own = self.problem, self.problem.real, self.problem.program, work.Private()
        (images, channels, pixels), terms, size = problem.input.shape, self.terms, real.itemsize
        grad = program.take(problem.result.size * size)
        panels, columns = (
            unpacked_plan.NO_PANELS,
            unpacked_plan.rows_for(program, problem.weight, self.pixels, real),
        )
        program.add(views.copying(problem.result, grad, real, problem.threads))
        gather = Gathering(grad=grad, outputs=problem.weight.shape[1], columns=columns, window=0)
        tasks, workers = images * problem.axes[0].input, views.workers(problem.threads, self.pixels * terms)
        problem.launch("columns:gather", tasks, gather, *problem.axes, private=terms * size, workers=workers)
        if problem.step is Pass.INPUT:
            unpacked_plan.multiply(program, problem.input, self.matrix, panels, columns, views.ABSENT, real)
            return
        record = WeightProduct(
            input=problem.view(problem.input), images=images, pixels=pixels, columns=columns.address,
            column_step=columns.image // size, d_weight=views.view(self.matrix, real, True),
            channels=channels, terms=terms, task_channels=_TASK_CHANNELS, task_terms=_TASK_TERMS,
            inputs=own.take(_TASK_CHANNELS * self.pixels * size),
            sums=own.take(_TASK_CHANNELS * (_TASK_TERMS + 16) * size),
        )  # fmt: skip
        tasks = ceil_div(channels, _TASK_CHANNELS) * ceil_div(terms, _TASK_TERMS)
        problem.launch("columns:correlate", tasks, record, private=own.size, zeroed=record.sums)
