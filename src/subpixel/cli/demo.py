"""``subpixel demo``."""

import argparse
from pathlib import Path

from subpixel.cli.arguments import CommandError, output_picture, positive

JOBS = ("network", "registration")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "images",
        nargs="*",
        type=Path,
        metavar="IMAGE",
        help="two views of one scene; the second is aligned to the first (default: a stereo pair)",
    )
    parser.add_argument("--job", choices=JOBS, help="run only this one (default: both)")
    parser.add_argument(
        "--output",
        type=output_picture,
        default="demo.png",
        metavar="FILE",
        help="default: demo.png; when both jobs run, the second adds -registration to the name",
    )
    parser.add_argument(
        "--steps", type=positive, default=300, metavar="N", help="of the network; default: 300"
    )


def main(args: argparse.Namespace) -> int:
    if len(args.images) not in (0, 2):
        raise CommandError(f"expected two images or none, got {len(args.images)}")
    beside = args.output.with_stem(f"{args.output.stem}-registration")
    try:
        second = args.output if args.job else output_picture(str(beside))
    except argparse.ArgumentTypeError as error:
        raise CommandError(f"argument --output: {error}") from error

    from subpixel.demo import images

    try:
        pair = images.open_pair(*args.images) if args.images else images.stereo_pair()
    except images.BadImageError as error:
        raise CommandError(str(error)) from error

    from subpixel.demo import run

    if args.job != "registration":
        run.run_network(pair, args.steps, args.output)
    if args.job != "network":
        run.run_registration(pair, second)
    return 0
