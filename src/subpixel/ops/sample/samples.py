"""Calls of ``sample``, ``splat``, ``warp`` and ``grid_sample``."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from subpixel.core import taps
from subpixel.core.cases import Built, Case, Samples, Workload, refused
from subpixel.core.draw import Dice, generator, normal, off_grid
from subpixel.ops.sample import sample, splat, warp
from subpixel.ops.sample.grid import PADDING_MODES, grid_sample

_CASES = {
    sample: partial(Case, sample, coordinates=("positions",), images=("input", "output")),
    splat: partial(Case, splat, coordinates=("positions",), images=("values", "output")),
    warp: partial(Case, warp, coordinates=("flow", "matrix"), images=("input", "flow", "output")),
    grid_sample: partial(
        Case, grid_sample, coordinates=("grid",), images=("input", "output"), has_formats=False
    ),
}
_PLACES = (2, 3, 4)  # the last ``rank`` of these are the default shape of the positions


def _points(rng: np.random.Generator, shape: Sequence[int], size: Sequence[int]) -> np.ndarray:
    """(*shape, rank): in and around the image, and clear of every whole and half pixel."""
    return rng.integers(-1, np.add(size, 1), (*shape, len(size))) + off_grid(rng, (*shape, len(size)), 0.5)


def _sampling(
    rng: np.random.Generator, image: np.ndarray, places: Any = None, items: Any = None, **options: Any
) -> Built:
    places = _PLACES[2 - image.ndim :] if places is None else places
    positions = _points(rng, (items or len(image), *places), image.shape[2:])
    return {"input": image, "positions": positions}, options


def _splatting(
    rng: np.random.Generator, image: np.ndarray, to: Any = None, items: Any = None, **options: Any
) -> Built:
    size = tuple(_PLACES[2 - image.ndim :] if to is None else to)
    positions = _points(rng, (items or len(image), *image.shape[2:]), size)
    return {"values": image, "positions": positions}, {"size": size, **options}


def _warping(
    rng: np.random.Generator,
    image: np.ndarray,
    by: str = "flow",
    to: Any = None,
    items: Any = None,
    **options: Any,
) -> Built:
    rank, items = image.ndim - 2, items or len(image)
    size = image.shape[2:] if to is None else tuple(to)
    options = options if to is None else {"size": size, **options}
    if by == "flow":
        return {"input": image, "flow": off_grid(rng, (items, rank, *size), 1.5)}, options
    # Entries are quarters, and the shift an odd number of eighths, so no position is at a kink.
    matrix = np.eye(rank + 1) + rng.integers(-2, 3, (items, rank + 1, rank + 1)) / 4
    matrix[:, :, -1] = rng.integers(-4, 5, (items, rank + 1)) / 4 + 0.125
    matrix[:, -1] = [*[2**-9] * rank, 1]
    if options.get("antialias"):  # Whole scales and 3-4-5 triangles, since the filter jumps at odd 128ths.
        matrix[:, :rank, :rank] = np.eye(rank) * rng.integers(1, 4, (items, 1, rank))
        matrix[:, :2, 0] = (1, 0.75) if rank > 1 else matrix[:, :2, 0]
    arrays = {"input": image, "matrix": matrix[:, : rank + (by == "projective")].copy()}
    if by == "both":  # quarters again
        arrays["flow"] = rng.integers(-6, 7, (items, rank, *size)) / 4
    return arrays, options


def _normalised(points: np.ndarray, size: Sequence[int], aligned: Any) -> np.ndarray:
    n = np.array(size, points.dtype)
    grid = 2 * points / np.maximum(n - 1, 1) - 1 if aligned else (2 * points + 1) / n - 1
    return grid[..., ::-1].copy()


def _gridding(rng: np.random.Generator, image: np.ndarray, **choices: Any) -> Built:
    arrays, options = _sampling(rng, image, **choices)
    grid = _normalised(arrays["positions"], image.shape[2:], options.get("align_corners"))
    return {"input": image, "grid": grid}, options


_BUILDS: dict[Any, Callable[..., Built]] = {
    sample: _sampling,
    splat: _splatting,
    warp: _warping,
    grid_sample: _gridding,
}


def _sample(function: Any, name: str, *shape: int, **choices: Any) -> Case:
    rng = generator(name)
    return _CASES[function](name, *_BUILDS[function](rng, normal(rng, *shape), **choices))


# Each rank and number of taps is a kernel to compile, so draws keep to a few of the pairs.
KERNELS = (
    (1, "spline5"),
    (1, "spline2"),
    (2, "nearest"),
    (2, "linear"),
    (2, "cubic"),
    (2, "spline3"),
    (3, "linear"),
)


def _draw(function: Any, dice: Dice) -> dict[str, Any]:
    rank, mode = dice.pick(*KERNELS)
    choices = {"channels": dice.width(), "size": dice.integers(1, 7, rank), "items": dice.pick(None, None, 1)}
    if function is grid_sample:
        mode = {"nearest": "nearest", "linear": "bilinear"}.get(mode, "bicubic")
        options = {"padding_mode": dice.pick(*PADDING_MODES), "align_corners": dice.pick(False, True)}
        return {**choices, "places": dice.integers(1, 5, rank), "mode": mode, **options}
    choices |= {"mode": mode, "border": dice.pick(*taps.BORDERS), "prefilter": dice.pick(True, True, False)}
    is_usual = (rank, mode) == (2, "linear")  # The options that are kernels to compile keep to this pair.
    if function is splat:
        return {**choices, "to": dice.integers(1, 7, rank)}
    if choices["border"] == "constant":
        own = [float(channel % 3 - 1) for channel in range(choices["channels"])]
        choices["fill"] = dice.pick(0.0, 1.5, own if is_usual else 1.5)
    if function is warp:
        by = dice.pick("flow", "flow", "affine", "projective", "both" if is_usual else "affine")
        choices["antialias"] = is_usual and by in ("affine", "both") and dice.pick(False, True)
        return {**choices, "by": by, "to": dice.integers(1, 6, rank)}
    return {**choices, "places": dice.integers(1, 5, dice.integer(1, 3))}


def _smooth_flow(rng: np.random.Generator, items: int, size: Sequence[int]) -> np.ndarray:
    """(N, rank, *size): waves of a few pixels, as optical flow and registration give."""
    flow = np.zeros((items, len(size), *size), np.float32)
    for component in flow.reshape(-1, *size):
        for index, n in zip(np.indices(size, sparse=True), size, strict=True):
            component += (2.5 * np.sin(index * rng.uniform(4, 12) / n + rng.uniform(0, 7))).astype(np.float32)
    return flow


def _grid_workload(name: str, shape: tuple[int, ...], mode: str, places: tuple[int, ...] = ()) -> Workload:
    """Sample on a smooth grid, or at random ``places``."""

    def build() -> Case:
        rng, size = generator(name), shape[2:]
        if places:
            grid = rng.uniform(-1, 1, (shape[0], *places, len(size))).astype(np.float32)
        else:
            points = _smooth_flow(rng, shape[0], size) + np.indices(size, np.float32)
            grid = _normalised(np.moveaxis(points, 1, -1), size, False)
        options = {"mode": mode, "align_corners": False}
        return _CASES[grid_sample](name, {"input": normal(rng, *shape), "grid": grid}, options)

    return Workload(name, build)


def _grid_workloads() -> tuple[Workload, ...]:
    shapes = (4, 3, 512, 512), (1, 2, 436, 1024), (2, 64, 128, 128), (1, 1, 160, 192, 160)
    rows = [
        _grid_workload(
            f"{'×'.join(map(str, shape))}, {mode}, {kind}", shape, mode, shape[2:] * (kind == "random")
        )
        for kind in ("smooth", "random")
        for shape in shapes
        for mode in ("bilinear", "bicubic")[: 6 - len(shape)]
    ]
    cloud = _grid_workload("2²⁰ points in 16×128³, random", (1, 16, 128, 128, 128), "bilinear", (1, 1, 2**20))
    return *rows, cloud


def _warp_workload(by: str, dtype: str) -> Workload:
    name = f"1080p {dtype} by a {by}"

    def build() -> Case:
        rng = generator(name)
        # Neighbours are alike, as in a photograph: OpenCV rounds positions to 1/32 of a pixel.
        image = 127 + 25 * _smooth_flow(rng, 2, (1080, 1920)).reshape(1, 4, 1080, 1920)[:, :3]
        # It fades out, since at a hard edge PyTorch's float32 positions spoil the matrix's gradient.
        image = (image * np.outer(np.hanning(1080), np.hanning(1920))).astype(dtype)
        cos, sin = math.cos(0.2), math.sin(0.2)
        matrix = np.array([[[cos, -sin, 200.3], [sin, cos, -90.6]]], np.float32)
        where = _smooth_flow(rng, 1, (1080, 1920)) if by == "flow" else matrix
        return _CASES[warp](name, {"input": image, by: where}, {})

    return Workload(name, build)


def _point_workload(function: Any) -> Workload:
    name = "2×16×256×256, smooth"

    def build() -> Case:
        rng, size = generator(name), (256, 256)
        points = np.moveaxis(_smooth_flow(rng, 2, size) + np.indices(size, np.float32), 1, -1).copy()
        image, options = ("input", {}) if function is sample else ("values", {"size": size})
        return _CASES[function](name, {image: normal(rng, 2, 16, *size), "positions": points}, options)

    return Workload(name, build)


_SAMPLE = _sample(sample, "linear", 2, 3, 5, 6)
_SPLAT = _sample(splat, "linear", 2, 3, 3, 4, to=(5, 6))
_FLOW = _sample(warp, "flow", 2, 3, 4, 5)
_AFFINE = _sample(warp, "affine", 2, 2, 5, 6, by="affine", to=(3, 4), border="clamp")
_BOTH = _sample(warp, "flow_and_matrix", 2, 2, 5, 6, by="both", to=(3, 4))
_GRID = _sample(grid_sample, "bilinear", 2, 3, 5, 6)
_SPLINE = {"mode": "spline3", "border": "mirror"}
_MIRRORED = {"padding_mode": "reflection", "align_corners": True}

SAMPLES = (
    Samples(
        samples=(
            _SAMPLE,
            _sample(sample, "nearest", 1, 2, 4, 5, mode="nearest", border="wrap"),
            _sample(sample, "cubic_fill", 1, 2, 4, 5, mode="cubic", fill=1.5, items=2, places=(5,)),
            _sample(sample, "spline5_signal", 2, 2, 7, mode="spline5", border="reflect", items=1),
            _sample(sample, "volume", 1, 2, 3, 4, 3, border="clamp", places=(2, 3)),
            _sample(sample, "control_grid", 1, 2, 4, 5, mode="spline3", border="clamp", prefilter=False),
            _sample(sample, "fills", 2, 3, 4, 5, fill=(1.5, 0.0, -2.0)),
        ),
        bad_calls=(
            refused(_SAMPLE, "input_of_rank_2", input=np.zeros((5, 6))),
            refused(_SAMPLE, "no_pixels", input=np.zeros((2, 3, 0, 6))),
            refused(_SAMPLE, "boolean_input", TypeError, input=np.zeros((2, 3, 5, 6), bool)),
            refused(_SAMPLE, "three_components", positions=np.zeros((2, 4, 3))),
            refused(_SAMPLE, "other_batch", positions=np.zeros((3, 4, 2))),
            refused(_SAMPLE, "unknown_mode", mode="spline6"),
            refused(_SAMPLE, "unknown_border", border="zeros"),
            refused(_SAMPLE, "fill_without_effect", fill=math.nan, border="clamp"),
            refused(_SAMPLE, "too_few_fills", fill=(1.0, 2.0)),
            refused(_SAMPLE, "labels_that_are_floats", TypeError, mode="label"),
            refused(_SAMPLE, "prefilter_by_name", TypeError, prefilter="no"),
        ),
        workloads=(_point_workload(sample),),
        build=_sampling,
        draw=partial(_draw, sample),
        variants={"spline": _SPLINE, "fill": {"mode": "cubic", "fill": 1.5}, "volume": {"size": (3, 4, 5)}},
        model={"places": (64, 64)},
        wide={"places": (64, 64)},
    ),
    Samples(
        samples=(
            _SPLAT,
            _sample(splat, "spline3", 1, 2, 2, 3, to=(4, 3), mode="spline3", border="clamp", items=2),
            _sample(splat, "volume", 2, 1, 2, 1, 3, to=(3, 2, 4), border="wrap", items=1),
        ),
        bad_calls=(
            refused(_SPLAT, "too_few_values", values=np.zeros((2, 3, 3, 3))),
            refused(_SPLAT, "four_components", positions=np.zeros((2, 3, 4, 4))),
            refused(_SPLAT, "size_0", size=(0, 6)),
            refused(_SPLAT, "size_of_rank_3", size=(4, 5, 6)),
            refused(_SPLAT, "labels", mode="label"),
        ),
        workloads=(_point_workload(splat),),
        build=_splatting,
        draw=partial(_draw, splat),
        variants={"spline": _SPLINE},
        model={"to": (64, 64)},
        wide={"to": (64, 64)},
    ),
    Samples(
        samples=(
            _FLOW,
            _AFFINE,
            _sample(warp, "projective", 2, 2, 4, 4, by="projective", to=(3, 3), items=1, **_SPLINE),
            _sample(warp, "volume", 1, 1, 2, 3, 4, border="reflect"),
            _BOTH,
            _sample(warp, "antialias", 2, 2, 7, 8, by="affine", to=(3, 4), antialias=True),
        ),
        bad_calls=(
            refused(_FLOW, "one_component", flow=np.zeros((2, 1, 4, 5))),
            refused(_FLOW, "other_batch", flow=np.zeros((3, 2, 4, 5))),
            refused(_FLOW, "antialias_without_matrix", antialias=True),
            refused(_AFFINE, "antialias_for_nearest", antialias=True, mode="nearest"),
            refused(_BOTH, "three_matrices", matrix=np.zeros((3, 2, 3))),
            refused(_AFFINE, "square_matrix", matrix=np.eye(2)),
            refused(_AFFINE, "negative_size", size=(3, -1)),
        ),
        workloads=tuple(
            _warp_workload(by, dtype) for dtype in ("float32", "uint8") for by in ("flow", "matrix")
        ),
        build=_warping,
        draw=partial(_draw, warp),
        variants={"affine": {"by": "affine"}, "projective": {"by": "projective", **_SPLINE}},
        model={},
        wide={},
    ),
    Samples(
        samples=(
            _GRID,
            _sample(grid_sample, "bicubic", 1, 2, 4, 5, mode="bicubic", padding_mode="reflection"),
            _sample(grid_sample, "nearest", 1, 2, 4, 5, mode="nearest", padding_mode="border"),
            _sample(grid_sample, "volume", 1, 2, 3, 4, 3, places=(1, 2, 3), **_MIRRORED),
        ),
        bad_calls=(
            refused(_GRID, "input_of_rank_2", input=np.zeros((5, 6))),
            refused(_GRID, "grid_of_rank_3", grid=np.zeros((2, 4, 2))),
            refused(_GRID, "unknown_mode", mode="area"),
            refused(_GRID, "unknown_padding", padding_mode="wrap"),
        ),
        workloads=_grid_workloads(),
        build=_gridding,
        draw=partial(_draw, grid_sample),
        variants={"bicubic": {"mode": "bicubic", "padding_mode": "border"}},
        model={"places": (64, 64)},
        wide={"places": (64, 64)},
    ),
)
