"""Changes to other libraries' objects, each recorded with its inverse."""

import dataclasses
import inspect
import sys
import warnings
from collections.abc import Callable, Sequence
from types import FunctionType, ModuleType
from typing import Any


@dataclasses.dataclass
class State:
    active: bool = False
    cuda: bool = False


state = State()
_undo: list[Callable[[], object]] = []


def on_undo(step: Callable[[], object]) -> None:
    _undo.append(step)


def undo_all() -> None:
    while _undo:
        _undo.pop()()


def set_attribute(owner: Any, name: str, value: Any) -> None:
    if name in vars(owner):
        previous = vars(owner)[name]
        on_undo(lambda: setattr(owner, name, previous))
    else:
        on_undo(lambda: delattr(owner, name) if name in vars(owner) else None)
    setattr(owner, name, value)


def rebind(original: Any, replacement: Any) -> None:
    """Replace ``original`` in every module that has taken it, under any name."""
    _rebind(original, replacement)
    on_undo(lambda: _rebind(replacement, original))


def _rebind(old: Any, new: Any) -> None:
    for module in list(sys.modules.values()):
        if issubclass(type(module), ModuleType):
            names = object.__getattribute__(module, "__dict__")  # does not wake a lazy module
            names.update({name: new for name, value in list(names.items()) if value is old})


def swap_code(function: FunctionType, body: Callable[..., Any]) -> None:
    """Make ``function`` itself run the code of ``body``, so that every reference to it follows.

    It keeps its own globals and defaults: ``body`` must use no global name.
    """
    code = function.__code__
    on_undo(lambda: setattr(function, "__code__", code))
    function.__code__ = body.__code__.replace(co_name=code.co_name, co_qualname=code.co_qualname)


def copy_of(function: FunctionType) -> FunctionType:
    """A function that goes on doing what ``function`` does now."""
    copy = FunctionType(function.__code__, function.__globals__, None, function.__defaults__)
    copy.__annotations__, copy.__kwdefaults__ = function.__annotations__, function.__kwdefaults__
    return copy


def same_parameters(function: Any, replacement: Callable[..., Any]) -> bool:
    """Whether ``replacement`` was written for this version of ``function``. Warns if not."""

    def names(callable_: Any) -> Sequence[str]:
        return list(inspect.signature(callable_).parameters)

    if names(function) == names(replacement):
        return True
    warnings.warn(
        f"subpixel.patch() leaves {function.__module__}.{function.__qualname__} alone: "
        f"it takes {names(function)}, expected {names(replacement)}",
        stacklevel=2,
    )
    return False
