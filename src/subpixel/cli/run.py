"""``subpixel run``: patch, then run a script or a module as ``python`` would."""

import argparse
import atexit
import builtins
import contextlib
import importlib.util
import multiprocessing
import multiprocessing.spawn
import os
import pkgutil
import sys
from importlib.machinery import ModuleSpec, SourceFileLoader
from types import ModuleType
from typing import Any

from subpixel.compat import patch, patch_report


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Declare the command's options and its script or module."""
    parser.usage = "%(prog)s [OPTIONS] (SCRIPT | -m MODULE) [ARGS ...]"
    parser.epilog = "Under torchrun: torchrun --nproc-per-node 2 -m subpixel run SCRIPT [ARGS ...]"
    parser.add_argument("--cuda", action="store_true", help="also replace CUDA kernels that work")
    parser.add_argument(
        "--functional", action="store_true", help="also replace F.grid_sample and F.interpolate"
    )
    parser.add_argument(
        "--replace-extensions",
        action="store_true",
        help="also replace a repository's compiled module that works",
    )
    parser.add_argument(
        "--report",
        action="store_true",
        help="end with what was replaced, its calls and time, and what was not",
    )
    parser.add_argument(
        "-m", dest="module", metavar="MODULE", nargs=argparse.REMAINDER, help="a module and its arguments"
    )
    parser.add_argument(
        "command",
        metavar="SCRIPT [ARGS ...]",
        nargs=argparse.REMAINDER,
        help="a Python file, or a folder with a __main__.py, and its arguments",
    )


def main(args: argparse.Namespace) -> int:
    """Patch, and run the script as ``__main__``. Its exceptions, ``SystemExit`` among them, pass through."""
    by_name = args.module is not None
    command = [*args.module, *args.command] if by_name else args.command[args.command[:1] == ["--"] :]
    if not command or not (by_name or os.path.exists(command[0])):
        problem = f"{command[0]!r} is not a file" if command else "it is missing"
        return _refuse(
            f"{'MODULE must be a name' if by_name else 'SCRIPT must be a Python file'}, but {problem}"
        )
    options = {name: getattr(args, name) for name in ("cuda", "functional", "replace_extensions")}
    patch_with_children(options)  # before a module's packages are imported
    if args.report:  # the first handler runs last: after a traceback, the script's threads and its handlers
        atexit.register(_report, os.getpid())
    sys.argv = ["-m", *command[1:]] if by_name else list(command)
    path = os.path.abspath(command[0])
    archive = None if by_name else pkgutil.get_importer(path)  # a folder or a zip file
    if archive is not None or not getattr(sys.flags, "safe_path", False):
        sys.path[0] = os.getcwd() if by_name else path if archive else os.path.dirname(os.path.realpath(path))

    spec: Any = _find(command[0]) if by_name else archive and archive.find_spec("__main__")
    if by_name or archive:
        code = spec.loader.get_code(spec.name) if spec and hasattr(spec.loader, "get_code") else None
        if code is None:
            return _refuse(f"there is no module to run in {command[0]!r}")
        path, loader = spec.origin, spec.loader
        sys.argv[0] = path if by_name else command[0]
    else:
        loader = SourceFileLoader("__main__", path)
        code = compile(loader.get_data(path), path, "exec", dont_inherit=True)

    # Not runpy, which takes the module away again before threads and exit handlers have finished.
    script = ModuleType("__main__")
    vars(script).update(__file__=path, __loader__=loader, __builtins__=builtins, __spec__=spec)
    vars(script).update(__cached__=spec and spec.cached, __package__=spec and spec.parent)
    sys.modules["__main__"] = sys.modules["__mp_main__"] = script
    exec(code, vars(script))
    return 0


def _find(name: str) -> ModuleSpec | None:
    """Find the module to run for ``-m name``: that module, or a package's ``__main__``."""
    try:
        spec = importlib.util.find_spec(name)
    except ImportError as error:
        if error.name is not None and not f"{name}.".startswith(f"{error.name}."):
            raise  # its package lacks something else
        return None
    is_package = spec is not None and spec.submodule_search_locations is not None
    return _find(f"{name}.__main__") if is_package else spec


def _report(process: int) -> None:
    """Print the report at exit, although the script may have forked, or closed or replaced its streams."""
    if os.getpid() == process and sys.__stderr__ is not None:
        with contextlib.suppress(AttributeError, OSError, ValueError):
            sys.stdout.flush()
        with contextlib.suppress(OSError, ValueError):  # one write, so that ranks do not mix their lines
            sys.__stderr__.write(f"\n{patch_report()}\n")


def _refuse(problem: str) -> int:
    """Print what is wrong with the command line, and return the exit status for that."""
    atexit.unregister(_report)
    print(f"subpixel run: {problem}", file=sys.stderr)
    return 2


def patch_with_children(options: dict[str, bool]) -> None:
    """Patch this process, and those that ``multiprocessing`` starts afresh, such as DataLoader workers.

    Such a child unpickles its preparation data before it imports the script again, so an entry there
    patches it in time. A fork server must then not import the script ahead of its children.
    """
    patch(**options)
    prepare = multiprocessing.spawn.get_preparation_data

    def prepare_patched(name: str) -> dict[str, object]:
        return {**prepare(name), "subpixel": _PatchWhenUnpickled(options)}

    multiprocessing.spawn.get_preparation_data = prepare_patched
    if "forkserver" in multiprocessing.get_all_start_methods():
        from multiprocessing import forkserver

        forkserver.set_forkserver_preload([])


class _PatchWhenUnpickled:
    """An object that patches the process that unpickles it."""

    def __init__(self, options: dict[str, bool]) -> None:
        self.options = options

    def __reduce__(self) -> tuple[object, ...]:
        return patch_with_children, (self.options,)
