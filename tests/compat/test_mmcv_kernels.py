"""The functions of ``mmcv._ext``, called by mmcv's own ``autograd.Function`` classes and directly."""

import pytest
import torch
from support.modules import with_gradients
from support.peers import require
from torch.testing import assert_close

ops = require("torchvision").ops

ROIS = torch.tensor([[1, 1.3, 0.4, 11, 9], [0, -5, 2, 5, 17], [0, 9, 9, 40, 12]], dtype=torch.float64)
LEVELS, STARTS = torch.tensor([[3, 5], [2, 3]]), torch.tensor([0, 15])


def randn(*shape):
    return torch.randn(*shape, dtype=torch.float64, requires_grad=True)


@pytest.fixture
def kernels(mmcv_ops):
    return require("mmcv.utils.ext_loader").load_ext("_ext", ["ms_deform_attn_forward", "roi_align_backward"])


def function(name):
    module, _, attribute = name.partition(".")
    return getattr(require(f"mmcv.ops.{module}"), attribute)


def own(name):
    """mmcv's own ``apply``, which calls the kernels."""
    return function(name).apply.__wrapped__


def assert_same(found, expected, tensors):
    assert_close(with_gradients(found, tensors), with_gradients(expected, tensors))


def test_convolutions(kernels, kernel_calls):
    tensors = randn(2, 6, 5, 4), randn(2, 36, 3, 4), randn(2, 18, 3, 4), randn(4, 3, 3, 2), randn(4)
    x, offset, mask, weight, bias = tensors
    window = (2, 1), (1, 1), (1, 2)
    plain = own("deform_conv.DeformConv2dFunction")(x, offset, weight, *window, 2, 3, False, 32)
    modulated = own("modulated_deform_conv.ModulatedDeformConv2dFunction")(*tensors, *window, 2, 3)
    raw = [2, 1, 1, 1, 1, 2, 2, 3]
    theirs = torch.ops.torchvision.deform_conv2d
    assert_same(plain, theirs(x, weight, offset, mask, 0 * bias, *raw, False), [x, offset, weight])
    assert_same(modulated, theirs(x, weight, offset, mask, bias, *raw, True), tensors)
    assert kernel_calls == {"cpu.deform_conv2d.forward": 2, "cpu.deform_conv2d.backward": 3}


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_a_larger_offset_and_mask_have_their_gradients_at_the_start(kernels, layout):
    offset, mask = (randn(2, n, 8, 6).contiguous(memory_format=layout) for n in (18, 9))
    arguments = randn(2, 2, 8, 6), offset, mask, randn(3, 2, 3, 3), None, 2, 1, 1, 1, 1
    name = "modulated_deform_conv.ModulatedDeformConv2dFunction"
    assert_same(own(name)(*arguments), function(name).apply(*arguments), arguments[:4])


@pytest.mark.parametrize("aligned", [False, True])
def test_roi_align(kernels, aligned):
    x, align = randn(2, 3, 6, 7), own("roi_align.RoIAlignFunction")
    expected = torch.ops.torchvision.roi_align(x, ROIS, 0.5, 2, 3, 0, aligned)
    assert_same(align(x, ROIS, (2, 3), 0.5, 0, "avg", aligned), expected, [x])
    samples = torch.ops.torchvision.roi_align(x, ROIS, 0.5, 4, 6, 1, aligned)
    assert_same(align(x, ROIS, (2, 3), 0.5, 2, "max", aligned), torch.max_pool2d(samples, 2), [x])


def test_the_maximum_is_reported_where_it_lies(kernels):
    x, rois = torch.arange(20.0).view(1, 1, 4, 5), torch.tensor([[0.0, 0, 0, 4, 2], [0, 20, 20, 22, 22]])
    output, y, x_at = torch.zeros(3, 2, 1, 1, 1)
    kernels.roi_align_forward(x, rois, output, y, x_at, 1, 1, 1.0, 2, 0, False)
    assert [part.flatten().tolist() for part in (output, y, x_at)] == [[10.5, 0], [1.5, -1], [3, -1]]


def test_attention_as_bevformer_calls_it(kernels, kernel_calls):
    tensors = randn(2, 21, 2, 4), randn(2, 5, 2, 2, 3, 2), randn(2, 5, 2, 2, 3)
    value, locations, weights = tensors
    reference = function("multi_scale_deform_attn.multi_scale_deformable_attn_pytorch").__wrapped__
    expected, grad = reference(value, LEVELS, locations, weights), randn(2, 5, 8).detach()
    arguments, buffers = (value, LEVELS, STARTS, locations, weights), [torch.ones_like(t) for t in tensors]
    with torch.no_grad():
        assert_close(kernels.ms_deform_attn_forward(*arguments, im2col_step=64), expected)
        assert kernels.ms_deform_attn_backward(*arguments, grad, *buffers, im2col_step=64) is None
    assert_close([buffers[0] - 1, *buffers[1:]], list(torch.autograd.grad(expected, tensors, grad)))
    assert kernel_calls == {"cpu.deform_attention.forward": 1, "cpu.deform_attention.backward": 1}
    assert_close(kernels.ms_deform_attn_forward(*arguments[:4], weights.flatten(3), 64), expected)


def test_attention_has_the_kernels_slope_one_pixel_outside(kernels):
    name = "multi_scale_deform_attn.MultiScaleDeformableAttnFunction"
    value, levels = torch.tensor([10.0, 20]).view(1, 2, 1, 1), (torch.tensor([[1, 2]]), torch.tensor([0]))
    at = torch.tensor([[-0.25, 0.5], [0, 0.5]]).view(1, 2, 1, 1, 1, 2).requires_grad_()
    for apply in own(name), function(name).apply:
        (slopes,) = torch.autograd.grad(apply(value, *levels, at, torch.ones(1, 2, 1, 1, 1), 64).sum(), at)
        assert slopes[..., 0].flatten().tolist() == [0, 20]


TURNED = torch.tensor([[1, 6, 5, 7, 4, 0.4], [0, 2, 9, 8, 12, -2]], dtype=torch.float64)
CLASSES = torch.tensor([0, 3, 2])
SUPPLIED = {
    "roi_pool.RoIPoolFunction": lambda x: (x, ROIS, (2, 3), 0.5),
    "roi_align_rotated.RoIAlignRotatedFunction": lambda x: (x, TURNED, (2, 3), 0.5, 0, True, True),
    "deform_roi_pool.DeformRoIPoolFunction": lambda x: (x, ROIS, randn(3, 2, 2, 3), (2, 3), 0.5, 2, 0.2),
    "deform_roi_pool.DeformRoIPoolFunction without offsets": lambda x: (x, ROIS, None, 2, 0.5, 2, 0.2),
    "carafe.CARAFEFunction": lambda x: (x, randn(2, 18, 12, 14), 3, 2, 2),
    "focal_loss.SigmoidFocalLossFunction": lambda x: (randn(3, 4), CLASSES, 2.0, 0.3, None, "mean"),
    "focal_loss.SigmoidFocalLossFunction with weights": lambda x: (
        (randn(3, 4), CLASSES, 1.5, 0.3, randn(4).detach(), "none")
    ),
}


@pytest.mark.parametrize("case", SUPPLIED)
def test_the_other_kernels_agree_with_their_replaced_functions(kernels, case):
    """Those are compared with independent code elsewhere."""
    name, arguments = case.split()[0], SUPPLIED[case](randn(2, 4, 6, 7))
    tensors = [each for each in arguments if getattr(each, "requires_grad", False)]
    assert_same(own(name)(*arguments), function(name).apply(*arguments), tensors)


def test_naive_carafe_adds_to_its_gradients(kernels, mmcv_ops):
    """mmcv's own backward function insists on a GPU."""
    tensors, grad = (randn(1, 2, 3, 4), randn(1, 9, 6, 8)), randn(1, 2, 6, 8).detach()
    expected, buffers = mmcv_ops.carafe(*tensors, 3, 1, 2), [torch.ones_like(each) for each in tensors]
    assert_close(own("carafe.CARAFENaiveFunction")(*tensors, 3, 1, 2), expected)
    kernels.carafe_naive_backward(grad, *tensors, *buffers, kernel_size=3, group_size=1, scale_factor=2)
    assert_close([each - 1 for each in buffers], list(torch.autograd.grad(expected, tensors, grad)))


@pytest.mark.filterwarnings("ignore:This overload of addmm")
def test_masked_convolution(kernels):
    x, mask, weight, bias = randn(1, 3, 6, 7), torch.randn(1, 6, 7), randn(4, 3, 3, 5), randn(4)
    expected = torch.conv2d(x, weight, bias, padding=(1, 2)) * (mask > 0)
    assert_close(own("masked_conv.MaskedConv2dFunction")(x, mask, weight, bias, (1, 2)), expected)
