"""torchvision's detectors with random weights, from the TorchScript exporter, against ONNX Runtime."""

import io
import pickle

import pytest
import torch
from support.onnx_graphs import in_onnxruntime
from support.peers import require
from torch import nn

import subpixel as sp

pytestmark = pytest.mark.filterwarnings("ignore")
slow = pytest.mark.slow


class Backbone(nn.Module):
    out_channels = 8

    def __init__(self):
        super().__init__()
        self.fine, self.coarse = nn.Conv2d(3, 8, 4, 4), nn.Conv2d(8, 8, 2, 2)

    def forward(self, image):
        fine = self.fine(image).relu()
        return {"0": fine, "1": self.coarse(fine)}


def tiny(kind, **options):
    """Without biases, a black image has no features, and so no score that passes a threshold."""
    torchvision = require("torchvision")
    models = torchvision.models.detection
    anchors = models.anchor_utils.AnchorGenerator(((16,), (48,)), ((0.5, 1.0),) * 2)
    options.update(min_size=128, max_size=160, image_mean=[0] * 3, image_std=[1] * 3)
    if kind == "RetinaNet":
        options.update(num_classes=3, anchor_generator=anchors, score_thresh=0.52, detections_per_img=6)
    else:
        pool = torchvision.ops.MultiScaleRoIAlign(["0", "1"], 3, 2, canonical_scale=16, canonical_level=2)
        options.update(
            rpn_anchor_generator=anchors,
            rpn_pre_nms_top_n_test=30,
            box_roi_pool=pool,
            box_head=models.faster_rcnn.TwoMLPHead(72, 16),
            box_predictor=models.faster_rcnn.FastRCNNPredictor(16, 3),
            box_score_thresh=0.34,
            box_detections_per_img=6,
        )
    if kind == "MaskRCNN":
        head, predictor = (
            models.mask_rcnn.MaskRCNNHeads(8, [8], 1),
            models.mask_rcnn.MaskRCNNPredictor(8, 8, 3),
        )
        options.update(mask_roi_pool=pool, mask_head=head, mask_predictor=predictor)
    elif kind == "KeypointRCNN":
        head = models.keypoint_rcnn.KeypointRCNNHeads(8, [8])
        predictor = models.keypoint_rcnn.KeypointRCNNPredictor(8, 3)
        options.update(keypoint_roi_pool=pool, keypoint_head=head, keypoint_predictor=predictor)
    model = getattr(models, kind)(Backbone(), **options)
    torch.manual_seed(0)
    for name, weight in model.named_parameters():  # scores must lie apart, or rounding picks the boxes
        nn.init.zeros_(weight) if name.endswith("bias") else nn.init.kaiming_normal_(weight, 1)
    return model.eval()


def picture(height, width):
    return torch.rand(3, height, width, generator=torch.Generator().manual_seed(height))


def exported(model, images, opset, dynamic):
    names = [f"image{number}" for number in range(len(images))]
    axes = {name: [1, 2] for name in names} if dynamic else None
    options = {"opset_version": opset, "input_names": names, "dynamic_axes": axes}
    torch.onnx.export(model, (images,), file := io.BytesIO(), dynamo=False, **options)
    return file.getvalue()


def counts(file, *calls):
    """How many boxes the first image of each call has, once all outputs are those of ONNX Runtime."""
    module, oracle, found = sp.onnx.load(file), in_onnxruntime(file), []
    for images in calls:
        with torch.no_grad():
            results = module(*images)
        torch.testing.assert_close(results, oracle(*images), rtol=1e-4, atol=1e-4)
        found.append(len(results[0]))
    return found


QUICK = [("MaskRCNN", 11, False), ("MaskRCNN", 17, True), ("KeypointRCNN", 13, True), ("RetinaNet", 11, True)]
EVERY = [
    (kind, opset, dynamic)
    for kind in ("MaskRCNN", "FasterRCNN", "KeypointRCNN", "RetinaNet")
    for opset in range(11, 21)
    for dynamic in (False, True)
]


@pytest.mark.parametrize(
    ("kind", "opset", "dynamic"), [pytest.param(*case, marks=() if case in QUICK else slow) for case in EVERY]
)
def test_a_detector_matches_onnxruntime_with_and_without_detections(kind, opset, dynamic, kernel_calls):
    image = picture(48, 64)
    file = exported(tiny(kind), [image], opset, dynamic)
    other = picture(70, 45) if dynamic else image.flip(2)
    *some, none = counts(file, [image], [other], [0 * other])
    assert min(some) > 1 and none == 0
    assert kind == "RetinaNet" or kernel_calls["cpu.roi_align.forward"]


def test_mask_rcnn_on_two_images_of_which_one_has_no_proposals():
    images = [picture(48, 64), picture(40, 40)]
    file = exported(tiny("MaskRCNN", rpn_score_thresh=0.51), images, 16, dynamic=True)
    assert counts(file, [images[1], 0 * images[0]], [0 * images[1], images[0]]) == [6, 0]


def test_mask_rcnn_pickles_and_has_the_gradients_of_the_original():
    original, image = tiny("MaskRCNN"), picture(48, 64)
    module = pickle.loads(
        pickle.dumps(sp.onnx.load(exported(original, [image], 16, False), trainable="layers"))
    )
    (expected,), (_, _, scores, masks) = original([image]), module(image)
    torch.testing.assert_close([scores, masks], [expected["scores"], expected["masks"]], rtol=1e-4, atol=1e-4)
    (scores.sum() + masks.square().mean()).backward()
    (expected["scores"].sum() + expected["masks"].square().mean()).backward()
    found = dict(module.named_parameters())
    for name in "backbone.fine", "roi_heads.box_head.fc6", "roi_heads.mask_predictor.conv5_mask":
        wanted = original.get_submodule(name).weight.grad
        assert wanted.abs().max() > 1e-4
        torch.testing.assert_close(
            found[f"{name}_weight".replace(".", "_")].grad, wanted, rtol=1e-3, atol=1e-6
        )


@slow
def test_maskrcnn_resnet50_fpn():
    torch.manual_seed(0)
    model = require("torchvision").models.detection.maskrcnn_resnet50_fpn(weights=None, weights_backbone=None)
    images = [
        nn.functional.interpolate(picture(*size)[None], scale_factor=20)[0] for size in ((15, 20), (21, 14))
    ]
    for name, module in model.named_modules():
        if isinstance(module, nn.BatchNorm2d):
            module.momentum = 1.0
            # Small residuals, as after training. Random ones of full size amplify rounding a thousandfold.
            nn.init.constant_(module.weight, 0.1 if name.endswith("bn3") else 1)
    with torch.no_grad():  # statistics that keep the features from growing until every score is 0 or 1
        model.backbone(model.transform.eval()(images[:1])[0].tensors)
        model.roi_heads.box_predictor.cls_score.weight *= 8
    file = exported(model.eval(), images[:1], 11, dynamic=True)
    module, oracle = sp.onnx.load(file), in_onnxruntime(file)
    for image in images:
        with torch.no_grad():
            results, expected = module(image), oracle(image)
        # Of a hundred scores, some are nearly equal, and then their order is a matter of rounding.
        keys = (torch.cat([boxes, labels[:, None]], 1).double() for boxes, labels, *_ in (expected, results))
        order = torch.cdist(*keys).argmin(1)
        assert sorted(order.tolist()) == list(range(100))
        torch.testing.assert_close(results[2], expected[2], rtol=0, atol=1e-4)
        for result, wanted, tolerance in zip(results, expected, (2e-3, 0, 1e-4, 1e-3), strict=True):
            torch.testing.assert_close(result[order], wanted, rtol=0, atol=tolerance)
