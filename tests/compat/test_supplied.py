"""NMS, soft-NMS, RoIPool and the focal loss, which ``patch()`` supplies to mmcv-lite."""

import itertools
import math

import pytest
import torch
import torch.nn.functional as F
from support.modules import with_gradients
from support.peers import require
from torch.testing import assert_close

from subpixel.compat.operators import suppression

ops = require("torchvision").ops


def random_boxes(count):
    corner = torch.rand(count, 2) * 30
    return torch.cat([corner, corner + torch.rand(count, 2) * 20], 1), torch.rand(count)


@pytest.mark.parametrize("count", [0, 1, 200])
@pytest.mark.parametrize("offset", [0, 1])
def test_nms(mmcv_ops, count, offset):
    boxes, scores = random_boxes(count)
    expected = ops.nms(boxes + torch.tensor([0, 0, offset, offset]), scores, 0.3)
    assert torch.equal(suppression.nms(boxes, scores, 0.3, offset), expected)
    assert torch.equal(mmcv_ops.soft_nms(boxes, scores + 1, 0.3, method="naive", offset=offset)[1], expected)
    kept, index = mmcv_ops.nms(boxes.numpy(), scores.numpy(), 0.3, offset)
    assert index.tolist() == expected.tolist() and kept.shape == (len(expected), 5)


def test_nms_match(mmcv_ops):
    boxes, scores = random_boxes(100)
    kept, overlaps = ops.nms(boxes, scores, 0.3).tolist(), ops.box_iou(boxes, boxes)
    expected = {best: [] for best in kept}
    for box in scores.argsort(descending=True).tolist():
        expected[next(best for best in kept if overlaps[best, box] >= 0.3)].append(box)
    groups = mmcv_ops.nms_match(torch.cat([boxes, scores[:, None]], 1), 0.3)
    assert [group.tolist() for group in groups] == list(expected.values())
    halves = torch.tensor([[0, 0, 2, 1, 0.1], [0, 0, 2, 2, 0.9]]).numpy()
    assert [group.tolist() for group in mmcv_ops.nms_match(halves, 0.5)] == [[1, 0]]


def test_batched_nms(mmcv_ops):
    (boxes, scores), classes = random_boxes(100), torch.randint(3, (100,))
    _, index = mmcv_ops.batched_nms(boxes, scores, classes, {"type": "nms", "iou_threshold": 0.4})
    assert torch.equal(index, ops.batched_nms(boxes, scores, classes, 0.4))


@pytest.mark.parametrize(("method", "factor"), [("linear", 0.5), ("gaussian", math.exp(-0.25 / 0.5))])
def test_soft_nms(mmcv_ops, method, factor):
    boxes = torch.tensor([[0.0, 0, 10, 5], [0, 0, 10, 10], [20, 20, 30, 30], [0, 0, 10, 10]])
    scores = torch.tensor([0.8, 0.9, 0.6, 0.5])
    kept, index = mmcv_ops.soft_nms(boxes, scores, 0.5, 0.5, 0.1, method)
    assert index.tolist() == [1, 2, 0]
    assert_close(kept, torch.cat([boxes[index], torch.tensor([[0.9], [0.6], [0.8 * factor]])], 1))
    assert scores[0] == 0.8


def test_soft_nms_settles_ties_as_mmcvs_loop_does(mmcv_ops):
    (boxes, _), scores = random_boxes(60), torch.randint(1, 4, (60,)).float()
    overlaps, queue, expected = ops.box_iou(boxes, boxes), list(range(60)), []
    while queue:
        place = max(range(len(queue)), key=lambda place: scores[queue[place]])
        queue[0], queue[place] = queue[place], queue[0]
        expected.append(queue.pop(0))
        place = 0
        while place < len(queue):
            if overlaps[expected[-1], queue[place]] >= 0.2:
                queue[place] = queue[-1]
                queue.pop()
            else:
                place += 1
    assert mmcv_ops.soft_nms(boxes, scores, 0.2, method="naive")[1].tolist() == expected


def test_roi_pool_on_whole_pixels_is_torchvisions(mmcv_ops):
    x = torch.randn(2, 3, 12, 14, requires_grad=True)
    rois = torch.tensor([[0.0, 1, 2, 9, 11], [1, -3, -2, 4, 4], [1, 10, 9, 30, 30], [0, 5, 5, 5, 5]])
    results = mmcv_ops.RoIPool((2, 4))(x, rois), ops.roi_pool(x, rois, (2, 4))
    assert_close(*(with_gradients(y, [x]) for y in results))
    assert mmcv_ops.roi_pool(x, rois[:0], 2).shape == (0, 3, 2, 2)


def test_roi_pool_does_not_round_the_box(mmcv_ops):
    x = torch.randn(1, 2, 12, 14)
    rois = torch.tensor([[0, 2.6, 1.2, 19.1, 13.3], [0, 9, 9, 3, 20], [0, 90, 90, 99, 99]])
    expected = torch.zeros(3, 2, 3, 3)
    rows, columns = torch.linspace(0.6, 7.15, 4).tolist(), torch.linspace(1.3, 10.05, 4).tolist()
    for i, j in itertools.product(range(3), repeat=2):
        window = x[0, :, int(rows[i]) : math.ceil(rows[i + 1]), int(columns[j]) : math.ceil(columns[j + 1])]
        expected[0, :, i, j] = window.amax((1, 2))
    assert_close(mmcv_ops.roi_pool(x, rois, 3, 0.5), expected)
    with pytest.raises(ValueError, match="image indices"):
        mmcv_ops.roi_pool(x, rois + 1, 3)


@pytest.mark.parametrize("reduction", ["none", "mean", "sum"])
def test_focal_loss(mmcv_ops, reduction):
    logits, target = (torch.randn(6, 4) * 20).requires_grad_(), torch.tensor([0, 4, 3, 1, 4, 2])
    loss = ops.sigmoid_focal_loss(logits.double(), F.one_hot(target)[:, :4].double(), 0.3, 2.0).float()
    expected = {"none": loss, "mean": loss.sum() / 6, "sum": loss.sum()}[reduction]
    actual = mmcv_ops.SigmoidFocalLoss(2.0, 0.3, reduction=reduction)(logits, target)
    assert_close(with_gradients(actual, [logits]), with_gradients(expected, [logits]))


def test_focal_loss_weights_rows_by_their_class(mmcv_ops):
    logits, target, weight = torch.randn(3, 4), torch.tensor([0, 3, 3]), torch.rand(4)
    plain = mmcv_ops.sigmoid_focal_loss(logits, target, 2.0, 0.25, None, "none")
    weighted = mmcv_ops.sigmoid_focal_loss(logits, target, 2.0, 0.25, weight, "none")
    assert_close(weighted, plain * weight[target, None])
    with pytest.raises(ValueError, match="background"):
        mmcv_ops.sigmoid_focal_loss(logits, target + 1, 2.0, 0.25, weight)
