"""An import hook that hands over chosen modules as soon as they have run."""

import re
import sys
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any


class Hook:
    """A ``sys.meta_path`` entry that builds on what the later ones find."""

    def later_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None
    ) -> ModuleSpec | None:
        finders: list[Any] = sys.meta_path
        for finder in finders[finders.index(self) + 1 :] if self in finders else ():
            if hasattr(finder, "find_spec") and (spec := finder.find_spec(name, path, target)) is not None:
                return spec
        return None

    def remove(self) -> None:
        sys.meta_path[:] = [finder for finder in sys.meta_path if finder is not self]


class AfterImport(Hook):
    """``callback`` sees a module before its importer takes names from it. It runs within ``around(name)``."""

    def __init__(
        self,
        names: re.Pattern[str],
        callback: Callable[[ModuleType], None],
        around: Callable[[str], AbstractContextManager[Any]] = nullcontext,
    ) -> None:
        self.names = names
        self.callback = callback
        self.around = around

    def find_spec(
        self, name: str, path: Sequence[str] | None = None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        spec = self.later_spec(name, path, target) if self.names.fullmatch(name) else None
        if spec is not None and hasattr(spec.loader, "exec_module"):
            spec.loader = _Loader(spec.loader, self)  # type: ignore[assignment]
        return spec


class _Loader:
    """Stands in for a loader until its module runs."""

    def __init__(self, loader: Any, hook: AfterImport) -> None:
        self._loader = loader
        self._hook = hook

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: ModuleType) -> None:
        module.__loader__ = self._loader
        if module.__spec__ is not None:
            module.__spec__.loader = self._loader
        if self._hook not in sys.meta_path:
            return self._loader.exec_module(module)
        with self._hook.around(module.__name__):
            self._loader.exec_module(module)
        self._hook.callback(module)
