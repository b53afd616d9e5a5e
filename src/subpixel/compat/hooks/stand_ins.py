"""Stand-ins: modules of ours that ``import`` returns for a compiled one that is absent or fails to load."""

import copy
import dataclasses
import functools
import importlib
import importlib.util
import inspect
import re
import sys
import warnings
from collections.abc import Callable, Iterator, Sequence
from importlib.abc import InspectLoader, Loader
from importlib.machinery import ExtensionFileLoader, ModuleSpec
from types import CodeType, ModuleType
from typing import Any, NoReturn

from subpixel.compat.hooks import counters, edits
from subpixel.compat.hooks.errors import Function, as_compiled
from subpixel.compat.hooks.imports import Hook
from subpixel.compat.hooks.router import UNREPORTED, Policy, route
from subpixel.compat.hooks.table import TARGETS, Target

_IMPORT_MACHINERY = ("importlib", "_frozen_importlib", "_frozen_importlib_external")


class StandIn(ModuleType):
    """A module that subpixel supplies. Asking for a name that it lacks raises an error that says so."""

    def __getattr__(self, name: str) -> NoReturn:
        raise AttributeError(f"subpixel's stand-in for {self.__name__} does not supply {name}")


def by_name(*functions: Function) -> dict[str, Function]:
    """Make a target's ``FUNCTIONS`` or ``EXTRAS`` of functions that have the names of the real module's."""
    return {function.__name__: function for function in functions}


def missing(module: str, name: str) -> Callable[..., NoReturn]:
    """Make a function that raises when called, for a name that must exist at import."""

    def refuse(*args: object, **kwargs: object) -> NoReturn:
        raise NotImplementedError(f"subpixel's stand-in for {module} does not supply {name}")

    return refuse


class Finder(Hook):
    """Gives ``import`` the stand-ins that the table lists."""

    def __init__(self) -> None:
        super().__init__([target.supplies for target in TARGETS])

    def adapt(self, name: str, spec: ModuleSpec | None) -> ModuleSpec | None:
        """Return a stand-in's spec for an absent module, or the real one, set to fall back to a stand-in."""
        target = _target(name)
        if target.importer_words and not _importer_has(target.importer_words, name.rpartition(".")[0]):
            return spec
        if spec is None or (spec.origin is None and target.importer_words):
            return ModuleSpec(_key(name), _StandInLoader(name))
        if spec.origin is None:  # a folder of that name keeps its modules and its files
            importlib.util.module_from_spec(spec)  # which gives the spec a loader
            self.intercept(spec, functools.partial(_fill_folder, name))
        elif target.kind != "python" and hasattr(spec.loader, "exec_module"):
            self.intercept(spec, functools.partial(_execute, copy.copy(spec)), _create)
        return spec


def _target(name: str) -> Target:
    return next(target for target in TARGETS if re.fullmatch(target.supplies, name))


def _key(name: str) -> str:
    """Return a stand-in's key in ``sys.modules``. A common name gets a suffix, to stay free for others."""
    return f"{name} for subpixel" if _target(name).importer_words and "." not in name else name


def _importer_has(patterns: tuple[str, ...], package: str) -> bool:
    """Say whether the importing code has a word for each pattern, and is in ``package`` if there is one."""
    frame, entered = inspect.currentframe(), False
    while frame is not None:
        inside = str(frame.f_globals.get("__name__")).partition(".")[0] in _IMPORT_MACHINERY
        if entered and not inside:
            words = set(_words(frame.f_code))
            return package in ("", frame.f_globals.get("__package__")) and all(
                any(re.fullmatch(pattern, word) for word in words) for pattern in patterns
            )
        frame, entered = frame.f_back, inside
    return False


def _words(code: CodeType) -> Iterator[str]:
    """Yield the names and strings of compiled Python code, and of the functions in it."""
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _words(constant)
        elif isinstance(constant, str):
            yield constant


class _StandInLoader(InspectLoader):
    """Loads the stand-in for an absent module. As for a compiled one, there is no code to show or to run."""

    def __init__(self, name: str) -> None:
        self.name = name

    def create_module(self, spec: ModuleSpec) -> ModuleType:
        return StandIn(self.name)

    def exec_module(self, module: ModuleType) -> None:
        _fill(self.name, module)

    def get_source(self, fullname: str) -> None:
        return None

    def is_package(self, fullname: str) -> bool:
        return False


def _create(loader: Loader, spec: ModuleSpec) -> ModuleType | None:
    """Create the real module, which links a binary, or an empty stand-in if that fails."""
    if isinstance(loader, ExtensionFileLoader):
        importlib.import_module("torch")  # it links to PyTorch's libraries
    try:
        return loader.create_module(spec)
    except Exception as error:  # a mismatched binary fails in many ways
        _warn(spec.name, error)
        return StandIn(spec.name)


def _execute(found: ModuleSpec, loader: Loader, module: ModuleType) -> None:
    """Run the real module. If that fails, or it is someone else's of that name, supply the stand-in."""
    name, target, works = found.name, _target(found.name), False
    try:
        if not (isinstance(module, StandIn) and isinstance(loader, ExtensionFileLoader)):
            loader.exec_module(module)
            works = True
    except Exception as error:
        if target.kind != "library" and not _is_broken_build(name, loader, error):
            raise
        _warn(name, error)
    loaded = sys.modules.get(name, module)  # an egg puts its binary in its own place
    if works and (not target.importer_words or hasattr(loaded, target.marker)):
        _adopt(name, loaded)
    elif _key(name) != name and sys.modules.get(name) is module and module.__spec__ is not None:
        # This importer alone gets the stand-in: ``import`` returns what is filed under the spec's name.
        module.__spec__.name, module.__spec__ = _key(name), found
        if not works:
            del sys.modules[name]
        supply(name)
    else:
        _fill(name, module)


def _is_broken_build(name: str, loader: Loader, error: Exception) -> bool:
    """Say whether an error comes from a binary, or from a Python file that loads one as an egg's does."""
    if isinstance(error, SyntaxError):
        return False
    code = getattr(loader, "get_code", lambda name: None)(name)
    if code is None or "__bootstrap__" in code.co_names:
        return True
    return isinstance(error, (ImportError, OSError)) and not isinstance(error, ModuleNotFoundError)


def _warn(name: str, error: Exception) -> None:
    warnings.warn(f"{name} failed to load ({error}); subpixel stands in for it", stacklevel=2)


def supply(name: str) -> ModuleType:
    """Put a new stand-in for the named module into ``sys.modules``, and return it."""
    spec = ModuleSpec(_key(name), _StandInLoader(name))
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    _fill(name, module)
    return module


def _fill_folder(name: str, loader: Loader, module: ModuleType) -> None:
    module.__file__ = None  # as ``import`` leaves it in a namespace package
    _fill(name, module)


def _fill(name: str, module: ModuleType) -> None:
    """Turn ``module`` into the stand-in, which can be imported until ``unpatch()``."""
    file, key, (package, _, child) = _target(name).load(), _key(name), name.rpartition(".")
    module.__class__ = StandIn
    vars(module).update(getattr(file, "EXTRAS", {}))
    for each, ours in getattr(file, "FUNCTIONS", {}).items():
        counted = counters.counted(f"{name}.{each}", as_compiled(ours))
        setattr(module, each, edits.known_as(counted, name, each))
    if hasattr(file, "prepare"):
        file.prepare(works=False)

    @edits.undo.callback
    def withdraw() -> None:
        if sys.modules.get(key) is module:
            del sys.modules[key]
        if getattr(sys.modules.get(package), "__dict__", {}).get(child) is module:
            delattr(sys.modules[package], child)


def is_served(module: object) -> bool:
    """Say whether subpixel does the work of this compiled module: it is a stand-in, or is to be replaced."""
    return edits.state.active and (isinstance(module, StandIn) or edits.state.replace_extensions)


@dataclasses.dataclass(eq=False)
class WhileServed(Policy):
    """The policy that gives subpixel every call, on any device, for as long as it serves ``module``."""

    module: object

    def why_left(self, arguments: Sequence[object]) -> str | None:
        return None if is_served(self.module) else UNREPORTED


def adopt_loaded_modules() -> None:
    """Apply ``replace_extensions`` to the repositories' compiled modules that have been imported already."""
    for name in list(filter(Finder().covers, list(sys.modules))):
        _adopt(name, sys.modules.get(name))


def _adopt(name: str, module: object) -> None:
    """Leave a repository's working module alone; or if asked, route its operators and keep the rest."""
    target = _target(name)
    if isinstance(module, StandIn) or target.marker not in dir(module):
        return
    is_routed = hasattr(getattr(module, target.marker), "routed_by_subpixel")
    if not edits.state.replace_extensions:
        counters.left(name, "its compiled module works")
        if not is_routed:
            return
    file = target.load()
    for each, ours in file.FUNCTIONS.items():
        if hasattr(module, each) and not is_routed:
            routed = route(getattr(module, each), as_compiled(ours), WhileServed(module), f"{name}.{each}")
            vars(routed)["routed_by_subpixel"] = True
            edits.set_attribute(module, each, edits.known_as(routed, name, each))
    if hasattr(file, "prepare"):
        file.prepare(works=True)


def bind_import(module: ModuleType, name: str, compiled: str) -> ModuleType:
    """Return the compiled module that ``module`` calls ``name``. Bind it if its import had failed earlier."""
    if name not in vars(module):
        edits.set_attribute(module, name, importlib.import_module(compiled))
    return vars(module)[name]


def bypass_function(module: ModuleType, name: str, ours: Function, compiled: ModuleType) -> None:
    """Call ``ours`` in place of the module's ``name = Function.apply``, while ``compiled`` is served."""
    theirs: Any = vars(module).get(name)
    function_class = getattr(theirs, "__self__", None)
    if is_served(compiled) and isinstance(function_class, type):
        routed = route(theirs, as_compiled(ours), WhileServed(compiled), f"{module.__name__}.{name}")
        edits.replace_apply(module, function_class, routed)
