"""The control flow that the array API lacks, in Python and for JAX."""

import sys
from collections.abc import Callable
from typing import TypeVar

from array_api_compat import array_namespace, is_jax_array

from subpixel.core.program import ceil_div
from subpixel.reference.arrays import Array

State = TypeVar("State")


class Loops:
    """Serves NumPy and PyTorch, with Python's own loops."""

    def in_chunks(self, function: Callable[[Array], Array], rows: Array, size: int) -> Array:
        """Compute ``function(rows)`` for ``size`` rows at a time to bound memory."""
        if rows.shape[0] <= size:
            return function(rows)
        parts = [function(rows[first : first + size]) for first in range(0, rows.shape[0], size)]
        return array_namespace(rows).concat(parts)

    def repeat(self, times: Array, bound: int, step: Callable[[Array, State], State], state: State) -> State:
        """Apply ``step(i, state)`` at least ``times`` times; ``bound`` times if that cannot be read."""
        tracing = sys.modules.get("torch") and sys.modules["torch"].compiler.is_compiling()
        try:
            steps = bound if tracing else int(times)
        except RuntimeError:  # a batched tensor, or one without data
            steps = bound
        for i in range(steps):
            state = step(i, state)
        return state

    def constant(self, array: Array) -> Array:
        """Return ``array`` without its derivatives."""
        return array.detach() if hasattr(array, "detach") else array

    def filtered(self, array: Array, change: Callable[[Array], Array]) -> Array:
        """Return ``array``, and send its gradient through ``change`` on the way back."""
        if getattr(array, "requires_grad", False):
            array = array.view_as(array)
            array.register_hook(lambda grad: None if grad is None else change(grad))
        return array

    def running_max(self, array: Array, axis: int) -> Array:
        """Return the largest value so far, along ``axis``."""
        if hasattr(array, "cummax"):
            return array.cummax(axis).values
        return sys.modules["numpy"].maximum.accumulate(array, axis)

    def added(self, total: Array, index: Array, rows: Array) -> Array:
        """Return ``total`` with each of ``rows`` added to the row at its index."""
        if hasattr(total, "index_add"):
            return total.index_add(0, index, rows)
        sys.modules["numpy"].add.at(total, index, rows)
        return total


class _JaxLoops(Loops):
    def in_chunks(self, function: Callable[[Array], Array], rows: Array, size: int) -> Array:
        """Each chunk is computed again in the backward pass, so that none is kept."""
        jax, total = sys.modules["jax"], rows.shape[0]
        if not (isinstance(total, int) and isinstance(size, int)) or total <= size:  # symbolic, or few
            return function(rows)
        chunks = ceil_div(total, size)
        size = ceil_div(total, chunks)
        rows = jax.numpy.pad(rows, ((0, chunks * size - total), (0, 0))).reshape(chunks, size, rows.shape[1])
        result = jax.lax.map(jax.checkpoint(function), rows)
        return result.reshape(chunks * size, *result.shape[2:])[:total]

    def repeat(self, times: Array, bound: int, step: Callable[[Array, State], State], state: State) -> State:
        # Under shard_map the state changes type in the first step, which a loop does not allow.
        return sys.modules["jax"].lax.fori_loop(1, times, step, step(0, state))

    def constant(self, array: Array) -> Array:
        return sys.modules["jax"].lax.stop_gradient(array)

    def filtered(self, array: Array, change: Callable[[Array], Array]) -> Array:
        """Solving the identity lets us supply a transpose and, unlike ``custom_vjp``, keep forward mode."""
        solve = sys.modules["jax"].lax.custom_linear_solve
        return solve(lambda x: x, array, lambda _, x: x, lambda _, grad: change(grad))

    def running_max(self, array: Array, axis: int) -> Array:
        return sys.modules["jax"].lax.cummax(array, axis)

    def added(self, total: Array, index: Array, rows: Array) -> Array:
        return total.at[index].add(rows)


def loops_for(array: Array) -> Loops:
    return _JaxLoops() if sys.modules.get("jax") and is_jax_array(array) else Loops()
