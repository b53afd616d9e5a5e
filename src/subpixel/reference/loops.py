"""The control flow that the array API lacks. JAX's adapter supplies a compiled form of it."""

import sys
from collections.abc import Callable
from typing import Any

from array_api_compat import array_namespace

from subpixel.reference.arrays import Array


class Loops:
    """Python's own loops."""

    def in_chunks(self, function: Callable[[Array], Array], rows: Array, size: int) -> Array:
        """``function(rows)``, computed for ``size`` rows at a time to bound memory."""
        if rows.shape[0] <= size:
            return function(rows)
        parts = [function(rows[first : first + size]) for first in range(0, rows.shape[0], size)]
        return array_namespace(rows).concat(parts)

    def repeat(self, times: Array, bound: int, step: Callable[[Any, Any], Any], state: Any) -> Any:
        """Apply ``step(i, state)`` at least ``times`` times; ``bound`` times if that cannot be read."""
        tracing = "torch" in sys.modules and sys.modules["torch"].compiler.is_compiling()
        try:
            steps = bound if tracing else int(times)
        except RuntimeError:  # a batched tensor, or one without data
            steps = bound
        for i in range(steps):
            state = step(i, state)
        return state

    def constant(self, array: Array) -> Array:
        """``array``, without its derivatives."""
        return array.detach() if hasattr(array, "detach") else array
