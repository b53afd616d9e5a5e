"""The sampler's options, each against a peer or against a call that does without it."""

import dataclasses

import numpy as np
import pytest
import torch
from support.cases import make
from support.evaluation import assert_close, convert, derivatives, reference, widen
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


FILLS = [
    {"channels": 3},
    {"channels": 19},
    pytest.param({"channels": 3, "mode": "nearest"}, marks=pytest.mark.slow),
    pytest.param({"channels": 2, "mode": "spline3"}, marks=pytest.mark.slow),
    pytest.param({"channels": 19, "mode": "nearest"}, marks=pytest.mark.slow),
    pytest.param({"channels": 70, "size": (9,), "mode": "cubic"}, marks=pytest.mark.slow),
]


@pytest.mark.parametrize("choices", FILLS, ids=str)
def test_each_channel_gets_its_own_fill(choices, backend):
    """The oracle takes the fill out of each channel, and adds it back."""
    fills = np.arange(choices["channels"]) / 4 - 0.5
    case = make("sample", places=(21,), **choices)
    shifted = case.arrays["input"] - fills.reshape(-1, *[1] * (case.arrays["input"].ndim - 2))
    for layout in "NCHW", "channels_last":
        expected = reference(case.changed(input=shifted))
        expected["output"] = widen(expected["output"]) + fills[:, None]
        assert_close(backend.evaluate(case.changed(fill=fills.tolist()).to(layout=layout)), expected, 1e-10)


@pytest.mark.parametrize(
    "mode", ["linear", *[pytest.param(x, marks=pytest.mark.slow) for x in ("nearest", "spline3")]]
)
def test_a_fill_that_is_not_finite_stays_in_its_channel(mode, backend):
    case, fills = make("sample", batch=1, channels=3, places=(21,), mode=mode), [np.nan, 1.0, -np.inf]
    case.arrays["positions"][0, :2] = [np.nan, 0], [-99, 0]
    found = backend.evaluate(case.changed(fill=fills), grad=np.ones)
    for channel, fill in enumerate(fills):
        own = reference(
            case.changed(input=case.arrays["input"][:, channel : channel + 1], fill=fill), grad=np.ones
        )
        for name in "output", "input":
            np.testing.assert_allclose(widen(found[name])[:, channel], widen(own[name])[:, 0], 0, 1e-10)


@pytest.mark.parametrize("mode", ["linear", "nearest"])
def test_a_colour_fills_a_photograph_and_a_new_one_is_seen(mode):
    image, options = np.full((4, 5, 3), 7, np.uint8), {"mode": mode, "data_format": "HWC"}
    for fill in [(124, 116, 104)] * 3 + [[1, 300, -5], np.array([3, 2, 1]), torch.tensor([0.0, 1, 0])]:
        found = sp.warp(image, matrix=[[1, 0, 0], [0, 1, 3]], fill=fill, **options)
        assert (found[:, :2] == 7).all() and (found[:, 2:] == np.clip(np.asarray(fill), 0, 255)).all()


def warp_by_sampling(input, matrix, flow, size, **options):
    index = torch.cartesian_prod(*map(torch.arange, size), torch.ones(1, dtype=int)).double()
    sums = index @ matrix.mT
    points = sums[..., : len(size)] / (sums[..., -1:] if matrix.shape[1] > len(size) else 1)
    return sp.sample(input, points.unflatten(1, size) + flow.movedim(1, -1), **options)


@pytest.mark.parametrize(
    ("by", "batches", "size"),
    [
        ("affine", (2, 2, 2), (5, 6)),
        ("projective", (1, 1, 2), (5, 6)),
        ("projective", (1, 2, 1), (20, 31)),
        pytest.param("affine", (2, 1, 1), (3, 4, 5), marks=pytest.mark.slow),
    ],
)
def test_a_flow_is_added_to_the_positions_of_a_matrix(by, batches, size, backend):
    case = make("warp", batch=batches[0], channels=2, size=size, to=size, by=by, items=batches[1], fill=0.5)
    flow = np.random.default_rng(0).uniform(-2, 2, (batches[2], len(size), *size))
    case = dataclasses.replace(case, arrays={**case.arrays, "flow": flow})
    assert_close(backend.evaluate(case), reference(case, function=warp_by_sampling), 1e-10)


def test_a_flow_with_a_listed_matrix_and_second_derivatives(torch_backend):
    rng, matrix = np.random.default_rng(0), [[0.9, 0.2, 0.1], [-0.1, 1.1, 0.3], [0.01, 0.02, 1]]
    arrays = [
        convert(x).requires_grad_()
        for x in (rng.random((1, 1, 4, 5)), np.array([matrix]), rng.random((1, 2, 4, 5)))
    ]
    with sp.backend("reference"):
        expected = derivatives(lambda *x: warp_by_sampling(*x, (4, 5)), arrays, 2)
        slopes = torch.autograd.grad(warp_by_sampling(*arrays, (4, 5)).sum(), arrays[2])
    with torch_backend.running("warp"):
        assert_close(derivatives(lambda x, m, flow: sp.warp(x, flow, matrix=m), arrays, 2), expected, 1e-10)
        listed = sp.warp(arrays[0], arrays[2], matrix=matrix)
        assert_close(listed, expected[0][0])
        assert_close(torch.autograd.grad(listed.sum(), arrays[2]), slopes)
