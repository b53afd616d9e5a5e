"""Import hooks: their common base, and the one that hands modules to the targets that edit them."""

import contextlib
import functools
import itertools
import re
import sys
from collections.abc import Callable, Sequence
from importlib.abc import Loader
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from subpixel.compat.hooks import edits
from subpixel.compat.hooks.errors import Function
from subpixel.compat.hooks.table import Target


@functools.cache
def _matcher(pattern: str) -> Callable[[str], object]:
    """Return a test of a module's name. It remembers, since each ``patch()`` asks about thousands."""
    return functools.cache(re.compile(pattern).fullmatch)


class Hook:
    """An entry of ``sys.meta_path`` that builds on what the later entries find for certain module names."""

    def __init__(self, patterns: Sequence[str]) -> None:
        self.covers = _matcher("|".join(filter(None, patterns)))

    def install(self, undo: contextlib.ExitStack) -> None:
        """Go first in ``sys.meta_path``, until ``undo`` is closed."""
        sys.meta_path.insert(0, self)
        undo.callback(self._remove)

    def _remove(self) -> None:
        sys.meta_path[:] = [finder for finder in sys.meta_path if finder is not self]

    def find_spec(
        self, name: str, path: Sequence[str] | None = None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        """Ask the later entries about one of this hook's names, and adapt their answer."""
        if not self.covers(name) or self not in sys.meta_path:
            return None
        later = sys.meta_path[sys.meta_path.index(self) + 1 :]
        specs = (finder.find_spec(name, path, target) for finder in later if hasattr(finder, "find_spec"))
        return self.adapt(name, next(filter(None, specs), None))

    def adapt(self, name: str, spec: ModuleSpec | None) -> ModuleSpec | None:
        """Return the spec that ``import`` gets, given the one that it would get without this hook."""
        raise NotImplementedError

    def intercept(
        self, spec: ModuleSpec, execute: Callable[[Loader, ModuleType], None], create: Function | None = None
    ) -> None:
        """Run ``execute`` and ``create`` in place of the loader's two steps, while this hook is installed.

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
    """An object with some methods exchanged, which passes for it in ``isinstance``, ``==`` and a pickle."""

    def __init__(self, subject: object, **methods: Function) -> None:
        self.parts = subject, methods

    def __getattribute__(self, name: str) -> object:
        subject, methods = super().__getattribute__("parts")
        return methods.get(name) or getattr(subject, name)

    # Python looks these up on the type. Each asks the instance, and so the subject.
    def __eq__(self, other: object) -> bool:
        return self.__eq__(other)

    def __hash__(self) -> int:
        return self.__hash__()

    def __repr__(self) -> str:
        return self.__repr__()


class Watcher(Hook):
    """Calls the targets' ``edit`` and ``surround`` for the modules that their rows name."""

    def __init__(self, targets: Sequence[Target]) -> None:
        super().__init__([pattern for target in targets for pattern in (target.edits, target.surrounds)])
        self.targets = targets

    def install(self, undo: contextlib.ExitStack) -> None:
        super().install(undo)
        self.edit_loaded_modules()

    def edit_loaded_modules(self) -> None:
        """Hand over the modules that have been imported already."""
        names = sorted(filter(self.covers, list(sys.modules)))
        self._edit([module for module in map(sys.modules.get, names) if module is not None])

    def adapt(self, name: str, spec: ModuleSpec | None) -> ModuleSpec | None:
        if spec is not None and hasattr(spec.loader, "exec_module"):
            self.intercept(spec, functools.partial(self._execute, name))
        return spec

    def _execute(self, name: str, loader: Loader, module: ModuleType) -> None:
        with contextlib.ExitStack() as contexts:
            for target in self.targets:
                if re.fullmatch(target.surrounds, name):
                    contexts.enter_context(target.load().surround())
            loader.exec_module(module)
        self._edit([module])

    def _edit(self, modules: Sequence[ModuleType]) -> None:
        """Give each module to the targets that edit it."""
        try:
            for module, target in itertools.product(modules, self.targets):
                if re.fullmatch(target.edits, module.__name__):
                    target.load().edit(module)
        finally:
            edits.finish_rebinds()
