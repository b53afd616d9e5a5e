"""What a backend makes of a pass: a list of steps, planned once for the layouts of the arrays.

An operator's ``cpu`` or ``gpu`` module only plans. Its ``forward`` and ``backward`` get *stand-ins*, which
have the shapes, strides and dtypes of the real arrays but no values. A step either launches a kernel or
calls a Python function, and only such a function may look at values.
"""

import abc
import functools
from collections.abc import Callable, Hashable, Sequence
from typing import TypeVar

from subpixel.core import cache, journal
from subpixel.core.record import Array, Step

T = TypeVar("T")


class Program(abc.ABC):
    backend: str  # the name of the operator's module that plans it

    def __init__(self) -> None:
        self.step: Step | None = None  # the pass that it computes, unless it is only part of one
        self._kept: list[object] = []
        self.outline: list[str] = []  # its strategy and its steps in words, for ``explain``

    def keep(self, table: T) -> T:
        """Keep alive something that the steps point to. The cache counts its size."""
        self._kept.append(table)
        return table

    @functools.cached_property
    def nbytes(self) -> int:
        """The size of the finished program's tables."""
        return cache.weigh(self._kept)

    def note(self, text: str) -> None:
        """Say for ``explain`` which strategy the next steps follow, or why another declined."""
        self.outline.append(text)

    @abc.abstractmethod
    def call(self, function: Callable[..., object], *arguments: object) -> None:
        """Add a step that calls ``function``, with the real arrays in place of the stand-ins."""

    @abc.abstractmethod
    def write(self, planner: Callable[..., None], *arguments: object, **options: object) -> None:
        """Have ``planner`` add its steps."""

    @abc.abstractmethod
    def parameter(self, array: Array) -> Array:
        """Return the stand-in for the next array that the program is run on."""

    @abc.abstractmethod
    def identity(self, array: Array) -> Hashable:
        """Return something that is equal for two arrays if they are views of the same elements."""

    def plan(self, step: Step, results: Sequence[Array | None], point: Sequence[Array | None]) -> None:
        """Plan a pass that fills the results that are not None, for arrays like these.

        Operands that are the same array get the same stand-in. No backend sees an empty array.
        """
        results, firsts = [None if x is None else self.parameter(x) for x in results], dict[Hashable, Array]()
        point = [None if x is None else firsts.setdefault(self.identity(x), self.parameter(x)) for x in point]
        self.step, operator, operands = step, step.operator, point[1:]
        arrays = operands if step.is_forward else [point[0], *[operands[index] for index in operator.read]]
        jet = {} if operator.jet(operands) is None else {"jet": True}
        if any(0 in array.shape for array in (*results, *arrays) if array is not None):
            for result in results:
                if result is not None:
                    self.call(assign, result, 0)
        elif step.is_forward:
            self.write(operator.module(self.backend).forward, results[0], *arrays, step.options, **jet)
        elif any(step.wanted):
            gradients = [results[1 + index] for index in operator.solved]
            self.write(operator.module(self.backend).backward, gradients, *arrays, step.options, **jet)
        journal.note(self)


def assign(target: Array, value: object) -> None:
    target[...] = value


def ceil_div(length: int, block: int) -> int:
    """Return how many blocks cover ``length``."""
    return -(-length // block)
