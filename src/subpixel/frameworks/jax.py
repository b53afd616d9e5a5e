"""JAX arrays: the reference, compiled by XLA and differentiated by JAX."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from subpixel import reference, settings
from subpixel.frameworks import Array
from subpixel.reference.loops import Loops

KIND = "a JAX array"

permute = jnp.transpose
stop_gradient = jax.lax.stop_gradient


def accepts(array: Any) -> bool:
    return isinstance(array, jax.Array)


def dtype_name(array: Array) -> str:
    return array.dtype.name


def device(array: Array) -> None:
    """JAX moves arrays between devices by its own rules, and raises where it will not."""


def values(array: Array) -> np.ndarray | None:
    if isinstance(array, jax.core.Tracer) or not array.is_fully_addressable:
        return None
    return np.asarray(array) if all(place.platform == "cpu" for place in array.devices()) else None


def cast(array: Array, dtype: str) -> Array:
    return array.astype(dtype)


def integers(items: Any) -> Array:
    with jax.ensure_compile_time_eval():  # so that they can be checked under jit too
        return jnp.asarray(items, dtype=int)


def label_parts(parts: Sequence[Array], like: Array) -> Array:
    """Join the (L, 4) boxes of each image into (K, 5)."""
    if not parts:
        return jnp.zeros((0, 5), jnp.float32)
    return label_runs(jnp.concatenate(parts), integers([part.shape[0] for part in parts]))


def label_runs(corners: Array, counts: Array) -> Array:
    """Put the image index before (K, 4) boxes, of which each image has ``counts``."""
    ends = jnp.cumsum(counts, dtype=int)
    index = jnp.sum(jnp.arange(corners.shape[0])[:, None] >= ends, axis=1, keepdims=True)
    return jnp.concatenate([index.astype(corners.dtype), corners], axis=1)


def run(operator: str, arrays: tuple[Array | None, ...], options: Any) -> Array:
    if settings.choice.backend not in ("auto", "reference"):
        raise RuntimeError(
            f"backend {settings.choice.backend!r} cannot take JAX arrays: they run on backend 'reference'"
        )
    return _compiled(operator, arrays, options)


@functools.partial(jax.jit, static_argnums=(0, 2))
def _compiled(operator: str, arrays: tuple[Array | None, ...], options: Any) -> Array:
    extra = {"loops": _CompiledLoops()} if operator == "roi_align" else {}
    with jax.default_matmul_precision("highest"):  # accelerators would round the factors to 16 or 19 bits
        return getattr(reference, operator)(*arrays, options, **extra)


class _CompiledLoops(Loops):
    def in_chunks(self, function: Callable[[Array], Array], rows: Array, size: int) -> Array:
        """Each chunk is computed again in the backward pass, so that none is kept."""
        total = rows.shape[0]
        if total <= size:
            return function(rows)
        chunks = -(-total // size)
        size = -(-total // chunks)
        rows = jnp.pad(rows, ((0, chunks * size - total), (0, 0))).reshape(chunks, size, rows.shape[1])
        result = jax.lax.map(jax.checkpoint(function), rows)
        return result.reshape(chunks * size, *result.shape[2:])[:total]

    def repeat(self, times: Array, bound: int, step: Callable[[Any, Any], Any], state: Any) -> Any:
        # Under shard_map the state changes type in the first step, which a loop does not allow.
        return jax.lax.fori_loop(1, times, step, step(0, state))

    def constant(self, array: Array) -> Array:
        return stop_gradient(array)
