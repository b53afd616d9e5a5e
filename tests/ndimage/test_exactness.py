"""Where `subpixel.ndimage` is exact, some of it beyond SciPy."""

import itertools
import math

import numpy as np
import pytest
import torch
from support.peers import require

import subpixel as sp
from subpixel import ndimage
from subpixel.ops.sample import reference

MODES = ("constant", "grid-constant", "nearest", "mirror", "reflect", "wrap", "grid-wrap")


@pytest.fixture(params=["cpu", "reference"], autouse=True)
def backend(request):
    with sp.backend(request.param):
        yield request.param


@pytest.mark.parametrize("mode", ["constant", "grid-constant", "wrap"])
def test_a_zoom_ends_on_the_last_pixel(mode):
    """For these lengths, (m − 1) times the rounded (n − 1)/(m − 1) is more than n − 1."""
    pairs = [
        (n, m) for n, m in itertools.product(range(2, 60), repeat=2) if (n - 1) / (m - 1) * (m - 1) > n - 1
    ]
    for (n, m), order in itertools.product([(512, 224), *pairs[::4]], (0, 1)):
        signal, options = np.arange(1.0, n + 1), {"order": order, "mode": mode, "cval": math.nan}
        assert ndimage.zoom(signal, m / n, **options)[-1] == n
        assert ndimage.affine_transform(signal, [[(n - 1) / (m - 1)]], 0, (m,), **options)[-1] == n
    assert (ndimage.zoom(np.ones((512, 512)), 224 / 512) == 1).all()


def test_a_position_just_outside_stays_outside():
    assert ndimage.shift(np.ones(5), 1e-12, order=1).tolist() == [0, 1, 1, 1, 1]
    assert ndimage.map_coordinates(np.ones(5), [[-1e-300, np.nextafter(4, 5)]], order=1).tolist() == [0, 0]


def test_a_zoom_ends_on_the_last_pixel_without_float64():
    jax = require("jax")
    for n, m in (512, 224), (29, 26), (100, 37):
        zoom = jax.jit(lambda x, factor=m / n: ndimage.zoom(x, factor, order=1))
        assert (zoom(jax.numpy.ones(n)) == 1).all()


@pytest.mark.parametrize("dtype", ["f4", "f8"])
def test_a_flat_volume_stays_flat(dtype):
    for level, mode in zip((1, 255, 0.1, -1024.3, 7e-5, 3, 1e30), MODES, strict=True):
        volume = np.full((6, 7, 8), level, dtype)
        options = {"mode": mode, "cval": float(volume[0, 0, 0])}
        assert (ndimage.zoom(volume, 1.37, **options) == volume[0, 0, 0]).all()
        assert (ndimage.rotate(volume, 17, **options) == volume[0, 0, 0]).all()


def test_order_0_copies_every_integer():
    large = np.array([2**53 + 1, 2**63 - 1, -(2**63) + 1])
    for mode in ("constant", "nearest"):
        assert ndimage.shift(large, 0, order=0, mode=mode).tolist() == large.tolist()
    assert ndimage.zoom(large.astype(">i8"), 2, order=0).tolist() == np.repeat(large, 2).tolist()
    assert ndimage.shift(large, 0, np.uint64, order=0).tolist() == [2**53 + 1, 2**63 - 1, 0]
    assert ndimage.shift(large.view("u8"), 1, np.int64, order=0, cval=-5).tolist() == [
        -5,
        2**53 + 1,
        2**63 - 1,
    ]
    assert ndimage.map_coordinates(large.view("u8"), [[2]], order=0).tolist() == [2**63 + 1]


def test_a_cval_keeps_all_64_bits():
    cval, signal = 2**62 + 1, np.array([2**62, 7])
    for order, mode in (0, "constant"), (1, "grid-constant"):
        assert ndimage.shift(signal, 1, order=order, mode=mode, cval=cval).tolist() == [cval, 2**62]
    assert ndimage.shift(signal, 1, cval=cval)[0].item() == cval
    output = np.zeros(2, ">u8")
    assert ndimage.map_coordinates(np.uint8([3, 7]), [[1, 5]], output, 0, cval=2**64 - 1) is output
    assert output.tolist() == [7, 2**64 - 1]


@pytest.mark.parametrize("mode", MODES)
def test_a_matrix_keeps_the_fraction_without_float64(mode, monkeypatch):
    """This is what MPS runs. The zoom has ties, and the shift is within float32's rounding of one."""
    monkeypatch.setattr(reference, "_widest", lambda like: torch.float32)
    scipy, image = require("scipy.ndimage"), np.random.default_rng(0).random((3, 4001), "f4")
    for name, arguments, order in [
        ("affine_transform", ([[1, 1e-4], [0.3, 2.7]], (0.1, -3000.3)), 1),
        ("affine_transform", ([0.9, -1.3], (0.1, 6000.3)), 1),
        ("shift", ((0, 1000.5 + 1e-9),), 0),
        ("zoom", ((1, 1201 / 4001),), 0),
    ]:
        found = getattr(ndimage, name)(torch.tensor(image), *arguments, order=order, mode=mode)
        expected = getattr(scipy, name)(image, *arguments, order=order, mode=mode)
        np.testing.assert_allclose(found, expected, atol=3e-7)


def test_a_frame_of_nan_stays_a_frame():
    image = np.pad(np.ones((92, 92)), 2, constant_values=math.nan)
    expected = np.pad(np.ones((89, 89)), (4, 3), constant_values=math.nan)
    np.testing.assert_array_equal(ndimage.shift(image, 0.5, mode="nearest"), expected)
    marked = ndimage.shift(image[2:-2, 2:-2], 0.5, mode="grid-constant", cval=math.nan)
    np.testing.assert_array_equal(marked, expected[2:-2, 2:-2])
