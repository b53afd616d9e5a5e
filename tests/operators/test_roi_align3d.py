"""RoI Align of volumes, against a plain loop, torchvision's on images, and finite differences."""

import itertools
import math

import numpy as np
import pytest
import torch
from support.evaluation import assert_close, assert_identical, evaluate, widen
from support.peers import require

import subpixel as sp
from subpixel.catalog import Case
from subpixel.core import cache
from subpixel.cpu import views
from subpixel.ops.roi_align import cpu

MODES = ["avg", "max", "onnx_max"]
SIZE = (4, 5, 3)


def by_loops(
    input, boxes, output_size, spatial_scale=1, sampling_ratio=-1, aligned=False, mode="avg",
    position_sensitive=False,
):  # fmt: skip
    """One sample and one corner at a time. PyTorch differentiates it in the input."""

    def samples(low, high, bins, bin, n):
        """Each as its two (voxel, weight)."""
        length = (high - low) * spatial_scale if aligned else max((high - low) * spatial_scale, 1)
        count = sampling_ratio if sampling_ratio > 0 else math.ceil(length / bins)
        for sample in range(count):
            at = low * spatial_scale - aligned / 2 + (bin + (sample + 0.5) / count) * length / bins
            inside, (voxel, beyond) = -1 <= at <= n, divmod(min(max(at, 0), n - 1), 1)
            yield (int(voxel), inside * (1 - beyond)), (min(int(voxel) + 1, n - 1), inside * beyond)

    pooled, bins = [], list(np.ndindex(*output_size))
    for (index, x1, y1, z1, x2, y2, z2), (part, bin) in itertools.product(boxes.tolist(), enumerate(bins)):
        volume = input[int(index), part :: len(bins)] if position_sensitive else input[int(index)]
        values = []
        for sample in itertools.product(
            *map(samples, (z1, y1, x1), (z2, y2, x2), output_size, bin, input.shape[2:])
        ):
            terms = [a * b * c * volume[:, z, y, x] for (z, a), (y, b), (x, c) in itertools.product(*sample)]
            values += terms if mode == "onnx_max" else [sum(terms)]
        values = torch.stack(values or [0 * volume[:, 0, 0, 0]])
        pooled.append(values.mean(0) if mode == "avg" else values.max(0).values)
    return torch.stack(pooled).reshape(len(boxes), *output_size, -1).movedim(-1, 1)


def pooling(volume, boxes, output_size, **options):
    arrays = {"input": volume, "boxes": np.array(boxes, float)}
    return Case(sp.roi_align3d, "", arrays, {"output_size": output_size, **options})


def normal(*shape):
    return np.random.default_rng(shape).standard_normal(shape)


def test_a_bin_worked_by_hand(backend):
    """The volume is 16z + 4y + x, and the box's centre is x = 1.5, y = 2, z = 0.5."""
    case = pooling(np.arange(48.0).reshape(1, 1, 3, 4, 4), [[0, 1, 1, 0, 2, 3, 1]], 1)
    assert_close(backend.forward(case).item(), 17.5)


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize(
    "options",
    [{"sampling_ratio": 2, "aligned": True}, {"spatial_scale": 0.9, "position_sensitive": True}],
    ids=["fixed", "adaptive-sensitive"],
)
def test_it_is_the_plain_loop(options, mode, backend):
    boxes = [
        [1, 0.3, 1.2, 0.4, 2.6, 4.4, 3.1],
        [0, -1.4, 2.1, -3.2, 1.2, 6.3, 1.7],  # partly outside
        [1, 2.2, 0.4, 4.3, 0.7, 0.9, 0.2],  # reversed
    ]
    case = pooling(normal(2, 8, *SIZE), boxes, (2, 1, 2), mode=mode, **options)
    assert_close(backend.evaluate(case), evaluate(case, function=by_loops))


@pytest.mark.parametrize("seed", range(6))
def test_a_separable_volume_is_two_of_torchvisions_calls(seed, kernel_calls):
    """Averages of profile(z) · image(y, x) are products of averages."""
    peer, rng = require("torchvision").ops.roi_align, np.random.default_rng(seed)
    bins, options = rng.integers(1, 6, 3).tolist(), (0.25, seed % 3, seed > 2)
    profile, image = torch.randn(2, 19, 9, 1), torch.randn(2, 19, 11, 14)
    low = rng.integers(-12, 30, (40, 3))
    boxes = np.column_stack([rng.integers(2, size=40), low, low + rng.integers(1, 50, (40, 3))])
    boxes = torch.tensor(boxes, dtype=torch.float32)
    along = boxes[:, [0, 1, 3, 4, 6]].clone()
    along[:, 1], along[:, 3] = 0, 2
    leaves = profile.requires_grad_(), image.requires_grad_()
    expected = (
        peer(profile, along, (bins[0], 1), *options)[..., None]
        * peer(image, boxes[:, [0, 1, 2, 4, 5]], bins[1:], *options)[:, :, None]
    )
    actual = sp.roi_align3d(profile[..., None] * image[:, :, None], boxes, bins, *options)
    grad = torch.randn_like(expected)
    assert_close(*([x, *torch.autograd.grad(x, leaves, grad)] for x in (actual, expected)), 1e-5)
    assert kernel_calls["cpu.roi_align3d.forward"] == kernel_calls["cpu.roi_align3d.backward"] == 1


@pytest.mark.parametrize("mode", ["avg", "max", pytest.param("onnx_max", marks=pytest.mark.slow)])
def test_derivatives_are_finite_differences(mode):
    boxes = [[1.5, 0.32, 1.23, -0.41, 2.63, 4.42, 3.17], [0.5, 0.21, 0.13, 1.27, 1.93, 2.35, 1.71]]
    arrays = [torch.tensor(x, dtype=torch.float64, requires_grad=True) for x in (normal(2, 1, *SIZE), boxes)]

    def call(volume, boxes):
        return sp.roi_align3d(volume, boxes, (2, 1, 2), mode=mode, box_grad=True)

    assert torch.autograd.gradcheck(call, arrays, check_forward_ad=True)
    assert torch.autograd.gradgradcheck(call, arrays, check_fwd_over_rev=True, fast_mode=True)


@pytest.mark.parametrize("layout", ["NCHW", "channels_last"])
@pytest.mark.parametrize(("count", "ratio"), [(1, 2), (40, 1), (40, -1)])
def test_no_cut_into_bands_changes_a_bit(count, ratio, layout, threads, monkeypatch):
    rng = np.random.default_rng(count)
    low = rng.uniform(-4, 24, (count, 3)) * [1, 0.2, 1]
    boxes = np.column_stack([rng.integers(2, size=count), low, low + rng.uniform(-3, 12, (count, 3))])
    volume = normal(2, 21, 23, 5, 26)
    case = pooling(volume, boxes, (5, 2, 2), sampling_ratio=ratio, aligned=True)
    with sp.backend("reference"):
        expected = evaluate(case)
    if layout == "channels_last":
        case = case.changed(input=np.moveaxis(np.moveaxis(volume, 1, -1).copy(), -1, 1))
    threads(1)
    uncut = evaluate(case, "numpy")
    assert_close(uncut, expected)
    monkeypatch.setattr(views, "_GRAIN", 1)
    for workers, slab_bytes in (5, 1 << 30), (64, 1 << 30), (2, 1):
        threads(workers)
        monkeypatch.setattr(cpu, "_SLAB_BYTES", slab_bytes)
        cache.clear()
        assert_identical(evaluate(case, "numpy"), uncut)


@pytest.mark.parametrize("kind", ["numpy", "torch", "jax"])
def test_forms_of_boxes_mean_the_same(kind):
    rows = [[0, 1, 2, 0, 3, 4, 2], [0, 0, 0, 1, 2, 5, 3], [2, 1, 1, 1, 3, 2, 4]]
    if kind == "jax":
        require("jax")
    case = pooling(normal(3, 2, *SIZE), rows, 2, data_format="NCHW").to(kind, "float32")
    corners = case.arrays["boxes"][:, 1:]
    assert_identical(case.run(boxes=[corners[:2], corners[:0], corners[2:]]), case.run())
    assert_identical(case.run(boxes=corners, boxes_num=[2, 0, 1]), case.run())
    assert case.run(boxes=[]).shape == (0, 2, 2, 2, 2)


@pytest.mark.parametrize("mode", ["avg", "max"])
@pytest.mark.parametrize(
    ("row", "value"),
    [
        ([-1, 0, 0, 0, 2, 2, 2], 0),
        ([0, 0, 0, 1, 2, 2, np.inf], 0),
        ([0, 0, 0, 1e30, 2, 2, 2e30], 0),
        ([0, 0, 0, np.nan, 2, 2, 2], np.nan),
    ],
    ids=["padding", "infinite", "far-away", "nan"],
)
def test_a_box_that_is_void_along_z_gets_nothing(row, value, mode, backend):
    result = backend.evaluate(pooling(normal(1, 2, *SIZE), [row], (2, 1, 1), mode=mode))
    assert_identical(result["output"], np.full((1, 2, 2, 1, 1), float(value)))
    assert not widen(result["input"]).any()


@pytest.mark.parametrize(
    "backend", ["cpu", "reference", pytest.param("triton", marks=pytest.mark.slow)], indirect=True
)
@pytest.mark.parametrize("mode", ["avg", "max"])
def test_a_vast_box_costs_no_more_than_the_volume(mode, backend):
    """Its 2^90 samples lie one a voxel, and eight are on the volume."""
    case = pooling(np.ones((1, 1, 2, 2, 2)), [[0, 0, 0, 0, *[2.0**30] * 3]], 1, mode=mode)
    expected = 8 / 2.0**90 if mode == "avg" else 1
    assert backend.forward(case, "float32").item() == pytest.approx(expected, rel=1e-5, abs=0)


@pytest.mark.parametrize("ratio", [1, -1])
def test_a_voxel_that_no_sample_reads_spoils_nothing(ratio, backend):
    volume = normal(1, 1, 6, 2, 9)
    boxes = [[0, 0.2, 0, 0.2, 8.2, 1, 1.4]]
    clean = backend.evaluate(pooling(volume, boxes, (1, 1, 2), sampling_ratio=ratio))
    volume[..., 3:, :, :] = np.nan
    if ratio == 1:  # between the two samples
        volume[..., 4:6] = np.inf
    assert_identical(backend.evaluate(pooling(volume, boxes, (1, 1, 2), sampling_ratio=ratio)), clean)


@pytest.mark.parametrize(("operator", "rank"), [("roi_align", 3), ("roi_align3d", 2)])
def test_a_saved_program_cannot_pass_the_other_rank(operator, rank):
    arrays = torch.ones(1, 1, *[3] * rank), torch.ones(1, 1 + 2 * rank), None, None
    with pytest.raises(ValueError, match="cannot take arrays"):
        getattr(torch.ops.subpixel, operator)(*arrays, [2] * rank, 1.0, 0, False, "avg", False, False, "auto")
