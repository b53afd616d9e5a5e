"""mmcv-lite under ``patch()``. torchvision's compiled operators are the oracle."""

import math
import pickle

import pytest
import torch
from support.detection import detection_samples
from support.modules import assert_same_gradients, gradients_of, randomise, with_gradients
from support.peers import require
from torch.testing import assert_close

import subpixel

require("torchvision")


def randn(*shape):
    return torch.randn(*shape, dtype=torch.float64, requires_grad=True)


def compiled_conv(x, offset, mask, weight, bias, stride, padding, dilation, groups, deform_groups):
    bias = weight.new_zeros(len(weight)) if bias is None else bias
    arrays = x, weight, offset, x.new_zeros(len(x), 1) if mask is None else mask, bias
    window = *stride, *padding, *dilation
    return torch.ops.torchvision.deform_conv2d(*arrays, *window, groups, deform_groups, mask is not None)


def compiled_pool(x, rois, size, scale, ratio, mode, aligned):
    assert mode == "avg"
    return torch.ops.torchvision.roi_align(x, rois, scale, *size, ratio, aligned)


def test_convolutions_take_a_batch_of_33(mmcv_ops, kernel_calls):
    tensors = randn(33, 6, 5, 4), randn(33, 36, 3, 4), randn(33, 18, 3, 4), randn(4, 3, 3, 2), randn(4)
    x, offset, _, weight, _ = tensors
    window = (2, 1), (1, 1), (1, 2), 2, 3
    results = mmcv_ops.modulated_deform_conv2d(*tensors, *window), compiled_conv(*tensors, *window)
    assert_close(*(with_gradients(y, tensors) for y in results))
    results = (
        mmcv_ops.deform_conv2d(x, offset, weight, *window),
        compiled_conv(x, offset, None, weight, None, *window),
    )
    assert_close(*(with_gradients(y, [x, offset, weight]) for y in results))
    assert kernel_calls == {"cpu.deform_conv2d.forward": 2, "cpu.deform_conv2d.backward": 2}


def test_the_slope_at_minus_one_is_mmcvs(mmcv_ops):
    offset = torch.tensor([0.0, -1.0]).view(1, 2, 1, 1).requires_grad_()
    mmcv_ops.deform_conv2d(torch.full((1, 1, 1, 1), 10.0), offset, torch.ones(1, 1, 1, 1)).backward()
    assert offset.grad.flatten().tolist() == [0, 0]


@pytest.mark.parametrize("name", ["DeformConv2dPack", "ModulatedDeformConv2dPack"])
def test_packs_have_second_derivatives(mmcv_ops, name):
    layer = randomise(getattr(mmcv_ops, name)(2, 2, 3, padding=1)).double()
    assert torch.autograd.gradgradcheck(layer, randn(1, 2, 3, 3), fast_mode=True)


def test_the_result_is_contiguous_with_the_offsets_dtype(mmcv_ops):
    layer = randomise(mmcv_ops.ModulatedDeformConv2dPack(4, 4, 3, padding=1), std=0.02)
    x = torch.randn(2, 4, 5, 5).contiguous(memory_format=torch.channels_last)
    with torch.autocast("cpu"):
        narrow = layer(x)
        wide = mmcv_ops.deform_conv2d(x.bfloat16(), torch.zeros(2, 18, 3, 3), layer.weight)
    assert (narrow.dtype, wide.dtype) == (torch.bfloat16, torch.float32)
    assert narrow.is_contiguous()
    assert_close(narrow.float(), layer(x), rtol=0, atol=0.03)


def test_group_counts_must_match_the_shapes(mmcv_ops):
    with pytest.raises(ValueError, match="each of 1 deformable_groups"):
        mmcv_ops.deform_conv2d(randn(1, 2, 2, 2), randn(1, 4, 2, 2), randn(2, 2, 1, 1))
    with pytest.raises(ValueError, match="groups = 1"):
        mmcv_ops.deform_conv2d(randn(1, 2, 2, 2), randn(1, 2, 2, 2), randn(2, 1, 1, 1))
    with pytest.raises(ValueError, match="multiple of groups = 3"):  # and not run in 4 groups of 2
        mmcv_ops.deform_conv2d(randn(1, 8, 2, 2), randn(1, 2, 2, 2), randn(12, 2, 1, 1), 1, 0, 1, 3)


def test_roi_align(mmcv_ops):
    x, rois = randn(2, 3, 6, 7), torch.tensor([[1, 1.3, 0.4, 11, 9], [0, 3, 2, 5, 12]], dtype=torch.float64)
    layer = mmcv_ops.RoIAlign((2, 3), 0.5)
    results = layer(x, rois), compiled_pool(x, rois, (2, 3), 0.5, 0, "avg", True)
    assert_close(*(with_gradients(y, [x]) for y in results))
    assert_close(mmcv_ops.RoIAlign((2, 3), 0.5, use_torchvision=True)(x, rois), results[1])
    assert torch.autograd.gradgradcheck(lambda x: layer(x, rois) ** 2, x, fast_mode=True)
    samples = compiled_pool(x, rois, (4, 4), 0.5, 1, "avg", True)
    assert_close(mmcv_ops.RoIAlign(2, 0.5, 2, "max")(x, rois), torch.max_pool2d(samples, 2))


def test_attention(mmcv_ops, kernel_calls):
    module = mmcv_ops.multi_scale_deform_attn
    layer = randomise(mmcv_ops.MultiScaleDeformableAttention(8, 2, 2, dropout=0.0)).double()
    query, shapes = randn(21, 2, 8), torch.tensor([[3, 5], [2, 3]])
    reference = torch.rand(2, 21, 2, 2, dtype=torch.float64)
    tensors = randn(2, 21, 2, 4), torch.rand(2, 5, 2, 2, 3, 2, dtype=torch.float64), randn(2, 5, 2, 2, 3)

    def run():
        result = layer(query, reference_points=reference, spatial_shapes=shapes)
        return with_gradients(result, [query, *layer.parameters()])

    actual = run()
    function = module.MultiScaleDeformableAttnFunction.apply(tensors[0], shapes, None, *tensors[1:], 64)
    subpixel.unpatch()
    assert_close(actual, run())
    assert_close(function, module.multi_scale_deformable_attn_pytorch(tensors[0], shapes, *tensors[1:]))
    assert kernel_calls == {"cpu.deform_attention.forward": 2, "cpu.deform_attention.backward": 1}


def test_other_operators_raise_by_name(mmcv_ops):
    with pytest.raises(NotImplementedError, match="box_iou_quadri"):
        mmcv_ops.box_iou_quadri(torch.ones(1, 8), torch.ones(1, 8))
    assert mmcv_ops.get_compiler_version() == "n/a"


def test_unpatch_and_patch_again(mmcv_ops):
    kept, arguments = mmcv_ops.roi_align, (torch.ones(1, 1, 4, 4), torch.tensor([[0.0, 1, 1, 3, 3]]), 1)
    assert pickle.loads(pickle.dumps(kept)) is kept
    subpixel.unpatch()
    for function in kept, mmcv_ops.roi_align:
        with pytest.raises(NotImplementedError, match=r"roi_align_forward.*undone"):
            function(*arguments)
    subpixel.patch()
    assert kept(*arguments).item() == mmcv_ops.roi_align(*arguments).item() == 1


@pytest.mark.filterwarnings("ignore")
def test_mmdet_trains_and_predicts(mmcv_ops, kernel_calls, monkeypatch):
    mmdet, mmengine = require("mmdet"), require("mmengine")
    from mmdet.registry import MODELS

    path = f"{mmdet.__path__[0]}/.mim/configs/dcnv2/mask-rcnn_r50-mdconv-c3-c5_fpn_1x_coco.py"
    config = mmengine.Config.fromfile(path).model
    config.backbone.init_cfg = None  # no download
    config.train_cfg.rcnn.sampler.num = 16
    config.test_cfg.rpn.max_per_img = 30
    config.test_cfg.rcnn.update(score_thr=0.0, max_per_img=5)
    with mmengine.DefaultScope.overwrite_default_scope("mmdet"):
        model = randomise(MODELS.build(config), "conv_offset", std=0.05).train()
    data = detection_samples((96, 128))
    # One ReLU input within rounding of 0 can move a whole layer's gradient by over a thousandth.
    monkeypatch.setattr(torch.nn.functional, "relu", torch.nn.functional.silu)

    def losses_and_gradients():
        torch.manual_seed(1)
        total, losses = model.parse_losses(model(**model.data_preprocessor(data, True), mode="loss"))
        return losses, gradients_of(model, total)

    losses, gradients = losses_and_gradients()
    assert kernel_calls["cpu.deform_conv2d.forward"] == kernel_calls["cpu.deform_conv2d.backward"] == 13
    assert kernel_calls["cpu.roi_align.backward"]
    with monkeypatch.context() as oracle:
        oracle.setattr(mmcv_ops.modulated_deform_conv, "modulated_deform_conv2d", compiled_conv)
        oracle.setitem(mmcv_ops.RoIAlign.forward.__globals__, "roi_align", compiled_pool)
        expected = losses_and_gradients()
    assert_close(losses, expected[0], rtol=1e-4, atol=1e-5)
    assert_same_gradients(gradients, expected[1], 1e-3)

    predictor = model.backbone.layer3[0].conv2.conv_offset.weight
    before = predictor.detach().clone()
    model.zero_grad()
    log = model.train_step(data, mmengine.optim.OptimWrapper(torch.optim.SGD(model.parameters(), 0.01)))
    assert math.isfinite(log["loss"].item()) and not torch.equal(predictor, before)
    with torch.no_grad():
        found = model.eval().test_step(data)[0].pred_instances
    assert found.masks.shape == (5, 96, 128) and found.bboxes.isfinite().all()
