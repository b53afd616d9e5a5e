"""Find out which kernels some calls need, without compiling or running one."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from unittest import mock

import numpy as np

from subpixel.core import cache
from subpixel.cpu import isa, memory, native, views, work


@contextlib.contextmanager
def rehearsing(target: isa.Isa) -> Iterator[set[native.Kernel]]:
    """Yield a set to which calls add their kernels, as planned for ``target``.

    Their results are zeros. That holds for every thread, so nothing else may compute meanwhile.
    """
    kernels = set()

    def kernel(name: str, real: np.dtype, traits: object, records: Sequence[object]) -> None:
        kernels.add(native.Kernel(name, real.char, traits, tuple(map(type, records))))

    def mover(stored: str, real: np.dtype, writes: bool) -> int:
        kernel("move", real, (stored, writes), ())
        return 1

    def sequence() -> Callable[[bytes], int]:
        kernels.add(native.Kernel("sequence", "f", None, ()))
        return len

    with (
        mock.patch.object(isa, "current", lambda: target),
        mock.patch.multiple(native, kernel=kernel, mover=mover, sequence=sequence, address_of=id),
        mock.patch.object(memory, "empty", np.zeros),
        mock.patch.object(work, "start", lambda *_: None),
    ):
        _forget()
        try:
            yield kernels
        finally:
            _forget()


def _forget() -> None:
    cache.clear()
    memory.release()
    views._mover.cache_clear()
