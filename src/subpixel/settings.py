"""The two things a user can set: the backend and the number of threads."""

import contextlib
import functools
import numbers
import os
import pkgutil
import sys
import threading
from collections.abc import Callable, Iterator
from typing import Literal, get_args

Backend = Literal["cpu", "triton", "reference"]
BACKENDS = get_args(Backend)
MAX_THREADS = 1024
IMPORTED_BY = os.getpid()


class _Choice(threading.local):
    __slots__ = ()  # older releases of torch.compile then look for the attribute, and not in the class

    def __init__(self) -> None:
        self.backend = "auto"


choice = _Choice()
chosen_threads: int | None = None


def backend(name: Backend) -> contextlib.AbstractContextManager[None]:
    """Force a backend for the calls that this thread makes inside a ``with`` block.

    ``"cpu"`` is the CPU kernels, ``"triton"`` the GPU kernels and ``"reference"`` the plain
    array code. A forced backend that cannot take the arrays raises ``RuntimeError``; it never
    falls back. A backward pass uses the backend of its forward pass, wherever it runs.

    >>> with sp.backend("reference"):
    ...     result = sp.sample(np.ones((1, 1, 4)), np.array([[[0.5]]]))
    """
    if name not in BACKENDS:
        raise ValueError(f"backend name must be one of {BACKENDS}, got {name!r}")
    return _forced(name)


@contextlib.contextmanager
def _forced(name: str) -> Iterator[None]:
    previous, choice.backend = choice.backend, name
    try:
        with _jax_context()(name) if sys.modules.get("jax") else contextlib.nullcontext(), _one_thread():
            yield
    finally:
        choice.backend = previous


def _one_thread() -> contextlib.AbstractContextManager[object]:
    """Keep a GPU's backward pass on this thread, so that checkpointing recomputes with the same backend."""
    torch = sys.modules.get("torch")
    if torch is None or torch.compiler.is_compiling():
        return contextlib.nullcontext()
    return torch.autograd.set_multithreading_enabled(False)


@functools.cache
def _jax_context() -> Callable[[str], contextlib.AbstractContextManager[object]]:
    """Return a context that makes the choice part of the key under which ``jax.jit`` keeps a trace."""
    if hasattr(sys.modules["jax"], "make_user_context"):
        return sys.modules["jax"].make_user_context("auto")
    try:  # in older releases, labels on the operations are part of that key
        label = pkgutil.resolve_name("jax.experimental.xla_metadata:set_xla_metadata")
    except ImportError:  # a JAX whose arrays we refuse
        return contextlib.nullcontext
    return lambda name: label(subpixel_backend=name)


def set_num_threads(n: int | None) -> None:
    """Set how many threads the CPU kernels use, for the whole process.

    ``None`` restores the default: PyTorch's count for tensors, and otherwise ``OMP_NUM_THREADS``
    or the cores that this process may use. PyTorch's own setting is never changed.

    >>> sp.set_num_threads(1)  # in each worker of a data loader, for example
    """
    global chosen_threads
    if n is not None:
        if isinstance(n, bool) or not isinstance(n, numbers.Integral):
            raise TypeError(f"n must be an integer or None, got {n!r}")
        if not 1 <= n <= MAX_THREADS:
            raise ValueError(f"n must be from 1 to {MAX_THREADS}, got {n}")
    chosen_threads = None if n is None else int(n)


def num_threads(default: int | None = None) -> int:
    """Return the user's thread count, or else the framework's ``default``, or else the environment's."""
    if count := chosen_threads or default:
        return count
    outermost = os.environ.get("OMP_NUM_THREADS", "").partition(",")[0].strip()
    if outermost.isdecimal() and int(outermost) > 0:
        return min(int(outermost), MAX_THREADS)
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1
