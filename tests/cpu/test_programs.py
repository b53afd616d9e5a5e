"""An eager call like an earlier one runs that call's program, on its own tensors."""

import array
import ctypes

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from support.peers import require

import subpixel as sp
from subpixel.catalog import LAYOUTS, SAMPLES
from subpixel.core import cache
from subpixel.core.layout import is_view, merged
from subpixel.core.program import assign
from subpixel.cpu import memory, work
from subpixel.cpu.program import Program
from subpixel.cpu.records import Copy, Header
from subpixel.ops.sample import cpu as sampler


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
    assert not planned
    for case, arrays, result in zip(variants, others, results, strict=True):
        cache.clear()
        torch.testing.assert_close(result, case.run(**arrays), rtol=0, atol=0, check_stride=True)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_one_plan_serves_any_boxes(dtype, layout, planned):
    generator = torch.Generator().manual_seed(0)
    x = torch.randn(3, 20, 30, 40, generator=generator).contiguous(memory_format=layout).requires_grad_()
    for index, side in (2, 3), (0, 90), (None, 1), (None, 30), (-1, 9):
        low = 30 * torch.rand(24, 2, generator=generator, dtype=dtype) - 3
        images = (
            torch.randint(-1, 3, (24, 1), generator=generator) if index is None else low[:, :1] * 0 + index
        )
        boxes = torch.cat([images, low, low + side], 1).T.contiguous().T
        boxes[side % 24, 2] = torch.nan
        results = [sp.roi_align(x, boxes, 3, 0.9)]
        with sp.backend("reference"):
            results.append(sp.roi_align(x, boxes, 3, 0.9))
        grad = torch.randn(results[0].shape, generator=generator)
        torch.testing.assert_close(
            *[(y, *torch.autograd.grad(y, x, grad)) for y in results], rtol=1e-4, atol=1e-4, equal_nan=True
        )
    assert planned == ["roi_align"] * 2


def test_a_program_follows_how_the_positions_lie(planned, monkeypatch):
    monkeypatch.setattr(sampler, "_LOOKED_AT", 0)
    plans, plan = [], sampler.add_launches
    monkeypatch.setattr(
        sampler, "add_launches", lambda *task: plans.append(task[1].neighbours) or plan(*task)
    )
    x, grid = torch.randn(1, 9, 40, 50), F.affine_grid(torch.eye(2, 3)[None], (1, 9, 40, 50), True) * 0.9
    for each in (grid, grid, grid, 2 * torch.rand_like(grid) - 1, grid):
        results = [function(x, each, align_corners=True) for function in (sp.grid_sample, F.grid_sample)]
        torch.testing.assert_close(*results, rtol=1e-4, atol=1e-4)
    assert (planned, plans) == (["grid_sample"], [True, False])


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("mode", ["nearest", "linear", "area"])
def test_a_transposed_sequence_is_resized_by_one_program(mode, dtype, planned):
    for shape in [(2, 37, 21), (1, 50, 3), (3, 5, 300)] * 2:
        x = torch.randn(shape, dtype=dtype).transpose(1, 2)
        results = [function(x, 20, mode=mode) for function in (sp.interpolate, F.interpolate)]
        torch.testing.assert_close(*results, rtol=1e-4, atol=1e-4)
    assert len(planned) == 3


@pytest.mark.parametrize("in_sequence", [True, False])
def test_only_declared_addresses_are_patched(in_sequence, monkeypatch):
    """A size that happens to equal a stand-in must stay a size."""
    monkeypatch.setattr("subpixel.cpu.program._is_alone", lambda _: in_sequence)
    program, seen = Program(), []
    address = program.take(8)
    words = array.array(
        "q", [0] * len(Header._fields) + [address + 4, 0, 0, 0, 0, address, address, 0, 0, 0, 0, 0]
    )
    entry = ctypes.CFUNCTYPE(None, ctypes.c_void_p)(
        lambda at: seen.extend((ctypes.c_int64 * len(words)).from_address(at))
    )
    program.add(work.Launch("", entry, 1, 1, 0, words, (Copy,)))
    program.run([])
    view, *_, dense, width = seen[len(Header._fields) :][:7]
    assert (view, width) == (dense + 4, address) and dense != address


def test_only_a_call_that_is_alike_shares_a_program(planned):
    x, offset, weight = torch.randn(1, 4, 6, 6), torch.randn(1, 18, 6, 6), torch.randn(4, 4, 3, 3)
    for _ in range(3):
        sp.deform_conv2d(x.clone(), offset, weight, padding=1)
        sp.interpolate(x.clone(), scale_factor=2)
    assert planned == ["deform_conv2d", "resize"]
    sp.deform_conv2d(x, offset, weight, padding=(2, 0, 0, 2))
    for _ in range(2):
        sp.deform_conv2d(flipped(x), offset, weight, padding=1)
    assert len(planned) == 4


def test_a_stand_in_can_be_shown_in_a_traceback():
    assert "(2, 3)" in repr(Program().scratch((3, 2), np.dtype("f4")).T) + str(
        Program().scratch((1,), np.dtype("f4"))
    )


def test_a_view_may_start_before_its_reversed_array():
    program, values = Program(), np.arange(6)[::-1]
    program.call(assign, program.parameter(values)[2:4], -1)
    program.run([memory.address(values)])
    assert values.tolist() == [5, 4, -1, -1, 1, 0]


def test_a_section_that_fails_leaves_no_step():
    program, seen = Program(), []
    program.call(seen.append, "before")
    with pytest.raises(KeyError), program.section():
        program.call(seen.append, "inside")
        raise KeyError
    program.run([])
    assert seen == ["before"]


def test_is_view_agrees_with_numpy():
    rng = np.random.default_rng(0)
    for _ in range(300):
        cuts = tuple(slice(None, None, rng.choice([1, 1, 1, 2, -1])) for _ in range(4))
        array = np.zeros(rng.integers(1, 4, 4)).transpose(
            rng.permutation(4) if rng.random() < 0.3 else range(4)
        )[cuts]
        shape = merged(array.shape, *sorted(rng.integers(0, 4, 2)))
        assert is_view(array.shape, array.strides, shape) == np.shares_memory(array, array.reshape(shape))


@pytest.mark.parametrize("kind", [torch.asarray, np.asarray], ids=["torch", "numpy"])
@pytest.mark.parametrize("mode", ["constant", "grid-constant"])
@pytest.mark.parametrize("order", [0, 1, 3])
def test_new_angles_shifts_and_fills_plan_nothing(order, mode, kind, planned):
    rng, scipy = np.random.default_rng(0), require("scipy.ndimage")
    image = rng.normal(size=(9, 11))
    for turn in range(4):
        planned.clear()
        a, b, fill = rng.uniform(0.5, 3, 3)
        for name, numbers in [
            ("shift", [(a, -b)]),
            ("rotate", [9 * a, (1, 0), False]),
            ("affine_transform", [(a, 1.5), b]),
        ]:
            found, expected = (
                getattr(library, name)(array, *numbers, order=order, mode=mode, cval=fill)
                for library, array in ((sp.ndimage, kind(image)), (scipy, image))
            )
            np.testing.assert_allclose(found, expected, atol=1e-12)
        assert bool(planned) == (turn == 0)


@pytest.mark.parametrize("gap", [0.0, torch.nan])
def test_gradients_follow_a_new_fill(gap):
    image, flow = (
        torch.randn(1, 1, 5, 6, dtype=torch.float64),
        3 * torch.randn(1, 2, 5, 6, dtype=torch.float64),
    )
    image[0, 0, 2, 2] = gap
    leaves = image.requires_grad_(), flow.requires_grad_()
    for fill in 2.0, -7.0:
        results = [sp.warp(*leaves, mode="spline3", fill=fill)]
        with sp.backend("reference"):
            results.append(sp.warp(*leaves, mode="spline3", fill=fill))
        torch.testing.assert_close(
            *[(y, *torch.autograd.grad(y.nansum(), leaves)) for y in results], equal_nan=True
        )
