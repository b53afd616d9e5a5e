"""A bad call under ``patch()`` raises what it raises without, and reaches no kernel that it would crash."""

import functools
import math
import sys
import traceback
import types

import pytest
import torch
from support.modules import patched
from support.peers import require
from support.refusals import CRASHING, REFUSED, error_of

IMAGE, ROIS = torch.ones(1, 4, 3, 3), torch.tensor([[0.0, 0, 0, 2, 2]])
OFFSET, WEIGHT = torch.ones(1, 2, 3, 3), torch.ones(2, 4, 1, 1)


def assert_no_advice(error):
    text = "".join(traceback.format_exception(error, limit=0))
    assert not any(word in text for word in ("boxes_num", "data_format", "'same'", "position_sensitive"))


@pytest.mark.parametrize("case", REFUSED)
def test_torchvision_raises_its_own_errors(case):
    require("torchvision")
    expected = error_of(REFUSED[case])
    with patched():
        found = error_of(REFUSED[case])
    assert type(found) is type(expected)
    assert_no_advice(found)


@pytest.mark.parametrize("case", CRASHING)
def test_torchvision_is_spared_what_would_crash_it(case):
    require("torchvision")
    with patched():
        error = error_of(CRASHING[case])
    assert isinstance(error, ValueError) and isinstance(error, RuntimeError) and case.split()[0] in str(error)
    assert_no_advice(error)


def test_attention_written_with_grid_sample_raises_its_own_errors():
    module = require("transformers.models.d_fine.modeling_d_fine")
    good = torch.ones(1, 4, 1, 1), [(2, 2)], torch.ones(1, 1, 1, 2, 2), torch.ones(1, 1, 1, 2), [2]
    for index, bad in [(0, good[0][0]), (0, None), (1, [(2, 3)]), (2, good[2][..., :1]), (4, [3]), (4, [])]:
        call = functools.partial(
            module.multi_scale_deformable_attention_v2, *good[:index], bad, *good[index + 1 :]
        )
        expected = error_of(call)
        with patched():
            assert type(error_of(call)) is type(expected)


MMCV = [  # its Python code has the first kinds, and its kernels raise the last
    (AssertionError, lambda ops: ops.roi_align(IMAGE, ROIS[:, 1:], 2)),
    (AssertionError, lambda ops: ops.roi_align(IMAGE, ROIS, 2, 1.0, 0, "min")),
    (AssertionError, lambda ops: ops.roi_pool(IMAGE, ROIS[:, 1:], 2)),
    (AssertionError, lambda ops: ops.deform_roi_pool(IMAGE, ROIS[:, 1:], None, 2)),
    (AssertionError, lambda ops: ops.deform_conv2d(IMAGE, OFFSET, WEIGHT, 1, 0, 1, 1, 1, True)),
    (AssertionError, lambda ops: ops.carafe(IMAGE, IMAGE, 2, 1, 1)),
    (AssertionError, lambda ops: ops.carafe(IMAGE, IMAGE, 1, 3, 1)),
    (AssertionError, lambda ops: ops.carafe_naive(IMAGE, IMAGE, 1, 4, 10**6)),
    (AssertionError, lambda ops: ops.sigmoid_focal_loss(ROIS, torch.zeros(1))),
    (AssertionError, lambda ops: ops.masked_conv2d(IMAGE, IMAGE[0], WEIGHT, torch.ones(2))),
    (ValueError, lambda ops: ops.deform_conv2d(IMAGE[0], OFFSET, WEIGHT)),
    (ZeroDivisionError, lambda ops: ops.deform_conv2d(IMAGE, OFFSET, WEIGHT, 0)),
    (RuntimeError, lambda ops: ops.deform_conv2d(IMAGE, OFFSET.repeat(1, 9, 1, 1), torch.ones(2, 4, 3, 3))),
    (RuntimeError, lambda ops: ops.modulated_deform_conv2d(IMAGE, OFFSET, OFFSET[:, :1], WEIGHT[:, :3])),
    (RuntimeError, lambda ops: ops.roi_align(IMAGE.long(), ROIS, 2)),
    (RuntimeError, lambda ops: ops.roi_align(IMAGE, ROIS + 1, 2)),
    (RuntimeError, lambda ops: ops.roi_align_rotated(IMAGE, -torch.ones(1, 6), 2, 1.0)),
    (RuntimeError, lambda ops: ops.box_iou_rotated(ROIS.long(), ROIS.long())),
]


@pytest.mark.parametrize(("kind", "call"), MMCV)
def test_mmcv_without_its_kernels_raises_as_with_them(mmcv_ops, kind, call):
    error = error_of(lambda: call(mmcv_ops))
    assert isinstance(error, kind) and not isinstance(error, NotImplementedError)
    assert_no_advice(error)


def test_a_compiled_mmcv_gets_only_refused_calls_that_it_survives(monkeypatch, kernel_calls):
    require("mmcv")
    compiled = types.ModuleType("mmcv._ext")
    compiled.roi_align_forward = compiled.modulated_deform_conv_forward = lambda *args, **kwargs: "theirs"
    compiled.ms_deform_attn_forward = compiled.roi_align_forward
    monkeypatch.setitem(sys.modules, "mmcv._ext", compiled)
    output, empty = torch.zeros(1, 4, 1, 1), torch.empty(0)

    def align(rois, scale, ratio):
        return compiled.roi_align_forward(IMAGE, rois, output, empty, empty, 1, 1, scale, ratio, 1, True)

    def convolve(mask, padding, groups):
        tensors = IMAGE, WEIGHT, empty, empty, OFFSET, mask, torch.zeros(1, 2, 1, 1), empty
        return compiled.modulated_deform_conv_forward(
            *tensors, 1, 1, 1, 1, *[padding] * 2, 1, 1, 1, groups, False
        )

    with patched():
        assert align(ROIS, 1.0, 2) is None and output.flatten().tolist() == [1] * 4
        assert align(ROIS, 1.0, 4097) == convolve(OFFSET[:, :1], -1, 1) == "theirs"
        for call in (
            lambda: align(ROIS + 1, 1.0, 4097),
            lambda: align(ROIS, math.nan, 2),
            lambda: convolve(OFFSET[:, :0], -1, 1),
            lambda: convolve(OFFSET[:, :1], -1, 0),
            lambda: compiled.ms_deform_attn_forward(IMAGE, *[ROIS.long()] * 2, IMAGE, IMAGE, im2col_step=64),
        ):
            assert isinstance(error_of(call), RuntimeError)
    assert align(ROIS, 1.0, 2) == "theirs" and kernel_calls == {"cpu.roi_align.forward": 1}


def test_stand_ins_raise_as_compiled_modules_do():
    with patched():
        import dcn_v2
        import DCNv3
    window = 1, 1, 1, 1, 0, 0, 1, 1, 1, 3, 1.0, 64
    for kind, call in [
        (RuntimeError, lambda: DCNv3.dcnv3_forward(IMAGE.long(), IMAGE, IMAGE, *window)),
        (RuntimeError, lambda: DCNv3.dcnv3_backward(*[IMAGE] * 3, *window[:-1], IMAGE.to("meta"), 64)),
        (TypeError, lambda: DCNv3.dcnv3_forward(None, IMAGE, IMAGE, *window)),
        (RuntimeError, lambda: dcn_v2.dcn_v2_pooling(IMAGE, ROIS, IMAGE, 1.0, 2, 5, True)),
        (AssertionError, lambda: dcn_v2.DCNv2(4, 2, 1, 1, 0)(IMAGE, IMAGE, IMAGE)),
    ]:
        assert isinstance(error_of(call), kind)
