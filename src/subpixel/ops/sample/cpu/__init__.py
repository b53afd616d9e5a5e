"""The sampler on the CPU. Splatting is sampling with the image and the samples in each other's place."""

import contextlib
import functools
import math
from collections.abc import Callable, Iterator, Sequence
from types import ModuleType

import numpy as np

from subpixel.core import first_use
from subpixel.core.program import assign, ceil_div
from subpixel.core.record import Array
from subpixel.core.taps import TAPS, Sampler
from subpixel.cpu import memory, views
from subpixel.cpu.program import OPTIONS, Program
from subpixel.ops.sample.cpu import prefilter, separable_plan
from subpixel.ops.sample.cpu.plan import Arrays, Problem, add_launches, task_length
from subpixel.ops.sample.cpu.squares import map_plan, picture_plan
from subpixel.ops.sample.cpu.squares.elastic import for_any_size

__all__ = ["backward", "for_any_size", "forward"]

_LOOKED_AT = 2**18  # samples, from which it pays to see how the positions lie,
_PAIRS = 13  # and how many to look at
_SPREAD = 128  # positions, which tell how many lie outside


def forward(
    program: Program, out: np.ndarray, input: np.ndarray, positions: Array, matrix: Array, options: Sampler
) -> None:
    where = _Positions(program, positions, matrix, options, len(out))

    def gather(branch: Program) -> None:
        where.plan(branch, "gather", _readable(branch, input, out, options), branch.flat(out))

    if positions is None:
        if not picture_plan.plan_pictures(program, out, input, matrix, options):
            separable_plan.plan(program, out, input, matrix, options, gather)
        return None
    if map_plan.serves(input, positions, len(out), options):
        return map_plan.add_launch(program, "gather", options, input, where.positions, program.flat(out))
    if options.verb != "splat":
        return gather(program)
    values = program.flat(input)

    def splat(branch: Program, is_finite: bool) -> None:
        if is_finite:
            return where.plan(branch, "scatter", out, values)
        parts = [branch.scratch(values.shape, values.dtype) for _ in range(2)]
        branch.call(_split_by_finiteness, *parts, values)
        branch.call(_write_splatted, out, *[where.unfiltered_sums(branch, out, x) for x in parts], OPTIONS)

    program.branch(views.is_finite, values, splat) if options.is_filtered else splat(program, True)


def backward(
    program: Program,
    grads: Sequence[Array],
    grad: Array,
    input: Array,
    positions: Array,
    matrix: Array,
    options: Sampler,
) -> None:
    d_input, d_positions, d_matrix = grads
    where = _Positions(program, positions, matrix, options, len(grad))
    image, samples = (grad, program.flat(input)) if options.verb == "splat" else (input, program.flat(grad))
    used = [x for x in (d_input, None if d_positions is None else input) if x is not None]
    if all(map_plan.serves(x, positions, len(grad), options, x is d_input) for x in used) and used:
        slopes = None if d_positions is None else _components(program, d_positions, options)
        return map_plan.add_launch(
            program, "backward", options, used[-1], where.positions, samples, d_input, slopes
        )
    real = views.real_type((image, samples))
    if options.verb == "splat" or d_positions is not None or d_matrix is not None:
        image = _readable(program, image, samples, options)

    def scatter(branch: Program, is_finite: bool) -> None:
        """The kernel of the transposed prefilter cannot step over pixels that are not finite."""
        if is_finite and (all(map(math.isfinite, options.fills)) or not options.margin):
            return where.plan(branch, "scatter", d_input, samples)
        sums = where.unfiltered_sums(branch, d_input, samples)
        branch.call(_write_transposed, d_input, sums, input, OPTIONS)

    if d_input is not None and options.verb == "splat":
        with _for_each_item(program, program.flat(d_input), len(grad), real) as values:
            where.plan(program, "gather", image, values)
    elif d_input is not None and options.is_filtered:
        program.branch(views.is_finite, input, scatter)
    elif d_input is not None:
        where.plan(program, "scatter", d_input, samples)
    sums = None
    if d_matrix is not None:
        count, (matrices, height, width) = samples.shape[2], d_matrix.shape
        tasks = ceil_div(count, task_length(len(grad), count))
        sums = program.scratch((len(grad), tasks, width * width), views.FLOAT64)
    if d_positions is not None:
        with _for_each_item(program, _components(program, d_positions, options), len(grad), real) as slopes:
            where.plan(program, "dot", image, samples, slopes, sums)
    elif sums is not None:
        where.plan(program, "dot", image, samples, sums=sums)
    if sums is not None:
        parts = sums.reshape(matrices, -1, width, width)[:, :, :height].swapaxes(0, 1)
        program.call(views.sum_into, d_matrix, parts)


def _split_by_finiteness(finite: np.ndarray, others: np.ndarray, values: np.ndarray) -> None:
    is_finite, zero = views.finite(values), np.zeros((), values.dtype)
    finite[...], others[...] = np.where(is_finite, values, zero), np.where(is_finite, zero, values)


def _write_splatted(out: np.ndarray, finite: np.ndarray, others: np.ndarray, options: Sampler) -> None:
    _write(out, lambda splines: splines.splatted(finite, others, options))


def _write_transposed(out: np.ndarray, total: np.ndarray, image: np.ndarray, options: Sampler) -> None:
    _write(out, lambda splines: splines.transposed(total, options, views.finite(image)))


def _write(out: np.ndarray, compute: Callable[[ModuleType], np.ndarray]) -> None:
    """Fill ``out`` by the reference's prefilter, which is imported only now."""
    splines, shape = first_use.module("subpixel.reference.splines"), (*out.shape[:2], -1)
    with np.errstate(all="ignore"):
        views.sum_into(out.reshape(shape), compute(splines).reshape(1, *shape))


class _Positions:
    """Holds the positions of a call, its matrix or both, and plans kernels that use them."""

    def __init__(
        self, program: Program, positions: Array, matrix: Array, options: Sampler, items: int
    ) -> None:
        given = None if positions is None else _components(program, positions, options)
        self.options, self.is_matrix, self.items = options, matrix is not None or bool(options.numbers), items
        self.positions: Array = matrix if self.is_matrix else given
        self.flow = given if self.is_matrix else None

    def unfiltered_sums(self, program: Program, like: np.ndarray, samples: np.ndarray) -> np.ndarray:
        """Plan what ``samples`` add to the coefficients of an image, margins included."""
        shape = (*like.shape[:2], *[n + 2 * self.options.margin for n in like.shape[2:]])
        sums = program.scratch(shape, views.real_type((like, samples)))
        self.plan(program, "scatter", sums, samples, unfiltered=True)
        return sums

    def plan(
        self,
        program: Program,
        kernel: str,
        image: np.ndarray,
        samples: np.ndarray,
        slopes: np.ndarray | None = None,
        sums: np.ndarray | None = None,
        unfiltered: bool = False,
    ) -> None:
        def plan_for(branch: Program, neighbours: bool | None) -> None:
            problem = Problem(kernel, self.options, self.is_matrix, self.items, neighbours, unfiltered)
            with branch.section():
                add_launches(branch, problem, Arrays(image, samples, self.positions, self.flow, slopes, sums))

        def plan_scattered(branch: Program, are_outside: bool) -> None:
            if not are_outside:
                return plan_for(branch, False)
            map_plan.add_launch(branch, kernel, self.options, image, self.positions, samples)

        def plan_by_neighbours(branch: Program, neighbours: bool) -> None:
            """The other kernels slow down for each vector of samples in which one is near the border."""
            if neighbours or kernel != "gather":
                return plan_for(branch, neighbours)
            if not map_plan.serves(image, self.positions, self.items, self.options, most=math.inf):
                return plan_for(branch, False)
            often_outside = functools.partial(map_plan.often_outside, image.shape[2:], self.options)
            branch.branch(often_outside, self.positions[0, :, :: ceil_div(count, _SPREAD)], plan_scattered)

        if self.is_matrix:
            return plan_for(program, True)
        if samples.size < _LOOKED_AT or samples.shape[2] < 64 or self.positions.dtype.kind != "f":
            return plan_for(program, None)
        (_, rank, count), (_, component, step) = self.positions.shape, self.positions.strides
        apart = (count - 2) // (_PAIRS + 1) * step
        start, dtype = memory.address(self.positions) + apart, self.positions.dtype
        pairs = memory.borrowed(start, (_PAIRS, rank, 2), dtype, (apart, component, step))
        near = 8 / image.shape[-1] if self.options.is_grid else 4
        program.branch(functools.partial(_are_neighbours, near), pairs, plan_by_neighbours)


def _are_neighbours(near: float, pairs: np.ndarray) -> bool:
    """Say whether most of these (pair, axis, 2) positions lie close to their successors."""
    far = 0
    for pair in pairs.tolist():
        for first, second in pair:
            if not -near < second - first < near:
                far += 1
                break
    return 3 * far < _PAIRS


def _components(program: Program, positions: np.ndarray, options: Sampler) -> np.ndarray:
    is_flow = options.verb == "warp"
    return program.flat(positions) if is_flow else program.flat(positions, 1, -2).swapaxes(1, 2)


def _readable(program: Program, image: np.ndarray, samples: np.ndarray, options: Sampler) -> np.ndarray:
    """Plan a dense copy if it pays: the kernels are quick only along channels or lines without gaps."""
    if options.is_filtered or image.flags.c_contiguous or np.moveaxis(image, 1, -1).flags.c_contiguous:
        return image
    taps = math.prod(samples.shape) * TAPS[options.mode] ** (image.ndim - 2)
    is_quick = image.itemsize in (image.strides[-1], image.strides[1] * (image.shape[1] > 1))
    if is_quick or taps < image.size:
        return image
    channels_last = image.shape[1] > 1 and abs(image.strides[1]) < abs(image.strides[-1])
    by_planes = image.ndim == 5 and image.flags.f_contiguous and image[..., 0, :].size > 4096
    dense = prefilter.taken(program, image.shape, image.dtype, channels_last)
    program.call(_transpose_by_planes if by_planes and not channels_last else assign, dense, image)
    return dense


def _transpose_by_planes(dense: np.ndarray, volume: np.ndarray) -> None:
    for row in range(volume.shape[3]):  # packed first, a plane is transposed within the cache
        dense[..., row, :] = volume[..., row, :].copy("K")


@contextlib.contextmanager
def _for_each_item(program: Program, target: np.ndarray, items: int, real: np.dtype) -> Iterator[np.ndarray]:
    """Return the target; or if several items share it, scratch memory with a part for each."""
    if len(target) == items:
        yield target
    else:
        yield (each := program.scratch((items, *target.shape[1:]), real))
        program.call(views.sum_into, target, each.reshape(len(target), -1, *target.shape[1:]).swapaxes(0, 1))
