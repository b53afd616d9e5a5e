"""``subpixel run``: patch, then run a script as ``python`` would."""

import argparse
import builtins
import multiprocessing
import multiprocessing.spawn
import os
import sys
from importlib.machinery import SourceFileLoader
from types import ModuleType
from typing import Any

from subpixel.compat import patch


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s [-h] [--cuda] SCRIPT [ARGS ...]"
    parser.epilog = "Under torchrun: torchrun --nproc-per-node 2 -m subpixel run SCRIPT [ARGS ...]"
    parser.add_argument("--cuda", action="store_true", help="also replace CUDA kernels that work")
    parser.add_argument(
        "command",
        metavar="SCRIPT [ARGS ...]",
        nargs=argparse.REMAINDER,
        help="a Python file and its arguments",
    )


def main(args: argparse.Namespace) -> int:
    """Exceptions of the script, ``SystemExit`` among them, pass through."""
    command = args.command[1:] if args.command[:1] == ["--"] else args.command
    if not command or not os.path.isfile(command[0]):
        problem = f"{command[0]!r} is not a file" if command else "it is missing"
        print(f"subpixel run: SCRIPT must be a Python file, but {problem}", file=sys.stderr)
        return 2
    path = os.path.abspath(command[0])
    loader = SourceFileLoader("__main__", path)
    code = compile(loader.get_data(path), path, "exec", dont_inherit=True)

    patch_with_children(args.cuda)
    sys.argv = list(command)
    if not sys.flags.safe_path:
        sys.path[0] = os.path.dirname(os.path.realpath(path))
    # Not runpy, which takes the module away again before threads and exit handlers have finished.
    script = ModuleType("__main__")
    vars(script).update(__file__=path, __loader__=loader, __builtins__=builtins, __cached__=None)
    sys.modules["__main__"] = sys.modules["__mp_main__"] = script
    exec(code, vars(script))
    return 0


def patch_with_children(cuda: bool) -> None:
    """Patch this process, and those that ``multiprocessing`` starts afresh, such as DataLoader workers.

    Such a child unpickles its preparation data before it imports the script again, so an entry there
    patches it in time. A fork server must then not import the script ahead of its children.
    """
    patch(cuda=cuda)
    prepare = multiprocessing.spawn.get_preparation_data

    def prepare_patched(name: str) -> dict[str, Any]:
        return {**prepare(name), "subpixel": _PatchWhenUnpickled(cuda)}

    multiprocessing.spawn.get_preparation_data = prepare_patched
    if "forkserver" in multiprocessing.get_all_start_methods():
        from multiprocessing import forkserver

        forkserver.set_forkserver_preload([])


class _PatchWhenUnpickled:
    def __init__(self, cuda: bool) -> None:
        self.cuda = cuda

    def __reduce__(self) -> tuple[Any, ...]:
        return patch_with_children, (self.cuda,)
