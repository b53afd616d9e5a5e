"""``vmap``: fold the mapped axis into the axis of items, which the kernels loop over anyway."""

from collections.abc import Sequence

from subpixel.core.record import Array, Like, Step
from subpixel.rules.hessian import RuleOps, Slots


def item_axes(step: Step, point: Slots, dims: Sequence[int | None] | None = None) -> list[int | None]:
    """Return each slot's axis of items, or None for a shared slot. The mapped axes ``dims`` do not count."""
    operator, dims = step.operator, dims or [None] * len(point)
    ranks = [
        item is not None and len(item.shape) - (dim is not None)
        for item, dim in zip(point, dims, strict=True)
    ]
    axis = operator.item_axis(step.options, ranks[1])
    return [axis] + [
        None if axis is None or operand.shared else axis + (rank == operand.jet_rank)
        for operand, rank in zip(operator.operands, ranks[1:], strict=True)
    ]


def folded(
    ops: RuleOps, step: Step, point: Slots, dims: Sequence[int | None], size: int
) -> tuple[list[Array], list[int | None]] | None:
    """Run a mapped step as one call. Return its results and their mapped axes, or None if that cannot be."""
    xp, axes = ops.xp, item_axes(step, point, dims)
    if size == 0 or any(
        axis is None and (dim is not None or want)
        for axis, dim, want in zip(axes, dims, step.wanted, strict=True)
    ):
        return None

    def fold(item: Array | Like, dim: int | None, axis: int) -> Array | Like:
        if isinstance(item, Like):
            return item._replace(shape=(*item.shape[:axis], size * item.shape[axis], *item.shape[axis + 1 :]))
        if dim is None:
            item, dim = xp.broadcast_to(item, (size, *item.shape)), 0
        order = [other for other in range(item.ndim) if other != dim]
        item = xp.permute_dims(item, (*order[:axis], dim, *order[axis:]))
        return xp.reshape(item, (*item.shape[:axis], size * item.shape[axis + 1], *item.shape[axis + 2 :]))

    def unfold(array: Array, axis: int) -> Array:
        shape = array.shape
        return xp.reshape(array, (*shape[:axis], size, shape[axis] // size, *shape[axis + 1 :]))

    merged = [
        item if item is None or axis is None else fold(item, dim, axis)
        for item, dim, axis in zip(point, dims, axes, strict=True)
    ]
    places = [axis if want else None for axis, want in zip(axes, step.wanted, strict=True)]
    results = zip(ops.run(step, merged), places, strict=True)
    return [None if axis is None else unfold(result, axis) for result, axis in results], places
