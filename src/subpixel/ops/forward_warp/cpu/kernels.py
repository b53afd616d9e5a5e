"""The steps before and after the sampler's kernels. Each task takes a tile of channels-last pixels."""

from subpixel.cpu.kernels.bridge import inlined, inlined_kernel, kernel
from subpixel.cpu.kernels.move import move
from subpixel.cpu.kernels.vector import Cell, Pointer, Value, build, constant, fma, folded, select, spans
from subpixel.cpu.records import Reals
from subpixel.ops.forward_warp.cpu.records import Weighting


@inlined
def _scale(row: Pointer, count: Value, factor: Value) -> None:
    for ((at, lanes),) in spans(count):
        (row + at).store((row + at).load(lanes) * factor)


@inlined
def _divide(target: Pointer, source: Pointer, count: Value, divisor: Value) -> None:
    for ((at, lanes),) in spans(count):
        (target + at).store(select(divisor.equals(0), 0, (source + at).load(lanes) / divisor))


@inlined
def _dot(a: Pointer, b: Pointer, count: Value) -> Value:
    total = Cell(constant(0, build.real, build.lanes))
    for ((at, lanes),) in spans(count):
        left, right = ((row + at).load(lanes).widened(build.lanes) for row in (a, b))
        total.value = fma(left, right, total.value)
    return folded(total.value, 1, Value.__add__)


@inlined_kernel
def _tile(job: Weighting, task: int) -> tuple[int, int, int, Reals]:
    """Return a task's image, its first pixel, their number and their values."""
    tiles = (job.pixels + job.tile - 1) // job.tile
    image, pixel = task // tiles, task % tiles * job.tile
    count = min(job.tile, job.pixels - pixel)
    return image, pixel, count, job.values + (image * job.pixels + pixel) * job.step


@inlined_kernel
def _apply_weight(job: Weighting, image: int, pixel: int, count: int, values: Reals) -> None:
    if job.weight.address:
        move(job.weight, image, 0, 1, pixel, count, job.by_pixel, job.tile, 1)
        for p in range(count):
            _scale(values + p * job.step, job.channels, job.by_pixel[p])


@kernel
def weigh(job: Weighting, task: int) -> None:
    """Compute ``values[p] = input[p] * weight[p]``, followed for a mean by the weight itself."""
    image, pixel, count, values = _tile(job, task)
    move(job.array, image, 0, job.channels, pixel, count, values, 1, job.step)
    _apply_weight(job, image, pixel, count, values)
    for p in range(count if job.step > job.channels else 0):
        values[p * job.step + job.channels] = job.by_pixel[p] if job.weight.address else 1


@kernel
def split(job: Weighting, task: int) -> None:
    """Turn the gradient of those values into the gradients of the input and the weight."""
    image, pixel, count, values = _tile(job, task)
    if job.d_weight.address:
        move(job.array, image, 0, job.channels, pixel, count, job.by_channel, 1, job.channels)
        for p in range(count):
            job.by_pixel[p] = _dot(values + p * job.step, job.by_channel + p * job.channels, job.channels)
            if job.step > job.channels:
                job.by_pixel[p] += values[p * job.step + job.channels]
        move(job.d_weight, image, 0, 1, pixel, count, job.by_pixel, job.tile, 1)
    if job.d_input.address:
        _apply_weight(job, image, pixel, count, values)
        move(job.d_input, image, 0, job.channels, pixel, count, values, 1, job.step)


@kernel
def divide(job: Weighting, task: int) -> None:
    """Write the mean: each pixel's sums over its sum of weights, or 0 where that is 0."""
    image, pixel, count, values = _tile(job, task)
    for p in range(count):
        sums = values + p * job.step
        _divide(sums, sums, job.channels, sums[job.channels])
    move(job.array, image, 0, job.channels, pixel, count, values, 1, job.step)


@kernel
def turn_into_gradient(job: Weighting, task: int) -> None:
    """Replace each pixel's sums by their gradient, given that of the mean in ``job.array``."""
    image, pixel, count, values = _tile(job, task)
    move(job.array, image, 0, job.channels, pixel, count, job.by_channel, 1, job.channels)
    for p in range(count):
        sums, grad = values + p * job.step, job.by_channel + p * job.channels
        divisor = sums[job.channels]
        _divide(sums, sums, job.channels, divisor)
        sums[job.channels] = 0 if divisor == 0 else -_dot(sums, grad, job.channels) / divisor
        _divide(sums, grad, job.channels, divisor)
