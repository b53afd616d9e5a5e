"""Arrays on several devices: each device runs the kernels on its own items."""

import contextlib
import pkgutil
from collections.abc import Callable, Sequence

import jax
from jax.experimental.custom_partitioning import custom_partitioning
from jax.extend.core import Primitive
from jax.interpreters.mlir import ModuleContext
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from subpixel.core.record import Array, Like, Step
from subpixel.frameworks.jax import releases
from subpixel.rules.batching import item_axes
from subpixel.rules.hessian import Slots

MeshAxes = str | tuple[str, ...] | None  # an entry of a PartitionSpec


def needs_devices(primitive: Primitive) -> None:
    """Have JAX name the devices when it lowers ``primitive``. Without that, each does all the work."""
    with contextlib.suppress(AttributeError, ImportError):
        pkgutil.resolve_name("jax._src.dispatch:prim_requires_devices_during_lowering").add(primitive)


def like(aval: jax.core.ShapedArray, result: jax.ShapeDtypeStruct) -> jax.core.ShapedArray:
    """Return the type of ``result``, on the mesh of ``aval`` and varying over the same manual axes."""
    whole = NamedSharding(aval.sharding.mesh, PartitionSpec(*[None] * result.ndim))
    return aval.update(shape=result.shape, dtype=result.dtype, weak_type=False, sharding=whole)


def equally_varying(arrays: Slots) -> list[Array]:
    """Mark all arrays as varying alike, so that ``shard_map`` sums a shared weight's gradient."""
    axes = {index: releases.varying(array) for index, array in enumerate(arrays) if array is not None}
    every = frozenset().union(*axes.values())
    marked = list(arrays)
    for index, own in axes.items():
        if missing := every - own:
            marked[index] = releases.vary(arrays[index], tuple(sorted(missing)))
    return marked


def by_items(compute: Callable[..., Array], step: Step, operands: Slots) -> Array:
    """Call ``compute(*operands)``, on each device's own items if their types say how they are sharded."""
    types = [None if array is None else jax.typeof(array) for array in operands]
    mesh = next((kind.sharding.mesh for kind in types if kind and kind.sharding.mesh.explicit_axes), None)
    if mesh is None:
        return compute(*operands)
    axes = _split_axes(step, (None, *operands))
    names = _split_over([kind and kind.sharding for kind in types], axes[1:])
    result, *specs = (_spec(axis, names) for axis in axes)
    placed = [
        None if array is None else releases.reshard(array, NamedSharding(mesh, spec))
        for array, spec in zip(operands, specs, strict=True)
    ]
    manual = frozenset(mesh.explicit_axes)
    mapped = jax.shard_map(compute, mesh=mesh, in_specs=tuple(specs), out_specs=result, axis_names=manual)
    return mapped(*placed)


def partitioned(
    kernel: Callable[[Slots], list[Array]], step: Step, point: Slots, module: ModuleContext
) -> list[Array]:
    """Call ``kernel(point)`` in a form that the compiler can split, if it shards the arrays itself."""
    axes = _split_axes(step, point)
    if len(getattr(module.axis_context, "device_assignment", None) or ()) < 2 or axes[0] is None:
        return kernel(point)
    slots = [slot for slot, item in enumerate(point) if item is not None and not isinstance(item, Like)]
    wanted = [slot for slot, want in enumerate(step.wanted) if want]

    def local(*arrays: Array) -> list[Array]:
        at = [arrays[slots.index(slot)] if slot in slots else item for slot, item in enumerate(point)]
        if isinstance(at[1], Like):  # a source has as many items as the incoming gradient
            shape = list(at[1].shape)
            shape[axes[0]] = at[0].shape[axes[0]] * shape[axes[0]] // point[0].shape[axes[0]]  # type: ignore[index]
            at[1] = at[1]._replace(shape=tuple(shape))
        return kernel(at)

    def partition(mesh: Mesh, arguments: Slots, results: object) -> tuple[object, ...]:
        names = _split_over([argument.sharding for argument in arguments], [axes[slot] for slot in slots])
        parts = 1 if names is None else NamedSharding(mesh, PartitionSpec(names)).shard_shape((mesh.size,))[0]
        if names is not None and any(n % (mesh.size // parts) for n in lengths):
            names = None

        def summed(*arrays: Array) -> list[Array]:
            pairs = zip(local(*arrays), wanted, strict=True)
            return [
                jax.lax.psum(part, names) if names and axes[slot] is None else part for part, slot in pairs
            ]

        placed = (
            [NamedSharding(mesh, _spec(axes[slot], names)) for slot in each] for each in (wanted, slots)
        )
        return mesh, summed, next(placed), tuple(next(placed))

    def factors(slot: int, rank: int) -> str:
        return " ".join("items" if axis == axes[slot] else f"a{slot}_{axis}" for axis in range(rank))

    arrays = [point[slot] for slot in slots]
    shapes = [result.shape for result in jax.eval_shape(local, *arrays)]
    everything = zip((*slots, *wanted), (*[array.shape for array in arrays], *shapes), strict=True)
    lengths = {shape[axis] for slot, shape in everything if (axis := axes[slot]) is not None}
    if len(lengths) > 1 or lengths & {0, 1}:
        return kernel(point)
    inputs = ", ".join(factors(slot, point[slot].ndim) for slot in slots)
    outputs = ", ".join(factors(slot, len(shape)) for slot, shape in zip(wanted, shapes, strict=True))
    split = custom_partitioning(local)
    split.def_partition(
        partition,
        infer_sharding_from_operands=lambda *given: partition(*given)[2],  # for the partitioner before Shardy
        sharding_rule=f"{inputs} -> {outputs}",
    )
    return split(*arrays)


def _split_axes(step: Step, point: Slots) -> list[int | None]:
    """Return each slot's axis of items, or None for an operand whose one item all devices share."""
    return [
        None if slot and item is not None and axis is not None and item.shape[axis] == 1 else axis
        for slot, (item, axis) in enumerate(zip(point, item_axes(step, point), strict=True))
    ]


def _split_over(shardings: Sequence[object], axes: Sequence[int | None]) -> MeshAxes:
    """Find the first array whose items are split over devices, and return the mesh axes of that split."""
    for sharding, axis in zip(shardings, axes, strict=True):
        spec = tuple(getattr(sharding, "spec", ()))
        if axis is not None and axis < len(spec) and spec[axis] is not None:
            return spec[axis]
    return None


def _spec(axis: int | None, names: MeshAxes) -> PartitionSpec:
    return PartitionSpec() if axis is None else PartitionSpec(*[None] * axis, names)
