"""An eager call like an earlier one replays that call's program, on its own tensors."""

import pytest
import torch

import subpixel as sp
from subpixel.catalog import LAYOUTS, SAMPLES
from subpixel.frameworks.torch import launch


@pytest.fixture
def planned(monkeypatch):
    """The operators of the calls that were not replayed."""
    seen, forward = [], launch.forward
    monkeypatch.setattr(launch, "_programs", {})
    monkeypatch.setattr(launch, "forward", lambda name, *rest: (seen.append(name), forward(name, *rest))[1])
    return seen


def flipped(array):
    """The same values with the last two axes swapped in memory, which most kernels must copy first."""
    return array.transpose(-1, -2).contiguous().transpose(-1, -2) if array.ndim > 2 else array


@pytest.mark.parametrize("sample", SAMPLES, ids=repr)
def test_repeated_calls_equal_first_calls(sample, planned):
    variants = [
        sample.to("torch", dtype, layout=layout) for dtype in ("float32", "bfloat16") for layout in LAYOUTS
    ]
    variants.append(variants[0].changed(**{name: flipped(a) for name, a in variants[0].arrays.items()}))
    for case in variants:
        case.run()
    for case in variants:
        others = {
            name: torch.randn_like(a) for name, a in case.arrays.items() if name not in case.coordinates
        }
        result = case.run(**others)
        with pytest.MonkeyPatch.context() as fresh:
            fresh.setattr(launch, "_programs", {})
            expected = case.run(**others)
        torch.testing.assert_close(result, expected, rtol=0, atol=0, check_stride=True)


def test_only_a_call_that_is_alike_is_replayed(planned):
    x, offset, weight = torch.randn(1, 4, 6, 6), torch.randn(1, 18, 6, 6), torch.randn(4, 4, 3, 3)
    for _ in range(3):
        sp.deform_conv2d(x.clone(), offset, weight, padding=1)
        sp.interpolate(x.clone(), scale_factor=2)
    assert planned == ["deform_conv2d", "resize"]
    sp.deform_conv2d(x, offset, weight, padding=(2, 0, 0, 2))
    for _ in range(2):
        sp.deform_conv2d(flipped(x), offset, weight, padding=1)
    assert len(planned) == 5
