"""Run existing torchvision, mmcv and transformers code on subpixel.

``import subpixel`` loads this package, so the modules that need PyTorch load only when one of the
libraries that they edit does.
"""

import importlib
import re
import sys
from types import ModuleType

from subpixel.compat import edits, extensions
from subpixel.compat.imports import AfterImport
from subpixel.compat.libraries import LIBRARIES
from subpixel.ops import arguments as check

WATCHED = re.compile(
    "|".join(
        [re.escape(library.gate) for library in LIBRARIES.values() if library.gate]
        + [rf"{name}\.{target.module}" for name, library in LIBRARIES.items() for target in library.targets]
    )
)


def patch(*, cuda: bool = False, functional: bool = False, replace_extensions: bool = False) -> None:
    """Make torchvision, mmcv and transformers call subpixel, until :func:`unpatch`.

    It covers the libraries that are loaded and those imported later, and imports none itself. With
    ``mmcv-lite``, or a compiled part that fails to load, call it before importing ``mmcv.ops`` or
    ``torchvision``. The latest call sets the options.

    Args:
        cuda: also take over CUDA tensors for which the original has a working kernel.
        functional: also take over ``grid_sample`` and ``interpolate`` of ``torch.nn.functional``.
        replace_extensions: also stand in for a repository's compiled module that works.
    """
    options = {"cuda": cuda, "functional": functional, "replace_extensions": replace_extensions}
    vars(edits.state).update({name: check.flag(name, value) for name, value in options.items()})
    if edits.state.active:
        return
    edits.state.active = True
    try:
        _forget_failed_import("torchvision")
        extensions.install()
        hook = AfterImport(WATCHED, _edit)
        sys.meta_path.insert(0, hook)
        edits.on_undo(hook.remove)
        for name in sorted(filter(WATCHED.fullmatch, list(sys.modules))):
            if (module := sys.modules.get(name)) is not None:
                _edit(module)
    except BaseException:
        unpatch()
        raise


def unpatch() -> None:
    """Undo :func:`patch`. Without one it does nothing."""
    edits.state.active = False
    edits.undo_all()


def _edit(module: ModuleType) -> None:
    library = module.__name__.partition(".")[0]
    routing, replacements = (importlib.import_module(f"{__name__}.{name}") for name in ("routing", library))
    routing.edit(module, LIBRARIES[library], replacements)


def _forget_failed_import(package: str) -> None:
    """A failed import leaves submodules behind that would make the next attempt fail too."""
    if package not in sys.modules:
        for name in [name for name in list(sys.modules) if name.startswith(f"{package}.")]:
            del sys.modules[name]
