"""Resizing as a data loader does it: one RGB picture at a time, and crops that have a new size each time."""

import itertools
from collections.abc import Callable, Collection, Iterator, Sequence
from functools import partial

import numpy as np
import torch
from torch.nn import functional

from subpixel import interpolate, resize
from subpixel.bench import runtimes
from subpixel.bench.calls import Calls, race_calls
from subpixel.bench.race import Pace
from subpixel.bench.results import FORWARD, OURS, Row
from subpixel.core.record import Array

BYTES, CROPS = "resize of uint8 HWC pictures", "resize of crops, a new size in every call"
_TOLERANCE = 1e-2  # about two of a byte's 256 levels

_PHOTO, _HD, _SMALL = (375, 500), (1080, 1920), (224, 224)
PICTURES = (
    *[
        (*pair, mode)
        for pair in ((_PHOTO, _SMALL), (_HD, _SMALL), (_HD, (720, 1280)))
        for mode in ("linear", "cubic")
    ],
    *[(_SMALL, (448, 448), mode) for mode in ("linear", "cubic")],
    (_HD, (540, 960), "area"),
    (_PHOTO, _SMALL, "nearest"),
    *[(size, _SMALL, "antialiased") for size in (_PHOTO, _HD)],
)
CROPPED = (
    ("uint8", "bilinear", True),
    ("uint8", "bicubic", True),
    ("float32", "bilinear", True),
    ("float32", "bilinear", False),
)


def measure(pace: Pace, absent: Collection[str]) -> Iterator[Row]:
    rows = [_picture(*picture, absent) for picture in PICTURES] + [_crops(*crop) for crop in CROPPED]
    for row, calls in rows:
        yield race_calls(row, calls, pace, tolerance=_TOLERANCE, arrange=_in_hwc)


def noise(*size: int) -> np.ndarray:
    """Make a random RGB picture far from 0 and 255, at which some libraries clamp between the axes."""
    return np.random.default_rng(0).integers(64, 192, (*size, 3), np.uint8)


def _picture(
    size: tuple[int, int], to: tuple[int, int], mode: str, absent: Collection[str]
) -> tuple[Row, Calls]:
    image, antialias = noise(*size), mode == "antialiased"
    calls: Calls = {}
    if mode != "area":  # PyTorch has none for bytes
        batch = torch.from_numpy(image[None]).permute(0, 3, 1, 2)
        name = {"nearest": "nearest", "cubic": "bicubic"}.get(mode, "bilinear")
        calls["torch"] = partial(functional.interpolate, batch, to, mode=name, antialias=antialias)
    if not antialias and "opencv" not in absent:
        cv2 = runtimes.load("cv2")
        cv2.setNumThreads(torch.get_num_threads())
        calls["opencv"] = partial(
            cv2.resize, image, to[::-1], interpolation=getattr(cv2, f"INTER_{mode.upper()}")
        )
    ours = partial(resize, image, to, data_format="HWC")
    like_torch = partial(ours, mode="linear", like="torch", antialias=True)
    calls[OURS] = like_torch if antialias else partial(ours, mode=mode, like="opencv")
    return Row(BYTES, f"{size[0]}×{size[1]} to {to[0]}×{to[1]}, {mode}", FORWARD), calls


def _crops(dtype: str, mode: str, antialias: bool) -> tuple[Row, Calls]:
    """Set up the race on crops of changing sizes. Bytes are channels-last, as decoders give them."""
    image = torch.from_numpy(noise(512, 512)[None]).permute(0, 3, 1, 2)
    image = image if dtype == "uint8" else image.float().contiguous()
    sizes = np.random.default_rng(0).permutation([*itertools.product(range(300, 500), repeat=2)]).tolist()

    def on_each_crop(function: Callable[..., Array]) -> Callable[[], Array]:
        crops = (image[..., :height, :width] for height, width in itertools.cycle(sizes))
        return lambda: function(next(crops), _SMALL, mode=mode, antialias=antialias)

    row = Row(CROPS, f"300 to 500 pixels to 224, {dtype}, {mode}{', antialiased' * antialias}", FORWARD)
    return row, {"torch": on_each_crop(functional.interpolate), OURS: on_each_crop(interpolate)}


def _in_hwc(results: Sequence[Array]) -> list[Array]:
    return [result[0].permute(1, 2, 0) if result.ndim == 4 else result for result in results]
