"""The sizes of a call, and what its planners share."""

import enum
import math
from typing import Any, NamedTuple

import numpy as np

from subpixel.cpu import isa, views, work
from subpixel.cpu.program import Program
from subpixel.ops.conv_transpose.cpu.records import Axis

MOST_BYTES = 8 << 20  # of a worker's private memory


class Pass(enum.Enum):
    FORWARD = enum.auto()
    INPUT = enum.auto()  # its gradient
    WEIGHT = enum.auto()


class Problem(NamedTuple):
    """The arrays are a program's stand-ins with three axes. A gradient takes its array's place."""

    program: Program
    step: Pass
    real: np.dtype
    threads: int
    groups: int
    axes: tuple[Axis, Axis]
    input: np.ndarray
    weight: np.ndarray
    result: np.ndarray
    bias: np.ndarray | None = None

    @property
    def lanes(self) -> int:
        return isa.current().lanes(self.real.itemsize)

    @property
    def products(self) -> int:
        """The multiplications, in vectors."""
        return math.prod((*self.input.shape, *self.weight.shape[1:])) // self.lanes

    @property
    def workers(self) -> int:
        moved = self.input.size + self.result.size + self.weight.size
        return views.workers(self.threads, self.products + 8 * moved // self.lanes)

    def table(self, numbers: Any) -> int:
        """The address of integers that live as long as the program."""
        return self.program.table(np.array(numbers, np.int64, order="C"))

    def launch(self, name: str, tasks: int, *records: Any, **options: int) -> None:
        options = {"workers": self.workers} | options
        self.program.add(work.prepare(f"{__package__}.{name}", self.real, tasks, records, **options))

    def teams(self, jobs: int, parts: int = 1) -> int:
        """How many sums of the weight's gradient to keep apart."""
        workers, size = self.workers, self.weight.size * self.real.itemsize
        wanted = 1 if workers == 1 else -(-2 * workers // parts)
        return max(min(jobs, wanted, workers * MOST_BYTES // 2 // size), 1)

    def add_up(self, out: np.ndarray, start: int, teams: int, step: int = 0) -> None:
        """Write the sum of each team's reals, which have the axes of ``out``, with ``step`` for the last."""
        self.program.add(views.summing(out, start, self.real, teams, step or out.shape[2], self.threads))


def is_planar(array: np.ndarray) -> bool:
    return array.shape[1] == 1 or abs(array.strides[2]) <= abs(array.strides[1])


def ceil(value: int, unit: int) -> int:
    """How many units it takes to hold ``value``."""
    return -(-value // unit)


def even(total: int, most: int) -> int:
    """The size of the fewest equal pieces that are no larger than ``most``."""
    return ceil(total, ceil(total, max(most, 1)))
