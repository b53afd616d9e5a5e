"""Calls so small that Python's share decides, each against the function that it replaces."""

import dataclasses
import itertools
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any

import numpy as np
import torch

from subpixel import ndimage
from subpixel.bench import operators, runtimes
from subpixel.bench.race import Contestant, Pace, race
from subpixel.bench.results import FORWARD, NCHW, OURS, Row
from subpixel.catalog import OPERATORS

SMALL = "small"
_CPU = torch.device("cpu")
_TENSORS: dict[str, dict[str, Any]] = {
    "grid_sample": {"places": (16, 16), "mode": "bilinear", "align_corners": False},
    "roi_align": {"boxes": 4, "output_size": (7, 7), "sampling_ratio": 2, "aligned": True},
}


def measure(pace: Pace, phases: Sequence[str], absent: Collection[str]) -> Iterator[Row]:
    """Yield a timed row for each operator on tensors and each phase, and then those of ``ndimage``."""
    for (name, choices), phase in itertools.product(_TENSORS.items(), phases):
        case = OPERATORS[name].make(0, 1, 8, (16, 16), **choices)
        row = operators.against_peers(case, phase, _CPU, {*absent, *operators.RUNTIMES}, pace, [NCHW])
        yield dataclasses.replace(row, operator=SMALL, name=f"{name}, 1×8×16×16")
    if FORWARD in phases and "scipy" not in absent:
        libraries = {"scipy": runtimes.load("scipy.ndimage"), OURS: ndimage}
        for name, order in itertools.product(("shift", "rotate"), (1, 3)):
            row = Row(SMALL, f"ndimage.{name}, 28×28, order {order}, new numbers", FORWARD)
            steps = {who: _moving(getattr(library, name), order) for who, library in libraries.items()}
            race(row, [Contestant(who, NCHW, step) for who, step in steps.items()], pace, _CPU)
            yield row


def _moving(function: Callable[..., np.ndarray], order: int) -> Callable[[], list[np.ndarray]]:
    """Make a step that shifts or rotates an image by a new amount each time, as an augmentation does."""
    rng = np.random.default_rng(0)
    image = rng.standard_normal((28, 28), np.float32)
    if function.__name__ == "shift":
        shifts = itertools.cycle(rng.uniform(-3, 3, (100_000, 2)).tolist())
        return lambda: [function(image, next(shifts), order=order)]
    angles = itertools.cycle(rng.uniform(-30, 30, 100_000).tolist())
    return lambda: [function(image, next(angles), reshape=False, order=order)]
