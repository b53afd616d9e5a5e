"""``warp(..., antialias=True)``: against Pillow, on patterns that alias, and against the reference."""

import math

import numpy as np
import pytest
import torch
from support.cases import make
from support.evaluation import assert_close, evaluate, reference
from support.peers import require

import subpixel as sp
from subpixel.core.taps import BORDERS

slow = pytest.mark.slow


def turned(angle):
    return np.array([[math.cos(angle), -math.sin(angle)], [math.sin(angle), math.cos(angle)]])


def about_centres(linear, size, new_size):
    """The matrix that takes the result's centre to the input's."""
    return np.column_stack([linear, np.subtract(size, 1) / 2 - linear @ (np.subtract(new_size, 1) / 2)])


def wave(size, frequency):
    return np.cos(2 * math.pi * np.tensordot(frequency, np.indices(size), 1) + 0.3)[None, None]


def decibels(image, other):
    return -10 * math.log10(np.mean(np.square(image - other)) + 1e-30)


@pytest.mark.parametrize("border", ["constant", "clamp"])
@pytest.mark.parametrize("mode", ["bilinear", pytest.param("bicubic", marks=slow)])
def test_a_pure_scale_is_within_35_db_of_pillow_even_on_noise(mode, border):
    pil, image = require("PIL.Image"), np.random.default_rng(0).random((120, 150))
    for size in (
        (117, 146),
        (104, 130),
        (94, 117),
        (86, 107),
        (80, 100),
        (60, 75),
        (51, 64),
        (17, 140),
        (150, 31),
        (3, 2),
    ):
        expected = pil.fromarray(np.float32(image)).resize(size[::-1], pil.Resampling[mode.upper()])
        matrix = about_centres(np.diag(np.divide(image.shape, size)), image.shape, size)
        options = {"size": size, "mode": mode, "border": border, "data_format": "HWC"}
        found = decibels(sp.warp(image, matrix=matrix, antialias=True, **options), np.array(expected))
        assert found > 35 or (size[0] > 120 and border == "constant" and found > 30), size  # the fill shows


SHRINKING = {
    "rotation": 4 * turned(0.5),
    "shear": np.array([[4.0, 3.0], [0.0, 4.0]]),
    "anisotropy, then rotation": turned(0.7) @ np.diag([6.0, 1.0]),
    "rotation, then anisotropy": np.diag([6.0, 0.8]) @ turned(0.7),
}


def test_what_the_result_cannot_hold_is_removed_and_the_rest_is_kept():
    """A batch of matrices, each on waves of 0.8 to 1.3 cycles an output, and on one of 0.04."""
    size, new_size = (200, 200), (16, 16)
    matrices = np.stack([about_centres(linear, size, new_size) for linear in SHRINKING.values()])
    for cycles in 0.8, 1.0, 1.3, 0.04:
        frequencies = [x[:, 0] * cycles / (x[:, 0] @ x[:, 0]) for x in SHRINKING.values()]
        images = np.concatenate([wave(size, frequency) for frequency in frequencies])
        plain, smooth = (sp.warp(images, matrix=matrices, size=new_size, antialias=x) for x in (False, True))
        for name, before, after in zip(SHRINKING, plain, smooth, strict=True):
            if cycles > 0.5:
                assert abs(after).max() < 0.08 and abs(before).max() > 0.2, (name, cycles)
            else:
                assert abs(after - before).max() < 0.02, name


def test_a_projective_map_smooths_only_where_it_shrinks():
    stripes, matrix = wave((400, 60), (0.4, 0)), [[0.5, 0, 20], [0, 0, 30], [-0.009, 0, 1]]
    plain, smooth = (sp.warp(stripes, matrix=matrix, size=(85, 3), antialias=x)[0, 0] for x in (False, True))
    scale = 0.68 / (1 - 0.009 * np.arange(85)) ** 2
    np.testing.assert_array_equal(smooth[scale < 1], plain[scale < 1])
    assert abs(smooth[scale > 2]).max() < 0.08 and abs(plain[scale > 2]).max() > 0.5


@slow
def test_a_volume_is_smoothed_along_the_axis_that_shrinks():
    size, new_size, linear = (40, 30, 30), (6, 8, 8), np.eye(3)
    linear[:2, :2] = turned(0.4) @ np.diag([4, 1])
    options = {"matrix": about_centres(linear, size, new_size), "size": new_size}
    fine, across = wave(size, linear[:, 0] / 16), wave(size, (0, 0, 0.4))
    assert abs(sp.warp(fine, antialias=True, **options)).max() < 0.05
    assert_close(sp.warp(across, antialias=True, **options), sp.warp(across, **options), 1e-12)


@pytest.mark.parametrize("backend", ["cpu", "reference", "triton"], indirect=True)
def test_nothing_is_blurred_where_nothing_shrinks_and_a_flat_image_stays_flat(backend):
    image = torch.rand(1, 2, 9, 8, dtype=torch.float64)
    linears = np.eye(2), np.float32(turned(0.3)), 0.4 * turned(2), np.zeros((2, 2))
    matrices = torch.tensor(np.stack([about_centres(linear, (9, 8), (9, 8)) for linear in linears]))
    with backend.running("warp", ["forward"]):
        assert_close(sp.warp(image, matrix=matrices, antialias=True), sp.warp(image, matrix=matrices), 1e-15)
        third = [[3, 0, 1], [0, 8 / 5, 0.3]]  # The fill does not tint the outer pixels.
        assert sp.warp(0 * image + 0.7, matrix=third, size=(3, 5), antialias=True).eq(0.7).all()


CHOICES = [
    *[{"by": "affine", "border": border} for border in BORDERS[:3]],
    {"by": "projective", "fill": 1.5, "items": 1},
    *[
        pytest.param(choices, marks=slow)
        for choices in (
            {"by": "both", "channels": 9, "fill": [*range(9)]},
            {"by": "affine", "size": (20,), "to": (9,), "mode": "spline3", "fill": 1.5},
            {"by": "projective", "size": (5, 6, 7), "to": (2, 3, 3), "border": "wrap", "batch": 1},
            {"by": "both", "mode": "cubic", "batch": 1, "channels": 1},
        )
    ],
]


@pytest.mark.parametrize("choices", CHOICES, ids=str)
def test_kernels_match_the_reference(choices, backend):
    case = make("warp", **{"size": (14, 30), "to": (6, 9), "channels": 2, "antialias": True, **choices})
    assert_close(backend.evaluate(case), reference(case), 1e-10)


@slow
@pytest.mark.parametrize("layout", ["NCHW", "NHWC"])
@pytest.mark.parametrize("channels", [3, 6])
def test_tiles_layouts_and_bytes(channels, layout):
    case = make("warp", size=(70, 90), to=(30, 41), channels=channels, by="affine", antialias=True)
    assert_close(evaluate(case.to(layout=layout), dtype="float32"), reference(case.to(layout=layout)), 1e-4)
    pixels = np.uint8(40 * abs(case.to(layout=layout).arrays["input"]))
    found, exact = (case.to(layout=layout).run(input=x) for x in (pixels, np.float64(pixels)))
    assert found.dtype == np.uint8 and abs(found - exact).max() < 0.501


@slow
def test_second_derivatives_match_finite_differences():
    case = make("warp", batch=1, channels=1, size=(5, 6), to=(2, 3), by="both", antialias=True).to("torch")
    arrays = [x.requires_grad_() for x in case.arrays.values()]
    assert torch.autograd.gradcheck(case.positional, arrays, check_forward_ad=True, fast_mode=True)
    assert torch.autograd.gradgradcheck(case.positional, arrays, fast_mode=True)


@pytest.mark.parametrize("backend", ["cpu", "reference", "triton"], indirect=True)
def test_a_missing_pixel_spoils_only_the_outputs_whose_filter_reaches_it(backend):
    image = torch.ones(1, 1, 12, 12, dtype=torch.float64)
    image[0, 0, 6, 6] = math.nan
    matrices = torch.tensor([[[2, 0, 0], [0, 2, 0]], [[3, 0, 0], [0, 3, 0]], [[math.nan, 0, 0], [0, 3, 0]]])
    with backend.running("warp", ["forward"]):
        found = sp.warp(image, matrix=matrices, size=4, antialias=True)[:, 0].isnan()
    assert found[:2].nonzero().tolist() == [[0, 3, 3], [1, 2, 2]] and found[2].all()


def test_vast_scales_and_horizons_end():
    image = np.random.default_rng(0).random((1, 1, 8, 8))
    for matrix in (
        [[1e8, 0, 0], [0, 1e300, 0]],
        [[1, 0, 0], [0, 1, 0], [-0.5, 0, 1]],
        [[1e6, 0, 0], [0, 99, 0]],
    ):
        for border in "constant", "wrap":
            found = sp.warp(image, matrix=matrix, size=4, border=border, antialias=True)
            assert ((found >= 0) & (found <= 1)).all()
