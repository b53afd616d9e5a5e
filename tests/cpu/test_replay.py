"""An eager call like an earlier one replays that call's program, on its own tensors."""

import array
import ctypes

import pytest
import torch

import subpixel as sp
from subpixel.catalog import LAYOUTS, SAMPLES
from subpixel.core import cache
from subpixel.cpu import work
from subpixel.cpu.records import Copy, Header
from subpixel.frameworks import kernels


@pytest.fixture
def planned(monkeypatch):
    """The operators of the calls that were not replayed."""
    seen, fill = [], kernels.fill
    cache.clear()
    monkeypatch.setattr(kernels, "fill", lambda *call: seen.append(call[1].operator.name) or fill(*call))
    return seen


def flipped(tensor):
    """The same values with the last two axes swapped in memory, which most kernels must copy first."""
    return tensor.transpose(-1, -2).contiguous().transpose(-1, -2) if tensor.ndim > 2 else tensor


@pytest.mark.parametrize("sample", SAMPLES, ids=repr)
def test_repeated_calls_equal_first_calls(sample, planned):
    variants = [
        sample.to("torch", dtype, layout=layout) for dtype in ("float32", "bfloat16") for layout in LAYOUTS
    ]
    variants.append(variants[0].changed(**{name: flipped(a) for name, a in variants[0].arrays.items()}))
    others = [
        {name: torch.randn_like(a) for name, a in case.arrays.items() if name not in case.coordinates}
        for case in variants
    ]
    for case in variants:
        case.run()
    planned.clear()
    results = [case.run(**arrays) for case, arrays in zip(variants, others, strict=True)]
    # These plan by the values of boxes or levels, or fill what is outside afterwards.
    replayed = (
        sample.operator not in ("roi_align", "roi_align3d", "deform_attention") and sample.name != "crop"
    )
    assert (len(planned) < len(variants)) == replayed
    for case, arrays, result in zip(variants, others, results, strict=True):
        cache.clear()
        torch.testing.assert_close(result, case.run(**arrays), rtol=0, atol=0, check_stride=True)


def test_only_declared_addresses_are_patched():
    """A size that happens to equal a stand-in must stay a size."""
    program, seen = work.Program(), []
    address = program.take(8)
    words = array.array(
        "q", [0] * len(Header._fields) + [address + 4, 0, 0, 0, 0, address, address, 0, 0, 0, 0, 0]
    )
    program.run(
        work.Launch(
            lambda at: seen.extend((ctypes.c_int64 * len(words)).from_address(at)), 1, 0, words, (Copy,)
        )
    )
    program.replay([])
    view, *_, dense, width = seen[len(Header._fields) :][:7]
    assert (view, width) == (dense + 4, address) and dense != address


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
