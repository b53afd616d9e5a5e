"""The sampler on the CPU. Splatting is sampling with the image and the samples in each other's place."""

import contextlib
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from subpixel.core import first_use
from subpixel.core.cache import cached
from subpixel.core.taps import TAPS, Sampler
from subpixel.cpu import memory, threads, views, work
from subpixel.ops.sample.cpu.plan import Arrays, Problem, program, task_length

_LOOKED_AT = 2**18  # samples, from which it pays to see how the positions lie,
_PAIRS = 13  # and how many to look at


def forward(
    out: np.ndarray, input: np.ndarray, positions: Any, matrix: Any, options: Sampler
) -> work.Done | None:
    where = _Where(positions, matrix, options, len(out))
    if options.verb != "splat":
        return where.run("gather", _readable(input, out, options), _flat(out))
    if not options.is_filtered:
        return where.run("scatter", out, _flat(input))
    finite = views.finite(_flat(input))
    if finite.all():
        where.run("scatter", out, _flat(input))
    else:
        parts = [np.where(kept, _flat(input), np.zeros((), input.dtype)) for kept in (finite, ~finite)]
        sums = [where.unfiltered_sums(out, part) for part in parts]
        _write(out, lambda splines: splines.splatted(*sums, options))
    return None  # the values decide, so the next call must come here again


def backward(
    grads: Sequence[Any], grad: np.ndarray, input: np.ndarray, positions: Any, matrix: Any, options: Sampler
) -> list[work.Done] | None:
    where, (d_input, d_positions, d_matrix) = _Where(positions, matrix, options, len(grad)), grads
    done = []
    image, rows = (grad, _flat(input)) if options.verb == "splat" else (input, _flat(grad))
    real = views.real_type((image, rows))
    if options.verb == "splat" or d_positions is not None or d_matrix is not None:
        image = _readable(image, rows, options)
    if d_input is not None and options.verb == "splat":
        with _for_each_item(_flat(d_input), len(grad), real) as values:
            done.append(where.run("gather", image, values))
    elif d_input is not None and options.is_filtered and _has_gaps(input, options):
        total = where.unfiltered_sums(d_input, rows)
        _write(d_input, lambda splines: splines.transposed(total, options, views.finite(input)))
    elif d_input is not None:
        done.append(where.run("scatter", d_input, rows))
    if d_positions is not None:
        with _for_each_item(_components(d_positions, options), len(grad), real) as slopes:
            done.append(where.run("dot", image, rows, slopes))
    if d_matrix is not None:
        count, (matrices, height, width) = rows.shape[2], d_matrix.shape
        tasks = -(-count // task_length(len(grad), count, threads.count()))
        sums = memory.empty((len(grad), tasks, width * width), np.float64)
        where.run("dot", image, rows, sums)
        views.sum_into(d_matrix, sums.reshape(matrices, -1, width, width)[:, :, :height].swapaxes(0, 1))
    return None if d_matrix is not None or (d_input is not None and options.is_filtered) else done


def _has_gaps(image: np.ndarray, options: Sampler) -> bool:
    """Whether the prefilter has had pixels to step over, which its transposed kernel cannot."""
    return not views.is_finite(image) or bool(options.margin and not math.isfinite(options.fill))


def _write(out: np.ndarray, compute: Callable[[Any], np.ndarray]) -> None:
    """Fill ``out`` by the reference's prefilter, which is imported only now."""
    splines = first_use.module("subpixel.reference.splines")
    with np.errstate(all="ignore"):
        views.sum_into(_flat(out), _flat(compute(splines))[None])


class _Where:
    def __init__(self, positions: Any, matrix: Any, options: Sampler, items: int) -> None:
        self.positions = matrix if positions is None else _components(positions, options)
        self.options, self.is_matrix, self.items = options, positions is None, items

    def unfiltered_sums(self, like: np.ndarray, rows: np.ndarray) -> np.ndarray:
        """What ``rows`` add to the coefficients of an image, margins included."""
        shape = (*like.shape[:2], *[n + 2 * self.options.margin for n in like.shape[2:]])
        sums = memory.empty(shape, views.real_type((like, rows)))
        self.run("scatter", sums, rows, unfiltered=True)
        return sums

    def run(
        self, verb: str, image: np.ndarray, rows: np.ndarray, slopes: Any = None, unfiltered: bool = False
    ) -> work.Done:
        arrays = Arrays(image, rows, self.positions, slopes)
        layouts = tuple(
            [None if array is None else (array.shape, array.strides, array.dtype) for array in arrays]
        )
        ordered = (rows, image, self.positions) if verb == "gather" else arrays
        problem = Problem(verb, self.options, self.is_matrix, self.items, threads.count(), None, unfiltered)
        if self.is_matrix:
            chosen = program(problem._replace(neighbours=True), layouts)
        elif rows.size < _LOOKED_AT or rows.shape[2] < 64 or self.positions.dtype.kind != "f":
            chosen = program(problem, layouts)
        else:
            chosen = _either(problem, layouts)
        return chosen.apply([x for x in ordered if x is not None])


class _Either(work.Program):
    """One of two programs, by whether a few positions lie close to their successors."""

    def __init__(self, problem: Problem, layouts: tuple[Any, ...]) -> None:
        super().__init__()
        self._problem, self._layouts = problem, layouts
        (_, rank, count), (_, component, step), dtype = layouts[2]
        self._apart = (count - 2) // (_PAIRS + 1) * step
        self._pairs = (_PAIRS, rank, 2), dtype, (self._apart, component, step)
        self._near = 8 / layouts[0][0][-1] if problem.options.is_grid else 4
        self._programs: dict[bool, work.Program] = {}

    def replay(self, addresses: Sequence[int]) -> None:
        far = 0
        for pair in memory.borrowed(addresses[2] + self._apart, *self._pairs).tolist():
            for first, second in pair:
                if not -self._near < second - first < self._near:
                    far += 1
                    break
        neighbours = 3 * far < _PAIRS
        if neighbours not in self._programs:
            self._programs[neighbours] = program(self._problem._replace(neighbours=neighbours), self._layouts)
        self._programs[neighbours].replay(addresses)


_either = cached(_Either)


def _flat(array: np.ndarray) -> np.ndarray:
    """A dense array, as every destination is, is never copied."""
    return array.reshape(*array.shape[:2], -1)


def _components(positions: np.ndarray, options: Sampler) -> np.ndarray:
    if options.verb == "warp":
        return _flat(positions)
    return positions.reshape(len(positions), -1, positions.shape[-1]).swapaxes(1, 2)


def _readable(image: np.ndarray, rows: np.ndarray, options: Sampler) -> np.ndarray:
    """The kernels read any strides, but quickly only along channels or rows that have no gaps."""
    if options.is_filtered or image.flags.c_contiguous or np.moveaxis(image, 1, -1).flags.c_contiguous:
        return image
    taps = math.prod(rows.shape) * TAPS[options.mode] ** (image.ndim - 2)
    is_quick = image.itemsize in (image.strides[-1], image.strides[1] * (image.shape[1] > 1))
    if is_quick or taps < image.size:
        return image
    channels_last = image.shape[1] > 1 and abs(image.strides[1]) < abs(image.strides[-1])
    if image.ndim == 5 and image.flags.f_contiguous and not channels_last and image[..., 0, :].size > 4096:
        dense = memory.empty(image.shape, image.dtype)
        for row in range(image.shape[3]):  # packed first, a plane is transposed within the cache
            dense[..., row, :] = image[..., row, :].copy("K")
        return dense
    return np.moveaxis(np.moveaxis(image, 1, -1).copy(), -1, 1) if channels_last else image.copy()


@contextlib.contextmanager
def _for_each_item(target: np.ndarray, items: int, real: np.dtype) -> Iterator[np.ndarray]:
    """Where several items share a gradient, each gets one of its own first."""
    if len(target) == items:
        yield target
    else:
        yield (each := memory.empty((items, *target.shape[1:]), real))
        views.sum_into(target, each.reshape(len(target), -1, *target.shape[1:]).swapaxes(0, 1))
