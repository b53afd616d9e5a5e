"""Rotated boxes under mmcv's names. shapely and a plain loop over samples are the oracles."""

import itertools
import math

import pytest
import torch
from support.modules import with_gradients
from support.peers import require
from torch.testing import assert_close

import subpixel as sp
from subpixel.compat.operators import rotated

shapely, affinity = require("shapely"), require("shapely.affinity")


def double(rows):
    return torch.tensor(rows, dtype=torch.float64)


def random_boxes(count, span=40):
    return torch.cat(
        [torch.rand(count, 2) * span, torch.rand(count, 2) * 20 + 1, torch.randn(count, 1) * 3], 1
    )


def shapely_overlaps(boxes1, boxes2, mode="iou", clockwise=True):
    def polygon(x, y, w, h, angle):
        upright = shapely.box(x - w / 2, y - h / 2, x + w / 2, y + h / 2)
        return affinity.rotate(upright, angle if clockwise else -angle, use_radians=True)

    first, second = ([polygon(*box) for box in boxes.tolist()] for boxes in (boxes1, boxes2))
    shared = torch.from_numpy(shapely.area(shapely.intersection([[one] for one in first], second)))
    area1, area2 = double(shapely.area(first))[:, None], double(shapely.area(second))
    return shared / (area1 + area2 - shared if mode == "iou" else area1)


@pytest.fixture
def small_chunks(monkeypatch):
    for name, size in {"SAMPLES": 64, "PAIRS": 500, "CLIPPED": 37, "RIVALS": 16}.items():
        monkeypatch.setattr(rotated, name, size)


@pytest.mark.parametrize(("mode", "clockwise"), [("iou", True), ("iof", True), ("iou", False)])
def test_iou(mmcv_ops, small_chunks, mode, clockwise):
    first, second = random_boxes(40).double(), random_boxes(50).double()
    expected = shapely_overlaps(first, second, mode, clockwise)
    actual = mmcv_ops.box_iou_rotated(first, second, mode, clockwise=clockwise)
    assert_close(actual, expected, rtol=0, atol=1e-12)
    assert torch.equal(actual == 0, expected == 0)
    aligned = mmcv_ops.box_iou_rotated(first.float(), second[:40].float(), mode, True, clockwise)
    assert_close(aligned, expected.diagonal().float())


@pytest.mark.parametrize("origin", [0, 1e7])
@pytest.mark.parametrize("angle", [0, 1e-9, 0.3, math.pi / 4, math.pi / 2, -7])
def test_iou_with_shared_edges_and_corners(angle, origin):
    """Boxes on a lattice that is turned as a whole, so that the upright IoU is the answer."""
    low, sides = torch.randint(4, (60, 2)).double(), torch.randint(1, 5, (60, 2)).double()
    expected = require("torchvision").ops.box_iou(*[torch.cat([low, low + sides], 1)] * 2)
    turn = double([[math.cos(angle), math.sin(angle)], [-math.sin(angle), math.cos(angle)]])
    quarters = torch.randint(4, (60, 1)).double()
    centres, swapped = (low + sides / 2) @ turn + origin, sides.where(quarters % 2 == 0, sides.flip(1))
    boxes = torch.cat([centres, swapped, angle + quarters * math.pi / 2], 1)
    assert_close(rotated.box_iou_rotated(boxes, boxes), expected, rtol=0, atol=1e-8 if origin else 1e-13)


def test_iou_of_extreme_boxes():
    boxes = torch.tensor([[3e7, -3e7, 1e-3, 5, 0.7], [0, 0, 1e9, 1e-4, 2], [1, 1, 1e-6, 1e-6, 1e4]])
    assert rotated.box_iou_rotated(boxes, boxes, aligned=True).tolist() == [1, 1, 1]
    speck, field = double([[5, 5, 1e-4, 1e-4, 1]]), double([[0, 0, 1e6, 1e6, 0.3]])
    assert rotated.box_iou_rotated(speck, field, "iof").item() == pytest.approx(1, abs=1e-12)

    good = torch.tensor([[0.0, 0, 4, 4, 0]])
    bad = good.repeat(13, 1)
    bad[:5].fill_diagonal_(math.nan), bad[5:10].fill_diagonal_(math.inf)
    bad[10:, 2] = torch.tensor([0, -4, 1e-15])
    for pair in (bad, good.expand(13, 5)), (good.expand(13, 5), bad), (bad, bad):
        assert (
            not rotated.box_iou_rotated(*pair).any() and not rotated.box_iou_rotated(*pair, "iof", True).any()
        )
    assert rotated.box_iou_rotated(good[:0], good).shape == (0, 1)
    assert rotated.box_iou_rotated(good, good[:0]).shape == (1, 0)
    assert rotated.box_iou_rotated(good[:0], good[:0], aligned=True).shape == (0,)


@pytest.mark.parametrize(("threshold", "clockwise"), [(0.1, True), (0.4, False), (0, True)])
def test_nms(mmcv_ops, small_chunks, threshold, clockwise):
    boxes, scores = random_boxes(70), torch.randint(20, (70,)).float()
    overlaps, expected = shapely_overlaps(boxes, boxes, clockwise=clockwise), []
    for box in sorted(range(70), key=lambda box: -scores[box]):
        if (overlaps[box, expected] < threshold).all():
            expected.append(box)
    for labels in None, torch.randint(3, (70,)):  # which mmcv's kernels ignore
        kept, index = mmcv_ops.nms_rotated(boxes, scores, threshold, labels, clockwise)
        assert index.tolist() == expected
        assert torch.equal(kept, torch.cat([boxes, scores[:, None]], 1)[index])


def test_nms_of_a_chain_at_the_threshold():
    boxes = torch.tensor([[x, 0.0, 3, 1, 0] for x in range(40)])  # neighbours overlap by a half
    assert rotated.nms_rotated(boxes, -boxes[:, 0], 0.5).tolist() == list(range(0, 40, 2))
    assert rotated.nms_rotated(boxes[:0], boxes[:0, 0], 0.5).tolist() == []


def test_batched_nms_keeps_classes_apart(mmcv_ops):
    boxes, scores, classes = random_boxes(1).repeat(3, 1), torch.tensor([1.0, 2, 3]), torch.tensor([0, 1, 1])
    options = {"type": "nms_rotated", "iou_threshold": 0.5}
    assert mmcv_ops.batched_nms(boxes, scores, classes, options)[1].tolist() == [2, 0]


def pooled_by_loop(x, rois, size, scale, ratio, aligned, clockwise):
    height, width = x.shape[2:]
    weights = torch.zeros(len(rois), *size, len(x), height, width, dtype=x.dtype).numpy()
    for k, (image, *box, angle) in enumerate(rois.tolist()):
        cx, cy, w, h = (value * scale for value in box)
        cx, cy, w, h = (cx - 0.5, cy - 0.5, w, h) if aligned else (cx, cy, max(w, 1), max(h, 1))
        cos, sin = math.cos(angle), math.sin(-angle if clockwise else angle)
        down, across = ratio or math.ceil(h / size[0]), ratio or math.ceil(w / size[1])
        for i, j in itertools.product(range(size[0] * down), range(size[1] * across)):
            v, u = h * ((i + 0.5) / (size[0] * down) - 0.5), w * ((j + 0.5) / (size[1] * across) - 0.5)
            py, px = cy + v * cos - u * sin, cx + v * sin + u * cos
            if -1 <= py <= height and -1 <= px <= width:
                for row, column in itertools.product(range(height), range(width)):
                    tent = max(1 - abs(min(max(py, 0), height - 1) - row), 0)
                    tent *= max(1 - abs(min(max(px, 0), width - 1) - column), 0)
                    weights[k, i // down, j // across, int(image), row, column] += tent / (down * across)
    return torch.einsum("kijnhw,nchw->kcij", torch.from_numpy(weights), x)


@pytest.mark.parametrize("options", [(0, True, False), (0, False, True), (2, True, True), (3, False, False)])
def test_roi_align(mmcv_ops, kernel_calls, options):
    x = torch.randn(3, 2, 6, 7, dtype=torch.float64, requires_grad=True)
    rois = torch.cat([torch.randint(2, (12, 1)) * 2, random_boxes(12, 16)], 1).double()
    rois[:3, 3:5] = double([[0, 3], [0.3, 0.2], [90, 70]])
    actual = mmcv_ops.RoIAlignRotated((2, 3), 0.5, *options)(x, rois)
    assert_close(*(with_gradients(y, [x]) for y in (actual, pooled_by_loop(x, rois, (2, 3), 0.5, *options))))
    assert actual.is_contiguous()
    assert kernel_calls["cpu.deform_attention.forward"] == kernel_calls["cpu.deform_attention.backward"] > 0


def test_upright_rois_are_roi_align_with_samples_on_the_border():
    x = torch.randn(1, 3, 5, 4).contiguous(memory_format=torch.channels_last)
    corners = torch.tensor([[0.0, -1, -1, 5, 6], [0, -3, 0, 3, 7]])
    rois = torch.tensor([[0.0, 2, 2.5, 6, 7, 0], [0, 0, 3.5, 6, 7, 0]])
    assert_close(rotated.roi_align_rotated(x, rois, (7, 6)), sp.roi_align(x, corners, (7, 6), aligned=True))


@pytest.mark.parametrize("width", [55, 61])
def test_a_sample_on_a_pixel_does_not_read_the_one_before(width):
    x = torch.ones(width, 1, 1, width).masked_fill(
        torch.eye(width).roll(-1, 1).bool()[:, None, None], math.nan
    )
    rois = torch.tensor([[column, column + 0.5, 0.5, 1, 1, 0] for column in range(width)])
    assert_close(rotated.roi_align_rotated(x, rois, 1).flatten(), torch.ones(width))


def test_many_samples_are_recomputed_and_not_kept(small_chunks):
    x = torch.randn(1, 2, 9, 9, dtype=torch.float64, requires_grad=True)
    rois, kept = double([[0, 4, 4, 16, 16, 0.4]]).repeat(2, 1), []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: kept.append(t.ndim) or t, lambda t: t):
        actual = rotated.roi_align_rotated(x, rois, 2)
    assert max(kept) < 5  # no locations or weights
    expected = pooled_by_loop(x, rois, (2, 2), 1, 0, True, False)
    assert_close(with_gradients(actual, [x]), with_gradients(expected, [x]))


def test_roi_align_has_second_derivatives():
    x, rois = torch.randn(1, 2, 4, 4, dtype=torch.float64, requires_grad=True), double([[0, 2, 2, 3, 5, 1]])
    assert torch.autograd.gradgradcheck(
        lambda x: rotated.roi_align_rotated(x, rois, 2) ** 2, x, fast_mode=True
    )


@pytest.mark.parametrize("ratio", [0, 2])
def test_wild_rois(ratio):
    x = torch.ones(1, 2, 4, 4, requires_grad=True)
    rois = torch.tensor([[0.0, 2, 2, 2, 2, 1]]).repeat(8, 1)
    rois[1, 0], rois[2, 1], rois[3, 3], rois[4, 5], rois[5, 2] = -1, 1e30, math.inf, math.inf, math.nan
    rois[6, 3:5], rois[7, 3:5] = 1e9, 3e38
    pooled = rotated.roi_align_rotated(x, rois, 1, 1.0, ratio)[:, 0].flatten()
    assert_close(pooled, torch.tensor([1, 0, 0, 0, 0, math.nan, 0, 0]), equal_nan=True)
    assert torch.autograd.grad(pooled.sum(), x)[0].sum().item() == pytest.approx(1)
    nothing = rotated.roi_align_rotated(x, rois[:0], (2, 3), 1.0, ratio)
    assert nothing.shape == (0, 2, 2, 3) and not torch.autograd.grad(nothing.sum(), x)[0].any()


@pytest.mark.parametrize(
    ("message", "call"),
    [
        ("rois has shape", lambda x, r: rotated.roi_align_rotated(x, r[:, :5], 2)),
        ("image indices below 1", lambda x, r: rotated.roi_align_rotated(x, r + 1, 2)),
        ("negative width", lambda x, r: rotated.roi_align_rotated(x, -r, 2)),
        ("sampling_ratio", lambda x, r: rotated.roi_align_rotated(x, r, 2, 1.0, 10**6)),
        ("boxes1 has shape", lambda x, r: rotated.box_iou_rotated(r, r[:, 1:])),
        ("boxes2 has shape", lambda x, r: rotated.box_iou_rotated(r[:, 1:], r[:0, 1:], aligned=True)),
        ("scores has shape", lambda x, r: rotated.nms_rotated(r[:, 1:], r[0], 0.5)),
    ],
)
def test_bad_calls(message, call):
    with pytest.raises(ValueError, match=message):
        call(torch.ones(1, 1, 4, 4), torch.tensor([[0.0, 2, 2, 2, 2, 1]]))
