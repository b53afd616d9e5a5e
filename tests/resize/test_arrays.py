"""Dtypes, ranks, strides and unusual values of the arrays to resize."""

import ml_dtypes
import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from support.evaluation import incoming

import subpixel as sp
from subpixel.core import cache

INTEGERS = ["int8", "uint8", "int16", "uint16", "int32", "uint32", "int64", "uint64"]
CROP = {"coordinate_transformation_mode": "tf_crop_and_resize", "roi": (0, 2)}
each_mode = pytest.mark.parametrize("mode", ["nearest", "linear", "cubic"])


@pytest.mark.parametrize("dtype", [*INTEGERS, "bool", "float16", "float32", "complex64", "complex128"])
def test_nearest_copies_any_dtype(dtype, run_anywhere):
    image = np.array([[0, 1], [1, 0]], dtype)
    if dtype in INTEGERS:
        image[0] = np.iinfo(dtype).min, np.iinfo(dtype).max - 1
    expected = image.repeat(2, 0).repeat(3, 1)
    assert_array_equal(run_anywhere(sp.resize, image, scales=(2, 3)), expected, strict=True)
    assert_array_equal(run_anywhere(sp.interpolate, image[None, None], (4, 6))[0, 0], expected, strict=True)


@pytest.mark.parametrize("backend", ["cpu", "reference"])
@pytest.mark.parametrize("dtype", [ml_dtypes.bfloat16, "U3", "datetime64[s]", ">i4", object, np.longdouble])
def test_nearest_copies_dtypes_that_only_numpy_has(dtype, backend):
    row = np.array([1, 20, 300]).astype(dtype)
    with sp.backend(backend):
        assert sp.resize(row, [6]).tolist() == row.repeat(2).tolist()


@pytest.mark.parametrize(
    ("dtype", "value", "expected"),
    [("uint8", 300, 255), ("uint8", -4, 0), ("int16", 2.5, 3), ("int32", np.nan, 0), ("bool", 2, True)],
)
def test_the_extrapolation_value_takes_the_dtype(dtype, value, expected, run_anywhere):
    result = run_anywhere(sp.resize, np.zeros(3, dtype), [3], extrapolation_value=value, **CROP)
    assert result.tolist() == [0, 0, expected]


@each_mode
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_types_round_once(dtype, mode, run_anywhere):
    image = torch.randn(2, 3, 9, 5).to(dtype)
    with sp.backend(run_anywhere.backend):
        result, exact = (sp.resize(array, (4, 13), mode=mode) for array in (image, image.double()))
    assert result.dtype == dtype
    assert_allclose(result.double(), exact, torch.finfo(dtype).eps / 2, 1e-6)


@pytest.mark.parametrize(
    ("shape", "arguments", "expected"),
    [
        ((2, 3, 4, 5), {"sizes": (6, 7)}, (2, 3, 6, 7)),
        ((2, 3, 4, 5), {"sizes": [7]}, (2, 3, 4, 7)),
        ((2, 3, 4, 5), {"sizes": np.array([1, 2, 3, 4])}, (1, 2, 3, 4)),
        ((2, 3, 4, 5), {"scales": 2}, (2, 3, 8, 10)),
        ((2, 3, 4, 5), {"sizes": (6, 7), "data_format": "NHWC"}, (2, 6, 7, 5)),
        ((2, 3, 4, 5), {"sizes": (1, 2, 3, 4), "data_format": "NHWC"}, (1, 2, 3, 4)),
        ((2, 3, 4, 5), {"sizes": (6, 7), "axes": (-1, 0), "data_format": "NHWC"}, (7, 3, 4, 6)),
        ((3, 4, 5), {"sizes": (6, 7)}, (3, 6, 7)),
        ((4, 5, 3), {"sizes": (6, 7), "data_format": "NHWC"}, (6, 7, 3)),
        ((4, 5, 3), {"scales": 2, "data_format": "NHWC"}, (8, 10, 3)),
        ((4, 5), {"sizes": (6, 7), "data_format": "NHWC"}, (6, 7)),
        ((4, 5, 3), {"sizes": (6, 7), "data_format": "HWC"}, (6, 7, 3)),
        ((4, 5, 3), {"scales": 2, "data_format": "HWC"}, (8, 10, 3)),
        ((4, 5), {"sizes": (6, 7), "data_format": "HWC"}, (6, 7)),
        ((4, 5), {"sizes": [7], "data_format": "HWC"}, (4, 7)),
        ((5, 6, 2), {"sizes": 3, "data_format": "CHW"}, (5, 3, 3)),
        ((1, 2, 3, 4, 5), {"sizes": 2}, (1, 2, 2, 2, 2)),
        ((2, 1, 2, 3, 2, 2), {"scales": 2, "axes": (0, 3, 5)}, (4, 1, 2, 6, 2, 4)),
        ((4, 6), {"sizes": (3, 3), "keep_aspect_ratio_policy": "not_larger"}, (2, 3)),
        ((4, 6), {"sizes": (3, 3), "keep_aspect_ratio_policy": "not_smaller"}, (3, 5)),
    ],
)
def test_which_axes_are_resized(shape, arguments, expected, run, random):
    array = random.standard_normal(shape)
    result = run(sp.resize, array, mode="linear", **arguments)
    assert result.shape == expected
    if "keep_aspect_ratio_policy" not in arguments:
        for axis, length in enumerate(expected):
            n = array.shape[axis]
            at = (np.arange(length) + 0.5) * n / length - 0.5
            array = np.apply_along_axis(lambda row, at=at: np.interp(at, range(len(row)), row), axis, array)
        assert_allclose(result, array, 0, 1e-12)


@each_mode
@pytest.mark.parametrize("backend", ["cpu", "reference"])
def test_any_strides(backend, mode, random):
    base = random.standard_normal((2, 6, 10, 7))
    base.flags.writeable = False
    views = base[:, ::-1, ::2, ::-1], base.transpose(3, 2, 1, 0), np.broadcast_to(base[:, :1, :1], base.shape)
    with sp.backend(backend):
        for view in views:
            expected = sp.resize(view.copy(), (4, 9), mode=mode, data_format="NCHW")
            assert_allclose(sp.resize(view, (4, 9), mode=mode, data_format="NCHW"), expected, 0, 1e-14)


@each_mode
def test_an_unchanged_size_gives_a_copy(mode, run_anywhere):
    image = torch.tensor([[1.0, np.inf], [np.nan, 4]])
    with sp.backend(run_anywhere.backend):
        result = sp.resize(image, (2, 2), mode=mode)
    assert_array_equal(result, image)
    assert result.data_ptr() != image.data_ptr()


@each_mode
@pytest.mark.parametrize("backend", ["cpu", "reference"])
@pytest.mark.parametrize("target", [{"sizes": (6, 7)}, {"sizes": (0, 3, 6, 7)}, {"scales": (2, 1, 1.5, 1.5)}])
def test_an_empty_batch(target, backend, mode):
    empty = torch.zeros(0, 3, 4, 5, requires_grad=True)
    with sp.backend(backend):
        result = sp.resize(empty, mode=mode, **target)
    assert result.shape == (0, 3, 6, 7)
    assert torch.autograd.grad(result.sum(), empty)[0].shape == empty.shape


@pytest.mark.parametrize(("mode", "radius"), [("nearest", 0.5), ("linear", 1), ("cubic", 2)])
@pytest.mark.parametrize("pixel", [(0, 0), (5, 6), (11, 11)])
def test_an_infinite_pixel_spoils_only_its_neighbours(pixel, mode, radius, run_anywhere):
    image = np.ones((12, 12), np.float32)
    image[pixel] = np.inf
    result = run_anywhere(sp.resize, image, (29, 17), mode=mode)
    y, x = (np.abs((np.arange(m) + 0.5) * 12 / m - 0.5 - at) for m, at in zip((29, 17), pixel, strict=True))
    assert not np.isfinite(result[y.argmin(), x.argmin()])
    assert_allclose(result[(y[:, None] > radius) | (x > radius)], 1, 1e-6)


@each_mode
def test_a_non_finite_gradient_propagates(mode, run_anywhere):
    grad = incoming((24, 24))
    grad[0, 0] = np.nan
    _, gradient = run_anywhere.with_gradient(sp.resize, np.ones((8, 8)), grad.reshape, (24, 24), mode=mode)
    assert np.isnan(gradient[0, 0])
    assert np.isfinite(gradient[3:]).all()
    assert np.isfinite(gradient[:, 3:]).all()


def test_an_axis_longer_than_a_block_of_the_table(run):
    ramp = np.arange(70_000.0)
    result = run(sp.resize, ramp, [100_001], mode="linear", coordinate_transformation_mode="align_corners")
    assert_allclose(result, np.linspace(0, ramp[-1], 100_001), 1e-14)
    assert_allclose(run(sp.interpolate, ramp[None, None], 1, mode="area"), ramp.mean(), 1e-11)


@settings(max_examples=60)
@given(
    shape=st.lists(st.integers(1, 12), min_size=1, max_size=4),
    sizes=st.lists(st.integers(1, 20), min_size=4, max_size=4),
    mode=st.sampled_from(["linear", "cubic"]),
    antialias=st.booleans(),
    exclude_outside=st.booleans(),
)
def test_constants_and_mirror_images_are_kept(shape, sizes, **options):
    array, sizes = np.random.default_rng(0).standard_normal(shape), sizes[: len(shape)]
    mirrored = sp.resize(np.flip(array) + 5, sizes, **options)
    assert_allclose(np.flip(mirrored) - 5, sp.resize(array, sizes, **options), 0, 1e-12)


@pytest.mark.parametrize("mode", ["area", "linear", "nearest"])
def test_default_integers_of_32_bits(mode, monkeypatch, random):
    """As in NumPy 1 on Windows. The products of these lengths pass 2³¹."""

    def both_ways():
        cache.clear()
        result, pullback = sp.vjp(sp.interpolate, signal, 50_021, mode=mode)
        return result, pullback(result)["input"]

    def narrow(*bounds, **options):
        found = arange(*bounds, **options)
        return found.astype(np.int32) if found.dtype == np.int64 and not options else found

    signal, arange = random.random((1, 1, 70_001)), np.arange
    expected = both_ways()
    monkeypatch.setattr(np, "arange", narrow)
    for found, want in zip(both_ways(), expected, strict=True):
        assert_array_equal(found, want)
