"""Run the sampling engine, which serves the convolutions, aggregation and attention.

Arrays here have three axes: (image, channel, pixel), or (output, channel, tap) for weights. A mask
that is a jet has a fourth in front.
"""

from typing import Any, NamedTuple

import numpy as np

from subpixel.cpu import memory, native, threads, views
from subpixel.cpu.records import Gradients, Merge, Operands, Packing, View
from subpixel.cpu.sampling_plan import Plan, Problem, plan, share
from subpixel.cpu.views import view

_MERGE_TILE = 128


class Arrays(NamedTuple):
    """The engine's operands, or the destinations of their gradients."""

    image: Any = None
    positions: Any = None
    mask: Any = None
    weight: Any = None


def flattened(*arrays: np.ndarray | None) -> Arrays:
    return Arrays(*[None if array is None else views.flat(array) for array in arrays])


def mask_terms(mask: np.ndarray | None) -> int:
    return 0 if mask is None else 4 if mask.ndim == 4 else 1


def forward(
    problem: Problem, real: np.dtype, out: np.ndarray, arrays: Arrays, bias: np.ndarray | None
) -> None:
    work = plan(problem, real, threads.count(), False)
    bias_view = views.ABSENT if bias is None else View(*view(bias[None, :, None], real)[:4], pixel=0)
    with memory.scratch() as scratch:
        weights = _packed(scratch, problem, work, real, arrays.weight, False)
        operands = _operands(scratch, work, real, arrays, weights, view(out, real, True), bias_view)
        _launch("forward", problem, work, real, problem.images * work.record.tiles, operands)


def backward(
    problem: Problem,
    real: np.dtype,
    grads: Arrays,
    grad: np.ndarray,
    arrays: Arrays,
    blank: np.ndarray | None = None,
) -> None:
    """Fill ``grads``. The image's starts from ``blank``, one value a channel, or else from zero."""
    count, size = threads.count(), real.itemsize
    wants_image, wants_weight = grads.image is not None, grads.weight is not None
    wants_dots = grads.positions is not None or grads.mask is not None
    work, shared = plan(problem, real, count, True), share(problem, real, count, wants_image, wants_weight)
    split = shared.record
    with memory.scratch() as scratch:
        weights = _packed(
            scratch, problem, work, real, arrays.weight if wants_image or wants_dots else None, True
        )
        if not (wants_dots or wants_weight):
            arrays = arrays._replace(image=None)
        operands = _operands(scratch, work, real, arrays, weights, view(grad, real), views.ABSENT)

        start = scratch.array((problem.channels,), real)
        start[:] = 0
        if blank is not None:
            views.copy(blank[None, :, None], memory.address(start), real, 1)
        in_place = wants_image and split.bands == 1 and not split.slice and _is_dense(grads.image, real)
        copies = split.part_count if problem.groups == 1 else 1
        positions, mask = (_copies(scratch, array, copies, real) for array in grads[1:3])
        gradients = Gradients(
            image=view(grads.image, real, True),
            in_place=in_place,
            windows=memory.address(grads.image) if in_place else scratch.take(shared.windows * size),
            spans=scratch.take(16 * split.images * split.bands * split.part_count * (split.bands > 1)),
            blank=memory.address(start),
            positions=view(positions, real, True),
            mask=view(mask, real, True),
            mask_term=0 if mask is None else mask.strides[0],
            part_images=split.images * (copies > 1),
            weights=scratch.take(wants_weight * split.teams * work.packed_size * size),
            wants_weights=wants_weight,
        )
        _launch("backward", problem, work, real, split.teams * split.part_count, operands, split, gradients)

        if wants_image and split.bands > 1:
            tasks = split.images * -(-split.pixels // _MERGE_TILE)
            records, private = (split, gradients, Merge(_MERGE_TILE, 0)), _MERGE_TILE * split.channels * size
            native.launch("windows.merge", real, tasks, records, workers=work.workers, private=private)
        if copies > 1:
            _sum_copies(grads.positions, positions, real, work.workers)
            _sum_copies(grads.mask, mask, real, work.workers)
        if wants_weight:
            _unpack(problem, work, real, grads.weight, gradients.weights, split.teams)


def _launch(name: str, problem: Problem, work: Plan, real: np.dtype, tasks: int, *records: Any) -> None:
    native.launch(
        f"sampling.{name}",
        real,
        tasks,
        (work.record, *records),
        workers=work.workers,
        private=work.private,
        zeroed=work.private,
        traits=problem.traits,
    )


def _is_dense(array: np.ndarray, real: np.dtype) -> bool:
    return array.dtype == real and array.transpose(0, 2, 1).flags.c_contiguous


def _operands(
    scratch: memory.Scratch, work: Plan, real: np.dtype, arrays: Arrays, weights: int, rows: View, bias: View
) -> Operands:
    image, mask, width = arrays.image, arrays.mask, work.record.slice
    if image is None:
        source = 0, 0, 0
    elif views.is_usable(image, real) and not width:
        source = memory.address(image), image.strides[0], image.strides[2]
    else:
        images, channels, pixels = image.shape
        size = channels * (pixels + (width > 0)) * real.itemsize
        source = scratch.take(images * size), size, (width or channels) * real.itemsize
        views.copy(image, source[0], real, work.workers, slice=width)
    term = 0 if mask is None else mask.strides[0]
    return Operands(*source, weights, view(arrays.positions, real), view(mask, real), term, rows, bias)


def _packed(
    scratch: memory.Scratch, problem: Problem, work: Plan, real: np.dtype, weight: Any, transposed: bool
) -> int:
    if weight is None:
        return 0
    if problem.traits.mixing == "depthwise":
        packed = scratch.take(work.packed_size * real.itemsize)
        views.copy(weight.transpose(1, 0, 2), packed, real, 1, step=work.record.output_step)
        return packed
    packed = scratch.take((work.transposed_size if transposed else work.packed_size) * real.itemsize)
    _repack(work, real, weight, packed, transposed, 0)
    return packed


def _unpack(problem: Problem, work: Plan, real: np.dtype, weight: np.ndarray, sums: int, teams: int) -> None:
    if problem.traits.mixing == "matrix":
        _repack(work, real, weight, sums, False, teams)
        return
    parts = memory.borrowed(sums, (teams, work.packed_size), real)
    with np.errstate(all="ignore"):
        parts[0] = parts.sum(0)
    views.copy(weight.transpose(1, 0, 2), sums, real, 1, writes=True, step=work.record.output_step)


def _repack(
    work: Plan, real: np.dtype, weight: np.ndarray, packed: int, transposed: bool, copies: int
) -> None:
    writes = copies > 0
    mover = views.real_mover(real, writes)
    packing = Packing(view(weight, real, writes), mover, packed, transposed, copies, work.packed_size, 0)
    native.launch(
        "weights.repack",
        real,
        work.product_count,
        (work.record, packing),
        workers=views.workers(work.workers, weight.size * max(copies, 1)),
        private=2 * work.panel_size * real.itemsize,
    )


def _copies(scratch: memory.Scratch, array: np.ndarray | None, copies: int, real: np.dtype) -> Any:
    """Room for each part's share of a gradient, one after another on the image axis."""
    if array is None or copies == 1:
        return array
    *terms, images, channels, pixels = array.shape
    return scratch.array((*terms, copies * images, channels, pixels), real)


def _sum_copies(target: np.ndarray | None, copies: Any, real: np.dtype, workers: int) -> None:
    if target is None:
        return
    for out, parts in zip(target, copies, strict=True) if target.ndim == 4 else [(target, copies)]:
        total, *others = parts.reshape(-1, *out.shape)
        with np.errstate(all="ignore"):
            for other in others:
                total += other
        # Channels and pixels swap roles, since `copy` takes its reals with the last axis outermost.
        views.copy(out.transpose(0, 2, 1), memory.address(total), real, workers, writes=True)
