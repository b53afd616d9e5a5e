"""Calls of ``roi_align`` and ``roi_align3d``."""

import math
from typing import Any

import numpy as np

from subpixel.core.cases import Built, Case, Samples, Workload, refused
from subpixel.core.draw import Dice, generator, normal
from subpixel.ops.roi_align import roi_align, roi_align3d


def _case(name: str, arrays: dict[str, np.ndarray], options: dict[str, Any]) -> Case:
    function = roi_align if arrays["input"].ndim == 4 else roi_align3d
    return Case(function, name, arrays, options, coordinates=("boxes",), images=("input", "output"))


def _side(rng: np.random.Generator, n: int, bins: int, options: dict[str, Any]) -> np.ndarray:
    """Draw two corners on an axis of ``n`` pixels, with no sample and no sample count at a kink."""
    while True:
        start = rng.integers(-12, 8 * (n - 1)) / 8  # eighths are exact in every dtype
        length = rng.integers(10, 6 * n) / 8
        count = options.get("sampling_ratio") or math.ceil(length / bins)
        samples = start + (np.arange(bins * count) + 0.5) * length / (bins * count)
        watched = np.append(samples, length / bins)
        if np.abs(watched - np.round(watched)).min() > 0.03:
            corners = np.array([start, start + length]) + 0.5 * options.get("aligned", False)
            return corners / options.get("spatial_scale", 1.0)


def _sample(name: str, channels: int, output_size: tuple[int, ...], **options: Any) -> Case:
    rng = generator(name)
    size, rows = (6, 7) if len(output_size) == 2 else (3, 4, 5), []
    for image in (0, 0, 1) if "boxes_num" in options else (1, 0, 1):
        sides = [_side(rng, n, bins, options) for n, bins in zip(size[::-1], output_size[::-1], strict=True)]
        # A small step in the index, as finite differences take, must not change the image.
        rows.append([image + 0.25 * options.get("box_grad", False), *np.ravel(sides, "F")])
    boxes = np.array(rows)[:, 1:].copy() if "boxes_num" in options else np.array(rows)
    arrays = {"input": normal(rng, 2, channels, *size), "boxes": boxes}
    return _case(name, arrays, {"output_size": output_size, **options})


def _workload(name: str, count: int, bins: int, sampling_ratio: int, rank: int = 2) -> Workload:
    """Pool from a level of a detector's pyramid: of photographs at stride 8, or of scans at stride 4."""
    shape, stride, lengths = (
        ((2, 256, 100, 152), 8, (32, 290)) if rank == 2 else ((2, 64, 32, 48, 48), 4, (12, 80))
    )

    def build() -> Case:
        rng = generator(name)
        sides = rng.uniform(*lengths, (count, rank))
        corner = rng.random((count, rank)) * (stride * np.array(shape[:1:-1]) - sides)
        boxes = np.column_stack([np.arange(count) * 2 // count, corner, corner + sides])
        arrays = {"input": normal(rng, *shape), "boxes": boxes.astype(np.float32)}
        options = {
            "output_size": (bins,) * rank,
            "spatial_scale": 1 / stride,
            "sampling_ratio": sampling_ratio,
        }
        return _case(name, arrays, {**options, "aligned": True})

    return Workload(name, build)


def _build(rng: np.random.Generator, image: np.ndarray, boxes: int = 3, **options: Any) -> Built:
    options = {"output_size": (2, 3), "spatial_scale": 0.5, **options}
    count, extent = boxes if len(image) else 0, np.array(image.shape[:1:-1]) / options["spatial_scale"]
    low = rng.uniform(-0.3, 0.7, (count, len(extent))) * extent
    high = low + rng.uniform(0.05, 1, low.shape) * extent
    # Indices are truncated, so the half keeps them in place under finite differences.
    index = rng.integers(max(len(image), 1), size=count) + 0.5 * options.get("box_grad", False)
    return {"input": image, "boxes": np.column_stack([index, low, high])}, options


def _build_volume(rng: np.random.Generator, image: np.ndarray, **choices: Any) -> Built:
    """Build a call on a volume. Given an image, fold its rows into planes."""
    if image.ndim == 4:
        rows = math.gcd(image.shape[3], 8)
        image = image.reshape(*image.shape[:3], rows, image.shape[3] // rows)
    return _build(rng, image, **{"output_size": (2, 1, 3), **choices})


def _draw(dice: Dice, rank: int = 2) -> dict[str, Any]:
    channels, size = dice.width(), dice.integers(1, 12 if rank == 2 else 6, rank)
    return {
        "channels": channels,
        "size": size[::-1] if size[-1] <= 4 < min(size[:-1]) else size,  # or it would look channels-last
        "output_size": dice.integers(1, 3, rank),
        "boxes": dice.integer(1, 5),
        "sampling_ratio": dice.pick(-1, 0, 1, 2, 3),
        "aligned": dice.pick(False, True),
        "spatial_scale": dice.pick(1, 0.25, 0.3, 2.0),
    }


_ALIGNED = _sample("aligned", 3, (2, 3), spatial_scale=0.5, sampling_ratio=2, aligned=True)
_COUNTED = _sample("boxes_num", 2, (2, 2), sampling_ratio=1, boxes_num=(2, 1), box_grad=True)

_SAMPLES = Samples(
    samples=(
        _ALIGNED,
        _sample("adaptive", 2, (2, 2)),
        _sample("box_grad", 2, (2, 2), spatial_scale=0.5, aligned=True, box_grad=True),
        _COUNTED,
        _sample("max", 2, (2, 2), sampling_ratio=2, mode="max", box_grad=True),
        _sample("onnx_max", 2, (1, 2), aligned=True, mode="onnx_max", box_grad=True),
        _sample("position_sensitive", 4, (2, 1), sampling_ratio=2, aligned=True, position_sensitive=True),
    ),
    bad_calls=(
        refused(_ALIGNED, "input_of_rank_3", input=np.zeros((3, 6, 7))),
        refused(_ALIGNED, "integer_input", TypeError, input=np.zeros((2, 3, 6, 7), np.int32)),
        refused(_ALIGNED, "four_columns", boxes=np.zeros((3, 4))),
        refused(_ALIGNED, "index_past_the_batch", boxes=np.array([[2.0, 0, 0, 4, 4]])),
        refused(_ALIGNED, "nan_index", boxes=np.array([[np.nan, 0, 0, 4, 4]])),
        refused(_COUNTED, "wrong_total", boxes_num=(2, 2)),
        refused(_ALIGNED, "output_size_0", output_size=0),
        refused(_ALIGNED, "infinite_scale", spatial_scale=math.inf),
        refused(_ALIGNED, "unknown_mode", mode="min"),
        refused(_ALIGNED, "bins_do_not_divide", position_sensitive=True),
    ),
    workloads=(
        _workload("1000 boxes to 7×7", 1000, 7, 2),
        _workload("100 boxes to 14×14", 100, 14, 2),
        _workload("512 boxes, adaptive", 512, 7, -1),
    ),
    build=_build,
    draw=_draw,
    variants={
        "box_grad": {"box_grad": True, "aligned": True},
        "max": {"box_grad": True, "mode": "max", "sampling_ratio": 2},
        "onnx_max": {"box_grad": True, "mode": "onnx_max"},
        "sensitive": {"channels": 12, "box_grad": True, "position_sensitive": True},
    },
    model={"boxes": 256, "output_size": 7, "sampling_ratio": 2},
    wide={"boxes": 1, "output_size": 64, "sampling_ratio": 1},
)

_SOLID = _sample("aligned", 3, (2, 1, 2), spatial_scale=0.5, sampling_ratio=2, aligned=True)

_VOLUMES = Samples(
    samples=(
        _SOLID,
        _sample("adaptive", 2, (2, 2, 1), boxes_num=(2, 1), box_grad=True),
        _sample("max", 2, (1, 2, 1), sampling_ratio=2, mode="max", box_grad=True),
    ),
    bad_calls=(
        refused(_SOLID, "input_of_rank_4", input=np.zeros((2, 3, 4, 5))),
        refused(_SOLID, "no_depth", input=np.zeros((2, 3, 0, 4, 5))),
        refused(_SOLID, "five_columns", boxes=np.zeros((3, 5))),
        refused(_SOLID, "index_past_the_batch", boxes=np.array([[2.0, 0, 0, 0, 4, 4, 4]])),
        refused(_SOLID, "output_size_of_two", output_size=(2, 2)),
        refused(_SOLID, "bins_do_not_divide", position_sensitive=True),
    ),
    workloads=(
        _workload("256 boxes to 7×7×7", 256, 7, 2, rank=3),
        _workload("32 boxes to 14×14×14", 32, 14, 2, rank=3),
    ),
    build=_build_volume,
    draw=lambda dice: _draw(dice, 3),
    variants={
        "box_grad": {"box_grad": True, "aligned": True, "boxes": 1, "sampling_ratio": 1},
        "max": {"mode": "max", "boxes": 1, "sampling_ratio": 2},
    },
    model={"boxes": 64, "output_size": 7, "sampling_ratio": 2},
    wide={"boxes": 1, "output_size": 16, "sampling_ratio": 1},
)

SAMPLES = (_SAMPLES, _VOLUMES)
