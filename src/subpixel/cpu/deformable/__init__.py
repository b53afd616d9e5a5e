"""Plan a pass of the deformable engine, which serves the convolutions and the deformable gathers.

Arrays here have three axes: (image, channel, pixel), or (output, channel, tap) for weights. A mask
that is a jet has a fourth in front. To learn the engine, read ``records`` and then ``kernels``.
"""

from typing import Any, NamedTuple

import numpy as np

from subpixel.core.program import ceil_div
from subpixel.cpu import memory, threads, views, work
from subpixel.cpu.deformable import unpacked_plan
from subpixel.cpu.deformable.plan import Problem, TilePlan, plan_split, plan_tiles
from subpixel.cpu.deformable.records import Deformation, Gradients, Merge, Operands, Packing
from subpixel.cpu.program import Program
from subpixel.cpu.records import View
from subpixel.cpu.views import view

_MERGE_TILE = 128
_FEW_PIXELS, _MANY_WEIGHTS = 400, 1 << 16  # with so few and so many, packing the weights does not pay


class Arrays(NamedTuple):
    """The engine's operands, or the destinations of their gradients."""

    image: Any = None
    positions: Any = None
    mask: Any = None
    weight: Any = None


def flattened(program: Program, *arrays: np.ndarray | None, rank: int = 2) -> Arrays:
    return Arrays(*[None if array is None else program.flat(array, -rank) for array in arrays])


def mask_terms(mask: np.ndarray | None, jet: bool) -> int:
    return 0 if mask is None else len(mask) if jet else 1


def forward(
    program: Program,
    problem: Problem,
    real: np.dtype,
    out: np.ndarray,
    arrays: Arrays,
    bias: np.ndarray | None,
) -> None:
    planned = program.keep(plan_tiles(problem, real, threads.count(), False))
    steps = _Steps(problem, real, planned, program)
    every_pixel, pixels = views.for_every_pixel(bias, real), problem.images * out.shape[2]
    unpacked = problem.traits.mixing == "matrix" and problem.traits.corners > 1 and problem.filters == 1
    unpacked = unpacked and pixels <= min(problem.outputs, _FEW_PIXELS)
    unpacked = unpacked and arrays.weight.size >= _MANY_WEIGHTS
    if unpacked and (matrix := unpacked_plan.as_matrix(arrays.weight)) is not None:
        program.note("The pixels are too few to repay packing the weights, so those are read in place.")
        panels = unpacked_plan.panels_for(program, arrays.weight, pixels, real)
        rest = unpacked_plan.rows_for(program, arrays.weight, pixels - panels.pixels, real)
        record, tiling = steps.operands(arrays, 0, rest, views.ABSENT), planned.record.tiling
        steps.launch("columns", problem.images * tiling.tiles * tiling.block_count, record, panels)
        return unpacked_plan.multiply(program, out, matrix, panels, rest, every_pixel, real)
    record = steps.operands(arrays, steps.packed(arrays.weight, False), view(out, real, True), every_pixel)
    steps.launch("forward", problem.images * planned.record.tiling.tiles, record)


def backward(
    program: Program,
    problem: Problem,
    real: np.dtype,
    grads: Arrays,
    grad: np.ndarray,
    arrays: Arrays,
    initial: np.ndarray | None = None,
) -> None:
    """Fill ``grads``. The image's starts from ``initial``, one value a channel, or else from zero."""
    count, size = threads.count(), real.itemsize
    wants_image, wants_weight = grads.image is not None, grads.weight is not None
    wants_dots = grads.positions is not None or grads.mask is not None
    # Scratch memory may be twice the arrays' size, and most of a volume's is in its positions and mask.
    spare = 2 * sum([array.nbytes for array in (*arrays[1:3], *grads[1:3]) if array is not None])
    planned = program.keep(plan_tiles(problem, real, count, True))
    shared = program.keep(plan_split(problem, real, count, wants_image, wants_weight, spare))
    split, workers = shared.record, planned.workers
    steps = _Steps(problem, real, planned, program)
    weights = steps.packed(arrays.weight if wants_image or wants_dots else None, True)
    if not (wants_dots or wants_weight):
        arrays = arrays._replace(image=None)
    operands = steps.operands(arrays, weights, view(grad, real), views.ABSENT)

    start = program.table(np.zeros(problem.channels, real))
    if initial is not None:
        start = program.take(problem.channels * size)
        program.add(views.copying(initial[None, :, None], start, real, 1))
    in_place = wants_image and split.bands == 1 and not split.slice and _is_dense(grads.image, real)
    copies = split.part_count if problem.groups == 1 else 1
    positions, mask = (_copies(program, array, copies, real) for array in grads[1:3])
    gradients = Gradients(
        image=view(grads.image, real, True),
        in_place=in_place,
        accumulators=memory.address(grads.image) if in_place else program.take(shared.accumulated * size),
        filled=program.take(16 * split.images * split.bands * split.part_count * (split.bands > 1)),
        initial=start,
        deformation=_deformation(positions, mask, real, True),
        part_images=split.images * (copies > 1),
        weights=program.take(wants_weight * split.teams * planned.packed_size * size),
        wants_weights=wants_weight,
    )
    steps.launch("backward", split.teams * split.part_count, operands, split, gradients)

    if wants_image and split.bands > 1:
        tasks = split.images * ceil_div(split.pixels, _MERGE_TILE)
        records, private = (split, gradients, Merge(_MERGE_TILE, 0)), _MERGE_TILE * split.channels * size
        name = f"{__name__}.accumulators:merge"
        program.add(work.prepare(name, real, tasks, records, workers=workers, private=private))
    if copies > 1:
        steps.sum_copies(grads.positions, positions)
        steps.sum_copies(grads.mask, mask)
    if wants_weight:
        steps.unpack(grads.weight, gradients.weights, split.teams)


class _Steps(NamedTuple):
    """What both passes do around their kernel."""

    problem: Problem
    real: np.dtype
    plan: TilePlan
    program: Program

    def launch(self, name: str, tasks: int, *records: Any) -> None:
        plan = self.plan
        options = {"workers": plan.workers, "private": plan.private, "zeroed": plan.private}
        records = (plan.record, *records)
        traits = self.problem.traits._replace(sliced=plan.record.tiling.slice > 0)
        name = f"{__name__}.kernels:{name}"
        self.program.add(work.prepare(name, self.real, tasks, records, traits=traits, **options))

    def operands(self, arrays: Arrays, weights: int, result: View, bias: View) -> Operands:
        """Describe the operands, and copy the image unless the kernel can read it where it is."""
        image, mask, real, width = arrays.image, arrays.mask, self.real, self.plan.record.tiling.slice
        if image is None:
            source = 0, 0, 0
        elif views.is_usable(image, real) and not width:
            source = memory.address(image), image.strides[0], image.strides[2]
        else:
            self.program.note("The image is copied, so that each group's channels lie together.")
            images, channels, pixels = image.shape
            size = channels * (pixels + (width > 0)) * real.itemsize
            source = self.program.take(images * size), size, (width or channels) * real.itemsize
            self.program.add(views.copying(image, source[0], real, self.plan.workers, slice=width))
        return Operands(*source, weights, _deformation(arrays.positions, mask, real, False), result, bias)

    def packed(self, weight: np.ndarray | None, transposed: bool) -> int:
        if weight is None:
            return 0
        plan, mixing = self.plan, self.problem.traits.mixing
        size = plan.transposed_size if transposed and mixing == "matrix" else plan.packed_size
        packed = self.program.take(size * self.real.itemsize)
        if mixing == "depthwise":
            step = plan.record.tiling.output_step
            self.program.add(views.copying(weight.transpose(1, 0, 2), packed, self.real, 1, step=step))
        else:
            self._repack(weight, packed, transposed, 0)
        return packed

    def unpack(self, weight: np.ndarray, sums: int, teams: int) -> None:
        if self.problem.traits.mixing == "depthwise":
            step, workers = self.plan.record.tiling.output_step, self.plan.workers
            self.program.add(views.summing(weight.transpose(1, 2, 0), sums, self.real, teams, step, workers))
        else:
            self._repack(weight, sums, False, teams)

    def sum_copies(self, target: np.ndarray | None, copies: Any) -> None:
        if target is not None:
            for out, parts in zip(target, copies, strict=True) if target.ndim > 3 else [(target, copies)]:
                start, count = memory.address(parts), len(parts) // len(out)
                self.program.add(views.summing(out, start, self.real, count, out.shape[2], self.plan.workers))

    def _repack(self, weight: np.ndarray, packed: int, transposed: bool, copies: int) -> None:
        plan, real, writes = self.plan, self.real, copies > 0
        mover = views.real_mover(real, writes)
        packing = Packing(view(weight, real, writes), mover, packed, transposed, copies, plan.packed_size, 0)
        workers = views.workers(plan.workers, weight.size * max(copies, 1))
        records, private = (plan.record, packing), 2 * plan.panel_size * real.itemsize
        name, tasks = f"{__name__}.weights:repack", plan.product_count
        self.program.add(work.prepare(name, real, tasks, records, workers=workers, private=private))


def _deformation(
    positions: np.ndarray | None, mask: np.ndarray | None, real: np.dtype, writes: bool
) -> Deformation:
    term_stride = 0 if mask is None else mask.strides[0]
    return Deformation(view(positions, real, writes), view(mask, real, writes), term_stride)


def _is_dense(array: np.ndarray, real: np.dtype) -> bool:
    return array.dtype == real and array.transpose(0, 2, 1).flags.c_contiguous


def _copies(program: Program, array: np.ndarray | None, copies: int, real: np.dtype) -> Any:
    """Take room for each part's copy of a gradient, one after another on the image axis."""
    if array is None or copies == 1:
        return array
    *terms, images, channels, pixels = array.shape
    return program.scratch((*terms, copies * images, channels, pixels), real)
