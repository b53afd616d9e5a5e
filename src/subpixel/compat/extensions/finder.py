"""An import hook that gives a stand-in for a compiled module that is absent or fails to load."""

import copy
import functools
import importlib
import importlib.abc
import importlib.util
import inspect
import re
import sys
import warnings
from collections.abc import Callable, Iterator, Sequence
from importlib.machinery import ExtensionFileLoader, ModuleSpec
from types import CodeType, ModuleType
from typing import Any, NoReturn

from subpixel.compat import edits, tally
from subpixel.compat.errors import as_compiled
from subpixel.compat.extensions.table import EXTENSIONS, Extension
from subpixel.compat.imports import Hook

NAMES = re.compile("|".join(extension.name for extension in EXTENSIONS))
_MACHINERY = ("importlib", "_frozen_importlib", "_frozen_importlib_external")


class StandIn(ModuleType):
    def __getattr__(self, name: str) -> NoReturn:
        raise AttributeError(f"subpixel's stand-in for {self.__name__} does not supply {name}")


def missing(module: str, name: str) -> Callable[..., NoReturn]:
    """For a name that must exist at import."""

    def refuse(*args: Any, **kwargs: Any) -> NoReturn:
        raise NotImplementedError(f"subpixel's stand-in for {module} does not supply {name}")

    return refuse


class Finder(Hook):
    def find_spec(
        self, name: str, path: Sequence[str] | None = None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if not NAMES.fullmatch(name) or self not in sys.meta_path:
            return None
        extension = _extension(name)
        if extension.signs and not _is_wanted(name, extension.signs):
            return None
        real = self.later_spec(name, path, target)
        if real is None or (real.origin is None and extension.signs):
            return ModuleSpec(_filed(name), _StandInLoader(name))
        if real.origin is None:  # a folder of that name keeps its modules and its files
            importlib.util.module_from_spec(real)  # which gives the spec a loader
            self.intercept(real, functools.partial(_fill_folder, name))
        elif extension.compiled and hasattr(real.loader, "exec_module"):
            self.intercept(real, functools.partial(_execute, copy.copy(real)), _create)
        return real


def _filed(name: str) -> str:
    """``import`` files a module under its spec's name. So a common name stays free for other importers."""
    return f"{name} for subpixel" if _extension(name).signs and "." not in name else name


def _extension(name: str) -> Extension:
    return next(extension for extension in EXTENSIONS if re.fullmatch(extension.name, name))


def _is_wanted(name: str, signs: tuple[str, ...]) -> bool:
    """Whether the code that is asking for the module has the signs, and is in the module's package."""
    frame, entered = inspect.currentframe(), False
    while frame is not None:
        inside = str(frame.f_globals.get("__name__")).partition(".")[0] in _MACHINERY
        if entered and not inside:
            package, words = name.rpartition(".")[0], set(_words(frame.f_code))
            return package in ("", frame.f_globals.get("__package__")) and all(
                any(re.fullmatch(sign, word) for word in words) for sign in signs
            )
        frame, entered = frame.f_back, inside
    return False


def _words(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _words(constant)
        elif isinstance(constant, str):
            yield constant


class _StandInLoader(importlib.abc.InspectLoader):
    """For a module that is absent. As for a compiled one, there is no code to show or to run."""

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


def _create(loader: Any, spec: ModuleSpec) -> ModuleType | None:
    """A binary is linked in this step."""
    if isinstance(loader, ExtensionFileLoader):
        importlib.import_module("torch")  # it links to PyTorch's libraries
    try:
        return loader.create_module(spec)
    except Exception as error:  # a mismatched binary fails in many ways
        _warn(spec.name, error)
        return StandIn(spec.name)


def _execute(found: ModuleSpec, loader: Any, module: Any) -> None:
    """Run the real module. If that fails, or it is someone else's of that name, supply the stand-in."""
    name, extension, works = found.name, _extension(found.name), False
    try:
        if not (isinstance(module, StandIn) and isinstance(loader, ExtensionFileLoader)):
            loader.exec_module(module)
            works = True
    except Exception as error:
        if not _is_broken_build(name, loader, error):
            raise
        _warn(name, error)
    loaded = sys.modules.get(name, module)  # an egg puts its binary in its own place
    if works and (not extension.signs or hasattr(loaded, extension.proof)):
        return adopt(name, loaded)
    is_imported = sys.modules.get(name) is module  # and not run by a caller of the loader
    if is_imported and _filed(name) != name:
        # This importer alone gets the stand-in: ``import`` returns what is filed under the spec's name.
        module.__spec__.name, module.__spec__ = _filed(name), found
        if not works:
            del sys.modules[name]
        module = importlib.util.module_from_spec(ModuleSpec(_filed(name), _StandInLoader(name)))
        sys.modules[_filed(name)] = module
    _fill(name, module)


def _is_broken_build(name: str, loader: Any, error: Exception) -> bool:
    """A Python file of that name may load a binary, as an egg's does. Its other errors are its own."""
    if isinstance(error, SyntaxError):
        return False
    code = getattr(loader, "get_code", lambda name: None)(name)
    if code is None or "__bootstrap__" in code.co_names:
        return True
    return isinstance(error, (ImportError, OSError)) and not isinstance(error, ModuleNotFoundError)


def _warn(name: str, error: Exception) -> None:
    warnings.warn(f"{name} failed to load ({error}); subpixel stands in for it", stacklevel=2)


def _fill_folder(name: str, loader: Any, module: ModuleType) -> None:
    module.__file__ = None  # as ``import`` leaves it in a namespace package
    _fill(name, module)


def _fill(name: str, module: Any) -> None:
    """Make ``module`` the stand-in, which can be imported until ``unpatch()``."""
    ours, filed, (package, _, child) = _ours(_extension(name)), _filed(name), name.rpartition(".")
    module.__class__ = StandIn
    vars(module).update(getattr(ours, "EXTRAS", {}))
    vars(module).update({each: _counted(name, ours, each) for each in ours.__all__})
    getattr(ours, "prepare", bool)(False)

    def withdraw() -> None:
        if sys.modules.get(filed) is module:
            del sys.modules[filed]
        if getattr(sys.modules.get(package), "__dict__", {}).get(child) is module:
            delattr(sys.modules[package], child)

    edits.on_undo(withdraw)


def _ours(extension: Extension) -> ModuleType:
    return importlib.import_module(f"{__package__}.{extension.ours}")


def _counted(module: str, ours: ModuleType, name: str) -> Callable[..., Any]:
    counted = tally.counted(f"{module}.{name}", as_compiled(getattr(ours, name)))
    counted.__module__, counted.__qualname__ = module, name  # for pickle
    return counted


def adopt(name: str, module: Any) -> None:
    """Leave a working module alone; or if asked, replace its operators and keep the rest."""
    extension = _extension(name)
    if not extension.compiled or isinstance(module, StandIn) or extension.proof not in dir(module):
        return
    replaced = hasattr(getattr(module, extension.proof), "serves")
    if not edits.state.replace_extensions:
        tally.left(name, "its compiled module works")
        if not replaced:
            return
    ours = _ours(extension)
    for each in () if replaced else ours.__all__:
        if hasattr(module, each):
            edits.set_attribute(
                module, each, switch(module, getattr(module, each), _counted(name, ours, each))
            )
    getattr(ours, "prepare", bool)(True)


def is_served(module: Any) -> bool:
    """Whether subpixel does the work of this compiled module."""
    return edits.state.active and (isinstance(module, StandIn) or edits.state.replace_extensions)


def switch(module: Any, theirs: Callable[..., Any], ours: Callable[..., Any]) -> Callable[..., Any]:
    """``ours`` for as long as ``module`` is served, wherever a reference has been kept."""

    @functools.wraps(theirs)
    def switched(*args: Any, **kwargs: Any) -> Any:
        return (ours if is_served(module) else theirs)(*args, **kwargs)

    vars(switched)["serves"] = module
    return switched
