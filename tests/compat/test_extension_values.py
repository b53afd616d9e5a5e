"""The stand-ins of compiled modules, called as their repositories call them, against independent code."""

import importlib
import itertools
import math

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from support.peers import require
from torch.testing import assert_close

from subpixel.compat.operators import attention
from subpixel.compat.targets import basicsr, dcnv2, dcnv4
from subpixel.compat.targets import internimage as dcnv3

SHAPES = torch.tensor([[4, 5], [2, 3]])
WINDOW = 3, 2, 2, 1, 1, 2, 1, 2  # kernel, stride, padding and dilation: from 6 × 5 pixels to 3 × 7


def randn(*shape):
    return torch.randn(shape, dtype=torch.float64)


def both_passes(function, *tensors):
    """The result, an incoming gradient that is not contiguous, and the gradients."""
    leaves = [tensor.clone().requires_grad_() for tensor in tensors]
    result = function(*leaves)
    grad = randn(*result.shape, 2)[..., 0]
    return result.detach(), grad, list(torch.autograd.grad(result, leaves, grad, materialize_grads=True))


def read(image, x, y):
    """(N, C, H, W) at (N, A, B) pixel positions."""
    grid = torch.stack([(2 * x + 1) / image.shape[3] - 1, (2 * y + 1) / image.shape[2] - 1], 3)
    return F.grid_sample(image, grid, align_corners=False)


def attend(value, locations, weights, starts):
    heads = []
    for head in range(value.shape[2]):
        total = 0
        for level, ((h, w), start) in enumerate(zip(SHAPES.tolist(), starts, strict=True)):
            image = value[:, start : start + h * w, head].mT.unflatten(2, (h, w))
            x, y = locations[:, :, head, level].unbind(3)
            total = total + (read(image, x * w - 0.5, y * h - 0.5) * weights[:, None, :, head, level]).sum(3)
        heads.append(total.mT)
    return torch.cat(heads, 2)


def aggregate(input, offset, mask, remove_center):
    """Two groups and an ``offset_scale`` of 1.5, in ``WINDOW``."""
    taps = [(i, j) for j in range(2) for i in range(3) if not (remove_center and (i, j) == (1, 1))]
    offset, mask = offset.unflatten(3, (2, -1, 2)), mask.unflatten(3, (2, -1))
    groups = [0, 0]
    for (g, image), (t, (i, j)) in itertools.product(
        enumerate(input.movedim(3, 1).chunk(2, 1)), enumerate(taps)
    ):
        x = torch.arange(7) - 2 + 1 + 1.5 * (2 * j - 1 + offset[..., g, t, 0])
        y = 2 * torch.arange(3)[:, None] - 1 + 1 + 1.5 * (i - 1 + offset[..., g, t, 1])
        groups[g] = groups[g] + read(image, x, y) * mask[:, None, ..., g, t]
    return torch.cat(groups, 1).movedim(1, 3)


def convolve(input, offset, weight, mask=None, bias=None):
    return require("torchvision").ops.deform_conv2d(input, offset, weight, bias, (2, 1), (1, 2), (1, 2), mask)


def convolution_tensors(groups):
    return randn(3, 4, 6, 5), randn(3, 24, 3, 7), randn(6, 4 // groups, 3, 2), randn(3, 12, 3, 7), randn(6)


@pytest.mark.parametrize(("starts", "length"), [([0, 20], 26), ([9, 1], 31), ([0, 2], 20)])
def test_attention_finds_levels_where_it_is_told(starts, length, kernel_calls):
    value, locations, weights = (
        randn(3, length, 2, 4),
        randn(3, 5, 2, 2, 3, 2) / 2 + 0.5,
        randn(3, 5, 2, 2, 3),
    )
    result, grad, grads = both_passes(lambda *t: attend(*t, starts), value, locations, weights)
    arguments = value, SHAPES, torch.tensor(starts), locations, weights
    assert_close(attention.ms_deform_attn_forward(*arguments, 2), result)
    with torch.inference_mode():
        assert_close(attention.ms_deform_attn_backward(*arguments, grad.clone(), 2), grads)
    assert kernel_calls == {"cpu.deform_attention.forward": 1, "cpu.deform_attention.backward": 1}


def test_attention_has_no_slope_one_pixel_outside():
    value = torch.tensor([10.0, 20, 40, 80]).view(1, 4, 1, 1)
    x = (torch.tensor([-1.5, -1, -0.5, 0, 3, 4]) + 0.5) / 4
    locations = torch.stack([x, torch.full_like(x, 0.5)], 1).view(1, 6, 1, 1, 1, 2)
    levels, weights = (torch.tensor([[1, 4]]), torch.tensor([0])), torch.ones(1, 6, 1, 1, 1)
    _, slopes, _ = attention.ms_deform_attn_backward(
        value, *levels, locations, weights, torch.ones(1, 6, 1), 1
    )
    assert (slopes[..., 0].flatten() / 4).tolist() == [0, 0, 10, 10, -80, 0]


def test_flash_attention_takes_logits():
    def reference(value, packed):
        weights = packed[..., 12:].softmax(3).unflatten(3, (2, 3))
        return attend(value, packed[..., :12].unflatten(3, (2, 3, 2)), weights, [0, 20])

    value, packed = randn(1, 26, 2, 4), randn(1, 5, 2, 18) / 2 + 0.5
    result, grad, grads = both_passes(reference, value, packed)
    arguments = value, SHAPES, torch.tensor([0, 20]), packed
    assert_close(dcnv4.flash_deform_attn_forward(*arguments, 64, 3, 8, 256), result)
    assert_close(dcnv4.flash_deform_attn_backward(*arguments, grad, 64, 3, 8, 256), grads)


@pytest.mark.parametrize("last", [(), (1,)], ids=["version 1.0", "remove_center"])
def test_dcnv3(last, kernel_calls):
    taps = 6 - len(last)
    tensors = randn(3, 6, 5, 8), randn(3, 3, 7, 4 * taps), randn(3, 3, 7, 2 * taps)
    result, grad, grads = both_passes(lambda *t: aggregate(*t, bool(last)), *tensors)
    found = dcnv3.dcnv3_forward(*tensors, *WINDOW, 2, 4, 1.5, 2, *last)
    found_grads = dcnv3.dcnv3_backward(*tensors, *WINDOW, 2, 4, 1.5, grad, 2, *last)
    assert_close([found, *found_grads], [result, *grads])
    assert all(tensor.is_contiguous() for tensor in (found, *found_grads))
    assert kernel_calls == {"cpu.deform_aggregate.forward": 1, "cpu.deform_aggregate.backward": 1}


@pytest.mark.parametrize(("remove_center", "softmax"), [(0, False), (1, True)])
def test_dcnv4(remove_center, softmax):
    taps = 6 - remove_center

    def reference(input, packed):
        groups = packed[..., : 3 * taps], packed[..., 3 * taps : 6 * taps]
        masks = [group[..., 2 * taps :].softmax(3) if softmax else group[..., 2 * taps :] for group in groups]
        offset = torch.cat([group[..., : 2 * taps] for group in groups], 3)
        return aggregate(input, offset, torch.cat(masks, 3), remove_center)

    tensors = randn(2, 6, 5, 8), randn(2, 3, 7, math.ceil(6 * taps / 8) * 8)
    result, grad, grads = both_passes(reference, *tensors)
    last = remove_center, 8, 256, softmax
    assert_close(dcnv4.dcnv4_forward(*tensors, *WINDOW, 2, 4, 1.5, 256, *last), result)
    assert_close(dcnv4.dcnv4_backward(*tensors, *WINDOW, 2, 4, 1.5, 256, grad, *last), grads)


def test_dcnv2(kernel_calls):
    x, offset, weight, mask, bias = tensors = convolution_tensors(1)
    result, grad, (dx, doffset, dweight, dmask, dbias) = both_passes(convolve, *tensors)
    assert_close(dcnv2.dcn_v2_forward(x, weight, bias, offset, mask, *WINDOW, 2), result)
    found = dcnv2.dcn_v2_backward(x, weight, bias, offset, mask, grad, *WINDOW, 2)
    assert_close(found, [dx, doffset, dmask, dweight, dbias])
    assert kernel_calls == {"cpu.deform_conv2d.forward": 1, "cpu.deform_conv2d.backward": 1}


def test_convolutions_have_no_slope_one_pixel_outside_and_ignore_autocast():
    one, offset = torch.ones(1, 1, 1, 1), torch.tensor([-1.0, 0]).view(1, 2, 1, 1)
    tensors, window = (one, one, one[0, 0, 0], offset, one), (1, 1, 1, 1, 0, 0, 1, 1)
    with torch.autocast("cpu"):
        assert dcnv2.dcn_v2_forward(*tensors, *window, 1).dtype == torch.float32
        assert not dcnv2.dcn_v2_backward(*tensors, one, *window, 1)[1].any()


def test_basicsr_without_a_mask_has_the_width_first(kernel_calls):
    x, offset, weight = convolution_tensors(2)[:3]
    result, grad, grads = both_passes(convolve, x, offset, weight)
    numbers, empty = (2, 3, 1, 2, 2, 1, 2, 1, 2, 2), x.new_empty(0)
    output, (dx, doffset, dweight) = torch.full_like(result, math.nan), map(torch.zeros_like, grads)
    basicsr.deform_conv_forward(x, weight, offset, output, empty, empty, *numbers, 64)
    basicsr.deform_conv_backward_input(x, offset, grad, dx, doffset, weight, empty, *numbers, 64)
    for scale in (0.25, 0.75):
        basicsr.deform_conv_backward_parameters(x, offset, grad, dweight, empty, empty, *numbers, scale, 64)
    assert_close([output, dx, doffset, dweight], [result, *grads])
    assert kernel_calls["cpu.deform_conv2d.forward"] == 1


@pytest.mark.parametrize("with_bias", [False, True])
def test_basicsr_with_a_mask(with_bias):
    x, offset, weight, mask, bias = tensors = convolution_tensors(2)
    result, grad, grads = both_passes(convolve, *tensors[: 4 + with_bias])
    bias, empty = bias if with_bias else x.new_full((1,), math.nan), x.new_empty(0)
    output, numbers = torch.full_like(result, math.nan), (*WINDOW, 2, 2, with_bias)
    dx, doffset, dweight, dmask, dbias = found = [torch.zeros_like(t) for t in (*tensors[:4], bias)]
    basicsr.modulated_deform_conv_forward(x, weight, bias, empty, offset, mask, output, empty, *numbers)
    basicsr.modulated_deform_conv_backward(
        x, weight, bias, empty, offset, mask, empty, dx, dweight, dbias, doffset, dmask, grad, *numbers
    )
    assert_close([output, *found[: 4 + with_bias]], [result, *grads])


def pool(x, rois, offset, no_trans, scale, channels, cells, bins, parts, samples, std):
    """The result and its counts. Reading at the floor and the ceiling leaves no slope on a whole pixel."""
    out = 0 * (x.sum() + offset.sum()) + x.new_zeros(len(rois), channels, bins, bins)
    counts = torch.zeros_like(out)
    for k, c, i, j in itertools.product(*map(range, out.shape)):
        image, *corners = (int(math.copysign(abs(v) + 0.5, v)) for v in rois[k].tolist())
        plane, axes = x[image, (c * cells + i * cells // bins) * cells + j * cells // bins], []
        for axis, index in enumerate((j, i)):
            start, length = corners[axis] * scale - 0.5, plane.shape[1 - axis]
            side, move = max((corners[2 + axis] + 1) * scale - 0.5 - start, 0.1), x.new_zeros(())
            if not no_trans:
                kind = c // (channels // (offset.shape[1] // 2))
                move = offset[k, 2 * kind + axis, int(i / bins * parts), int(j / bins * parts)] * std
            first = index * (side / bins) + start + move * side
            at = [first + step * (side / bins / samples) for step in range(samples)]
            axes.append([p.clamp(0, length - 1) for p in at if -0.5 <= p <= length - 0.5])
        counts[k, c, i, j] = count = len(axes[0]) * len(axes[1])
        for u, v in itertools.product(*axes):
            row = plane[int(v.floor())].lerp(plane[int(v.ceil())], v - v.floor())
            out[k, c, i, j] += row[int(u.floor())].lerp(row[int(u.ceil())], u - u.floor()) / count
    return out, counts


@settings(max_examples=20)
@given(st.randoms(use_true_random=True))
def test_position_sensitive_pooling(random):
    torch.manual_seed(random.randrange(1000))
    classes, cells, bins, parts, samples, boxes = (random.randint(1, most) for most in (2, 2, 3, 3, 2, 3))
    no_trans, channels = random.random() < 0.25, classes * random.randint(1, 2)
    x, corner = randn(2, channels * cells**2, 5, 6), torch.randint(-4, 20, (boxes, 2)) / 2
    sides = torch.randint(-2, 16, (boxes, 2)) / 2
    rois = torch.cat([torch.randint(2, (boxes, 1)), corner, corner + sides], 1).double()
    offset = x.new() if no_trans else randn(boxes + 1, 2 * classes, parts, parts) * (random.random() < 0.7)
    options = no_trans, 0.5, channels, cells, bins, parts, samples, 0.2

    result, grad, grads = both_passes(lambda x, offset: pool(x, rois, offset, *options)[0], x, offset)
    found, counts = dcnv2.dcn_v2_psroi_pooling_forward(x, rois, offset, *options)
    assert_close([found, counts], [result, pool(x, rois, offset, *options)[1]])
    assert_close(dcnv2.dcn_v2_psroi_pooling_backward(grad, x, rois, offset, counts, *options), grads)


def test_pooling_on_a_whole_pixel_does_not_read_the_next():
    x, rois = randn(1, 1, 5, 6), torch.tensor([[0, 0, 0, 0, 0], [0, 1, 2, 7, 5]]).double()
    x[0, 0, 0, 1] = x[0, 0, 1, 0] = math.nan
    offset, options = randn(2, 2, 2, 2) / 4, (False, 0.5, 1, 1, 2, 2, 2, 0.1)
    result, grad, grads = both_passes(
        lambda x, moves: pool(x, rois, moves, *options)[0], x.nan_to_num(), offset
    )
    found, counts = dcnv2.dcn_v2_psroi_pooling_forward(x, rois, offset, *options)
    spoilt = pool(x.isnan().double(), rois, offset, *options)[0] > 0
    assert_close(found, result.masked_fill(spoilt, math.nan), equal_nan=True)
    assert spoilt.any() and not spoilt[0].any()
    assert_close(dcnv2.dcn_v2_psroi_pooling_backward(grad, x, rois, offset, counts, *options)[0], grads[0])


def test_pooling_of_no_boxes_and_wild_ones(kernel_calls):
    x, options = torch.ones(1, 1, 4, 4), (False, 1.0, 1, 1, 1, 1, 2, 0.1)
    rois = torch.tensor([[0, 0, 0, 2, 2], [0, 1e30, 0, 2e30, 2], [0, math.nan, 0, 2, 2], [0, 0, 0, 2, 2]])
    offset = torch.tensor([0, 0, 0, math.inf]).view(4, 1, 1, 1).expand(4, 2, 1, 1)
    found, counts = dcnv2.dcn_v2_psroi_pooling_forward(x, rois, offset, *options)
    assert_close(found.flatten(), torch.tensor([1, 0, math.nan, 0]), equal_nan=True)
    dcnv2.dcn_v2_psroi_pooling_backward(found, x, rois, offset, counts, *options)
    assert kernel_calls == {"cpu.deform_attention.forward": 1, "cpu.deform_attention.backward": 1}
    found, counts = dcnv2.dcn_v2_psroi_pooling_forward(x, rois[:0], offset[:0], *options)
    assert found.shape == (0, 1, 1, 1)
    assert not dcnv2.dcn_v2_psroi_pooling_backward(found, x, rois[:0], offset[:0], counts, *options)[0].any()


@pytest.fixture
def rotated_ops():
    importlib.import_module("subpixel.compat.targets.detectron2").prepare(False)
    return torch.ops.detectron2


def test_rotated_pooling_turns_counter_clockwise_by_degrees(rotated_ops):
    def reference(x):
        v, u = torch.meshgrid((torch.arange(4) - 1.5) / 2, (torch.arange(6) - 2.5) / 2, indexing="ij")
        u, v, cos, sin = u.double(), v.double(), math.sqrt(3) / 2, 0.5
        return F.avg_pool2d(read(x[1:], (3.5 + u * cos + v * sin)[None], (3 - u * sin + v * cos)[None]), 2)

    x, rois = randn(2, 3, 8, 9), torch.tensor([[1, 8, 7, 6, 4, 30]]).double()
    result, grad, (dx,) = both_passes(reference, x)
    assert_close(rotated_ops.roi_align_rotated_forward(x, rois, 0.5, 2, 3, 2), result)
    with torch.no_grad():
        assert_close(rotated_ops.roi_align_rotated_backward(grad, rois, 0.5, 2, 3, *x.shape, 2), dx)


def test_rotated_overlaps(rotated_ops):
    shapely, affinity = require("shapely"), require("shapely.affinity")
    boxes = torch.rand(8, 5) * torch.tensor([6, 6, 9, 9, 360])
    shapes = [
        affinity.rotate(shapely.box(x - w / 2, y - h / 2, x + w / 2, y + h / 2), -angle)
        for x, y, w, h, angle in boxes.tolist()
    ]
    expected = torch.tensor([[(a & b).area / (a | b).area for b in shapes] for a in shapes])
    assert_close(rotated_ops.box_iou_rotated(boxes, boxes), expected)
    kept = []
    for index in reversed(range(8)):
        kept += [index] * bool((expected[index, kept] < 0.1).all())
    assert rotated_ops.nms_rotated(boxes, torch.arange(8.0), 0.1).tolist() == kept != [*reversed(range(8))]


def test_bad_calls_name_the_argument_and_write_nothing():
    value, locations, weights = randn(1, 26, 2, 4), randn(1, 5, 2, 2, 3, 2), randn(1, 5, 2, 2, 3)
    starts, image = torch.tensor([0, 20]), (randn(3, 6, 5, 8), randn(3, 3, 7, 24), randn(3, 3, 7, 12))
    x, offset, weight, mask, bias = convolution_tensors(1)
    dx, rois, options = torch.zeros_like(x), x.new_zeros(1, 5), (True, 1.0, 4, 1, 2, 2, 2, 0.0)
    forward, pooled = attention.ms_deform_attn_forward, dcnv2.dcn_v2_psroi_pooling_forward
    for name, function, *arguments in [
        ("level_start_index", forward, value, SHAPES, starts + 1, locations, weights, 1),
        ("level_start_index", forward, value, SHAPES, starts - 1, locations, weights, 1),
        ("level_start_index", forward, value, SHAPES, starts[:1], locations, weights, 1),
        ("spatial_shapes", forward, value, SHAPES[0], starts, locations, weights, 1),
        ("grad_output", attention.ms_deform_attn_backward, value, SHAPES, starts, locations, weights, x, 1),
        ("sampling_loc_attn", dcnv4.flash_deform_attn_forward, value, SHAPES, starts, weights, 1, 3, 8, 8),
        ("group_channels", dcnv3.dcnv3_forward, *image, *WINDOW, 2, 3, 1.0, 1),
        ("mask", dcnv3.dcnv3_forward, *image, *WINDOW, 4, 2, 1.0, 1),
        ("offset_mask", dcnv4.dcnv4_forward, *image[:2], *WINDOW, 2, 4, 1.0, 1, 0, 8, 8, False),
        ("deformable_groups", dcnv2.dcn_v2_forward, x, weight, bias, offset, mask, *WINDOW, 1),
        ("weight", dcnv2.dcn_v2_forward, x, weight, bias, offset, mask, 2, 3, *WINDOW[2:], 2),
        ("rois", pooled, x, rois + 3, x.new(), *options),
        ("offset", pooled, x, rois, offset, False, *options[1:]),
        ("group_size", pooled, x, rois, x.new(), *options[:3], 2, *options[4:]),
        ("sample_per_part", pooled, x, rois, x.new(), *options[:6], 10**6, 0.0),
        ("grad_offset", basicsr.deform_conv_backward_input, x, offset, randn(3, 6, 3, 7), dx, x, weight, x,
         2, 3, 1, 2, 2, 1, 2, 1, 1, 2, 1),
    ]:  # fmt: skip
        with pytest.raises(ValueError, match=name):
            function(*arguments)
    assert not dx.any()
    with pytest.raises(RuntimeError, match="offset"):  # as detectron2's tests expect
        dcnv2.dcn_v2_forward(x, weight, bias, mask[:, :5], mask, *WINDOW, 2)
