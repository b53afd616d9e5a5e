"""An import hook that hands over chosen modules as soon as they have run."""

import functools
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

    def intercept(
        self,
        spec: ModuleSpec,
        execute: Callable[[Any, ModuleType], None],
        create: Callable[[Any, ModuleSpec], ModuleType | None] | None = None,
    ) -> None:
        """Have these run in place of the loader's two steps, while this hook is installed.

        Each is given the loader first. The module itself only ever sees that loader.
        """
        loader: Any = spec.loader

        def exec_module(module: ModuleType) -> None:
            module.__loader__ = loader
            if module.__spec__ is not None:
                module.__spec__.loader = loader
            if self in sys.meta_path:
                execute(loader, module)
            else:
                loader.exec_module(module)

        def create_module(spec: ModuleSpec) -> ModuleType | None:
            return create(loader, spec) if create and self in sys.meta_path else loader.create_module(spec)

        spec.loader = _Proxy(loader, exec_module=exec_module, create_module=create_module)  # type: ignore[assignment]


class _Proxy:
    """An object with some methods exchanged. It also passes for it in ``isinstance``, ``==`` and a pickle."""

    def __init__(self, subject: object, **methods: Callable[..., Any]) -> None:
        self.parts = subject, methods

    def __getattribute__(self, name: str) -> Any:
        subject, methods = super().__getattribute__("parts")
        return methods.get(name) or getattr(subject, name)

    # Python looks these up on the type. Each asks the instance, and so the subject.
    def __eq__(self, other: object) -> bool:
        return self.__eq__(other)

    def __hash__(self) -> int:
        return self.__hash__()

    def __repr__(self) -> str:
        return self.__repr__()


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
            self.intercept(spec, functools.partial(self._execute, name))
        return spec

    def _execute(self, name: str, loader: Any, module: ModuleType) -> None:
        with self.around(name):
            loader.exec_module(module)
        self.callback(module)
