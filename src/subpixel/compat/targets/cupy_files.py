"""The copied files of PWC-Net's correlation and of softmax splatting, which compile kernels with CuPy.

Such a file runs as it is, with a ``cupy`` that is enough to import it. Only its ``autograd.Function`` is
replaced, so each copy keeps its own names and modes. Many unrelated modules have a name that brings them
here, so PyTorch is not imported until one fits.
"""

import contextlib
import importlib.util
import inspect
import re
import sys
from collections.abc import Callable, Iterator
from types import ModuleType, SimpleNamespace

from subpixel.compat.hooks import counters, edits, stand_ins
from subpixel.compat.hooks.errors import Function


def memoize(for_each_device: bool = False) -> Callable[[Function], Function]:
    """Decorate a function that compiles a kernel, which cannot be done."""
    return lambda function: stand_ins.missing("cupy", "the compiling of kernels")


EXTRAS = {"memoize": memoize, "util": SimpleNamespace(memoize=memoize)}


@contextlib.contextmanager
def surround() -> Iterator[None]:
    """Lend a ``cupy`` to ComfyUI's package of operators, several of whose files import it."""
    if "cupy" in sys.modules or importlib.util.find_spec("cupy"):
        yield
        return
    sys.modules["cupy"] = stand_ins.supply("cupy")
    try:
        yield
    finally:
        del sys.modules["cupy"]


def edit(module: ModuleType) -> None:
    """Route the module's ``Function``, if it is one of the two and not a variant of the same name."""
    if module.__name__.endswith(".cupy_ops") and "init" in vars(module):
        edits.rebind(module.init, lambda: None)  # which insists on an NVIDIA GPU
    for name in ("_FunctionCorrelation", "_FunctionSoftsplat", "softsplat_func"):
        found = vars(module).get(name)
        if found and getattr(found, "__module__", None) == module.__name__ and hasattr(found, "apply"):
            from subpixel.compat.operators import cupy_functions

            label, is_correlation = f"{module.__name__}.{name}", name == "_FunctionCorrelation"
            code = inspect.unwrap(found.forward).__code__
            if code.co_argcount == 3 and (81 in code.co_consts if is_correlation else _only_adds(module)):
                ours = cupy_functions.correlation if is_correlation else cupy_functions.softsplat
                cupy_functions.replace(module, name, ours)
            else:
                counters.left(label, "it is a variant that subpixel does not know")


def _only_adds(module: ModuleType) -> bool:
    """Say whether the file's kernels sum what lands on a pixel. Some copies take the maximum."""
    try:
        source = inspect.getsource(module)
    except OSError:
        return False
    return "atomicAdd" in source and not re.search("atomic(Max|Min|CAS)", source)
