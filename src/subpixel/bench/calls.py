"""Racing plain calls on the CPU, for the subjects whose arrays have one layout."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch

from subpixel.bench.race import Contestant, Pace, race
from subpixel.bench.results import NCHW, Row
from subpixel.core.record import Array

Calls = dict[str, Callable[[], Array]]  # by contestant. The others must agree with the first


def race_calls(row: Row, calls: Calls, pace: Pace, **options: Any) -> Row:
    """Fill in ``row`` and return it. ``options`` are those of each `Contestant`."""
    contestants = [Contestant(name, NCHW, partial(_listed, call), **options) for name, call in calls.items()]
    race(row, contestants, pace, torch.device("cpu"))
    return row


def _listed(call: Callable[[], Array]) -> Sequence[Array]:
    return result if isinstance(result := call(), tuple) else [result]
