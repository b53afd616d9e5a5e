"""One adapter for each kind of array, chosen by type and imported on first use.

An adapter is a module with:

- ``KIND``, ``accepts(array)``, ``dtype_name(array)``, ``device(array)``: what the checks ask.
- ``values(array)``: the contents as a NumPy array, or None where reading them would wait for a
  device or break a trace.
- ``permute``, ``cast``, ``stop_gradient``, ``integers``, ``label_parts``, ``label_runs``: the few
  steps that bring arguments into the backends' form.
- ``run(operator, arrays, options)``: choose a backend and compute, differentiably.
"""

import sys
from typing import Any, TypeAlias

import numpy as np

Array: TypeAlias = Any
"""A NumPy array, a PyTorch tensor or a JAX array."""


def of(name: str, array: Array) -> Any:
    """The adapter for ``array``. No framework is imported that the user has not imported."""
    if "torch" in sys.modules and isinstance(array, sys.modules["torch"].Tensor):
        import subpixel.frameworks.torch.adapter as torch_adapter

        return torch_adapter
    if isinstance(array, np.ndarray):
        import subpixel.frameworks.numpy as numpy_adapter

        return numpy_adapter
    if "jax" in sys.modules and isinstance(array, sys.modules["jax"].Array):
        import subpixel.frameworks.jax as jax_adapter

        return jax_adapter
    raise TypeError(
        f"{name} must be a NumPy array, a PyTorch tensor or a JAX array, got {type(array).__name__}"
    )


def is_concrete() -> bool:
    """False while PyTorch traces, when comparing a size with a limit would constrain that size."""
    return "torch" not in sys.modules or not sys.modules["torch"].compiler.is_compiling()
