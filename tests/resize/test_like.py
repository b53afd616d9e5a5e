"""``like=`` against each library. The bounds here are the differences that docs/resize.md states."""

import itertools

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from numpy.testing import assert_allclose, assert_array_equal
from support.evaluation import assert_strictly_close
from support.peers import needs, require

import subpixel as sp

SIZES = [(20, 100), (122, 94), (33, 9), (61, 30), (1, 2), (15, 24), (15, 25)]
TIES = list(itertools.product((2, 4, 6, 10, 14, 20, 26), (3, 6, 7, 9, 15, 22, 23, 41, 46, 49)))
each_mode = pytest.mark.parametrize("mode", ["nearest", "linear", "cubic"])


def opencv(image, size, mode, **options):
    cv2 = require("cv2")
    return cv2.resize(
        image, size and size[::-1], interpolation=getattr(cv2, f"INTER_{mode.upper()}"), **options
    )


def pillow(image, size, mode):
    Image = require("PIL.Image")
    method = Image.Resampling[mode.upper() if mode == "nearest" else f"BI{mode.upper()}"]
    planes = [Image.fromarray(plane.copy()).resize(size[::-1], method) for plane in np.moveaxis(image, -1, 0)]
    return np.stack(planes, -1)


def pytorch(image, size, mode, **options):
    tensor = torch.from_numpy(image).permute(2, 0, 1)[None].contiguous()
    mode = mode if mode.startswith("nearest") else f"bi{mode}"
    return F.interpolate(tensor, size, mode=mode, **options)[0].permute(1, 2, 0).numpy()


def jax(image, size, mode, **options):
    return np.asarray(require("jax").image.resize(image, (*size, image.shape[2]), mode, **options))


@pytest.fixture
def pixels(random):
    return random.integers(0, 256, (61, 47, 3), np.uint8)


@each_mode
@pytest.mark.parametrize(
    ("like", "library", "tolerance"),
    [("opencv", opencv, 5e-7), ("pillow", pillow, 5e-7), ("torch", pytorch, 2e-5), ("jax", jax, 2e-5)],
)
def test_float_images(like, library, tolerance, mode, pixels, run):
    image = (pixels / 255).astype(np.float32)
    for size in SIZES[:3] if like == "jax" else SIZES:
        result = run(sp.resize, image, size, mode=mode, like=like, data_format="NHWC")
        assert_strictly_close(result, library(image, size, mode), 0, tolerance)


@each_mode
@pytest.mark.parametrize(
    ("like", "library", "levels", "share"),
    [
        ("opencv", opencv, 1, 0.15),
        pytest.param("pillow", pillow, 1, 0.01, marks=needs("pillow", "13")),  # for the order of its passes
        ("torch", pytorch, 2, 0.04),
    ],
)
def test_uint8_images(like, library, levels, share, mode, pixels, run_anywhere):
    differences = []
    for size in SIZES[:1] if run_anywhere.backend == "triton" else SIZES:
        result = run_anywhere(sp.resize, pixels, size, mode=mode, like=like, data_format="NHWC")
        assert result.dtype == np.uint8
        differences.extend(np.abs(result.astype(int) - library(pixels, size, mode)).ravel())
    assert max(differences) <= (0 if mode == "nearest" else levels)
    assert np.count_nonzero(differences) <= share * len(differences)


@pytest.mark.parametrize("mode", ["linear", "cubic"])
@pytest.mark.parametrize(("like", "library", "antialias"), [("torch", pytorch, True), ("jax", jax, False)])
def test_the_other_antialias_setting(like, library, antialias, mode, pixels, run):
    image = (pixels / 255).astype(np.float32)
    result = run(sp.resize, image, (20, 100), mode=mode, like=like, antialias=antialias, data_format="NHWC")
    assert_allclose(result, library(image, (20, 100), mode, antialias=antialias), 0, 2e-5)


@pytest.mark.parametrize(
    ("like", "library", "mode", "coordinates"),
    [
        ("opencv", opencv, "nearest", None),
        pytest.param(  # older releases use fixed point
            "opencv", opencv, "nearest_exact", "half_pixel", marks=needs("opencv-python-headless", "5")
        ),
        ("pillow", pillow, "nearest", None),
        ("torch", pytorch, "nearest", None),
        ("torch", pytorch, "nearest-exact", "half_pixel"),
        ("jax", jax, "nearest", None),
    ],
)
def test_ties_fall_as_in_the_library(like, library, mode, coordinates, run):
    for n, m in TIES[8::10] + TIES[9::10] if like == "jax" else TIES:
        ramp = np.arange(n, dtype=np.float32)
        options = {"like": like, "coordinate_transformation_mode": coordinates}
        result = run(sp.resize, ramp.reshape(1, 1, 1, n), (1, m), **options)
        assert_array_equal(
            result.ravel(), library(ramp.reshape(1, n, 1), (1, m), mode).ravel(), f"{n} to {m}"
        )


@each_mode
def test_opencv_rounds_lengths_and_copies_when_none_changes(mode, run, random):
    image = random.random((5, 7), np.float32)
    for fy, fx in (0.5, 0.5), (1.05, 1.05), (2, 1.05), (1.3, 0.7), (1.5, 2.5):
        result = run(sp.resize, image, scales=(fy, fx), mode=mode, like="opencv")
        assert_strictly_close(result, opencv(image, None, mode, fx=fx, fy=fy), 0, 5e-7)


@pytest.mark.parametrize(
    ("given", "meant"),
    [
        ({"mode": "nearest"}, {"nearest_mode": "round_prefer_ceil"}),
        ({"mode": "linear"}, {}),
        ({"mode": "cubic"}, {"cubic_coeff_a": -0.5, "exclude_outside": True}),
        ({"mode": "linear", "antialias": True}, {"exclude_outside": True}),
        ({"mode": "nearest", "coordinate_transformation_mode": "asymmetric"}, {"nearest_mode": "floor"}),
        ({"mode": "cubic", "coordinate_transformation_mode": "align_corners"}, {}),
    ],
)
def test_tensorflow_in_onnx_terms(given, meant, run, random):
    image = random.random((8, 6))
    expected = run(sp.resize, image, (4, 15), **given, **meant)
    assert_array_equal(run(sp.resize, image, (4, 15), like="tensorflow", **given), expected)


def test_given_options_override_the_library(run, random):
    image = random.random((9, 6))
    options = {"mode": "cubic", "antialias": False, "exclude_outside": False, "cubic_coeff_a": -0.75}
    expected = run(sp.resize, image, (4, 15), mode="cubic")
    assert_array_equal(run(sp.resize, image, (4, 15), like="pillow", **options), expected)
