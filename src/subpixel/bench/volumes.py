"""Zooming a scan, against SciPy, SimpleITK and volresample; and label maps, against the nearest mode."""

import itertools
from collections.abc import Callable, Collection, Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch

from subpixel import ndimage, resize, warp
from subpixel.bench import runtimes
from subpixel.bench.calls import Calls, race_calls
from subpixel.bench.race import Pace
from subpixel.bench.results import FLOOR, FORWARD, OURS, Row, dimensions
from subpixel.core.record import Array

ZOOM, LABELS = "zoom of a scan", "labels, over the nearest mode"
PEERS = "SimpleITK", "volresample"  # that only these rows have
ZOOMS = (2.5, 1, 1), (1.5, 1.5, 1.5), (2, 0.8, 0.8), (0.5, 0.5, 0.5)


def measure(pace: Pace, absent: Collection[str], shape: tuple[int, ...] = (60, 200, 200)) -> Iterator[Row]:
    """Yield a timed row for each zoom, order and dtype, and then those of labels."""
    scan, name = 300 * np.random.default_rng(0).standard_normal(shape), dimensions(shape)
    timed = partial(race_calls, pace=pace, tolerance=2e-2, arrange=_middle)
    for zoom, order, dtype in itertools.product(ZOOMS, (1, 3), ("int16", "float32", "float64")):
        row = Row(ZOOM, f"{name} by {zoom}, order {order}, {dtype}", FORWARD)
        yield timed(row, _zooms(scan.astype(dtype), zoom, order, absent))
    for count, (verb, function) in itertools.product((16, 200), _label_functions(shape).items()):
        on_labels = partial(function, regions(shape, count)[None, None])
        calls: Calls = {OURS: partial(on_labels, mode="label"), FLOOR: partial(on_labels, mode="nearest")}
        yield timed(Row(LABELS, f"{verb}, {name}, {count} labels", FORWARD), calls, group=None)


def regions(shape: Sequence[int], count: int) -> np.ndarray:
    """Make a label map of so many compact regions that fill the volume: the cells around random centres."""
    index, rng = np.indices(shape, np.float32, sparse=True), np.random.default_rng(0)
    labels, nearest = np.zeros(shape, np.uint8), np.full(shape, np.inf, np.float32)
    for label in range(count):
        distance = sum((own - np.float32(rng.uniform(0, own.size))) ** 2 for own in index)
        np.putmask(labels, distance < nearest, label)
        np.minimum(nearest, distance, out=nearest)
    return labels


def _label_functions(shape: Sequence[int]) -> dict[str, Callable[..., Array]]:
    linear = np.array([[0.95, 0.1, 0.05], [-0.1, 0.97, 0.08], [0.03, -0.1, 1.02]])
    matrix = np.column_stack([linear, (np.eye(3) - linear) @ shape / 2])
    return {
        "resize by 1.5": partial(resize, sizes=[n * 3 // 2 for n in shape]),
        "warp": partial(warp, matrix=matrix),
    }


def _zooms(scan: np.ndarray, zoom: Sequence[float], order: int, absent: Collection[str]) -> Calls:
    """Return each library's call. They keep the outer edges in place, as scikit-image and nnU-Net do."""
    size = tuple(round(n * factor) for n, factor in zip(scan.shape, zoom, strict=True))
    options: dict[str, Any] = {"order": order, "mode": "nearest", "grid_mode": True}
    calls: Calls = {}
    if "scipy" not in absent:
        calls["scipy"] = partial(runtimes.load("scipy.ndimage").zoom, scan, zoom, **options)
    if "SimpleITK" not in absent:
        itk = runtimes.load("SimpleITK")
        itk.ProcessObject.SetGlobalDefaultNumberOfThreads(torch.get_num_threads())
        image, spacing = itk.GetImageFromArray(scan), np.divide(scan.shape, size)[::-1]
        grid = {"size": size[::-1], "outputSpacing": [*spacing], "outputOrigin": [*(spacing - 1) / 2]}
        interpolator = itk.sitkLinear if order == 1 else itk.sitkBSpline
        calls["SimpleITK"] = partial(itk.Resample, image, interpolator=interpolator, **grid)
    if "volresample" not in absent:
        volresample, mode = runtimes.load("volresample"), "linear" if order == 1 else "cubic"
        volresample.set_num_threads(torch.get_num_threads())
        calls["volresample"] = lambda: volresample.resample(
            scan.astype(np.float32, copy=False), size, mode
        ).astype(scan.dtype, copy=False)  # It has only float32.
    return calls | {OURS: partial(ndimage.zoom, scan, zoom, **options)}


def _middle(results: Sequence[Array]) -> list[Array]:
    """Keep the middle. The libraries extend the border differently, and two of them truncate integers."""
    (array,) = results
    if not isinstance(array, np.ndarray):
        array = runtimes.load("SimpleITK").GetArrayFromImage(array)
    return [array[tuple(slice(n // 4, n - n // 4) for n in array.shape)].astype(np.float32)]
