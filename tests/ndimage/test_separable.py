"""Zooms, shifts and diagonal matrices, which go one axis after the other; and the splines' filters."""

import math

import numpy as np
import pytest
import torch
from support.peers import require

import subpixel as sp
from subpixel import ndimage
from subpixel.ops.sample.cpu import separable_plan

MODES = ("constant", "grid-constant", "nearest", "mirror", "reflect", "wrap", "grid-wrap")

pytestmark = pytest.mark.filterwarnings("ignore:It is recommended")


@pytest.fixture
def scipy():
    return require("scipy.ndimage")


@pytest.fixture
def launches(monkeypatch):
    """Sends calls of any size to the separable kernels, and lists the kernels that are planned."""
    names, prepare = [], separable_plan.work.prepare
    monkeypatch.setattr(separable_plan, "pays", lambda out, image, _: bool(separable_plan._roles(out, image)))
    monkeypatch.setattr(separable_plan, "_RING_BYTES", 1)
    monkeypatch.setattr(
        separable_plan.work,
        "prepare",
        lambda name, *a, **k: names.append(name.split(":")[1]) or prepare(name, *a, **k),
    )
    return names


def laid_out(array, random):
    order = random.permutation(array.ndim)
    others = np.ascontiguousarray(array.transpose(order)).transpose(np.argsort(order))
    return [array, array, np.asfortranarray(array), others, np.repeat(array, 2, -1)[::-1, ..., ::2]][
        random.integers(5)
    ]


QUICK = [(0, "i2"), (1, "i2"), (3, "f8")]
OTHERS = [(order, dtype) for order in range(6) for dtype in ("f4", "f8", "u1") if (order, dtype) not in QUICK]


@pytest.mark.parametrize(
    ("order", "dtype"), [*QUICK, *[pytest.param(*x, marks=pytest.mark.slow) for x in OTHERS]]
)
def test_random_diagonal_matrices_give_scipys_values(scipy, launches, order, dtype):
    for seed in range(10 * len(MODES)):
        random, mode = np.random.default_rng([seed, order]), MODES[seed % len(MODES)]
        rank = 2 + seed % (3 if order < 2 else 2)
        shape = random.choice(
            {2: [17, 35, 70], 3: [17, 18, 35], 4: [5, 17]}[rank] + [1, 2, 3] * (mode != "reflect"), rank
        )
        image = laid_out((250 * random.random(shape)).astype(dtype), random)
        stays = random.random(rank) < 0.3
        scales = np.where(
            stays, 1, random.choice([-1, 1, 1, 1], rank) * np.exp(random.uniform(-1.2, 1.2, rank))
        )
        offsets = np.where(stays, 0, random.uniform(-4, 4, rank) + (scales < 0) * shape)
        size = np.where(stays, shape, np.ceil(shape * np.exp(random.uniform(-1, 0.5, rank))).astype(int))
        arguments = image, scales, offsets, tuple(size)
        options = {"order": order, "mode": mode, "cval": 7, "prefilter": seed % 5 > 0}
        expected = scipy.affine_transform(*arguments, output=float, **options)
        found = ndimage.affine_transform(*arguments, **options)
        if dtype[0] != "f":
            expected = expected.clip(np.iinfo(dtype).min, np.iinfo(dtype).max)
        error = {"f4": 2e-3, "f8": 1e-9}.get(dtype, 0.5 + 1e-9)
        assert found.dtype == dtype
        np.testing.assert_allclose(found, expected, 0, error, err_msg=f"seed {seed}")
    assert launches.count("columns_first") > 30 and launches.count("columns_last") > 5 * (order < 2)


@pytest.mark.parametrize("zoom", [0.6, 1.7])
@pytest.mark.parametrize("shape", [(40, 37, 3), (40, 37, 20), (20, 21, 22, 3), (2, 20, 21, 22)])
def test_channels_are_left_alone(scipy, launches, shape, zoom):
    image = np.random.default_rng(0).random(shape)
    zooms = [zoom if n > 3 and (n, len(shape)) != (20, 3) else 1 for n in shape]
    options = {"order": 1, "mode": "grid-constant", "cval": -1, "grid_mode": True}
    np.testing.assert_allclose(
        ndimage.zoom(image, zooms, **options), scipy.zoom(image, zooms, **options), 0, 1e-12
    )
    assert launches in (["columns_first"], ["columns_last"])


@pytest.mark.parametrize(("order", "zooms"), [(1, (2.5, 1, 1)), (3, (0.6, 1, 1)), (1, (1.5, 0.7, 1))])
def test_many_channels_are_cut_into_runs(scipy, launches, order, zooms):
    image = np.random.default_rng(0).random((7, 20, 1100))
    found = ndimage.zoom(image, zooms, order=order, mode="nearest")
    np.testing.assert_allclose(found, scipy.zoom(image, zooms, order=order, mode="nearest"), 0, 1e-6)
    assert "gather" not in launches


@pytest.mark.parametrize("zoom", [0.7, 1.5])
@pytest.mark.parametrize("order", [1, 3])
def test_a_missing_pixel_spoils_only_what_its_taps_reach(launches, order, zoom):
    image = np.random.default_rng(0).random((30, 31))
    image[4, 5], image[20, 0], image[29, 30] = math.nan, math.inf, -math.inf
    with sp.backend("reference"):
        expected = ndimage.zoom(image, zoom, order=order, mode="nearest")
    np.testing.assert_allclose(ndimage.zoom(image, zoom, order=order, mode="nearest"), expected, 0, 1e-12)
    assert {"columns_first", "columns_last"} & {*launches} and launches[-1] == "gather"
    assert np.isfinite(ndimage.spline_filter(image)).sum() == image.size - 3


@pytest.mark.parametrize("zoom", [0.7, 1.3])
def test_a_flat_region_stays_exact_and_labels_keep_every_bit(launches, zoom):
    for order in (1, 3):
        assert (ndimage.zoom(np.full((9, 20, 21), 0.1), zoom, order=order, mode="nearest") == 0.1).all()
    labels = np.random.default_rng(0).integers(-(2**63), 2**63 - 1, (9, 20, 21))
    picks = ndimage.zoom(np.arange(labels.size, dtype=np.int16).reshape(labels.shape), zoom, order=0)
    np.testing.assert_array_equal(ndimage.zoom(labels, zoom, order=0), labels.ravel()[picks])
    assert "gather" not in launches


def test_a_volume_takes_the_separable_kernel_by_itself_and_a_turn_does_not():
    volume = torch.rand(1, 1, 30, 60, 60, dtype=torch.float64)
    matrix = torch.tensor([[0.5, 0, 0, 1], [0, 0.7, 0, -2], [0, 0, 1.1, 0.25]], dtype=torch.float64)
    assert "columns_first" in str(sp.explain(sp.warp, volume, matrix=matrix))
    for entry in (0, 0.1, 0):  # one program meets both kinds of matrix
        matrix[1, 2] = entry
        with sp.backend("reference"):
            expected = sp.warp(volume, matrix=matrix)
        torch.testing.assert_close(sp.warp(volume, matrix=matrix), expected, rtol=0, atol=1e-12)


@pytest.mark.parametrize("rank", [4, 7])
@pytest.mark.parametrize(
    ("order", "given", "output"), [(0, "u1", "f4"), (1, "i2", None), (1, "c16", None), (3, "f8", ">f8")]
)
def test_any_number_of_axes(scipy, rank, order, given, output):
    random = np.random.default_rng(rank)
    image = (200 * random.random([5, 4, 3, 4, 2, 3, 2][: rank if order < 3 else 4])).astype(given)
    options = {"order": order, "mode": "grid-constant" if order < 3 else "mirror", "cval": -3}
    for name, numbers in (
        ("zoom", random.uniform(0.7, 1.8, image.ndim)),
        ("shift", random.uniform(-1, 1, image.ndim)),
    ):
        expected = getattr(scipy, name)(image, numbers, output, **options)
        with sp.backend("reference"):
            found = getattr(ndimage, name)(image, numbers, output, **options)
            filled = getattr(ndimage, name)(image, numbers, np.empty_like(expected), **options)
        assert found.dtype == expected.dtype
        exact = getattr(scipy, name)(image, numbers, np.result_type(image, float), **options)
        np.testing.assert_allclose(found, exact, 0, 1e-9 + 0.5 * (given == "i2"))
        np.testing.assert_array_equal(filled, found)


def test_gradients_through_four_axes():
    image = torch.rand(3, 2, 3, 2, dtype=torch.float64, requires_grad=True)
    steps = torch.tensor([0.3, -0.2, 0.6, 0.1], dtype=torch.float64, requires_grad=True)
    with sp.backend("reference"):
        assert torch.autograd.gradcheck(
            lambda x, s: ndimage.shift(x, s, mode="mirror"), (image, steps), fast_mode=True
        )


@pytest.mark.parametrize("backend", ["cpu", "reference"])
@pytest.mark.parametrize("order", [2, 3, 4, 5])
def test_the_filters_give_scipys_coefficients(scipy, backend, order):
    random = np.random.default_rng(order)
    for mode, shape in zip(
        MODES, [(9,), (1, 7), (30, 31), (4, 2, 3, 5), (31, 33), (6, 5, 2), (3, 8)], strict=True
    ):
        image, axis = (
            laid_out(random.integers(-99, 99, (*shape, 1), np.int16), random)[..., 0],
            int(random.integers(-1, 1)),
        )
        with sp.backend(backend):
            found = (
                ndimage.spline_filter(image, order, mode=mode),
                ndimage.spline_filter1d(image, order, axis, mode=mode),
            )
        np.testing.assert_allclose(found[0], scipy.spline_filter(image, order, mode=mode), 0, 1e-8)
        np.testing.assert_allclose(found[1], scipy.spline_filter1d(image, order, axis, mode=mode), 0, 1e-9)


def test_the_filters_fill_their_own_input_and_have_gradients(scipy):
    image = np.random.default_rng(0).random((6, 5))
    expected, tensor = scipy.spline_filter(image), torch.tensor(image, requires_grad=True)
    assert ndimage.spline_filter(image, output=image) is image
    np.testing.assert_allclose(image, expected, 0, 1e-12)
    assert torch.autograd.gradcheck(ndimage.spline_filter, tensor, check_forward_ad=True, fast_mode=True)


def test_whole_coefficients_are_truncated_as_in_scipy(scipy):
    image = 99 * np.random.default_rng(0).standard_normal((6, 5))
    for given in image, np.array(2.5):
        found = ndimage.spline_filter(given, output=np.int16)
        np.testing.assert_array_equal(found, scipy.spline_filter(given, output=np.int16), strict=True)


def test_the_filters_under_jit(scipy):
    jax, image = require("jax"), np.random.default_rng(0).random((6, 5), np.float32)
    found = jax.jit(lambda x: ndimage.spline_filter1d(x, axis=0))(image)
    assert found.dtype == np.float32
    np.testing.assert_allclose(found, scipy.spline_filter1d(image, axis=0), 0, 1e-5)


@pytest.mark.parametrize(
    ("name", "options", "word"),
    [
        ("spline_filter", {"order": 1}, "order"),
        ("spline_filter", {"output": np.empty(3)}, "output"),
        ("spline_filter1d", {"axis": 2}, "axis"),
        ("spline_filter1d", {"mode": "edge"}, "mode"),
    ],
)
def test_the_filters_name_a_bad_argument(name, options, word):
    with pytest.raises(RuntimeError, match=word):
        getattr(ndimage, name)(np.ones((4, 4)), **options)
