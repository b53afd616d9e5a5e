"""Run existing code on subpixel: torchvision, mmcv, transformers and research repositories.

``import subpixel`` loads this package, so the modules that need PyTorch load only when one of the
libraries that they edit does.
"""

import contextlib
import dataclasses
import importlib
import re
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any

from subpixel.compat import edits, extensions, tally
from subpixel.compat.imports import AfterImport
from subpixel.compat.libraries import LIBRARIES
from subpixel.compat.report import Left, Report
from subpixel.ops import arguments as check

WATCHED = re.compile(
    "|".join(
        [library.prepared for library in LIBRARIES.values() if library.prepared]
        + [rf"{name}\.{target.module}" for name, library in LIBRARIES.items() for target in library.targets]
    )
)
_functional = contextlib.ExitStack()  # undoes that option alone


def patch(*, cuda: bool = False, functional: bool = False, replace_extensions: bool = False) -> None:
    """Make torchvision, mmcv and transformers call subpixel, until :func:`unpatch`.

    It covers the libraries that are loaded and those imported later, and imports none itself. It also stands
    in for a compiled module that is absent or fails to load, theirs or a research repository's: call it
    before importing the code that needs one. The latest call sets the options.

    Args:
        cuda: also take over CUDA tensors for which the original has a working kernel.
        functional: also take over ``grid_sample`` and ``interpolate`` of ``torch.nn.functional``.
        replace_extensions: also stand in for a repository's compiled module that works.
    """
    options = {"cuda": cuda, "functional": functional, "replace_extensions": replace_extensions}
    before = dataclasses.replace(edits.state)
    vars(edits.state).update({name: check.flag(name, value) for name, value in options.items()}, active=True)
    try:
        if not before.active:
            tally.start()
            _forget_failed_import("torchvision")
            edits.on_undo(_functional.close)
            _watch(WATCHED, _edit, edits.on_undo)
        extensions.install()
        if not edits.state.functional:
            _functional.close()
        elif not (before.active and before.functional):
            _watch(re.compile("torch"), _take_functional, _functional.callback)
    except BaseException:
        unpatch()
        raise


def unpatch() -> None:
    """Undo :func:`patch`. Without one it does nothing."""
    edits.state.active = False
    edits.undo_all()
    tally.stop()


def patch_report() -> Report:
    """What :func:`patch` has done in this process. Print it, or read its fields.

    It covers the time from the patch until now, or until :func:`unpatch`.

    Returns:
        A dataclass of ``seconds``; ``replaced``, with the calls and times of each replacement; and ``left``,
        with what stayed with the original and why.
    """
    report = tally.report()
    if report.seconds and not edits.state.functional and "torch" in sys.modules:
        why = "no --functional or patch(functional=True)"
        report.left += [Left(f"torch.nn.functional.{name}", why) for name in ("grid_sample", "interpolate")]
    return report


def _watch(names: re.Pattern[str], edit: Callable[[ModuleType], None], on_undo: Callable[..., Any]) -> None:
    """Edit the modules with these names: those that are loaded, and the others once they are."""
    hook = AfterImport(names, edit)
    sys.meta_path.insert(0, hook)
    on_undo(hook.remove)
    for name in sorted(filter(names.fullmatch, list(sys.modules))):
        if (module := sys.modules.get(name)) is not None:
            edit(module)


def _take_functional(torch: ModuleType) -> None:
    importlib.import_module(f"{__name__}.functional").take_over(_functional)


def _edit(module: ModuleType) -> None:
    library = module.__name__.partition(".")[0]
    routing, replacements = (importlib.import_module(f"{__name__}.{name}") for name in ("routing", library))
    routing.edit(module, LIBRARIES[library], replacements)


def _forget_failed_import(package: str) -> None:
    """A failed import leaves submodules behind that would make the next attempt fail too."""
    if package not in sys.modules:
        for name in [name for name in list(sys.modules) if name.startswith(f"{package}.")]:
            del sys.modules[name]
