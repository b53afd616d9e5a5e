"""Other packages' resampling, unedited, patched against unpatched."""

import importlib
from collections.abc import Callable, Iterator
from functools import partial
from types import ModuleType

import numpy as np
import torch

import subpixel
from subpixel.bench import runtimes
from subpixel.bench.race import Contestant, Pace, race
from subpixel.bench.results import FORWARD, NCHW, OURS, Row, dimensions
from subpixel.bench.volumes import regions

PROGRAMS = "programs"
SHAPE, LABELS = (60, 200, 200), 16
_PATCHED = partial(runtimes.patched, functional=True)

Shape = tuple[int, ...]
Calls = Iterator[tuple[str, Callable[[], object]]]


def measure(pace: Pace, shape: Shape = SHAPE) -> Iterator[Row]:
    """Yield a timed row for each call, and an untimed one that names each package that is missing."""
    for title, name, calls in (
        ("nnU-Net", "nnunetv2.preprocessing.resampling.default_resampling", _nnunet),
        ("MONAI", "monai", _monai),
        ("scikit-image", "skimage.transform", _scikit_image),
        ("SciPy", "scipy.ndimage", _small_calls),
    ):
        try:
            module = importlib.import_module(name)
        except ImportError as error:
            yield Row(PROGRAMS, title, FORWARD, left_out={"unpatched": f"needs {error.name or name}"})
            continue
        for label, call in calls(module, shape):
            yield _race(Row(PROGRAMS, f"{title}: {label}", FORWARD), call, pace)


def _race(row: Row, call: Callable[[], object], pace: Pace) -> Row:
    with _PATCHED(), subpixel.backend("cpu"):  # SciPy would keep the calls until they repay the warm-up.
        call()
    contestants = [
        Contestant("unpatched", NCHW, lambda: [call()]),
        Contestant(OURS, NCHW, lambda: [call()], context=_PATCHED),
    ]
    race(row, contestants, pace, torch.device("cpu"))
    return row


def _scan(shape: Shape) -> np.ndarray:
    return np.random.default_rng(0).standard_normal((1, *shape), np.float32)


def _nnunet(module: ModuleType, shape: Shape) -> Calls:
    """Resample with the orders of nnU-Net's plans. Thick slices are resized one by one."""
    for slices, spacing, target in (
        ("", (1.5, 1, 1), (1.2, 0.8, 0.8)),
        (", thick slices", (5, 1, 1), (4, 0.8, 0.8)),
    ):
        size = module.compute_new_shape(shape, spacing, target)
        resample = partial(module.resample_data_or_seg_to_shape, new_shape=size, force_separate_z=None)
        resample = partial(resample, current_spacing=spacing, new_spacing=target)
        yield f"an image, {dimensions(shape)}{slices}", partial(resample, _scan(shape), order=3)
        labels = regions(shape, LABELS).view(np.int8)[None]
        yield f"{LABELS} labels, {dimensions(shape)}{slices}", partial(resample, labels, is_seg=True, order=1)


def _monai(module: ModuleType, shape: Shape) -> Calls:
    image = module.data.MetaTensor(torch.from_numpy(_scan(shape)), torch.tensor([1.5, 1, 1, 1]).diag())
    transforms = module.transforms
    turn = transforms.RandAffine(prob=1, rotate_range=(0.3,) * 3, scale_range=(0.1,) * 3)
    yield f"Spacing, {dimensions(shape)}", partial(transforms.Spacing((1.2, 0.8, 0.8)), image)
    yield f"Zoom, {dimensions(shape)}", partial(transforms.Zoom(1.25), image)
    yield f"RandAffine, {dimensions(shape)}", lambda: turn.set_random_state(0)(image)


def _scikit_image(module: ModuleType, shape: Shape) -> Calls:
    volume, size = _scan(shape)[0], [round(length * 1.25) for length in shape]
    for order in (1, 3):
        yield f"resize, {dimensions(shape)}, order {order}", partial(module.resize, volume, size, order)


def _small_calls(module: ModuleType, shape: Shape) -> Calls:
    """List calls that SciPy keeps, so that they show what the decision costs."""
    digit = _scan((28, 28))[0]
    yield "zoom, 28×28", partial(module.zoom, digit, 1.5)
    yield "shift, 28×28, order 1", partial(module.shift, digit, (1.3, -0.6), order=1)
    yield "rotate, 28×28", partial(module.rotate, digit, 20, reshape=False)
    yield (
        "map_coordinates, one point, order 1",
        partial(module.map_coordinates, digit, [[3.2], [7.5]], order=1),
    )
