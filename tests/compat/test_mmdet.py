"""mmdet's own configs, narrowed, on mmcv-lite: a step of training, and a prediction."""

import pytest
import torch
from support.detection import detection_samples
from support.modules import randomise
from support.peers import require

import subpixel

pytestmark = pytest.mark.filterwarnings("ignore")

SIZE = 128, 128
WIDTHS = {256: 32, 512: 64, 1024: 128, 2048: 256}


def narrow(config):
    if config.get("type") == "ScoreHLRSampler":
        config["score_thr"] = 0.0  # it groups only the negatives above this, and nothing is trained yet
    for key, value in config.items():
        if isinstance(value, dict):
            narrow(value)
        elif isinstance(value, list) and value and isinstance(value[0], dict):
            for item in value:
                narrow(item)
        elif key.endswith("channels"):
            config[key] = [WIDTHS[n] for n in value] if isinstance(value, list) else WIDTHS.get(value, value)
        elif key in ("num", "max_per_img", "nms_post", "num_blocks"):
            config[key] = {"num": 12, "num_blocks": 2}.get(key, 40)
        elif key == "score_thr":
            config[key] = 0.0
    return config


def build(path):
    mmdet, mmengine = require("mmdet"), require("mmengine")
    from mmdet.registry import MODELS

    config = narrow(mmengine.Config.fromfile(f"{mmdet.__path__[0]}/.mim/configs/{path}_1x_coco.py").model)
    config.backbone.update(base_channels=8, stem_channels=8, init_cfg=None)
    with mmengine.DefaultScope.overwrite_default_scope("mmdet"):
        return MODELS.build(config)


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


@pytest.mark.parametrize(
    ("path", "operator", "learner"),
    [
        ("carafe/mask-rcnn_r50_fpn-carafe", "CARAFEFunction", "content_encoder"),
        ("dcnv2/faster-rcnn_r50_fpn_mdpool", "DeformRoIPoolFunction", "offset_fc"),
        ("guided_anchoring/ga-retinanet_r50_fpn", "MaskedConv2dFunction", "conv_offset"),
        ("dyhead/atss_r50_fpn_dyhead", "ModulatedDeformConv2dFunction", "spatial_conv_offset"),
        ("pisa/faster-rcnn_r50_fpn_pisa", "nms_match", "fc_cls"),
        slow("carafe/faster-rcnn_r50_fpn-carafe", "CARAFEFunction", "content_encoder"),
        slow("dcn/faster-rcnn_r50_fpn_dpool", "DeformRoIPoolFunction", "offset_fc"),
        slow("guided_anchoring/ga-faster-rcnn_r50_fpn", "MaskedConv2dFunction", "conv_offset"),
        slow("guided_anchoring/ga-rpn_r50_fpn", "MaskedConv2dFunction", "conv_offset"),
        slow("pisa/mask-rcnn_r50_fpn_pisa", "nms_match", "fc_cls"),
    ],
)
def test_trains_and_predicts(mmcv_ops, path, operator, learner):
    model, data = randomise(build(path), learner, std=0.02).train(), detection_samples(SIZE)
    loss, _ = model.parse_losses(model(**model.data_preprocessor(data, True), mode="loss"))
    loss.backward()
    gradients = {name: p.grad for name, p in model.named_parameters() if p.grad is not None}
    assert loss.isfinite() and all(gradient.isfinite().all() for gradient in gradients.values())
    assert any(gradient.any() for name, gradient in gradients.items() if learner in name)

    with torch.no_grad():
        found = model.eval().test_step(data)[0].pred_instances
    assert len(found) and found.bboxes.isfinite().all()
    assert any(row.calls for row in subpixel.patch_report().replaced if row.name.endswith(operator))
