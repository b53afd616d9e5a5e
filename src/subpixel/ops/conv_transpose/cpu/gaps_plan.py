"""Plan a pass whose stride leaves most of the result untouched.

A strategy runs it on a *compact* result, in which the taps of successive pixels lie side by side.
"""

from subpixel.core.program import ceil_div
from subpixel.cpu import memory, views
from subpixel.ops.conv_transpose.cpu.problem import Problem, is_planar
from subpixel.ops.conv_transpose.cpu.records import Compact, ConvAxis, Filling

_SPARSE = 8  # pixels of the result, for each that a tap reaches
_PERIOD, _REPEATS = 256, 256  # of a piece that is filled


def _has_gaps(axis: ConvAxis) -> bool:
    return axis.stride > (axis.kernel - 1) * axis.dilation + 1


def _side_by_side(pixels: int, taps: int) -> ConvAxis:
    return ConvAxis(input=pixels, result=pixels * taps, kernel=taps, stride=taps, dilation=1, padding=0)


def compacted(problem: Problem) -> Problem:
    """Return the same pass on a compact result in scratch memory, if that pays, and else ``problem``."""
    down, across = (_side_by_side(x.input, x.kernel) if _has_gaps(x) else x for x in problem.axes)
    (images, outputs, whole), pixels = problem.result.shape, down.result * across.result
    if pixels * _SPARSE > whole:
        return problem
    if is_planar(problem.result):
        compact = problem.program.scratch((images, outputs, pixels), problem.real)
    else:
        compact = problem.program.scratch((images, pixels, outputs), problem.real).transpose(0, 2, 1)
    return problem._replace(axes=(down, across), result=compact)


def add_copy(problem: Problem, compact: Problem) -> None:
    """Add the launches that write the result from the compact one, or read its gradient into that."""
    if problem.is_forward:
        _add_fill(problem)
    down, across = (axis if _has_gaps(axis) else _side_by_side(axis.result, 1) for axis in problem.axes)
    image, channel, pixel = (stride // problem.real.itemsize for stride in compact.result.strides)
    record = Compact(
        result=problem.view(problem.result), reads=not problem.is_forward, channels=problem.result.shape[1],
        compact=memory.address(compact.result), image_step=image, channel_step=channel, pixel_step=pixel,
    )  # fmt: skip
    tasks = len(problem.result) * down.input * down.kernel
    workers = views.workers(problem.threads, compact.result.size)
    problem.launch("gaps:copy", tasks, record, down, across, workers=workers)


def _add_fill(problem: Problem) -> None:
    (images, outputs, pixels), size = problem.result.shape, problem.result.itemsize
    channels = 1 if is_planar(problem.result) else outputs
    period, length = ceil_div(_PERIOD, channels) * channels, pixels * channels
    record = Filling(
        result=problem.view(problem.result)._replace(image=length * size, channel=period * size, pixel=size),
        bias=views.for_every_pixel(problem.bias, problem.real), segments=outputs // channels,
        channels=channels, length=length, piece=period * _REPEATS, period=period, pattern=0,
    )  # fmt: skip
    tasks = images * record.segments * ceil_div(length, record.piece)
    problem.launch("gaps:fill", tasks, record, private=period * problem.real.itemsize)
