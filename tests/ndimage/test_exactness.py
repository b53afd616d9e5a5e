"""Where `subpixel.ndimage` is exact, some of it beyond SciPy."""

import itertools
import math

import numpy as np
import pytest
from support.peers import require

import subpixel as sp
from subpixel import ndimage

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


def test_a_frame_of_nan_stays_a_frame():
    image = np.pad(np.ones((92, 92)), 2, constant_values=math.nan)
    expected = np.pad(np.ones((89, 89)), (4, 3), constant_values=math.nan)
    np.testing.assert_array_equal(ndimage.shift(image, 0.5, mode="nearest"), expected)
    marked = ndimage.shift(image[2:-2, 2:-2], 0.5, mode="grid-constant", cval=math.nan)
    np.testing.assert_array_equal(marked, expected[2:-2, 2:-2])
