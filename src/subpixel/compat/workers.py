"""Patch the worker processes that a program starts, and collect what they count."""

import atexit
import contextlib
import functools
import multiprocessing.spawn
import os
import pickle
from importlib.abc import Loader
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import ModuleType
from typing import NamedTuple

from subpixel.compat import patch
from subpixel.compat.hooks import counters
from subpixel.compat.hooks.imports import Hook, Watcher
from subpixel.compat.hooks.table import Target
from subpixel.compat.report import Report


class Patching(NamedTuple):
    """The options of ``patch()``, and the folder, if any, for the reports of all processes but ``main``.

    With ``cuda_on_cpu``, what the program asks of CUDA happens on the CPU.
    """

    options: dict[str, bool]
    folder: str | None
    main: int
    cuda_on_cpu: bool = False


def patch_with_workers(patching: Patching) -> None:
    """Patch this process, and those that ``multiprocessing`` or loky starts afresh, as joblib and Dask do.

    Such a child unpickles its preparation data before it imports the script again, so an entry there
    patches it in time. A fork server must then not import the script ahead of its children.
    """
    patch(**patching.options)
    if patching.cuda_on_cpu:
        Watcher([Target("cpu_device", edits="torch")]).install(contextlib.ExitStack())
    _extend_preparation(multiprocessing.spawn, patching)
    _LokyWatcher(patching).install(contextlib.ExitStack())
    if "forkserver" in multiprocessing.get_all_start_methods():
        from multiprocessing import forkserver

        forkserver.set_forkserver_preload([])
    if patching.folder is not None:  # A pool kills its workers, so they cannot wait until they exit.
        counters.listeners.append(functools.partial(_leave_report, patching))
        atexit.register(_leave_report, patching)


def reports(folder: str) -> list[Report]:
    """Read the latest report of each worker."""
    return [pickle.loads(path.read_bytes()) for path in Path(folder).glob("*.report")]


def _leave_report(patching: Patching) -> None:
    if os.getpid() != patching.main and patching.folder is not None:
        draft = Path(patching.folder, f"{os.getpid()}.draft")
        with contextlib.suppress(OSError):  # The main process may have ended.
            draft.write_bytes(pickle.dumps(counters.report()))
            draft.replace(draft.with_suffix(".report"))


def _extend_preparation(spawn: ModuleType, patching: Patching) -> None:
    prepare = spawn.get_preparation_data

    def prepare_patched(*args: object, **kwargs: object) -> dict[str, object]:
        return {**prepare(*args, **kwargs), "subpixel": _PatchWhenUnpickled(patching)}

    vars(spawn)["get_preparation_data"] = prepare_patched


class _LokyWatcher(Hook):
    """Waits for loky's counterpart of ``multiprocessing.spawn``. joblib has its own copy of loky."""

    def __init__(self, patching: Patching) -> None:
        super().__init__([r"(joblib\.externals\.)?loky\.backend\.spawn"])
        self.patching = patching

    def adapt(self, name: str, spec: ModuleSpec | None) -> ModuleSpec | None:
        def execute(loader: Loader, module: ModuleType) -> None:
            loader.exec_module(module)
            _extend_preparation(module, self.patching)

        if spec is not None:
            self.intercept(spec, execute)
        return spec


class _PatchWhenUnpickled:
    """An object that patches the process that unpickles it."""

    def __init__(self, patching: Patching) -> None:
        self.patching = patching

    def __reduce__(self) -> tuple[object, ...]:
        return patch_with_workers, (self.patching,)
