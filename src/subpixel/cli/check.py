"""``subpixel check``: test the operators on this machine."""

import argparse
import importlib
import math
import platform
import sys
from typing import TYPE_CHECKING

from subpixel import __version__, settings
from subpixel.catalog import OPERATORS
from subpixel.cli.arguments import CommandError

if TYPE_CHECKING:
    import torch


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "operators",
        nargs="*",
        type=_operator,
        metavar="OPERATOR",
        help=f"by default all: {', '.join(OPERATORS)}",
    )
    parser.add_argument(
        "--device", default="cpu", help="a PyTorch device, such as cuda:0 or mps (default: cpu)"
    )


def main(args: argparse.Namespace) -> int:
    from subpixel.testing.consistency import DTYPES
    from subpixel.testing.operators import KINDS, check_operator
    from subpixel.testing.report import format_table

    device = _device(args.device)
    print(_environment(device), end="\n\n", flush=True)
    verdicts = []
    for name in dict.fromkeys(args.operators or OPERATORS):
        if sys.stderr.isatty():
            print(f"checking {name}...", file=sys.stderr)
        verdicts.append(check_operator(OPERATORS[name], device))

    lines = [
        (
            verdict.operator,
            *(f"{verdict.passed[kind]}/{verdict.tried[kind]}" for kind in KINDS),
            *("-" if math.isnan(error) else f"{error:.1e}" for error in verdict.errors.values()),
            "FAILED" if verdict.failures else "ok",
        )
        for verdict in verdicts
    ]
    print(format_table(("operator", *KINDS, *DTYPES, "result"), lines))
    print("\nUnder each dtype: the largest error of the calls that passed, relative to the result's scale.")
    failures = [failure for verdict in verdicts for failure in verdict.failures]
    for failure in failures:
        print(f"\nFAILED {failure}")
    return 1 if failures else 0


def _operator(name: str) -> str:
    if name not in OPERATORS:
        raise argparse.ArgumentTypeError(f"expected one of {', '.join(OPERATORS)}, got {name!r}")
    return name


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

    backend = own_backend(device)
    packages = ("numpy", "numba", *(["triton"] if backend == "triton" else []))
    versions = ", ".join(
        f"{name} {importlib.import_module(name).__version__}" for name in (*packages, "torch")
    )
    facts = {
        "versions": f"subpixel {__version__}, Python {platform.python_version()}, {versions}",
        "system": f"{platform.system()} {platform.machine()}",
        "device": f"{device} ({torch.cuda.get_device_name(device)})" if device.type == "cuda" else device,
        "backend": backend,
        "instruction set": isa.current().name,
        "threads": settings.num_threads(torch.get_num_threads()),
    }
    return "\n".join(f"{name:17}{value}" for name, value in facts.items())
