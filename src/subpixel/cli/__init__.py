"""The ``subpixel`` command.

Each subcommand is a module of this package with ``add_arguments(parser)`` and ``main(args)``, and
imports heavy packages only inside ``main``.
"""

import argparse
import importlib
import sys
from collections.abc import Sequence

from subpixel import __version__
from subpixel.cli.arguments import CommandError

COMMANDS = {
    "demo": "align two photographs, with a small deformable network and with warp",
    "bench": "time the operators against other libraries",
    "check": "test the operators' values and gradients on this machine",
    "compile": "compile the CPU kernels ahead of time, so that no first call waits",
    "run": "run a Python script on subpixel's operators, without editing it",
}

# The extra that each command needs.
EXTRAS = {"demo": "demo", "bench": "bench", "check": "torch"}
OPTIONAL_PACKAGES = ("PIL", "matplotlib", "skimage", "torch", "torchvision", "tqdm")

INTERRUPTED = 130


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command line, by default this process's, and return its exit status."""
    words = list(sys.argv[1:] if argv is None else argv)
    # Only the first word is read here, so that no option of a user's script is taken for ours.
    name = _top_parser().parse_args(words[:1]).command
    command = importlib.import_module(f"{__name__}.{name}")
    parser = argparse.ArgumentParser(f"subpixel {name}", description=COMMANDS[name], allow_abbrev=False)
    command.add_arguments(parser)
    args = parser.parse_args(words[1:])
    if name == "run":  # What a user's script raises is its own error.
        return command.main(args)

    try:
        return command.main(args)
    except KeyboardInterrupt:
        return INTERRUPTED
    except CommandError as error:
        message = str(error)
    except ModuleNotFoundError as error:
        package = (error.name or "").partition(".")[0]
        if name not in EXTRAS or package not in OPTIONAL_PACKAGES:
            raise
        message = f"{package} is missing; in a clone of subpixel, run: pip install '.[{EXTRAS[name]}]'"
    print(f"{parser.prog}: {message}", file=sys.stderr)
    return 2


def _top_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        "subpixel",
        description="Fast, differentiable sampling operators for vision.",
        epilog="`subpixel COMMAND --help` lists a command's options.",
    )
    parser.add_argument("--version", action="version", version=f"subpixel {__version__}")
    commands = parser.add_subparsers(dest="command", metavar="COMMAND", required=True)
    for name, summary in COMMANDS.items():
        commands.add_parser(name, help=summary)
    return parser
