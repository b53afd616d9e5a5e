"""What Triton says of the current GPU."""

import functools
from collections.abc import Callable
from typing import Any

import triton
from triton.backends.compiler import GPUTarget
from triton.runtime import driver

INTERPRETED = bool(triton.knobs.runtime.interpret)
_IMAGINED = GPUTarget("cuda", 90, 32)


def index() -> Any:
    return None if INTERPRETED else driver.active.get_current_device()


def stream_getter() -> Callable[[], int]:
    """Return the function that gives the current stream of what is now the current device."""
    return functools.partial(driver.active.get_current_stream, index())


def target() -> Any:
    """Return Triton's description of the current GPU: its ``backend``, ``arch`` and ``warp_size``."""
    return _IMAGINED if INTERPRETED else _target(index())


def has_vector_atomics() -> bool:
    return target().backend == "cuda" and target().arch >= 90


@functools.cache
def _target(device: Any) -> Any:
    return driver.active.get_current_target()
