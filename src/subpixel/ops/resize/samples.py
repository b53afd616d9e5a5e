"""Calls of ``resize`` and ``interpolate``. Their workloads are the same, in each one's words."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from subpixel.core.cases import Built, Case, Samples, Workload, refused
from subpixel.core.draw import Dice, generator, normal
from subpixel.ops.resize import resize
from subpixel.ops.resize.interpolate import interpolate


def _case(function: Callable[..., Any], name: str, shape: tuple[int, ...], **options: Any) -> Case:
    images = () if "axes" in options else ("input", "output")
    return Case(function, name, {"input": normal(generator(name), *shape)}, options, images=images)


def _labels(name: str, shape: tuple[int, ...], dtype: str, **options: Any) -> Case:
    labels, options = generator(name).integers(0, 4, shape, dtype), {"mode": "label", **options}
    return Case(resize, name, {"input": labels}, options, images=("input", "output"))


def _build_resize(rng: np.random.Generator, image: np.ndarray, **options: Any) -> Built:
    return {"input": image}, {"sizes": (3, 8), "mode": "cubic", "antialias": True, **options}


def _build_interpolate(rng: np.random.Generator, image: np.ndarray, to: Any = None, **options: Any) -> Built:
    target = {"scale_factor": (1.5, 2.0)} if to is None else {"size": to}
    return {"input": image}, {"mode": "bilinear", **target, **options}


def _draw_resize(dice: Dice) -> dict[str, Any]:
    return {
        "channels": dice.width(),
        "size": dice.integers(1, 7),
        "sizes": dice.integers(1, 12),
        "mode": dice.pick("linear", "cubic"),
        "antialias": dice.pick(False, True),
        "exclude_outside": dice.pick(False, True),
        "data_format": "NCHW",  # a narrow image looks channels-last
    }


def _draw_interpolate(dice: Dice) -> dict[str, Any]:
    mode = dice.pick("nearest", "nearest-exact", "bilinear", "bicubic", "area")
    channels, size = dice.width(), dice.integers(1, 7)
    size = size[::-1] if size[1] <= 4 < size[0] else size  # or it would look channels-last
    return {"channels": channels, "size": size, "to": dice.integers(1, 12), "mode": mode}


_resize, _interpolate = partial(_case, resize), partial(_case, interpolate)

_MAP = (2, 3, 4, 5)
_LINEAR = _resize("linear", _MAP, sizes=(7, 8), mode="linear")
_BILINEAR = _interpolate("bilinear", _MAP, size=(7, 8), mode="bilinear")

# Name, input shape, output size, torch's mode, antialias.
_WORKLOADS = (
    ("nearest ×2", (2, 128, 64, 64), (128, 128), "nearest", False),
    ("bilinear ×2", (2, 128, 64, 64), (128, 128), "bilinear", False),
    ("bicubic ×2", (2, 128, 64, 64), (128, 128), "bicubic", False),
    ("bilinear ×4", (1, 19, 128, 256), (512, 1024), "bilinear", False),
    ("1080p to 224, antialiased", (1, 3, 1080, 1920), (224, 224), "bicubic", True),
)

_RESIZE = Samples(
    samples=(
        _LINEAR,
        _resize("nearest", (1, 3, 2, 4), scales=(1.25, 2.5)),
        _resize("cubic", (1, 2, 5, 4), sizes=(3, 7), mode="cubic", exclude_outside=True),
        _resize("antialias", (1, 2, 9, 8), sizes=(4, 3), mode="linear", antialias=True),
        _resize("corners", _MAP, sizes=(6, 3), mode="linear", coordinate_transformation_mode="align_corners"),
        _resize(
            "crop",
            (1, 2, 5, 6),
            sizes=(4, 5),
            axes=(2, 3),
            mode="linear",
            coordinate_transformation_mode="tf_crop_and_resize",
            roi=(0.1, -0.2, 0.8, 1.1),
            extrapolation_value=2.0,
        ),
        _resize("any_axes", (3, 2, 4), scales=(1.5, 2.0), axes=(-1, 0), mode="cubic"),
        _resize("pillow", (1, 3, 7, 6), sizes=(3, 8), mode="cubic", like="pillow"),
        _resize("area", (1, 2, 7, 5), sizes=(3, 4), mode="area", like="opencv"),
    ),
    bad_calls=(
        refused(_LINEAR, "sizes_and_scales", scales=(2.0, 2.0)),
        refused(_LINEAR, "no_size", sizes=None),
        refused(_LINEAR, "negative_size", sizes=(-1, 4)),
        refused(_LINEAR, "too_many_sizes", sizes=(1, 2, 3, 4, 5)),
        refused(_LINEAR, "negative_scale", scales=(-1.0, 2.0), sizes=None),
        refused(_LINEAR, "nan_scale", scales=(np.nan, 2.0), sizes=None),
        refused(_LINEAR, "repeated_axis", axes=(2, 2)),
        refused(_LINEAR, "axis_out_of_range", axes=(2, 4)),
        refused(_LINEAR, "unknown_mode", mode="sinc"),
        refused(_LINEAR, "aligned_area", coordinate_transformation_mode="align_corners", mode="area"),
        refused(_LINEAR, "unknown_library", like="matlab"),
        refused(_LINEAR, "unknown_coordinates", coordinate_transformation_mode="corner"),
        refused(_LINEAR, "antialiased_nearest", antialias=True, mode="nearest"),
        refused(_LINEAR, "antialiased_labels", antialias=True, mode="label"),
        refused(_LINEAR, "labels_of_floats", TypeError, mode="label"),
    ),
    workloads=tuple(
        Workload(
            name,
            partial(
                _resize, name, shape, sizes=size, mode=mode.removeprefix("bi"), like="torch", antialias=smooth
            ),
        )
        for name, shape, size, mode, smooth in _WORKLOADS
    ),
    build=_build_resize,
    draw=_draw_resize,
    variants={
        "crop": {
            "mode": "linear",
            "antialias": False,
            "coordinate_transformation_mode": "tf_crop_and_resize",
            "roi": (0.1, -0.2, 1.1, 0.9),
            "extrapolation_value": 7.0,
        }
    },
    model={"sizes": None, "scales": 0.4},
    wide={"sizes": (66, 63), "mode": "nearest", "antialias": False},
    exact=(
        _labels("labels", (2, 3, 8, 40), "uint8", sizes=(4, 60)),
        _labels("label_volume", (1, 2, 6, 11, 11), "int64", scales=(0.7, 0.7, 0.7)),
    ),
)

_INTERPOLATE = Samples(
    samples=(
        _BILINEAR,
        _interpolate("nearest", (1, 3, 2, 4), scale_factor=(2.0, 1.25)),
        _interpolate("nearest_exact", _MAP, size=(3, 7), mode="nearest-exact"),
        _interpolate("bicubic", (1, 2, 4, 5), size=(6, 4), mode="bicubic", align_corners=True),
        _interpolate("antialias", (1, 2, 9, 8), size=(4, 3), mode="bicubic", antialias=True),
        _interpolate("area", (1, 2, 7, 5), size=(3, 2), mode="area"),
        _interpolate("linear", (2, 3, 5), scale_factor=1.7, mode="linear"),
        _interpolate("trilinear", (1, 2, 2, 3, 4), size=(3, 4, 3), mode="trilinear"),
    ),
    bad_calls=(
        refused(_BILINEAR, "size_and_scale_factor", scale_factor=2.0),
        refused(_BILINEAR, "no_size", size=None),
        refused(_BILINEAR, "negative_size", size=(-1, 4)),
        refused(_BILINEAR, "three_sizes", size=(4, 4, 4)),
        refused(_BILINEAR, "negative_scale", scale_factor=-2.0, size=None),
        refused(_BILINEAR, "unknown_mode", mode="sinc"),
        refused(_BILINEAR, "corners_with_nearest", align_corners=True, mode="nearest"),
        refused(_BILINEAR, "antialiased_nearest", antialias=True, mode="nearest"),
    ),
    workloads=tuple(
        Workload(name, partial(_interpolate, name, shape, size=size, mode=mode, antialias=smooth))
        for name, shape, size, mode, smooth in _WORKLOADS
    ),
    build=_build_interpolate,
    draw=_draw_interpolate,
    variants={"nearest": {"mode": "nearest-exact"}},
    model={"scale_factor": 2},
    wide={"to": (63, 66)},
)

SAMPLES = (_RESIZE, _INTERPOLATE)
