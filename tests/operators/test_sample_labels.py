"""The label mode of ``sample`` and ``warp``, against its definition in exact arithmetic."""

import collections
import itertools
import math
from fractions import Fraction

import numpy as np
import pytest
import torch

import subpixel as sp
from subpixel.core.taps import BORDERS

PADDINGS = dict(zip(BORDERS, ("constant", "edge", "reflect", "symmetric", "wrap"), strict=True))
MARGIN = 8
slow = pytest.mark.slow


def exact(image, points, border="constant", fill=0):
    """The label at each of ``points``, which are tuples of fractions no more than ``MARGIN`` − 1 outside."""
    more = {"constant_values": np.array(fill, image.dtype)} if border == "constant" else {}
    padded, found = np.pad(image, MARGIN, PADDINGS[border], **more), []
    for point in points:
        totals = collections.Counter()
        for corner in itertools.product(*[(math.floor(p), math.floor(p) + 1) for p in point]):
            weight = math.prod(1 - abs(p - pixel) for p, pixel in zip(point, corner, strict=True))
            totals[padded[tuple(np.add(corner, MARGIN))].item()] += weight
        best = [label for label, total in totals.items() if total == max(totals.values())]
        nearest = padded[tuple(math.floor(p + Fraction(1, 2)) + MARGIN for p in point)].item()
        found.append(nearest if nearest in best else min(best))
    return np.array(found, image.dtype)


def fractions(rng, size, denominator, count=96):
    """Points of which the first half are inside, so that whole vectors are clear of the border."""
    inside = rng.integers(1, denominator * np.maximum(np.subtract(size, 4), 1), (count // 2, len(size)))
    around = rng.integers(-3 * denominator, denominator * np.add(size, 2), (count // 2, len(size)))
    return [tuple(Fraction(int(p), denominator) for p in point) for point in (*inside, *around)]


def run(backend, function, *arrays, **options):
    if backend.kind == "jax":
        import jax.numpy as jnp

        arrays = map(jnp.asarray, arrays)
    elif backend.kind == "torch":
        arrays = map(torch.from_numpy, arrays)
    with backend.running(function.__name__, ["forward"]):
        return np.asarray(function(*arrays, mode="label", **options))


@pytest.mark.parametrize("size", [(9, 8), (7, 6, 9), pytest.param((30,), marks=slow)])
def test_every_border_and_tie(size, backend):
    """Halves and quarters tie in floats too. Rounding parts the ties of sixths, which must still be ties."""
    rng = np.random.default_rng(len(size))
    for border, denominator in zip(BORDERS * 2, (2, 6, 4, 6, 10, 6, 2, 6, 1000, 2), strict=True):
        image, points = rng.integers(0, 4, size, np.uint8), fractions(rng, size, denominator)
        options = {"border": border, "fill": 2 * (border == "constant")}
        found = run(backend, sp.sample, image[None, None], np.array([points], float), **options)
        np.testing.assert_array_equal(found[0, 0], exact(image, points, **options), f"{border} {denominator}")


def test_a_tie_that_the_nearest_pixel_is_not_in_goes_to_the_smallest(backend):
    image = np.array([[[7, 7], [5, 5]], [[3, 7], [7, 1]]], np.uint8)
    assert (
        run(backend, sp.sample, image[None, None], np.full((1, 1, 3), 0.5)).item() == 7
    )  # four of the eight
    image[0, 0, 0] = 5
    assert run(backend, sp.sample, image[None, None], np.full((1, 1, 3), 0.5)).item() == 5  # three of each


@pytest.mark.parametrize("backend", ["cpu-numpy", "reference", "triton"], indirect=True)
@pytest.mark.parametrize(
    "dtype",
    [
        "int8",
        "bool",
        "uint64",
        *[pytest.param(x, marks=slow) for x in ("int16", "uint16", "int32", "uint32", "int64")],
    ],
)
def test_labels_keep_every_bit_and_their_order(dtype, backend):
    rng, ends = (
        np.random.default_rng(0),
        (0, 1) if dtype == "bool" else (np.iinfo(dtype).min, np.iinfo(dtype).max),
    )
    values = np.array([ends[0], ends[0] + 1, ends[1] // 2, ends[1] - 1, ends[1]], dtype)
    image, points = rng.choice(values, (6, 7, 9)), fractions(rng, (6, 7, 9), 2, 256)
    found = run(backend, sp.sample, image[None, None], np.array([points], float), fill=ends[1])
    assert found.dtype == dtype
    np.testing.assert_array_equal(found[0, 0], exact(image, points, fill=ends[1]))


@pytest.mark.parametrize("backend", ["cpu-numpy", "reference", "triton"], indirect=True)
@pytest.mark.parametrize(("channels", "data_format"), [(3, "NCHW"), (3, "NHWC"), (9, "NHWC")])
def test_each_channel_votes_for_itself_with_its_own_fill(channels, data_format, backend):
    rng = np.random.default_rng(channels)
    image, points = rng.integers(0, 4, (channels, 9, 12), np.uint8), fractions(rng, (9, 12), 4, 32)
    given = image if data_format == "NCHW" else np.moveaxis(image, 0, -1).copy()
    options = {"fill": range(channels), "data_format": data_format}
    found = run(backend, sp.sample, given[None], np.array([points], np.float32), **options)[0]
    expected = [exact(plane, points, fill=fill) for fill, plane in enumerate(image)]
    np.testing.assert_array_equal(found if data_format == "NCHW" else found.T, expected)


def test_a_warp_by_thirds_and_a_flow(backend):
    rng = np.random.default_rng(0)
    image, flow = rng.integers(0, 3, (9, 14), np.uint8), rng.integers(-2, 3, (2, 12, 24))
    matrix = np.array([[2, 1, -3], [0, 3, 2]], object) * Fraction(1, 6)
    points = [
        tuple(matrix @ (*at, 1) + flow[:, at[0], at[1]].astype(object) * Fraction(1, 2))
        for at in np.ndindex(12, 24)
    ]
    options = {"matrix": matrix.astype(float).tolist(), "size": (12, 24), "border": "mirror"}
    found = run(backend, sp.warp, image[None, None], flow[None] / 2, **options).ravel()
    # Where rounding puts a half on either side, the nearest pixel is the nearest mode's.
    is_clear = [all((p - Fraction(1, 2)).denominator > 1 for p in point) for point in points]
    np.testing.assert_array_equal(found[is_clear], exact(image, points, "mirror")[is_clear])


def test_extreme_positions(backend):
    points = np.array([[[math.nan, 1], [math.inf, 1], [1, -1e30], [-1e-30, -1e-30], [1, math.nan]]])
    found = run(backend, sp.sample, np.full((1, 1, 3, 3), 5, np.uint8), points, fill=9)
    assert found.tolist() == [[[0, 9, 9, 5, 0]]]


def test_it_is_the_argmax_of_one_hot_planes_and_backends_agree_at_any_position():
    rng = np.random.default_rng(0)
    labels, points = rng.integers(0, 5, (1, 1, 12, 13, 14), np.uint8), rng.uniform(-1, 14, (1, 5000, 3))
    found = sp.sample(labels, points, mode="label", border="clamp")
    with sp.backend("reference"):
        scores = sp.sample(np.float64(labels == np.arange(5).reshape(5, 1, 1, 1)), points, border="clamp")
        np.testing.assert_array_equal(found, sp.sample(labels, points, mode="label", border="clamp"))
    np.testing.assert_array_equal(found[:, 0], scores.argmax(1))


@slow
def test_strides_and_the_other_byte_order():
    rng = np.random.default_rng(0)
    image, points = (
        rng.integers(-300, 300, (20, 24)).astype(">i2")[::-1, ::2],
        fractions(rng, (20, 12), 2, 32),
    )
    found = sp.sample(image[None, None], np.array([points], float), mode="label", fill=-7)
    np.testing.assert_array_equal(found[0, 0], exact(image, points, fill=-7))


def test_a_fill_that_a_float_would_change_is_refused():
    with pytest.raises(ValueError, match="fill must be a number that float64 holds"):
        sp.sample(np.zeros((1, 1, 3), np.int64), np.zeros((1, 1, 1)), mode="label", fill=2**60 + 1)
