"""The record that describes an operator to the frameworks, and the table of all records."""

import enum
import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeAlias

from subpixel.core import first_use
from subpixel.core.floats import keyed_options
from subpixel.core.layout import is_channels_last

Array: TypeAlias = Any
"""A NumPy array, a PyTorch tensor or a JAX array."""

Shape: TypeAlias = tuple[int, ...]


class Role(enum.IntEnum):
    """How the result depends on an operand."""

    LINEAR = enum.auto()
    SOURCE = enum.auto()  # linearly, and the backward kernel computes only this gradient, from its shape
    POSITION = enum.auto()  # it says where to sample
    BIAS = enum.auto()  # it is added to each channel
    CONSTANT = enum.auto()  # there is no derivative


class Operand(NamedTuple):
    """Describes one of the arrays that an operator takes."""

    name: str
    role: Role = Role.LINEAR
    shared: bool = False  # it lacks the axis of items, as a weight does
    image: bool = False  # it has channels on axis 1, and follows ``data_format``
    autocast: bool = False  # PyTorch's autocast narrows it
    jet_rank: int | None = None  # at this rank it is a jet: see ``subpixel.rules.bilinear``
    # From its shape and strides, whether its gradient is channels-last. By default, if it is so itself.
    gradient_layout: Callable[[Shape, Shape], bool] = lambda shape, strides: is_channels_last(strides)
    any_byte_order: bool = False  # the CPU kernels read it as it lies, so that a memory map is not copied
    switch: str | None = None  # the public flag without which it has no gradient


class Like(NamedTuple):
    """Stands for a source whose values are not needed."""

    shape: Shape
    channels_last: bool


@dataclass(frozen=True, eq=False)
class Operator:
    """Functions here take the checked options, and then the operands' shapes: None for an absent one."""

    name: str
    package: str  # the folder, which has a module for each of ``backends`` and one of ``samples``
    backends: tuple[str, ...]  # "reference", "cpu", "gpu", "host", "onnx"
    operands: tuple[Operand, ...]
    options: Any  # a NamedTuple class
    # Of the forward and backward PyTorch operators. Exported programs hold them, so they never change.
    schemas: tuple[str, str]
    rule: Any  # a subclass of ``subpixel.rules.hessian.Rule``
    shape: Callable[..., Shape]  # of the result
    fits: Callable[..., bool]  # the least that kernels need of the shapes: they check no bounds
    multiplications: Callable[..., int]  # of a forward pass, for FLOP counters
    # From the options and the first operand's strides, whether the result is channels-last in memory.
    channels_last: Callable[[Any, Shape], bool] = lambda options, strides: is_channels_last(strides)
    # From the options and the result's rank, an axis along which items are independent, or None.
    item_axis: Callable[[Any, int], int | None] = lambda options, rank: 0
    sizing: tuple[str, ...] = ("scales",)  # the options whose floats ``shape`` reads
    # The options that the CPU plans for, in which examples replace the floats that `Program.derived` reads.
    without_numbers: Callable[[Any], Any] = lambda options: options
    solved: tuple[int, ...] = field(init=False)  # the operands whose gradients the backward kernel computes
    read: tuple[int, ...] = field(init=False)  # the operands that the backward kernel reads
    _by_role: dict[Role, tuple[int, ...]] = field(init=False, repr=False)

    def __post_init__(self) -> None:
        roles = list(enumerate(operand.role for operand in self.operands))
        by_role = {role: tuple(index for index, own in roles if own is role) for role in Role}
        object.__setattr__(self, "_by_role", by_role)
        object.__setattr__(
            self, "solved", self.having(Role.SOURCE) or self.having(Role.LINEAR, Role.POSITION)
        )
        object.__setattr__(self, "read", self.having(Role.LINEAR, Role.POSITION, Role.CONSTANT))

    def module(self, name: str) -> Any:
        """Return a module of the operator's folder, which is imported on first use."""
        if name not in self.backends and name != "samples":
            raise RuntimeError(f"{self.name} needs the backend {name!r} here, but has only {self.backends}")
        return _module(self.package, name)

    def having(self, *roles: Role) -> tuple[int, ...]:
        if len(roles) == 1:
            return self._by_role[roles[0]]
        return tuple([index for index, operand in enumerate(self.operands) if operand.role in roles])

    def jet(self, operands: Sequence[Any]) -> int | None:
        """Return the index of the operand that is a jet, if one is."""
        for index, operand in enumerate(self.operands):
            if (
                operand.jet_rank
                and operands[index] is not None
                and len(operands[index].shape) == operand.jet_rank
            ):
                return index
        return None

    def result_shape(self, operands: Sequence[Any], options: Any) -> Shape:
        return self.shape(options, *shapes_of(operands))

    def check(self, operands: Sequence[Any], options: Any, grad: Any = None) -> None:
        """Raise unless the arrays fit together. A traced or saved program skips the public checks."""
        shapes = shapes_of(operands)
        try:
            fit = self.fits(options, *shapes)
            fit = fit and (grad is None or tuple(grad.shape) == self.shape(options, *shapes))
        except (ValueError, IndexError, ZeroDivisionError):  # a wrong rank, or an axis of length 0
            fit = False
        if not fit:
            raise ValueError(f"{self.name} cannot take arrays of shapes {shapes} with {options}")


class Step(NamedTuple):
    """One pass of an operator, at a *point*: the result's gradient, and then the operands.

    Its results line up with the point. The forward pass wants slot 0, the result, and the backward pass
    some of the others, the gradients. A slot that is absent, zero or not wanted holds None.
    """

    operator: Operator
    options: Any
    backend: str
    wanted: tuple[bool, ...]

    @classmethod
    def forward(cls, operator: Operator, options: Any, backend: str) -> "Step":
        return cls(operator, keyed_options(options), backend, (True,) + (False,) * len(operator.operands))

    @property
    def is_forward(self) -> bool:
        return self.wanted[0]


OPERATORS: dict[str, Operator] = {}
"""Importing ``subpixel`` fills this."""


def register(operator: Operator) -> Operator:
    OPERATORS[operator.name] = operator
    return operator


def shapes_of(arrays: Sequence[Any]) -> list[Shape | None]:
    return [None if array is None else tuple(array.shape) for array in arrays]


@functools.cache
def _module(package: str, name: str) -> Any:
    return first_use.module(f"{package}.{name}")
