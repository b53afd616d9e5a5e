"""Two primitives serve every operator: a *step*, and the *tangent* of a step.

JAX gets reverse mode by transposing forward mode. Spelt out, a step's tangent is a step for each operand,
and its transpose would run the backward kernel as often. As a primitive it transposes to one.
"""

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from subpixel.core import backends
from subpixel.core.record import Array, Like, Role, Step
from subpixel.frameworks.jax import ffi, sharding
from subpixel.rules.batching import folded
from subpixel.rules.hessian import Flags, Rule, RuleOps, Slots, put

Tangent: TypeAlias = "Array | ad.Zero"
Dims = Sequence[int | None]  # the mapped axis of each array, if it has one

_step, _tangent = Primitive("subpixel_step"), Primitive("subpixel_tangent")


class Site(NamedTuple):
    """The parameter of both primitives. They take the point's arrays, and then any tangents."""

    step: Step
    nhwc: bool  # whether images are best kept channels-last in memory
    given: tuple[bool, ...]  # the slots that have an array,
    moving: tuple[bool, ...]  # and those that have a tangent
    source: Like | None
    dtype: jnp.dtype  # of the image

    def __str__(self) -> str:
        return self.step.operator.name + ("" if self.step.is_forward else "_backward")

    def point(self, arrays: Sequence[Array]) -> Slots:
        point = _spread(self.given, arrays)
        return point if self.source is None else put(point, 1, self.source)

    def rule(self) -> Rule:
        return self.step.operator.rule(_rule_ops(self.nhwc), self.step)


def run(step: Step, point: Slots, nhwc: bool) -> list[Array]:
    if not step.is_forward and step.operator.having(Role.SOURCE):
        point = put(point, 1, Like(point[1].shape, False))
    return _spread(step.wanted, _bind(_step, step, nhwc, point, ()))


def by_reference(step: Step, point: Slots) -> list[Array]:
    with jax.default_matmul_precision("highest"):  # accelerators would round the factors to 16 or 19 bits
        return step.operator.rule(_rule_ops(False), step).by_reference(point, jax)


def _rule_ops(nhwc: bool) -> RuleOps:
    return RuleOps(jnp, functools.partial(run, nhwc=nhwc), _sum)


def _sum(array: Array, axes: tuple[int, ...]) -> Array:
    return array.sum(axes, dtype=jnp.float64 if array.dtype == jnp.float64 else jnp.float32)


def _bind(primitive: Primitive, step: Step, nhwc: bool, point: Slots, tangents: Slots) -> list[Array]:
    source = point[1] if isinstance(point[1], Like) else None
    given = tuple(item is not None and item is not source for item in point)
    dtype = next(item.dtype for item in (point[1], point[0], *tangents) if hasattr(item, "dtype"))
    site = Site(step, nhwc, given, tuple(tangent is not None for tangent in tangents), source, dtype)
    return primitive.bind(*_picked(given, point), *_picked(site.moving, tangents), site=site)


def _picked(flags: Flags, items: Slots) -> list[Array]:
    return [item for flag, item in zip(flags, items, strict=True) if flag]


def _spread(flags: Flags, items: Sequence[Array]) -> list[Array]:
    """Put the items back where the flags are set, with None elsewhere. This undoes :func:`_picked`."""
    left = iter(items)
    return [next(left) if flag else None for flag in flags]


def _results(site: Site, arrays: Sequence[Array]) -> list[jax.ShapeDtypeStruct]:
    step, point = site.step, site.point(arrays)
    if step.is_forward:
        return [jax.ShapeDtypeStruct(step.operator.result_shape(point[1:], step.options), site.dtype)]
    items = _picked(step.wanted, point)
    return [jax.ShapeDtypeStruct(item.shape, getattr(item, "dtype", site.dtype)) for item in items]


def _abstract(*avals: jax.core.ShapedArray, site: Site) -> list[jax.core.ShapedArray]:
    return [sharding.like(avals[0], result) for result in _results(site, avals)]


def _expanded(*arrays: Array, site: Site) -> list[Array]:
    """Compute the tangent primitive from ordinary steps, with the operator's forward-mode rule."""
    found = site.rule().jvp(site.point(arrays), _spread(site.moving, arrays[sum(site.given) :]))
    return [
        jnp.zeros_like(arrays[0], result.dtype, result.shape)
        if part is None
        else jnp.broadcast_to(part.astype(result.dtype), result.shape)
        for part, result in zip(_picked(site.step.wanted, found), _results(site, arrays), strict=True)
    ]


def _step_jvp(arrays: Sequence[Array], tangents: Sequence[Tangent], *, site: Site) -> tuple[Slots, Slots]:
    results, operator, point = _step.bind(*arrays, site=site), site.step.operator, site.point(arrays)
    constant = [1 + index for index in operator.having(Role.CONSTANT)]
    moves = [
        None if slot in constant or type(tangent) is ad.Zero else tangent
        for slot, tangent in enumerate(_spread(site.given, tangents))
    ]
    if all(move is None for move in moves):
        return results, [ad.Zero(jax.typeof(result).to_tangent_aval()) for result in results]
    if operator.having(Role.SOURCE) and all(moves[1 + at] is None for at in operator.having(Role.POSITION)):
        point = put(point, 1, Like(point[1].shape, False))  # so that it is not kept for the backward pass
    return results, _bind(_tangent, site.step, site.nhwc, point, moves)


def _pulled_back(site: Site, point: Slots, cotangents: Sequence[Tangent], linear: Slots) -> list[Array]:
    """Return the cotangent for each slot of ``linear`` that is being transposed."""
    given = _spread(site.step.wanted, [None if type(part) is ad.Zero else part for part in cotangents])
    wanted = [ad.is_undefined_primal(item) for item in linear]
    found = site.rule().vjp(point, given, wanted)
    return [
        part.astype(item.aval.dtype) if want and part is not None else None
        for part, item, want in zip(found, linear, wanted, strict=True)
    ]


def _tangent_transpose(cotangents: Sequence[Tangent], *arrays: Array, site: Site) -> list[Array]:
    count = sum(site.given)
    found = _pulled_back(site, site.point(arrays), cotangents, _spread(site.moving, arrays[count:]))
    return [None] * count + _picked(site.moving, found)


def _step_transpose(cotangents: Sequence[Tangent], *arrays: Array, site: Site) -> list[Array]:
    """Transpose a step in its linear arrays. Zeros stand in for those, as no derivative reads them."""
    known = [ad.zeros_like_aval(array.aval) if ad.is_undefined_primal(array) else array for array in arrays]
    return _picked(site.given, _pulled_back(site, site.point(known), cotangents, _spread(site.given, arrays)))


def _tangent_jvp(arrays: Sequence[Array], tangents: Sequence[Tangent], *, site: Site) -> tuple[Slots, Slots]:
    moving = [type(tangent) is not ad.Zero for tangent in tangents]

    def expanded(*moved: Array) -> list[Array]:
        pairs = zip(_spread(moving, moved), arrays, strict=True)
        return _expanded(*[old if new is None else new for new, old in pairs], site=site)

    return jax.jvp(expanded, _picked(moving, arrays), _picked(moving, tangents))


def _step_vmap(arrays: Sequence[Array], dims: Dims, *, site: Site) -> tuple[Slots, Dims]:
    mapped = [dim is not None for dim in dims]
    size = next(array.shape[dim] for array, dim in zip(arrays, dims, strict=True) if dim is not None)
    if found := folded(_rule_ops(site.nhwc), site.step, site.point(arrays), _spread(site.given, dims), size):
        return _picked(site.step.wanted, found[0]), _picked(site.step.wanted, found[1])

    def one(items: Sequence[Array]) -> list[Array]:
        pairs = zip(_spread(mapped, items), arrays, strict=True)
        return _step.bind(*[whole if item is None else item for item, whole in pairs], site=site)

    stacks = [jnp.moveaxis(array, dim, 0) for array, dim in zip(arrays, dims, strict=True) if dim is not None]
    return jax.lax.map(one, stacks), [0] * sum(site.step.wanted)


def _tangent_vmap(arrays: Sequence[Array], dims: Dims, *, site: Site) -> tuple[Slots, Dims]:
    mapped = jax.vmap(functools.partial(_expanded, site=site), tuple(dims))
    return mapped(*arrays), [0] * sum(site.step.wanted)


def _lowering(platform: str) -> Callable[..., object]:
    def lower(context: mlir.LoweringRuleContext, *values: object, site: Site) -> object:
        step, module = site.step, context.module_context
        # An exported function must run without this process, so it takes the reference.
        portable = getattr(module.lowering_parameters, "for_export", False) and step.backend == "auto"
        portable = portable and "reference" in step.operator.backends
        request = backends.Request(step.operator, None, step.options, "JAX", platform, step.backend)

        def reference(*arrays: Array) -> list[Array]:
            found = _picked(step.wanted, by_reference(step, site.point(arrays)))
            pairs = zip(found, _results(site, arrays), strict=True)
            return [part.astype(result.dtype) for part, result in pairs]

        def kernel(point: Slots) -> list[Array]:
            arrays = _picked(site.given, point)
            local = site._replace(source=site.source and point[1])
            return ffi.call(step, site.nhwc, point, _results(local, arrays))

        def kernels(*arrays: Array) -> list[Array]:
            return sharding.partitioned(kernel, step, site.point(arrays), module)

        function = reference if portable or backends.choose(request) == "reference" else kernels
        return mlir.lower_fun(function, multiple_results=True)(context, *values)

    return lower


def _eager(primitive: Primitive) -> Callable[..., list[Array]]:
    compiled = jax.jit(primitive.bind, static_argnames="site")

    def call(*arrays: Array, site: Site) -> list[Array]:
        with jax.disable_jit(False):
            return compiled(*arrays, site=site)

    return call


for _primitive, _jvp, _transpose, _vmap in (
    (_step, _step_jvp, _step_transpose, _step_vmap),
    (_tangent, _tangent_jvp, _tangent_transpose, _tangent_vmap),
):
    _primitive.multiple_results = True
    _primitive.def_impl(_eager(_primitive))
    sharding.needs_devices(_primitive)
    _primitive.def_abstract_eval(_abstract)
    ad.primitive_jvps[_primitive], ad.primitive_transposes[_primitive] = _jvp, _transpose
    batching.primitive_batchers[_primitive] = _vmap
mlir.register_lowering(_tangent, mlir.lower_fun(_expanded, multiple_results=True))
mlir.register_lowering(_step, _lowering("cpu"), platform="cpu")
mlir.register_lowering(_step, _lowering("accelerator"))
