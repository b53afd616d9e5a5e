"""When PyTorch's kernel resizes. The choice does not depend on the device, so the CPU stands in."""

import itertools

import pytest
import torch
from support.gpu import DEVICE, assert_close, deterministic, randn

import subpixel as sp
from subpixel.frameworks.torch import adapter
from subpixel.ops.resize import host


@pytest.fixture
def hosted(monkeypatch):
    """Makes a public call return what PyTorch's kernel makes of it, or None if that will not do."""

    def run(call):
        arguments = *call.operands(), call.options
        return call.to_user(host.forward(*arguments)) if host.agrees(*arguments) else None

    def hosted(function, input, *args, **kwargs):
        with monkeypatch.context() as patch:
            patch.setattr(adapter, "run", run)
            patch.setattr(adapter, "describe", lambda arrays: None)
            return function(input, *args, **kwargs)

    return hosted


def test_whatever_it_accepts_has_our_values_and_gradients(hosted):
    accepted = set()
    coordinates = ["half_pixel", "pytorch_half_pixel", "half_pixel_symmetric", "align_corners", "asymmetric"]
    targets = [
        {"sizes": (8, 24)},
        {"sizes": (1, 9)},
        {"sizes": (12, 6)},
        {"scales": (1.3, 2.0)},
        {"scales": (2.0, 1.1)},
    ]
    for mode, rule, like, target in itertools.product(
        ["nearest", "linear", "cubic"], coordinates, ["onnx", "torch", "pillow"], targets
    ):
        options = {"mode": mode, "coordinate_transformation_mode": rule, "like": like, **target}
        input = randn(1, 2, 4, 6).to(DEVICE).requires_grad_()
        if (theirs := hosted(sp.resize, input, **options)) is not None:
            with sp.backend("reference"):
                ours = sp.resize(input, **options)
            grad = torch.randn_like(ours)
            assert_close(
                *([out, *torch.autograd.grad(out, input, grad)] for out in (theirs, ours)), str(options)
            )
            accepted.add(mode)
    assert accepted == {"nearest", "linear"}


@pytest.mark.parametrize(
    ("mode", "rank"), [("nearest", 3), ("nearest-exact", 5), ("linear", 3), ("trilinear", 5)]
)
def test_other_ranks(hosted, mode, rank):
    input = randn(*(3,) * rank)
    with sp.backend("reference"):
        assert_close([hosted(sp.interpolate, input, 6, mode=mode)], [sp.interpolate(input, 6, mode=mode)])


@pytest.mark.parametrize(
    ("shape", "options"),
    [
        ((1, 3, 2, 4), {"scale_factor": 1.25}),  # its backward pass is not the transpose
        ((1, 1, 4, 7), {"scale_factor": 1.024, "mode": "bilinear"}),
        ((1, 1, 8, 8), {"size": 3, "mode": "bilinear", "antialias": True}),
        ((1, 1, 4, 5000), {"size": (4, 7001), "mode": "bilinear"}),  # float32 misplaces its samples
        ((1, 1, 40000, 2), {"scale_factor": 2}),  # too many rows for its grid
        ((512, 512, 64, 64), {"scale_factor": 2, "mode": "bilinear"}),  # too many elements
    ],
)
def test_declines(hosted, shape, options):
    assert hosted(sp.interpolate, torch.empty(shape, device="meta"), **options) is None


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_declines_to_sum_gradients_in_half_precision(hosted, dtype):
    input = randn(1, 1, 2, 2, dtype=dtype)
    assert hosted(sp.interpolate, input, 4, mode="bilinear") is None
    assert hosted(sp.interpolate, input, 4).dtype == dtype
    with torch.no_grad():
        assert hosted(sp.interpolate, input, 4, mode="bilinear").dtype == dtype


def test_declines_atomics_in_deterministic_mode(hosted):
    with deterministic():
        assert hosted(sp.interpolate, randn(1, 1, 2, 2), 4, mode="bilinear") is None
        assert hosted(sp.interpolate, randn(1, 1, 2, 2), 4) is not None


def test_declines_integers(hosted):
    assert hosted(sp.interpolate, torch.ones(1, 1, 2, 2, dtype=torch.uint8), 4, mode="bilinear") is None
    assert hosted(sp.interpolate, torch.ones(1, 1, 2, 2, dtype=torch.int32), 4) is None
