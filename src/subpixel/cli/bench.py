"""``subpixel bench``."""

import argparse
import dataclasses
import json
import sys

from subpixel.bench.plan import CPU_ONLY, NAMES, SKIPPABLE, Plan
from subpixel.bench.tables import markdown
from subpixel.bench.verdicts import verdicts
from subpixel.cli.arguments import CommandError, output_file, output_picture


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("names", nargs="*", metavar="OPERATOR", help=f"any of {', '.join(NAMES)} (default: all)")
    add("--rows", nargs="+", default=[], metavar="TEXT", help="only rows whose name contains one of these")
    add("--skip", nargs="+", default=[], choices=SKIPPABLE, help="phases, peers or packages to leave out")
    add(
        "--quick",
        action="store_true",
        help="few samples, only the float32 tables, smaller images for detectors",
    )
    add("--device", default="cpu", help="a PyTorch device (default: cpu)")
    add("--json", type=output_file, metavar="FILE", help="also write every figure as JSON")
    add("--chart", type=output_picture, metavar="FILE", help="also draw the mean ratios")


def main(args: argparse.Namespace) -> int:
    """Exit with 1 if one of our results disagreed with a peer's. A missed target is not an error."""
    plan = Plan(tuple(args.names), tuple(args.rows), tuple(args.skip), args.quick, args.device)
    _check(plan)
    _check_device(plan.device)
    if args.chart:  # a missing matplotlib should show now, not after the run
        from subpixel.bench import chart
    from subpixel.bench import suite

    report = suite.run(plan, progress=lambda task: print(f"timing {task}", file=sys.stderr, flush=True))
    print(markdown(report))
    if args.json:
        targets = [dataclasses.asdict(verdict) for verdict in verdicts(report)]
        args.json.write_text(json.dumps(dataclasses.asdict(report) | {"targets": targets}, indent=1) + "\n")
    if args.chart and not chart.draw(report, args.chart):
        raise CommandError("--chart: no operator was timed against a peer, so there is nothing to draw")
    return int(any(row.failed for row in report.rows))


def _check(plan: Plan) -> None:
    for name in plan.names:
        if name not in NAMES:
            raise CommandError(f"unknown operator {name!r}; choose from {', '.join(NAMES)}")
        if name in CPU_ONLY and not plan.on_cpu:
            raise CommandError(f"{name} is measured only with --device cpu")
    if not plan.phases:
        raise CommandError("--skip leaves no phase to time")
    for text in plan.rows:
        if not dataclasses.replace(plan, rows=(text,)).row_names():
            rows = "; ".join(dataclasses.replace(plan, rows=()).row_names())
            raise CommandError(f"--rows: no row contains {text!r}; the rows are: {rows or 'none'}")


def _check_device(name: str) -> None:
    import torch

    try:
        torch.ones(1, device=name).item()
    except (AssertionError, ImportError, RuntimeError) as error:
        raise CommandError(f"--device: cannot use {name!r}: {str(error).splitlines()[0]}") from error
