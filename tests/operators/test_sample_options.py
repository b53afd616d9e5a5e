"""The sampler's options, each against a peer or against a call that does without it."""

import numpy as np
import pytest
from support.cases import make
from support.evaluation import assert_close
from support.peers import require

import subpixel as sp
from subpixel.core.taps import BORDERS

SCIPY = dict(zip(BORDERS, ("grid-constant", "nearest", "mirror", "reflect", "grid-wrap"), strict=True))
on_kernels = pytest.mark.parametrize("backend", ["cpu-numpy", "reference", "triton"], indirect=True)


@on_kernels
def test_without_the_prefilter_a_spline_is_scipys(backend):
    ndimage = require("scipy.ndimage")
    for border in BORDERS:
        options = {"mode": "spline3", "border": border, "fill": 1.5 * (border == "constant")}
        case = make("sample", batch=1, channels=1, places=(30,), prefilter=False, **options)
        image, points = case.arrays["input"][0, 0], case.arrays["positions"][0].T
        expected = ndimage.map_coordinates(image, points, None, 3, SCIPY[border], options["fill"], False)
        assert_close(backend.forward(case)[0, 0], expected, 1e-12, where=border)


def test_coefficients_are_filtered_once_and_sampled_often():
    ndimage, rng = require("scipy.ndimage"), np.random.default_rng(0)
    image, flow = rng.standard_normal((1, 1, 9, 8)), rng.standard_normal((1, 2, 9, 8))
    coefficients = ndimage.spline_filter(image[0, 0], mode="mirror")[None, None]
    options = {"mode": "spline3", "border": "mirror"}
    assert_close(
        sp.warp(coefficients, flow, prefilter=False, **options), sp.warp(image, flow, **options), 1e-12
    )


@pytest.mark.parametrize("border", ["constant", "mirror"])
def test_without_the_prefilter_splat_is_still_the_transpose(border):
    rng, options = np.random.default_rng(0), {"mode": "spline3", "border": border, "prefilter": False}
    image, values, points = rng.random((1, 2, 5, 6)), rng.random((1, 2, 20)), rng.uniform(-2, 7, (1, 20, 2))
    read, written = sp.sample(image, points, **options), sp.splat(values, points, (5, 6), **options)
    assert np.vdot(read, values) == pytest.approx(np.vdot(image, written), 1e-12)


@pytest.mark.parametrize("operator", ["sample", "splat", "warp", "grid_sample"])
def test_other_names_of_the_modes(operator):
    case = make(operator).to("numpy")
    with sp.backend("reference"):
        for name, mode in ("bilinear", "linear"), ("trilinear", "linear"), ("bicubic", "cubic"):
            np.testing.assert_array_equal(case.run(mode=name), case.run(mode=mode))
        assert not np.allclose(case.run(mode="bicubic"), case.run(mode="bilinear"))
