"""Find an array's adapter. No framework is imported that the user has not imported, NumPy included."""

import sys
from collections.abc import Iterable
from typing import Any

from subpixel.core import first_use
from subpixel.core.record import Array


def of(name: str, array: Array, others: Iterable[Any] = ()) -> Any:
    """The adapter for ``array``. As in JAX itself, NumPy arrays go with JAX arrays among ``others``."""
    if _is(array, "torch", "Tensor"):
        _load("subpixel.frameworks.torch.adapter")
        import subpixel.frameworks.torch.adapter as torch_adapter

        return torch_adapter
    is_numpy = _is(array, "numpy", "ndarray")
    if "jax" in sys.modules and any(
        _is(each, "jax", "Array") for each in (others if is_numpy else [array]) if each is not None
    ):
        _load("subpixel.frameworks.jax.adapter")
        import subpixel.frameworks.jax.adapter as jax_adapter

        return jax_adapter
    if is_numpy:
        _load("subpixel.frameworks.numpy")
        import subpixel.frameworks.numpy as numpy_adapter

        return numpy_adapter
    raise TypeError(
        f"{name} must be a NumPy array, a PyTorch tensor or a JAX array, got {type(array).__name__}"
    )


def _load(name: str) -> None:
    """Import a module safely, ahead of the import statement that ``torch.compile`` can follow."""
    if is_concrete():
        first_use.module(name)


def _is(array: Any, package: str, kind: str) -> bool:
    """A package may be half imported, or blocked by a None in ``sys.modules``."""
    return isinstance(array, getattr(sys.modules.get(package), kind, ()))


def is_tensor(value: Any) -> bool:
    return _is(value, "torch", "Tensor")


def is_masked(array: Any) -> bool:
    """Whether it is a masked array of NumPy that hides values."""
    return (
        _is(array, "numpy", "ndarray")
        and hasattr(array, "mask")
        and "numpy.ma" in sys.modules
        and sys.modules["numpy.ma"].is_masked(array)
    )


def is_concrete() -> bool:
    """False while PyTorch compiles, when comparing a size with a limit would constrain that size."""
    torch = sys.modules.get("torch")
    return torch is None or not torch.compiler.is_compiling()


def is_tracing() -> bool:
    """Whether ``torch.jit.trace`` is recording. Shapes then hold tensors, which the trace follows."""
    torch = sys.modules.get("torch")
    return torch is not None and torch.jit.is_tracing()


def proxy_among(arguments: Any) -> Any:
    """A value that ``torch.fx`` is tracing, from nested lists, tuples and dicts; or None."""
    proxies: list[Any] = []
    if sys.modules.get("torch") and is_concrete():
        sys.modules["torch"].fx.node.map_aggregate(arguments, proxies.append)
    return next((value for value in proxies if _is(value, "torch.fx", "Proxy")), None)
