"""The table of converters. A converter is a function whose signature says what it supports.

- Its positional parameters are the node's inputs. One annotated ``Tensor``, or not at all, is data;
  ``Fixed`` is a tensor that is never trained; ``Setting`` is one that has a gradient, but is seldom
  learned; ``Statistic`` is one that training updates in place.
  A sequence goes in such a place too. ``Passed`` arrives as it is held, perhaps as ``Sizes``.
  Any other annotation asks for Python numbers.
- Attributes arrive by keyword, with the defaults of the model's opset filled in. An attribute that
  later opsets turned into an input is thus one parameter. ``Literal`` lists the supported values.
  A subgraph arrives as a ``Body``, to call.
- An operator of another domain is named ``domain.Name``. The signature is then its only schema: attributes
  are keyword-only, with their types and defaults, and a tuple for the result counts the outputs.
- Keywords named in ``CONTEXT`` come from the loader, or from the running module.
"""

import enum
import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Annotated, Any, Literal, TypeVar, get_args, get_origin

from torch import Tensor

CONTEXT = ("opset", "outputs", "steady", "training", "device")


class Role(enum.Enum):
    DATA = enum.auto()
    FIXED = enum.auto()
    SETTING = enum.auto()
    STATISTIC = enum.auto()
    NUMBERS = enum.auto()
    PASSED = enum.auto()


Fixed = Annotated[Tensor, Role.FIXED]
Setting = Annotated[Tensor, Role.SETTING]
Statistic = Annotated[Tensor, Role.STATISTIC]
Passed = Annotated[Any, Role.PASSED]
Ints = list[int]
Floats = list[float]
_ROLES: dict[object, Role] = {
    **dict.fromkeys((inspect.Parameter.empty, Tensor, Tensor | None), Role.DATA),
    **dict.fromkeys((Fixed, Fixed | None), Role.FIXED),
    **dict.fromkeys((Setting, Setting | None), Role.SETTING),
    Statistic: Role.STATISTIC,
    Passed: Role.PASSED,
}

Function = TypeVar("Function", bound=Callable[..., object])
NodeFacts = Mapping[str, Any]  # a node's attributes, its context, and the ``ranks`` of its constant inputs
Objection = Callable[[NodeFacts], str | None]  # it returns what is unsupported about the node, if anything


@dataclass(frozen=True)
class Converter:
    function: Callable[..., Any]
    parameters: Mapping[str, inspect.Parameter]
    roles: tuple[Role, ...]  # the last one repeats for a variadic operator
    objection: Objection | None

    def role(self, slot: int) -> Role:
        return self.roles[min(slot, len(self.roles) - 1)]

    def accepts(self, attribute: str, value: object) -> bool:
        annotation = self.parameters[attribute].annotation
        return get_origin(annotation) is not Literal or value in get_args(annotation)


CONVERTERS: dict[str, Converter] = {}


def converts(*operators: str, objection: Objection | None = None) -> Callable[[Function], Function]:
    """Register the decorated function as the converter of these operators."""

    def register(function: Function) -> Function:
        parameters = inspect.signature(function).parameters
        inputs = [p for p in parameters.values() if p.kind != p.KEYWORD_ONLY]
        roles = tuple(_ROLES.get(p.annotation, Role.NUMBERS) for p in inputs)
        for operator in operators:
            CONVERTERS[operator] = Converter(function, parameters, roles, objection)
        return function

    return register


def register_all(functions: Mapping[str, Callable[..., object]]) -> None:
    """Register a family of converters, by operator."""
    for operator, function in functions.items():
        converts(operator)(function)


def scalar(value: Any) -> Any:
    """Return a number that a model gives either as a scalar or as a vector of one."""
    if isinstance(value, list):
        (value,) = value
    return value


def axis_index(axis: int, rank: int) -> int:
    """Check an axis, which may be negative, and return its index from the front."""
    if not -rank <= axis < rank:
        raise ValueError(f"axis {axis} is out of range for {rank} axes")
    return axis % rank
