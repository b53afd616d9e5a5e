"""``subpixel bench``."""

import argparse
import dataclasses
import json
import sys

from subpixel.bench.plan import CPU_ONLY, EVERY_OPERATOR, MOST_DRAWS, NAMES, SKIPPABLE, Plan
from subpixel.bench.tables import line, markdown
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
    add(
        "--random",
        type=int,
        metavar="N",
        help="time N calls of random shapes, layouts and dtypes; list the worst",
    )
    add("--seed", type=int, help="of --random (default: 0)")
    add("--device", default="cpu", help="a PyTorch device (default: cpu)")
    add("--json", type=output_file, metavar="FILE", help="also write every figure as JSON")
    add("--chart", type=output_picture, metavar="FILE", help="also draw the mean ratios")


def main(args: argparse.Namespace) -> int:
    """Exit with 1 if one of our results disagreed with a peer's. Being slower is not an error."""
    plan = Plan(tuple(args.names), tuple(args.rows), tuple(args.skip), args.quick, args.device)
    if args.random is not None or args.seed is not None:
        _check_random(args)
        plan = dataclasses.replace(plan, random=args.random, seed=args.seed or 0)
    _check(plan)
    _check_device(plan.device)
    if args.chart:  # a missing matplotlib should show now, not after the run
        from subpixel.bench import chart
    from subpixel.bench import suite

    report = suite.run(plan, lambda row: print(line(row), file=sys.stderr, flush=True))
    print(markdown(report))
    if args.json:
        args.json.write_text(json.dumps(dataclasses.asdict(report), indent=1) + "\n")
    if args.chart and not chart.draw(report, args.chart):
        raise CommandError("--chart: no operator was timed against a peer, so there is nothing to draw")
    return int(any(row.failed for row in report.rows))


def _check_random(args: argparse.Namespace) -> None:
    if args.random is None:
        raise CommandError("--seed goes with --random")
    if not 1 <= args.random <= MOST_DRAWS:
        raise CommandError(f"--random must be from 1 to {MOST_DRAWS}, got {args.random}")
    if (args.seed or 0) < 0:
        raise CommandError(f"--seed must not be negative, got {args.seed}")
    if args.chart:
        raise CommandError("--chart draws the means over model shapes, which --random does not time")
    for name in args.names:
        if name not in EVERY_OPERATOR:
            raise CommandError(f"--random cannot draw {name!r}; choose from {', '.join(EVERY_OPERATOR)}")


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
            rows = "; ".join(dataclasses.replace(plan, rows=()).row_names()[:100])
            advice = f"the rows are: {rows}" if rows else "these subjects are timed only as a whole"
            raise CommandError(f"--rows: no row contains {text!r}; {advice}")


def _check_device(name: str) -> None:
    import torch

    try:
        torch.ones(1, device=name).item()
    except (AssertionError, ImportError, RuntimeError) as error:
        raise CommandError(f"--device: cannot use {name!r}: {str(error).splitlines()[0]}") from error
