"""Resizing on every backend. Its many options are compared with their libraries elsewhere."""

import numpy as np
import pytest
import torch.nn.functional as F
from support.cases import make
from support.evaluation import assert_close, assert_identical, evaluate, incoming, widen

import subpixel as sp
from subpixel.catalog import Case


def test_nearest_repeats_pixels_and_sums_blocks(backend):
    image = np.array([[[[1.0, 2], [3, 4]]]])
    result = backend.evaluate(Case(sp.resize, "", {"input": image}, {"scales": (2, 3)}))
    assert_identical(result["output"], image.repeat(2, 2).repeat(3, 3))
    assert_identical(result["input"], incoming((1, 1, 4, 6)).reshape(1, 1, 2, 2, 2, 3).sum((3, 5)))


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
@pytest.mark.parametrize("mode", ["nearest", "bilinear", "bicubic"])
def test_half_precision_gradients_are_summed_in_float32(mode, dtype, backend):
    case = make("interpolate", batch=1, channels=1, size=(1, 1), to=(64, 64), mode=mode)
    assert backend.evaluate(case, dtype, grad=np.ones)["input"].item() == 4096


def test_ties_are_exact_in_resize_and_torchs_in_interpolate(backend):
    arrays = {"input": np.arange(20.0).reshape(1, 1, 1, 20)}
    case = Case(sp.resize, "", arrays, {"sizes": (1, 6), "nearest_mode": "round_prefer_ceil"})
    assert_identical(backend.forward(case, "float32").ravel(), [1, 5, 8, 11, 15, 18])
    case = Case(sp.interpolate, "", arrays, {"size": (1, 6), "mode": "nearest-exact"})
    assert_identical(
        backend.forward(case, "float32"), evaluate(case, dtype="float32", function=F.interpolate)["output"]
    )


@pytest.mark.parametrize(
    ("function", "shape", "options"),
    [
        (sp.interpolate, (1, 3, 2, 4), {"scale_factor": 1.25}),
        (sp.interpolate, (1, 1, 4, 7), {"scale_factor": 1.024, "mode": "bilinear"}),
        (sp.interpolate, (1, 1, 4, 7), {"scale_factor": 1.024, "mode": "bicubic"}),
        (sp.interpolate, (1, 1, 2, 3), {"scale_factor": 2.3}),
        (sp.interpolate, (1, 1, 14, 26), {"size": (46, 22)}),
        (sp.resize, (1, 3, 2, 4), {"scales": (1.25, 1.25)}),
        (sp.resize, (1, 1, 4, 7), {"scales": (1.024, 1.024), "mode": "linear"}),
    ],
)
def test_backward_is_the_transpose_of_forward(function, shape, options, backend):
    case = Case(function, "", {"input": np.random.default_rng(0).standard_normal(shape)}, options)
    result = backend.evaluate(case)
    # Resizing one unit image for each pixel spells out the matrix.
    units = np.eye(np.prod(shape)).reshape(-1, *shape[1:])
    with sp.backend("reference"):
        matrix = case.run(input=units).reshape(len(units), -1)
    assert_close(widen(result["output"]).ravel(), case.arrays["input"].ravel() @ matrix)
    assert_close(widen(result["input"]).ravel(), matrix @ incoming(result["output"].shape).ravel())
