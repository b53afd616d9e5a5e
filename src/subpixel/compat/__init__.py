"""Run existing code on subpixel: SciPy, torchvision, mmcv, transformers and research repositories.

``import subpixel`` loads this package, so a target's file, which needs its library, loads only with that.
"""

import dataclasses
import sys

from subpixel.compat.hooks import counters, edits, stand_ins
from subpixel.compat.hooks.imports import Watcher
from subpixel.compat.hooks.table import TARGETS
from subpixel.compat.report import Left, Report
from subpixel.ops import arguments as check


def patch(*, cuda: bool = False, functional: bool = False, replace_extensions: bool = False) -> None:
    """Make ``scipy.ndimage``, torchvision, mmcv and transformers call subpixel, until :func:`unpatch`.

    It covers the libraries that are loaded and those imported later, and imports none itself. It also stands
    in for a compiled module that is absent or fails to load, theirs or a research repository's: call it
    before importing the code that needs one. The latest call sets the options.

    Args:
        cuda: also take over CUDA tensors for which the original has a working kernel.
        functional: also take over ``grid_sample`` and ``interpolate`` of ``torch.nn.functional``.
        replace_extensions: also stand in for a repository's compiled module that works.

    >>> sp.patch()  # and only then: import torchvision, mmcv
    """
    options = {"cuda": cuda, "functional": functional, "replace_extensions": replace_extensions}
    before = dataclasses.replace(edits.state)
    vars(edits.state).update({name: check.flag(name, value) for name, value in options.items()}, active=True)
    try:
        if not before.active:
            counters.start()
            _forget_failed_import("torchvision")
            stand_ins.Finder().install(edits.undo)
        stand_ins.adopt_loaded_modules()
        if not before.active:
            Watcher([target for target in TARGETS if not target.functional]).install(edits.undo)
        else:  # ``replace_extensions`` may have changed
            Watcher([target for target in TARGETS if target.marker]).edit_loaded_modules()
        if not edits.state.functional:
            edits.undo_functional.close()
        elif not (before.active and before.functional):
            Watcher([target for target in TARGETS if target.functional]).install(edits.undo_functional)
    except BaseException:
        unpatch()
        raise


def unpatch() -> None:
    """Undo :func:`patch`. Without one it does nothing.

    >>> sp.patch(functional=True)
    >>> sp.unpatch()  # ``grid_sample`` and ``interpolate`` are PyTorch's own again
    """
    edits.state.active = False
    edits.undo_functional.close()
    edits.undo.close()
    counters.stop()


def patch_report() -> Report:
    """Return what :func:`patch` has done in this process. Print it, or read its fields.

    It covers the time from the patch until now, or until :func:`unpatch`.

    Returns:
        A dataclass of ``seconds``; ``replaced``, with the calls and times of each replacement; and ``left``,
        with what stayed with the original and why.

    >>> sp.patch(functional=True)
    >>> _ = torch.nn.functional.interpolate(torch.ones(1, 1, 2), 4, mode="linear")
    >>> [(row.name, row.calls) for row in sp.patch_report().replaced if row.calls]
    [('torch.nn.functional.interpolate', 1)]
    """
    report = counters.report()
    if report.seconds and not edits.state.functional and "torch" in sys.modules:
        why = "no --functional or patch(functional=True)"
        report.left += [Left(f"torch.nn.functional.{name}", why) for name in ("grid_sample", "interpolate")]
    return report


def _forget_failed_import(package: str) -> None:
    """Drop the submodules that a failed import left behind, which would make the next attempt fail too."""
    if package not in sys.modules:
        for name in [name for name in list(sys.modules) if name.startswith(f"{package}.")]:
            del sys.modules[name]
