"""Keeps the patch from slowing down a program whose own resampling is short, or runs in many processes."""

import collections
import contextlib
import multiprocessing
import os
from collections.abc import Iterator

from subpixel import settings
from subpixel.core import first_use

IMPORTING, LOADING, COMPILING = 0.15, 0.01, 2.0  # rough seconds that our first call of a kind may take
NOT_REPAID = "too little work so far to repay loading or compiling the kernels"
OTHER_BACKEND = "another backend than the CPU's kernels is forced"


class WarmUp:
    """Leaves each kind of call to the original until the time spent there would have paid for our first."""

    def __init__(self) -> None:
        self.spent: collections.defaultdict[object, float] = collections.defaultdict(float)
        self.loaded: set[object] = set()
        self.is_compiled: dict[object, bool] = {}

    def is_repaid(self, kind: object, seconds: float) -> bool:
        """Count a call that would take the original so many seconds, and say whether we should take it."""
        if kind in self.loaded:
            return True
        self.spent[kind] += seconds
        if self.spent[kind] < LOADING or not (self.loaded or sum([*self.spent.values()]) >= IMPORTING):
            return False
        if kind not in self.is_compiled:
            self.is_compiled[kind] = first_use.run(_marker, kind, False)
        return self.is_compiled[kind] or self.spent[kind] >= COMPILING

    def finish(self, kind: object) -> None:
        """Note that we have run a call of this kind."""
        if kind not in self.loaded:
            self.loaded.add(kind)
            if not self.is_compiled.get(kind):
                first_use.run(_marker, kind, True)


def _marker(kind: object, writes: bool) -> bool:
    """Read or write the entry of the kernel cache which says that a kind of call has been compiled.

    A wheel carries the usual kernels, so there every kind counts as compiled.
    """
    from subpixel.cpu import cache

    name = cache.entry_name(f"patched {kind}", ["subpixel.cpu.kernels.compiler"])
    if writes:
        with contextlib.suppress(OSError, RuntimeError):
            cache.write(cache.folder() / name, b"compiled")
    return cache.CARRIED.is_dir() or cache.find(name) is not None


def takes_one_thread() -> bool:
    """Say whether this is a worker process, whose siblings use the other cores, and no count is set."""
    is_chosen = settings.chosen_threads is not None or "OMP_NUM_THREADS" in os.environ
    return not is_chosen and multiprocessing.parent_process() is not None


@contextlib.contextmanager
def fair_threads() -> Iterator[None]:
    """Run the block on one thread if :func:`takes_one_thread`."""
    with contextlib.ExitStack() as undo:
        if takes_one_thread():
            settings.set_num_threads(1)
            undo.callback(settings.set_num_threads, None)
        yield
