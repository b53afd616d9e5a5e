"""The options of the current patch, and changes to other libraries' objects that ``unpatch()`` undoes."""

import contextlib
import dataclasses
import inspect
import sys
import warnings
from collections.abc import Callable
from types import FunctionType, ModuleType

from subpixel.compat.hooks import counters
from subpixel.compat.hooks.errors import Function


@dataclasses.dataclass
class State:
    """Whether a patch is in force, and the options of the latest."""

    active: bool = False
    cuda: bool = False
    functional: bool = False
    replace_extensions: bool = False


state = State()
undo = contextlib.ExitStack()  # closing it reverts every change
undo_functional = contextlib.ExitStack()  # but for those of ``functional=True``, which may end sooner
ROUTES: dict[str, Function] = {}  # what each redirected function calls, by its full name
_REDIRECTED = "<subpixel.patch>"
_pending_rebinds: list[tuple[object, object]] = []


def set_attribute(owner: object, name: str, value: object, until: contextlib.ExitStack = undo) -> None:
    """Set an attribute until a stack is closed, which by default is the one that ``unpatch()`` closes."""
    if name in vars(owner):
        until.callback(setattr, owner, name, vars(owner)[name])
    else:
        until.callback(lambda: delattr(owner, name) if name in vars(owner) else None)
    setattr(owner, name, value)


def rebind(original: object, replacement: object) -> None:
    """Replace ``original`` in every module that has taken it under any name, once the current edits end."""
    _pending_rebinds.append((original, replacement))


def finish_rebinds() -> None:
    """Carry out the pending :func:`rebind` calls together, since each search of all modules is slow."""
    if pairs := [_pending_rebinds.pop() for _ in list(_pending_rebinds)]:
        _rebind(pairs)
        undo.callback(_rebind, [(new, old) for old, new in pairs])


def _loaded_modules() -> list[object]:
    return list(sys.modules.values())


def _rebind(pairs: list[tuple[object, object]]) -> None:
    """In the globals of every loaded module, exchange the first object of each pair for the second."""
    new = {id(old): new for old, new in pairs}
    for module in _loaded_modules():
        if issubclass(type(module), ModuleType):
            names = object.__getattribute__(module, "__dict__")  # does not wake a lazy module
            if not new.keys().isdisjoint(map(id, names.values())):  # far quicker than the loop
                names.update({name: new[id(old)] for name, old in list(names.items()) if id(old) in new})


def known_as(function: Function, module: str, name: str) -> Function:
    """Give a wrapper the name under which pickle can find it, and return it."""
    function.__module__, function.__name__, function.__qualname__ = module, name, name
    return function


def replace_apply(module: ModuleType, function_class: type, replacement: Function) -> None:
    """Replace the ``apply`` of an ``autograd.Function``, and its module's ``name = Function.apply`` too."""
    for name, value in list(vars(module).items()):
        if getattr(value, "__self__", None) is function_class:
            rebind(value, known_as(replacement, module.__name__, name))
    set_attribute(function_class, "apply", staticmethod(replacement))


def redirect(function: FunctionType, route: Callable[[FunctionType], Function]) -> None:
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
    names: dict[str, Function] = {}
    exec(compile(source, _REDIRECTED, "exec"), names)
    undo.callback(setattr, function, "__code__", code)
    function.__code__ = names["outer"](*code.co_freevars).__code__.replace(co_name=code.co_name)
    set_attribute(function, "__wrapped__", copy)
    set_attribute(function, "__prepare_scriptable__", lambda: copy)  # what TorchScript compiles


def is_redirected(function: object) -> bool:
    """Say whether :func:`redirect` has had this function, perhaps through another module that imports it."""
    if getattr(getattr(function, "__code__", None), "co_filename", None) == _REDIRECTED:
        return True
    return hasattr(function, "__wrapped__") and is_redirected(function.__wrapped__)


def same_parameters(function: Function, replacement: Function, name: str) -> bool:
    """Say whether ``replacement`` suits this version of ``function``. If not, warn and report it."""
    theirs, ours = (
        [("" if each.kind == each.POSITIONAL_OR_KEYWORD else "*") + each.name for each in parameters.values()]
        for parameters in (inspect.signature(function).parameters, inspect.signature(replacement).parameters)
    )
    if theirs != ours:
        counters.left(name, "its signature is not the one that subpixel knows")
        full_name = f"{function.__module__}.{getattr(function, '__qualname__', type(function).__name__)}"
        warnings.warn(
            f"subpixel.patch() leaves {full_name} alone: it takes {theirs}, expected {ours}", stacklevel=2
        )
    return theirs == ours
