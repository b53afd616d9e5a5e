"""``subpixel compile``: fill a kernel cache ahead of time."""

import argparse
import itertools
import multiprocessing
import os
import sys
from collections.abc import Collection, Sequence
from concurrent.futures import Executor, Future, ProcessPoolExecutor, as_completed
from functools import partial
from pathlib import Path

from subpixel import settings
from subpixel.bench import usual
from subpixel.cli.arguments import CommandError, one_of, positive
from subpixel.cpu import cache, isa, native

_DTYPES = (*usual.DTYPES, "uint16", "int32", "int64")
_MOST_JOBS = 61  # that a pool may have on Windows


def add_arguments(parser: argparse.ArgumentParser) -> None:
    names, dtypes = ", ".join(usual.FAMILIES), ", ".join(usual.DTYPES)
    parser.add_argument(
        "operators",
        nargs="*",
        type=partial(one_of, usual.FAMILIES),
        metavar="OPERATOR",
        help=f"by default all: {names}",
    )
    for option, choices, default in (
        ("--dtype", _DTYPES, dtypes),
        ("--isa", isa.KNOWN, "this processor's instruction set"),
        ("--system", isa.SYSTEMS, "this one"),
    ):
        parser.add_argument(option, action="append", choices=choices, help=f"may repeat (default: {default})")
    parser.add_argument("--output", type=Path, metavar="FOLDER", help="fill this folder instead of the cache")
    parser.add_argument(
        "--jobs", type=positive, metavar="N", help="processes (default: OMP_NUM_THREADS, or one a core)"
    )


def main(args: argparse.Namespace) -> int:
    targets = _targets(args.isa, args.system)
    try:
        folder = (args.output or cache.folder()).expanduser().absolute()
        cache.write(probe := folder / f"{os.getpid()}.probe", b"")
        probe.unlink()
    except (OSError, RuntimeError) as error:
        raise CommandError(
            f"{'--output' if args.output else 'the cache'} cannot be written: {error}"
        ) from error

    jobs = min(args.jobs or settings.num_threads(), _MOST_JOBS)
    pool = ProcessPoolExecutor(jobs, multiprocessing.get_context("spawn"))
    try:
        entries = _entries(pool, args.operators or usual.FAMILIES, args.dtype or usual.DTYPES, targets)
        missing = [
            name for name in entries if not (cache.read(folder / name) if args.output else cache.find(name))
        ]
        _wait_for("Compiling", [pool.submit(_store, folder / name, *entries[name]) for name in missing])
    except OSError as error:
        raise CommandError(f"{folder} cannot be filled: {error}") from error
    finally:
        pool.shutdown(cancel_futures=True)
    described = ", ".join(f"{target.name} ({target.triple})" for target in targets)
    print(f"{len(entries)} kernels are ready for {described}; {len(missing)} were added to {folder}")
    return 0


def _targets(names: Sequence[str] | None, systems: Sequence[str] | None) -> list[isa.Isa]:
    try:
        if not (names or systems):
            return [isa.current()]
        names = names or [isa.current().name]
    except ValueError as error:  # SUBPIXEL_ISA is wrong
        raise CommandError(str(error)) from error
    if not (systems := systems or (isa.SYSTEM and [isa.SYSTEM])):
        raise CommandError(f"--isa needs --system on {sys.platform}")
    return [*dict.fromkeys(itertools.starmap(isa.named, itertools.product(names, systems)))]


def _entries(
    pool: Executor, families: Sequence[str], dtypes: Sequence[str], targets: Sequence[isa.Isa]
) -> dict[str, tuple[native.Kernel, isa.Isa]]:
    """Return what to compile, by its name in the cache. Plans do not depend on the system."""
    sets = {target.name for target in targets}
    plans = {pool.submit(usual.kernels, x, dtypes, isa.KNOWN[name]): name for name in sets for x in families}
    _wait_for("Planning", plans)
    return {
        kernel.entry_name(target): (kernel, target)
        for plan, name in plans.items()
        for kernel in plan.result()
        for target in targets
        if target.name == name
    }


def _store(path: Path, kernel: native.Kernel, target: isa.Isa) -> None:
    cache.write(path, kernel.compile(target))


def _wait_for(label: str, futures: Collection[Future]) -> None:
    """Wait until all succeed or one raises. A terminal shows a running count, and a log gets ten lines."""
    total = len(futures)
    for done, future in enumerate(as_completed(futures), 1):
        future.result()
        if sys.stdout.isatty():
            print(f"\r{label}: {done} of {total}", end="\n" * (done == total), flush=True)
        elif 10 * done // total > 10 * (done - 1) // total:
            print(f"{label}: {done} of {total}", flush=True)
