"""``subpixel run``: patch, then run a script, an installed command or a module as ``python`` would."""

import argparse
import atexit
import builtins
import contextlib
import importlib.util
import os
import pkgutil
import shutil
import sys
import sysconfig
import tempfile
from importlib.machinery import ModuleSpec, SourceFileLoader
from types import ModuleType
from typing import Any

from subpixel.compat import patch_report, workers


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Declare the command's options and its script or module."""
    parser.usage = "%(prog)s [OPTIONS] (SCRIPT | COMMAND | -m MODULE) [ARGS ...]"
    parser.epilog = "Under torchrun: torchrun --nproc-per-node 2 -m subpixel run SCRIPT [ARGS ...]"
    parser.add_argument("--device", choices=["cpu"], help="run a script that was written for CUDA on the CPU")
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
        help="a Python file, a folder with a __main__.py or an installed command, and its arguments",
    )


def main(args: argparse.Namespace) -> int:
    """Patch, and run the script as ``__main__``. Its exceptions, ``SystemExit`` among them, pass through."""
    by_name = args.module is not None
    command = [*args.module, *args.command] if by_name else args.command[args.command[:1] == ["--"] :]
    if not command:
        return _refuse(f"{'MODULE' if by_name else 'SCRIPT or COMMAND'} is missing")
    if not by_name and (installed := _installed(command[0])):
        if not _is_python(installed):
            return _refuse(f"COMMAND must be a Python script, but {installed!r} is another kind of program")
        command = [installed, *command[1:]]
    if not (by_name or os.path.exists(command[0])):
        return _refuse(f"{command[0]!r} is not a file, nor an installed command")
    options = {name: getattr(args, name) for name in ("cuda", "functional", "replace_extensions")}
    on_cpu = args.device == "cpu"
    options["replace_extensions"] |= on_cpu  # a module that was built for CUDA cannot take CPU tensors
    folder = tempfile.mkdtemp(prefix="subpixel-") if args.report else None
    if folder:  # The first handler runs last: after a traceback, the script's threads and its handlers.
        atexit.register(_remove, os.getpid(), folder)
        atexit.register(_report, os.getpid(), folder, on_cpu)
    workers.patch_with_workers(workers.Patching(options, folder, os.getpid(), on_cpu))  # before any import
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


def _installed(name: str) -> str | None:
    """Find a command among this Python's, or else on the ``PATH``, unless ``name`` is itself a script."""
    if os.path.dirname(name) or os.path.isfile(name) or os.path.isfile(os.path.join(name, "__main__.py")):
        return None
    return shutil.which(name, path=sysconfig.get_path("scripts")) or shutil.which(name)


def _is_python(path: str) -> bool:
    """Say whether a command is a zip archive, as on Windows, or names Python in its first two lines."""
    with open(path, "rb") as file:
        start = b"".join(file.read(4096).splitlines()[:2])
    return (start.startswith(b"#!") and b"python" in start) or pkgutil.get_importer(path) is not None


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


def _remove(process: int, folder: str) -> None:
    if os.getpid() == process:
        shutil.rmtree(folder, ignore_errors=True)


def _report(process: int, folder: str, on_cpu: bool) -> None:
    """Print the report at exit, although the script may have forked, or closed or replaced its streams."""
    if os.getpid() == process and sys.__stderr__ is not None:
        with contextlib.suppress(AttributeError, OSError, ValueError):
            sys.stdout.flush()
        note = "--device cpu was on: what the program asked of CUDA ran on the CPU.\n" * on_cpu
        with contextlib.suppress(OSError, ValueError):  # one write, so that ranks do not mix their lines
            sys.__stderr__.write(f"\n{patch_report().with_workers(workers.reports(folder))}\n{note}")


def _refuse(problem: str) -> int:
    """Print what is wrong with the command line, and return the exit status for that."""
    atexit.unregister(_report)
    print(f"subpixel run: {problem}", file=sys.stderr)
    return 2
