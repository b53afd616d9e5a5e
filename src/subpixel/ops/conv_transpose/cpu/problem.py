"""The sizes of a pass, and the interface of the strategies that can plan it."""

import abc
import enum
import math
from typing import NamedTuple, TypeVar

import numpy as np
from numpy.typing import ArrayLike

from subpixel.core.program import ceil_div
from subpixel.cpu import isa, views, work
from subpixel.cpu.program import Program
from subpixel.cpu.records import View
from subpixel.ops.conv_transpose.cpu.records import ConvAxis

T = TypeVar("T")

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
    axes: tuple[ConvAxis, ConvAxis]
    input: np.ndarray
    weight: np.ndarray
    result: np.ndarray
    bias: np.ndarray | None = None

    @property
    def is_forward(self) -> bool:
        return self.step is Pass.FORWARD

    @property
    def lanes(self) -> int:
        return isa.current().lanes(self.real.itemsize)

    @property
    def workers(self) -> int:
        products = math.prod((*self.input.shape, *self.weight.shape[1:]))
        moved = self.input.size + self.result.size + self.weight.size
        return views.workers(self.threads, products // self.lanes + 8 * moved // self.lanes)

    def source_and_target(self, of_input: T, of_result: T) -> tuple[T, T]:
        return (of_input, of_result) if self.is_forward else (of_result, of_input)

    def view(self, array: np.ndarray) -> View:
        """Describe one of the arrays to a kernel. The view writes if this pass computes that array."""
        computed = {Pass.FORWARD: self.result, Pass.INPUT: self.input, Pass.WEIGHT: self.weight}[self.step]
        return views.view(array, self.real, array is computed)

    def table(self, numbers: ArrayLike) -> int:
        """Return the address of integers that live as long as the program."""
        return self.program.table(np.array(numbers, np.int64, order="C"))

    def launch(self, name: str, tasks: int, *records: tuple[object, ...], **options: int) -> None:
        options = {"workers": self.workers} | options
        self.program.add(work.prepare(f"{__package__}.{name}", self.real, tasks, records, **options))

    def teams(self, jobs: int, parts: int = 1) -> int:
        """Return how many partial sums of the weight's gradient to keep apart."""
        workers, size = self.workers, self.weight.size * self.real.itemsize
        wanted = 1 if workers == 1 else ceil_div(2 * workers, parts)
        return max(min(jobs, wanted, workers * MOST_BYTES // 2 // size), 1)

    def add_up(self, out: np.ndarray, start: int, teams: int, step: int = 0) -> None:
        """Write the sum of each team's reals, which have the axes of ``out``, with ``step`` for the last."""
        self.program.add(views.summing(out, start, self.real, teams, step or out.shape[2], self.threads))


class Strategy(abc.ABC):
    """One way to compute a pass. Making one only chooses sizes, and adds nothing to the program."""

    name: str

    def __init__(self, problem: Problem) -> None:
        self.problem = problem

    def declines(self) -> str | None:
        """Return the reason why it cannot take the pass, if there is one."""
        return None

    @abc.abstractmethod
    def cost(self) -> float:
        """Estimate the work, in multiplications of vectors."""

    @abc.abstractmethod
    def add_launches(self) -> None:
        """Add the steps that compute the pass to the problem's program."""


def is_planar(array: np.ndarray) -> bool:
    return array.shape[1] == 1 or abs(array.strides[2]) <= abs(array.strides[1])


def even_size(total: int, most: int) -> int:
    """Return the size of the fewest equal pieces that are no larger than ``most``."""
    return ceil_div(total, ceil_div(total, max(most, 1)))
