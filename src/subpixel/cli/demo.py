"""``subpixel demo``."""

import argparse
from pathlib import Path

from subpixel.cli.arguments import CommandError, output_picture, positive


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "images",
        nargs="*",
        type=Path,
        metavar="IMAGE",
        help="two views of one scene; the second is aligned to the first (default: a stereo pair)",
    )
    parser.add_argument(
        "--output", type=output_picture, default="demo.png", metavar="FILE", help="default: demo.png"
    )
    parser.add_argument("--steps", type=positive, default=300, metavar="N", help="default: 300")


def main(args: argparse.Namespace) -> int:
    if len(args.images) not in (0, 2):
        raise CommandError(f"expected two images or none, got {len(args.images)}")

    from subpixel.demo import images

    try:
        pair = images.open_pair(*args.images) if args.images else images.stereo_pair()
    except images.BadImageError as error:
        raise CommandError(str(error)) from error

    from subpixel.demo.run import run

    run(pair, args.steps, args.output)
    return 0
