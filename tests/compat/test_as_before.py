"""What ``patch()`` must leave as it was: signatures, pickles, layouts, and calls that we refuse."""

import inspect
import pickle

import pytest
import torch
from support.models import Checked
from support.modules import patched, with_gradients
from support.peers import needs, require
from torch.testing import assert_close

import subpixel as sp

BOXES = torch.tensor([[0, 1, 1, 4, 4.5]])


def modeling(name):
    return require(f"transformers.models.{name}.modeling_{name}")


def test_signatures_and_sources(mmcv_ops):
    sp.unpatch()
    functions = (
        require("torchvision.ops").roi_align,
        modeling("d_fine").multi_scale_deformable_attention_v2,
        modeling("rt_detr").MultiScaleDeformableAttention.forward,
        mmcv_ops.multi_scale_deform_attn.multi_scale_deformable_attn_pytorch,
    )

    def seen():
        return [(inspect.signature(f), inspect.getsource(f), f.__doc__, pickle.dumps(f)) for f in functions]

    before, codes = seen(), [function.__code__ for function in functions]
    with patched():
        assert seen() == before
        assert not any(function.__code__ is code for function, code in zip(functions, codes, strict=True))
    assert [function.__code__ for function in functions] == codes


def test_a_layer_built_under_the_patch_does_not_keep_it(kernel_calls):
    with patched():
        layer = modeling("d_fine").DFineMultiscaleDeformableAttention(modeling("d_fine").DFineConfig())
        assert b"subpixel" not in pickle.dumps(layer)
    layer.ms_deformable_attn_core(
        torch.ones(1, 4, 1, 1), [(2, 2)], torch.ones(1, 1, 1, 1, 2), torch.ones(1, 1, 1, 1), [1]
    )
    assert not kernel_calls


def _calls(batch):
    value, last = torch.randn(batch, 20, 2, 4), {"memory_format": torch.channels_last}
    image, ops, levels = torch.randn(batch, 4, 5, 5).to(**last), require("torchvision.ops"), [(4, 4), (2, 2)]
    offset, weight = torch.randn(batch, 18, 3, 3).to(**last), torch.randn(2, 4, 3, 3).to(**last)
    v1, v2 = (
        modeling("mask2former").multi_scale_deformable_attention,
        modeling("d_fine").multi_scale_deformable_attention_v2,
    )
    return [
        (ops.deform_conv2d, image, offset, weight),
        (lambda x: ops.roi_align(x, BOXES, 2), image),
        (lambda x: ops.ps_roi_align(x, BOXES, 2), image),
        (
            lambda x, *rest: v1(x, levels, *rest),
            value,
            torch.rand(batch, 3, 2, 2, 3, 2),
            torch.rand(batch, 3, 2, 2, 3),
        ),
        (
            lambda x, *rest: v2(x, levels, *rest, [2, 3]),
            value,
            torch.rand(batch, 3, 2, 5, 2),
            torch.rand(batch, 3, 2, 5),
        ),
    ]


@pytest.mark.parametrize("batch", [1, 2])
def test_gradients_have_the_originals_layouts(batch, kernel_calls):
    def strides(tensors):
        return [[step for step, n in zip(x.stride(), x.shape, strict=True) if n > 1] for x in tensors]

    for function, *arrays in _calls(batch):
        arrays = [array.requires_grad_() for array in arrays]
        expected = with_gradients(function(*arrays), arrays)
        with patched():
            found = with_gradients(function(*arrays), arrays)
        assert_close(found, expected)
        if batch == 1 and arrays[-1].ndim == 5:  # there the original's is the layout that BatchNorm misreads
            expected[1] = expected[1].contiguous(memory_format=torch.channels_last)
        assert strides(found) == strides(expected)
    assert kernel_calls.total() == 10


def test_the_original_serves_what_our_checks_refuse(kernel_calls):
    ops, image = require("torchvision.ops"), torch.randn(1, 1, 5, 5)
    calls = [(BOXES, 1, 1.0, 4097), ([BOXES[:, 1:], BOXES[:0, 1:]], 2), (BOXES, 0)]
    expected = [ops.roi_align(image, *arguments) for arguments in calls]
    with patched():
        assert_close([ops.roi_align(image, *arguments) for arguments in calls], expected)
        assert not kernel_calls
        with pytest.raises(ValueError, match="image index 7"):  # the original would read beyond the batch
            ops.roi_align(image, BOXES + 7, 2)


def test_mmcv_reads_the_start_of_a_larger_offset_and_mask(mmcv_ops):
    x, weight, predicted = (
        torch.randn(2, 2, 8, 6),
        torch.randn(3, 2, 3, 3),
        torch.randn(2, 27, 8, 6).requires_grad_(),
    )
    found = mmcv_ops.modulated_deform_conv2d(x, predicted[:, :18], predicted[:, 18:], weight, None, 2, 1)
    offset, mask = (
        part.flatten(1)[:, : part.shape[1] * 12].view(2, -1, 4, 3) for part in predicted.split(18, 1)
    )
    expected = sp.deform_conv2d(x, offset, weight, None, 2, 1, mask=mask)
    assert_close(with_gradients(found, [predicted]), with_gradients(expected, [predicted]))
    with pytest.raises(ValueError, match="mask has shape"):
        mmcv_ops.modulated_deform_conv2d(x, offset, mask[:, :, 1:], weight, None, 2, 1)


def test_mmcv_finds_levels_at_their_start_indices(mmcv_ops):
    value, shapes = torch.randn(1, 9, 1, 2), torch.tensor([[2, 2], [1, 3]])
    samples = torch.rand(1, 3, 1, 2, 2, 2), torch.rand(1, 3, 1, 2, 2)
    function = mmcv_ops.multi_scale_deform_attn.MultiScaleDeformableAttnFunction
    found = function.apply(value, shapes, torch.tensor([5, 1]), *samples, 64)
    assert_close(found, sp.deform_attention(value[:, [5, 6, 7, 8, 1, 2, 3]], shapes, *samples))


def test_a_compiled_mmcv_has_no_kernels_for_mps():
    abilities = require("subpixel.compat.targets.mmcv").abilities(require("support.mmcv_extension"))
    assert abilities.works and {"mps", "xpu"} <= set(abilities.lacks) and "cpu" not in abilities.lacks


@needs("torch", "2.9")
@pytest.mark.parametrize("whose", ["patched", "ours"])
@pytest.mark.filterwarnings("ignore")
def test_onnx_export_that_falls_back_to_strict_mode(whose):
    pool = require("torchvision.ops").roi_align if whose == "patched" else sp.roi_align
    image = torch.randn(1, 2, 5, 5)
    with patched():
        program = torch.onnx.export(Checked(pool).eval(), (image, BOXES), verbose=False)
    assert_close(program(image, BOXES)[0], pool(image, BOXES, 2, 1.0, 2))


@pytest.mark.filterwarnings("ignore")
def test_mmcv_lite_exports_at_opset_11(mmcv_ops, tmp_path):
    layer, image = mmcv_ops.RoIAlign(2, 0.5, 2), torch.randn(1, 2, 5, 5)
    torch.onnx.export(layer, (image, 2 * BOXES), tmp_path / "pool.onnx", dynamo=False, opset_version=11)
    assert_close(sp.onnx.load(tmp_path / "pool.onnx")(image, 2 * BOXES), layer(image, 2 * BOXES))
