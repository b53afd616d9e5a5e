"""Stand-ins for the compiled modules that research repositories build for themselves.

``table`` lists them, ``finder`` hands them to ``import``, and ``mends`` changes the Python code around them
that would keep them from being called. PyTorch loads only when one of them does.
"""

import importlib
import re
import sys
from contextlib import AbstractContextManager, nullcontext
from types import ModuleType
from typing import Any

from subpixel.compat import edits
from subpixel.compat.extensions import finder
from subpixel.compat.extensions.table import MENDS, Mend
from subpixel.compat.imports import AfterImport

_MENDED = re.compile("|".join(mend.module for mend in MENDS))


def install() -> None:
    """Supply the modules until ``unpatch()``. Another call follows a change of ``replace_extensions``."""
    if not any(isinstance(hook, finder.Finder) for hook in sys.meta_path):
        for hook in (finder.Finder(), AfterImport(_MENDED, _after, _around)):
            sys.meta_path.insert(0, hook)
            edits.on_undo(hook.remove)
    for name in list(filter(finder.NAMES.fullmatch, list(sys.modules))):
        finder.adopt(name, sys.modules.get(name))
    for name in list(filter(_MENDED.fullmatch, list(sys.modules))):
        if (module := sys.modules.get(name)) is not None:
            _after(module)


def _mend(name: str) -> Mend:
    return next((mend for mend in MENDS if re.fullmatch(mend.module, name)), Mend(name))


def _after(module: ModuleType) -> None:
    if step := _mend(module.__name__).after:
        getattr(importlib.import_module(f"{__name__}.mends"), step)(module)


def _around(name: str) -> AbstractContextManager[Any]:
    step = _mend(name).around
    return getattr(importlib.import_module(f"{__name__}.mends"), step)() if step else nullcontext()
