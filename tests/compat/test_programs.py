"""scikit-image, nnU-Net and MONAI, unedited, give the same under the patch."""

import sys

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from support.modules import patched, with_gradients
from support.peers import require

import subpixel
from subpixel.bench import programs
from subpixel.bench.race import Pace

VOLUME = np.random.default_rng(0).random((7, 20, 22))


def compare(call):
    """Return the results without and with the patch, and the functions that subpixel served."""
    expected = call()
    with patched(functional=True), subpixel.backend("cpu"):
        result = call()
    assert type(result) is type(expected) and result.dtype == expected.dtype
    return (
        result,
        expected,
        {row.name.split(".")[-1] for row in subpixel.patch_report().replaced if row.calls},
    )


SCIKIT_IMAGE = {
    "resize": (lambda module: module.resize(VOLUME, (9, 31, 17), order=3), {"zoom"}),
    "resize a mask": (lambda module: module.resize(VOLUME[0] > 0.5, (30, 33)), {"zoom"}),
    "rescale": (lambda module: module.rescale(VOLUME, 0.6, channel_axis=0), {"zoom"}),
    "warp": (lambda module: module.warp(VOLUME, np.indices(VOLUME.shape) * 0.9 + 0.2), {"map_coordinates"}),
    "rotate": (lambda module: module.rotate(VOLUME[0], 20, order=4), {"map_coordinates"}),
    "rotate by its own code": (lambda module: module.rotate(VOLUME[0], 20), set()),
}


@pytest.mark.parametrize("name", SCIKIT_IMAGE)
def test_scikit_image(name):
    call, functions = SCIKIT_IMAGE[name]
    result, expected, served = compare(lambda: call(require("skimage.transform")))
    np.testing.assert_allclose(result, expected, rtol=0, atol=1e-12)
    assert served == functions


@pytest.mark.parametrize("spacing", [(1, 1, 1), (5, 1, 1)], ids=["isotropic", "separate z"])
@pytest.mark.parametrize("is_seg", [False, True], ids=["image", "labels"])
def test_nnunet(spacing, is_seg):
    resample = require("nnunetv2.preprocessing.resampling.default_resampling").resample_data_or_seg_to_shape
    data = (VOLUME * 5).astype("i1" if is_seg else "f4")[None]
    result, expected, served = compare(
        lambda: resample(data, (10, 31, 27), spacing, spacing, is_seg, 1 if is_seg else 3, 0, None)
    )
    np.testing.assert_allclose(result, expected, rtol=2e-7)
    assert served and ("map_coordinates" in served) == (spacing[0] == 5)


MONAI = {
    "Spacing": (lambda module: module.Spacing((1.2, 0.8, 0.8)), "grid_sample"),
    "Spacing by a spline": (lambda module: module.Spacing((1.2, 0.8, 0.8), mode=3), "map_coordinates"),
    "Zoom": (lambda module: module.Zoom(1.3), "interpolate"),
    "RandAffine": (lambda module: module.RandAffine(1, (0.3,) * 3).set_random_state(0), "grid_sample"),
}


@pytest.mark.slow  # Importing MONAI takes several seconds.
@pytest.mark.parametrize("name", MONAI)
def test_monai(name):
    monai, (build, function) = require("monai"), MONAI[name]
    image = monai.data.MetaTensor(VOLUME[None].astype("f4"), torch.tensor([2.0, 1, 1, 1]).diag(), {"id": 7})
    result, expected, served = compare(lambda: build(monai.transforms)(image))
    torch.testing.assert_close(result.as_tensor(), expected.as_tensor())
    assert served == {function} and result.meta["id"] == 7 and torch.equal(result.affine, expected.affine)
    assert len(result.applied_operations) == len(expected.applied_operations) == 1


@pytest.mark.parametrize("returns", ["Tensor", "TVTensor"])
def test_torchvisions_tensors_keep_their_rule_for_types_and_their_gradients(returns):
    tv_tensors = require("torchvision.tv_tensors")
    image = tv_tensors.Image(torch.rand(1, 2, 6, 7), requires_grad=True)
    with tv_tensors.set_return_type(returns):
        result, expected, served = compare(lambda: F.interpolate(image, (9, 8), mode="bilinear"))
    assert served == {"interpolate"} and isinstance(result, tv_tensors.Image) == (returns == "TVTensor")
    torch.testing.assert_close(with_gradients(result, [image]), with_gradients(expected, [image]))


@pytest.mark.slow
def test_the_benchmark_times_each_row_and_names_a_missing_package(monkeypatch):
    require("nnunetv2.preprocessing.resampling.default_resampling")
    require("monai")
    monkeypatch.setitem(sys.modules, "skimage.transform", None)
    rows = list(programs.measure(Pace(1, 0, 0, 1), (6, 12, 12)))
    assert [row.left_out for row in rows if not row.worst] == [{"unpatched": "needs skimage.transform"}]
    assert len(rows) == 12
