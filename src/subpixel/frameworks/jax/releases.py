"""Names that JAX has moved since the oldest release that we support."""

from pkgutil import resolve_name

import jax

from subpixel.core.record import Array

if jax.__version_info__ < (0, 6, 2):
    raise ImportError(f"subpixel needs JAX 0.6.2 or later for JAX arrays, found {jax.__version__}")

reshard = getattr(jax.sharding, "reshard", None) or resolve_name("jax.experimental.shard:reshard")


def varying(array: Array) -> frozenset[str]:
    kind = jax.typeof(array)
    return kind.manual_axis_type.varying if hasattr(kind, "manual_axis_type") else kind.vma  # before JAX 0.10


def vary(array: Array, axes: tuple[str, ...]) -> Array:
    if hasattr(jax.lax, "pcast"):
        return jax.lax.pcast(array, axes, to="varying")
    return jax.lax.pvary(array, axes)
