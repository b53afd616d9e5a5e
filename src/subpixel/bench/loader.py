"""Resizing as a data loader does it: one RGB picture at a time, and crops that have a new size each time."""

import itertools
from collections.abc import Callable, Collection, Iterator, Sequence
from functools import partial

import numpy as np
import torch
from torch.nn import functional

from subpixel import interpolate, resize
from subpixel.bench import runtimes
from subpixel.bench.race import Contestant, Pace, race
from subpixel.bench.results import FORWARD, NCHW, OURS, Row
from subpixel.core.record import Array

BYTES, CROPS = "resize of uint8 HWC pictures", "resize of crops, a new size in every call"
_LEVELS = 1e-2  # as a tolerance: about two of them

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
    for row, contestants in rows:
        race(row, contestants, pace, torch.device("cpu"))
        yield row


def noise(*size: int) -> np.ndarray:
    """Make a random RGB picture far from 0 and 255, at which some libraries clamp between the axes."""
    return np.random.default_rng(0).integers(64, 192, (*size, 3), np.uint8)


def _picture(
    size: tuple[int, int], to: tuple[int, int], mode: str, absent: Collection[str]
) -> tuple[Row, list[Contestant]]:
    image, antialias = noise(*size), mode == "antialiased"
    calls: dict[str, Callable[[], Array]] = {}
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
    row = Row(BYTES, f"{size[0]}×{size[1]} to {to[0]}×{to[1]}, {mode}", FORWARD)
    return row, [_contestant(name, call) for name, call in calls.items()]


def _crops(dtype: str, mode: str, antialias: bool) -> tuple[Row, list[Contestant]]:
    """Set up the race on crops of changing sizes. Bytes are channels-last, as decoders give them."""
    image = torch.from_numpy(noise(512, 512)[None]).permute(0, 3, 1, 2)
    image = image if dtype == "uint8" else image.float().contiguous()
    sizes = np.random.default_rng(0).permutation([*itertools.product(range(300, 500), repeat=2)]).tolist()

    def contestant(name: str, function: Callable[..., Array]) -> Contestant:
        crops = (image[..., :height, :width] for height, width in itertools.cycle(sizes))
        return _contestant(name, lambda: function(next(crops), _SMALL, mode=mode, antialias=antialias))

    row = Row(CROPS, f"300 to 500 pixels to 224, {dtype}, {mode}{', antialiased' * antialias}", FORWARD)
    return row, [contestant("torch", functional.interpolate), contestant(OURS, interpolate)]


def _contestant(name: str, call: Callable[[], Array]) -> Contestant:
    def in_hwc(results: Sequence[Array]) -> list[Array]:
        return [result[0].permute(1, 2, 0) if result.ndim == 4 else result for result in results]

    return Contestant(name, NCHW, lambda: [call()], tolerance=_LEVELS, arrange=in_hwc)
