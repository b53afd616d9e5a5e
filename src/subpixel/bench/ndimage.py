"""``subpixel.ndimage`` against SciPy, on a volume."""

from collections.abc import Iterator
from functools import partial

import numpy as np

from subpixel import ndimage
from subpixel.bench import runtimes
from subpixel.bench.calls import Calls, race_calls
from subpixel.bench.contests import NDIMAGE
from subpixel.bench.race import Pace
from subpixel.bench.results import FORWARD, OURS, Row

ORDERS = (1, 3)


def measure(pace: Pace, side: int = 128) -> Iterator[Row]:
    """Yield a timed row for each function and order, with SciPy's defaults for the other arguments."""
    libraries = {"scipy": runtimes.load("scipy.ndimage"), OURS: ndimage}
    volume = np.random.default_rng(0).standard_normal((side,) * 3, np.float32)
    for function, (label, argument) in _workloads(side).items():
        for order in ORDERS:
            row = Row(NDIMAGE, f"{function}, {label}, {side}³, order {order}", FORWARD)
            calls: Calls = {
                name: partial(getattr(library, function), volume, argument, order=order)
                for name, library in libraries.items()
            }
            yield race_calls(row, calls, pace)


def _workloads(side: int) -> dict[str, tuple[str, object]]:
    """Return each function's second argument. Most positions stay inside, where SciPy has work to do too."""
    index = np.indices((side,) * 3, np.float32)
    linear = np.array([[0.95, 0.1, 0.05], [-0.1, 0.97, 0.08], [0.03, -0.1, 1.02]])
    # The last term keeps positions off the outermost pixels, where SciPy may round to outside and we do not.
    offset = (np.eye(3) - linear).sum(1) * (side - 1) / 2 + 1e-3
    return {
        "map_coordinates": ("a smooth field", index + 4 * np.sin(index[[1, 2, 0]] / 13)),
        "affine_transform": ("oblique", np.column_stack([linear, offset])),
        "rotate": ("20°", 20.0),
        "zoom": ("1.25×", 1.25),
        "shift": ("on every axis", (1.3, -2.6, 0.4)),
    }
