"""The adapter for JAX arrays. NumPy arrays may be among them, as in JAX's own functions."""

import functools
from collections.abc import Sequence
from typing import Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import backend as platforms

from subpixel import settings
from subpixel.core import backends
from subpixel.core.call import Call
from subpixel.core.floats import keyed_options
from subpixel.core.record import Array, Step
from subpixel.frameworks.jax import ffi, numbers, primitives, sharding

NAME: Literal["jax"] = "jax"
KIND = "a JAX array"

ones_like = jnp.ones_like


def _kept(array: Array) -> Array:
    """Copy a NumPy array, since JAX may read its memory long after the call has returned."""
    return np.array(array) if isinstance(array, np.ndarray) else array


def permute(array: Array, axes: Sequence[int]) -> Array:
    return jnp.transpose(_kept(array), axes)


def stop_gradient(array: Array) -> Array:
    return jax.lax.stop_gradient(array) if isinstance(array, jax.core.Tracer) else array


def accepts(array: object) -> bool:
    return isinstance(array, (jax.Array, np.ndarray))


def dtype_name(array: Array) -> str:
    return array.dtype.name


def device(array: Array) -> None:
    """JAX moves arrays between devices by its own rules, and raises where it will not."""


def values(array: Array) -> np.ndarray | None:
    if isinstance(array, np.ndarray):
        return array
    if isinstance(array, jax.core.Tracer) or not array.is_fully_addressable:
        return None
    return np.asarray(array) if all(place.platform == "cpu" for place in array.devices()) else None


def cast(array: Array, dtype: str) -> Array:
    return array.astype(dtype)


def integers(items: object) -> Array:
    with jax.ensure_compile_time_eval():  # so that they can be checked under jit too
        return jnp.asarray(_kept(items), dtype=int)


def label_parts(parts: Sequence[Array], like: Array) -> Array:
    if not parts:
        return jnp.zeros((0, 5), jnp.float32)
    return label_runs(jnp.concatenate([*map(_kept, parts)]), integers([part.shape[0] for part in parts]))


def label_runs(corners: Array, counts: Array) -> Array:
    corners, counts = _kept(corners), _kept(counts)
    ends = jnp.cumsum(counts, dtype=int)
    ends = jnp.where(jnp.any((counts < 0) | (ends > corners.shape[0])), 0, ends)
    index = jnp.sum(jnp.arange(corners.shape[0])[:, None] >= ends, axis=1, keepdims=True)
    return jnp.concatenate([index.astype(corners.dtype), corners], axis=1)


def run(call: Call) -> Array:
    backend = settings.choice.backend
    chosen = backends.choose(backends.Request(call.operator, None, call.options, "JAX", "cpu", backend))
    is_taken = all(array is None or ffi.takes(array.dtype) for array in call.arrays)
    if chosen == "reference" or (backend == "auto" and not is_taken):
        backend = "reference"
    call = call._replace(arrays=tuple(map(_kept, call.arrays)), options=keyed_options(call.options))
    has_kernels = backend == "cpu" or (backend == "auto" and _is_on_cpu(call))
    if _runs_now() and (loose := numbers.separated(call, not has_kernels)) is not call:
        with jax.transfer_guard_host_to_device("allow"):
            return _compiled(loose._replace(arrays=()), loose.arrays, backend)
    return _compiled(call._replace(arrays=()), call.arrays, backend)


def _is_on_cpu(call: Call) -> bool:
    """Say whether an eager call is known to run on the CPU. A tracer does not tell its device."""
    return len(platforms.backends()) == 1 or all(
        not isinstance(array, jax.core.Tracer) and next(iter(array.devices())).platform == "cpu"
        for array in call.arrays
        if isinstance(array, jax.Array)
    )


def _runs_now() -> bool:
    return not isinstance(_probe(), jax.core.Tracer)


@jax.jit
def _probe() -> Array:
    """Return a tracer inside a function that is being compiled, but not under ``grad`` or ``vmap`` alone."""
    return jnp.zeros(())


@functools.partial(jax.jit, static_argnums=(0, 2))
def _compiled(call: Call, arrays: tuple[Array | None, ...], backend: str) -> Array:
    """Run the call as one computation, in which XLA turns changes of axis order into changes of layout."""
    step = Step.forward(call.operator, call.options, backend)

    def compute(*operands: Array | None) -> Array:
        if backend == "reference":
            return primitives.by_reference(step, (None, *operands))[0]
        return primitives.run(step, (None, *sharding.equally_varying(operands)), call.nhwc)[0]

    return call.to_user(sharding.by_items(compute, step, call._replace(arrays=arrays).operands()))
