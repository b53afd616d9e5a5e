"""Find an array's adapter. No framework is imported that the user has not imported, NumPy included."""

import sys
from collections.abc import Iterable
from typing import Any

from subpixel.core import first_use
from subpixel.core.call import Framework
from subpixel.frameworks.compiling import is_concrete


def of(name: str, array: object, others: Iterable[object] = ()) -> Framework:
    """Return the adapter for ``array``. As in JAX, NumPy arrays go with JAX arrays among ``others``."""
    # `first_use` imports safely, but torch.compile can follow only an import statement.
    if is_instance(array, "torch", "Tensor"):
        if is_concrete():
            return first_use.module("subpixel.frameworks.torch.adapter")
        import subpixel.frameworks.torch.adapter as torch_adapter

        return torch_adapter
    is_numpy = is_instance(array, "numpy", "ndarray")
    candidates = others if is_numpy else [array]
    if candidates and "jax" in sys.modules and any(is_instance(each, "jax", "Array") for each in candidates):
        if is_concrete():
            return first_use.module("subpixel.frameworks.jax.adapter")
        import subpixel.frameworks.jax.adapter as jax_adapter

        return jax_adapter
    if is_numpy:
        if is_concrete():
            return first_use.module("subpixel.frameworks.numpy")
        import subpixel.frameworks.numpy as numpy_adapter

        return numpy_adapter
    raise TypeError(
        f"{name} must be a NumPy array, a PyTorch tensor or a JAX array, got {type(array).__name__}"
    )


def is_instance(array: object, package: str, kind: str) -> bool:
    """Check for a class without importing its package, which may be half imported or blocked by a None."""
    return isinstance(array, getattr(sys.modules.get(package), kind, ()))


def is_tensor(value: object) -> bool:
    return is_instance(value, "torch", "Tensor")


def is_masked(array: object) -> bool:
    """Say whether it is a masked array of NumPy that hides values."""
    return (
        is_instance(array, "numpy", "ndarray")
        and hasattr(array, "mask")
        and "numpy.ma" in sys.modules
        and sys.modules["numpy.ma"].is_masked(array)
    )


def is_tracing() -> bool:
    """Say whether ``torch.jit.trace`` is recording. Shapes then hold tensors, which the trace follows."""
    torch = sys.modules.get("torch")
    return torch is not None and torch.jit.is_tracing()


def proxy_among(arguments: object) -> Any:
    """Return a value that ``torch.fx`` is tracing from nested lists, tuples and dicts, or None."""
    proxies: list[object] = []
    if sys.modules.get("torch") and is_concrete():
        sys.modules["torch"].fx.node.map_aggregate(arguments, proxies.append)
    return next((value for value in proxies if is_instance(value, "torch.fx", "Proxy")), None)
