"""An import hook that gives a stand-in for a compiled module that is absent or fails to load."""

import importlib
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
        if real is not None and real.origin is not None and not extension.compiled:
            return real
        # ``import`` files a module under its spec's name. So a common name stays free for other importers.
        filed = f"{name} for subpixel" if extension.signs and "." not in name else name
        loader: Any = _Loader(name, extension, real)
        spec = ModuleSpec(filed, loader, origin=getattr(real, "origin", None))
        if real is not None and not extension.signs:  # a folder of that name keeps its modules
            spec.submodule_search_locations = real.submodule_search_locations
        return spec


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


class _Loader:
    """Loads the real module if it can, and else fills the stand-in."""

    def __init__(self, name: str, extension: Extension, real: ModuleSpec | None) -> None:
        self.name, self.extension, self.real = name, extension, real

    def create_module(self, spec: ModuleSpec) -> ModuleType:
        return StandIn(self.name)

    def exec_module(self, module: Any) -> None:
        filed, (package, _, child) = module.__spec__.name, self.name.rpartition(".")
        real = self._load() if self.real is not None and self.real.origin is not None else None
        if real is not None:
            sys.modules[filed] = real
            module.__class__ = ModuleType
            vars(module).update(vars(real))  # for a caller who runs the loader itself
            adopt(self.name, real)
        else:
            ours = _ours(self.extension)
            vars(module).update(getattr(ours, "EXTRAS", {}))
            vars(module).update({name: _counted(self.name, ours, name) for name in ours.__all__})
            getattr(ours, "prepare", bool)(False)

        def withdraw() -> None:
            if sys.modules.get(filed) is module or filed != self.name:
                sys.modules.pop(filed, None)
            if getattr(sys.modules.get(package), "__dict__", {}).get(child) is module:
                delattr(sys.modules[package], child)

        edits.on_undo(withdraw)

    def _load(self) -> ModuleType | None:
        spec: Any = self.real
        before = sys.modules.get(self.name)
        if isinstance(spec.loader, ExtensionFileLoader):
            importlib.import_module("torch")  # it links to PyTorch's libraries
        try:
            module = sys.modules[self.name] = importlib.util.module_from_spec(spec)
            spec.loader.exec_module(module)
            module = sys.modules[self.name]
        except Exception as error:  # a mismatched binary fails in many ways
            if not _is_broken_build(spec, error):
                raise
            warnings.warn(f"{self.name} failed to load ({error}); subpixel stands in for it", stacklevel=2)
            return None
        finally:
            sys.modules.pop(self.name, None)
            sys.modules.update({} if before is None else {self.name: before})
        if self.extension.signs and not hasattr(module, self.extension.proof):
            return None  # someone else's module of that name
        sys.modules[self.name] = module
        return module


def _is_broken_build(spec: Any, error: Exception) -> bool:
    """A Python file of that name may load a binary, as an egg's does. Its other errors are its own."""
    code = getattr(spec.loader, "get_code", lambda name: None)(spec.name)
    if code is None or "__bootstrap__" in code.co_names:
        return True
    return isinstance(error, (ImportError, OSError)) and not isinstance(error, ModuleNotFoundError)


def _ours(extension: Extension) -> ModuleType:
    return importlib.import_module(f"{__package__}.{extension.ours}")


def _counted(module: str, ours: ModuleType, name: str) -> Callable[..., Any]:
    return tally.counted(f"{module}.{name}", getattr(ours, name))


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

    def switched(*args: Any, **kwargs: Any) -> Any:
        return (ours if is_served(module) else theirs)(*args, **kwargs)

    vars(switched)["serves"] = module
    return switched
