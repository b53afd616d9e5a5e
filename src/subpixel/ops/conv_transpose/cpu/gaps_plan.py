"""Plan a pass whose stride leaves most of the result untouched.

Another plan runs it on a *compact* result, in which the taps of successive pixels lie side by side.
"""

from subpixel.cpu import memory, views
from subpixel.ops.conv_transpose.cpu.problem import Pass, Problem, ceil, is_planar
from subpixel.ops.conv_transpose.cpu.records import Axis, Compact, Filling

_SPARSE = 8  # pixels of the result, for each that a tap reaches
_PERIOD, _REPEATS = 256, 256  # of a piece that is filled


def _has_gaps(axis: Axis) -> bool:
    return axis.stride > (axis.kernel - 1) * axis.dilation + 1


def closed(problem: Problem) -> Problem:
    """The same pass on a compact result in scratch memory, or else ``problem`` itself."""
    down, across = (
        Axis(axis.n, axis.n * axis.kernel, axis.kernel, axis.kernel, 1, 0) if _has_gaps(axis) else axis
        for axis in problem.axes
    )
    (images, outputs, whole), pixels, size = problem.result.shape, down.m * across.m, problem.real.itemsize
    if pixels * _SPARSE > whole:
        return problem
    steps = (pixels * size, size) if is_planar(problem.result) else (size, outputs * size)
    start = problem.program.take(images * outputs * pixels * size)
    compact = memory.borrowed(
        start, (images, outputs, pixels), problem.real, (outputs * pixels * size, *steps)
    )
    return problem._replace(axes=(down, across), result=compact)


def copy(problem: Problem, inner: Problem) -> None:
    """Add the launches that write the result from the compact one, or read its gradient into that."""
    forward, (images, outputs, _) = problem.step is Pass.FORWARD, problem.result.shape
    if forward:
        _fill(problem)
    down, across = (axis if _has_gaps(axis) else Axis(axis.m, axis.m, 1, 1, 1, 0) for axis in problem.axes)
    record = Compact(
        views.view(problem.result, problem.real, forward), not forward, outputs, memory.address(inner.result),
        *(stride // problem.real.itemsize for stride in inner.result.strides),
    )  # fmt: skip
    workers = views.workers(problem.threads, inner.result.size)
    problem.launch("gaps:copy", images * down.n * down.kernel, record, down, across, workers=workers)


def _fill(problem: Problem) -> None:
    result, real = problem.result, problem.real
    (images, outputs, pixels), size = result.shape, result.itemsize
    channels = 1 if is_planar(result) else outputs
    period, length, runs = ceil(_PERIOD, channels) * channels, pixels * channels, outputs // channels
    flat = views.view(result, real, True)._replace(image=length * size, channel=period * size, pixel=size)
    record = Filling(
        flat, views.for_every_pixel(problem.bias, real), runs, channels, length, period * _REPEATS, period, 0
    )
    tasks = images * runs * ceil(length, record.piece)
    problem.launch("gaps:fill", tasks, record, private=period * real.itemsize)
