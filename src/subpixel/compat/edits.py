"""Changes to other libraries' objects, each recorded with its inverse."""

import dataclasses
import inspect
import sys
import warnings
from collections.abc import Callable, Sequence
from types import FunctionType, ModuleType
from typing import Any

from subpixel.compat import tally


@dataclasses.dataclass
class State:
    active: bool = False
    cuda: bool = False
    functional: bool = False
    replace_extensions: bool = False


state = State()
ROUTES: dict[str, Callable[..., Any]] = {}
_REDIRECTED = "<subpixel.patch>"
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


def redirect(function: FunctionType, route: Callable[[FunctionType], Callable[..., Any]]) -> None:
    """Make ``function`` itself call ``route(a copy of it)``, so that every reference to it follows.

    It keeps its name, defaults, signature and source, and so it pickles and compares as before.
    """
    code, key = function.__code__, f"{function.__module__}.{function.__qualname__}"
    copy = FunctionType(code, function.__globals__, None, function.__defaults__, function.__closure__)
    copy.__annotations__, copy.__kwdefaults__ = function.__annotations__, function.__kwdefaults__
    ROUTES[key] = route(copy)

    # The code runs with the function's own globals and closure. Its text holds only identifiers and a repr.
    parameters, cells = ", ".join(code.co_varnames[: code.co_argcount]), ", ".join(code.co_freevars)
    source = (
        f"def outer({cells}):\n"
        f"  def entry({parameters}):\n"
        f"    if False: ({cells})\n"
        f"    from {__name__} import ROUTES\n"
        f"    return ROUTES[{key!r}]({parameters})\n"
        "  return entry"
    )
    names: dict[str, Any] = {}
    exec(compile(source, _REDIRECTED, "exec"), names)
    on_undo(lambda: setattr(function, "__code__", code))
    function.__code__ = names["outer"](*code.co_freevars).__code__.replace(co_name=code.co_name)
    set_attribute(function, "__wrapped__", copy)
    set_attribute(function, "__prepare_scriptable__", lambda: copy)  # what TorchScript compiles


def full_name(function: Any) -> str:
    named = getattr(function, "__self__", function)  # every Function's ``apply`` has the same name
    return f"{getattr(named, '__module__', '')}.{getattr(named, '__qualname__', type(named).__name__)}"


def is_redirected(function: Any) -> bool:
    """One module may have taken the function from another."""
    if getattr(getattr(function, "__code__", None), "co_filename", None) == _REDIRECTED:
        return True
    return hasattr(function, "__wrapped__") and is_redirected(function.__wrapped__)


def same_parameters(function: Any, replacement: Callable[..., Any], name: str = "") -> bool:
    """Whether ``replacement`` was written for this version of ``function``. Warns if not."""

    def names(callable_: Any) -> Sequence[str]:
        parameters = inspect.signature(callable_).parameters.values()
        return [
            each.name if each.kind == each.POSITIONAL_OR_KEYWORD else f"*{each.name}" for each in parameters
        ]

    if names(function) == names(replacement):
        return True
    tally.left(name or full_name(function), "its signature is not the one that subpixel knows")
    warnings.warn(
        f"subpixel.patch() leaves {full_name(function)} alone: "
        f"it takes {names(function)}, expected {names(replacement)}",
        stacklevel=2,
    )
    return False
