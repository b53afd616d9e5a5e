"""``subpixel check``: test the operators on this machine."""

import argparse
import contextlib
import importlib.util
import math
import multiprocessing
import platform
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor, as_completed
from functools import partial
from typing import TYPE_CHECKING

from subpixel import __version__, settings
from subpixel.bench.contests import MOST_USED, SHORT_RACE
from subpixel.catalog import OPERATORS
from subpixel.cli.arguments import CommandError, one_of, output_file, positive

if TYPE_CHECKING:
    import torch

    from subpixel.testing.operators import Verdict

_PROCESS_BYTES = 3 << 29  # of a GPU's memory, that one process of a check may need


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "operators",
        nargs="*",
        type=partial(one_of, OPERATORS),
        metavar="OPERATOR",
        help=f"by default all: {', '.join(OPERATORS)}",
    )
    parser.add_argument(
        "--device", default="cpu", help="a PyTorch device, such as cuda:0 or mps (default: cpu)"
    )
    parser.add_argument(
        "--jobs",
        type=positive,
        metavar="N",
        help="check N operators at once, each in a process (default: one a core for CUDA, else no processes)",
    )
    parser.add_argument("--race", action="store_true", help="then time a few calls against torchvision")
    parser.add_argument("--output", type=output_file, metavar="FILE", help="also save each line as it comes")


def main(args: argparse.Namespace) -> int:
    device = _device(args.device)
    with args.output.open("w", encoding="utf-8") if args.output else contextlib.nullcontext() as file:

        def say(text: str) -> None:
            print(text, flush=True)
            if file:
                print(text, file=file, flush=True)

        say(_environment(device) + "\n")
        names = [*dict.fromkeys(args.operators or (*MOST_USED, *OPERATORS))]
        passed = _check(names, device, args.jobs or _default_jobs(device), say)
        return 0 if (not args.race or _race(device, say)) and passed else 1


def _check(names: Sequence[str], device: "torch.device", jobs: int, say: Callable[[str], None]) -> bool:
    from subpixel.testing.consistency import DTYPES
    from subpixel.testing.operators import KINDS

    def say_row(name: str, *cells: str) -> None:
        say(f"{name:18}" + "".join(f"{cell:13}" for cell in cells).rstrip())

    say("Under each dtype: the largest error of the calls that passed, relative to the result's scale.\n")
    say_row("operator", *KINDS, *DTYPES, "result")
    passed = True
    for verdict in _verdicts(names, device, jobs):
        say_row(
            verdict.operator,
            *(f"{verdict.passed[kind]}/{verdict.tried[kind]}" for kind in KINDS),
            *("-" if math.isnan(error) else f"{error:.1e}" for error in verdict.errors.values()),
            "FAILED" if verdict.failures else "ok",
        )
        for failure in verdict.failures:
            say(f"\nFAILED {failure}\n")
            passed = False
    return passed


def _verdicts(names: Sequence[str], device: "torch.device", jobs: int) -> Iterator["Verdict"]:
    """Yield each as it ends. A fault on a GPU spoils its whole process, so no two operators share one."""
    from subpixel.testing.operators import Verdict

    def in_a_process(name: str) -> Verdict:
        try:
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
                return process.submit(_verdict, name, device).result()
        except Exception as error:  # The process may have died.
            return Verdict(name, failures=[f"{name}: {error!r}"])

    if not jobs:
        yield from (_verdict(name, device) for name in names)
        return
    threads = ThreadPoolExecutor(jobs)
    try:
        yield from (done.result() for done in as_completed([threads.submit(in_a_process, x) for x in names]))
    finally:
        threads.shutdown(cancel_futures=True)


def _verdict(name: str, device: "torch.device") -> "Verdict":
    from subpixel.testing.operators import check_operator

    return check_operator(OPERATORS[name], device)


def _default_jobs(device: "torch.device") -> int:
    """Most of a check on a GPU is compiling, on one core."""
    import torch

    if device.type != "cuda":
        return 0
    return max(min(settings.num_threads(), torch.cuda.mem_get_info(device)[0] // _PROCESS_BYTES), 1)


def _race(device: "torch.device", say: Callable[[str], None]) -> bool:
    from subpixel.bench import suite, tables
    from subpixel.bench.plan import Plan

    say("")
    skip, passed = ("onnxruntime", "openvino", "opencv", "jax"), True
    for name, rows in SHORT_RACE.items():
        plan = Plan((name,), rows, skip, quick=True, device=str(device))
        try:
            passed &= not any(row.failed for row in suite.run(plan, lambda row: say(tables.line(row))).rows)
        except Exception as error:  # Whatever it is, it belongs in the report.
            say(f"FAILED the race of {name}: {error!r}")
            passed = False
    return passed


def _device(name: str) -> "torch.device":
    import torch

    try:
        probe = torch.zeros(1, device=name)
        probe.item()
    except Exception as error:  # each kind of device has its own way to say that it is absent
        raise CommandError(f"--device {name} cannot be used: {str(error).splitlines()[0][:200]}") from error
    return probe.device


def _environment(device: "torch.device") -> str:
    import torch

    from subpixel.cpu import isa
    from subpixel.testing.consistency import own_backend

    has_triton = device.type == "cuda" and importlib.util.find_spec("triton")
    packages = ("numpy", "llvmlite", "triton", "torch") if has_triton else ("numpy", "llvmlite", "torch")
    versions = ", ".join(f"{name} {importlib.import_module(name).__version__}" for name in packages)
    facts = {
        "versions": f"subpixel {__version__}, Python {platform.python_version()}, {versions}",
        "system": f"{platform.system()} {platform.machine()}",
        "device": f"{device} ({_gpu(device)})" if device.type == "cuda" else device,
        "backend": own_backend(device),
        "instruction set": isa.current().name,
        "threads": settings.num_threads(torch.get_num_threads()),
    }
    return "\n".join(f"{name:17}{value}" for name, value in facts.items())


def _gpu(device: "torch.device") -> str:
    import torch

    gpu = torch.cuda.get_device_properties(device)
    toolkit = f"ROCm {torch.version.hip}" if torch.version.hip else f"CUDA {torch.version.cuda}"
    return f"{gpu.name}, compute capability {gpu.major}.{gpu.minor}, {gpu.total_memory >> 20} MiB, {toolkit}"
