"""CARAFE, deformable pooling, masked convolution and SyncBatchNorm, as supplied to mmcv-lite."""

import itertools
import math

import pytest
import torch
import torch.nn.functional as F
from support.modules import randomise, with_gradients
from support.peers import require
from torch.testing import assert_close

import subpixel

require("torchvision")


def randn(*shape):
    return torch.randn(*shape, dtype=torch.float64, requires_grad=True)


def carafe_by_unfolding(x, masks, kernel, groups, scale):
    windows = F.unfold(x, kernel, padding=kernel // 2).view(len(x), groups, -1, kernel**2, *x.shape[2:])
    windows = windows.repeat_interleave(scale, 4).repeat_interleave(scale, 5)
    return (windows * masks.unflatten(1, (groups, 1, -1))).sum(3).flatten(1, 2)


@pytest.mark.parametrize("name", ["carafe", "carafe_naive"])
@pytest.mark.parametrize(("kernel", "groups", "scale"), [(5, 1, 2), (3, 2, 3), (1, 4, 1)])
def test_carafe(mmcv_ops, kernel_calls, name, kernel, groups, scale):
    tensors = randn(2, 4, 3, 5), randn(2, groups * kernel**2, 3 * scale, 5 * scale)
    results = (f(*tensors, kernel, groups, scale) for f in (getattr(mmcv_ops, name), carafe_by_unfolding))
    assert_close(*(with_gradients(y, tensors) for y in results))
    assert kernel_calls == {"cpu.deform_aggregate.forward": 1, "cpu.deform_aggregate.backward": 1}


@pytest.mark.parametrize("scale", [1, 2])
def test_a_pixel_that_is_not_finite_spoils_only_the_windows_of_carafe_that_hold_it(mmcv_ops, scale):
    x, masks = torch.randn(1, 2, 6, 7).double(), randn(1, 9, 6 * scale, 7 * scale)
    x[0, 0, 3, 3] = x[0, 1, 5, 6] = math.nan
    tensors = x.requires_grad_(), masks
    results = (f(*tensors, 3, 1, scale) for f in (mmcv_ops.carafe, carafe_by_unfolding))
    assert_close(*(with_gradients(y, tensors) for y in results), equal_nan=True)


def test_carafe_in_bfloat16_beyond_its_whole_numbers(mmcv_ops):
    x, masks = torch.randn(1, 2, 1, 301).bfloat16(), torch.rand(1, 9, 2, 602).bfloat16()
    expected = carafe_by_unfolding(x.float(), masks.float(), 3, 1, 2).bfloat16()
    with torch.autocast("cpu"):
        assert_close(mmcv_ops.carafe(x, masks, 3, 1, 2), expected)


def pooled_bin_by_bin(x, rois, offset, size, scale, ratio, gamma):
    """Each bin is that bin of the whole box, moved."""
    bins = []
    for i, j in itertools.product(*map(range, size)):
        move = gamma * (rois[:, 3:] - rois[:, 1:3]) * offset[:, :, i, j].detach()
        moved = rois + F.pad(move.repeat(1, 2), (1, 0))
        bins.append(torch.ops.torchvision.roi_align(x, moved, scale, *size, ratio, True)[:, :, i, j])
    return torch.stack(bins, 2).unflatten(2, size)


@pytest.mark.parametrize("ratio", [0, 2])
def test_deform_roi_pool(mmcv_ops, kernel_calls, ratio):
    x, offset, options = randn(2, 3, 6, 7), randn(4, 2, 2, 3), ((2, 3), 0.5, ratio, 0.2)
    rois = torch.tensor(
        [[1, 1.3, 0.4, 11, 9], [0, -3, 2, 5, 15], [0, 9, 9, 40, 12], [1, 4, 4, 4, 7]]
    ).double()
    results = (
        mmcv_ops.deform_roi_pool(x, rois, offset, *options),
        pooled_bin_by_bin(x, rois, offset, *options),
    )
    assert_close(*(with_gradients(y, [x]) for y in results))
    assert kernel_calls == {"cpu.roi_align.forward": 1, "cpu.roi_align.backward": 1}
    assert torch.autograd.gradcheck(lambda o: mmcv_ops.deform_roi_pool(x.detach(), rois, o, *options), offset)
    assert_close(mmcv_ops.DeformRoIPool(*options)(x, rois), pooled_bin_by_bin(x, rois, 0 * offset, *options))
    assert mmcv_ops.deform_roi_pool(x, rois[:0], offset[:0], *options).shape == (0, 3, 2, 3)


def test_moving_bins_of_whole_pixels_adds_no_samples(mmcv_ops):
    x, rois = torch.randn(1, 2, 20, 20), torch.tensor([[0.0, 1, 2, 15, 9]]).repeat(30, 1)
    offset, options = torch.randn(30, 2, 7, 7), ((7, 7), 1.0, 0, 0.125)  # float64 moves these exactly
    expected = pooled_bin_by_bin(x.double(), rois.double(), offset.double(), *options)
    actual = mmcv_ops.deform_roi_pool(x, rois, offset, *options)
    assert_close(actual, expected.float(), rtol=0, atol=1e-4)


def test_a_wild_offset_spoils_only_its_bin(mmcv_ops):
    offset = torch.tensor([[0, math.nan, math.inf, 1e30], [0, 0, 0, 0]]).view(1, 2, 2, 2)
    pooled = mmcv_ops.deform_roi_pool(torch.ones(1, 1, 4, 4), torch.tensor([[0.0, 0, 0, 4, 4]]), offset, 2)
    assert_close(pooled.flatten(), torch.tensor([1, math.nan, 0, 0]), equal_nan=True)


@pytest.mark.parametrize(("kernel", "padding"), [(1, 0), (3, 1), ((3, 5), (1, 2))])
def test_masked_convolution(mmcv_ops, kernel, padding):
    layer = mmcv_ops.MaskedConv2d(3, 4, kernel, padding=padding)
    x, mask = torch.randn(1, 3, 6, 7).contiguous(memory_format=torch.channels_last), torch.randn(1, 6, 7)
    tensors = x.requires_grad_(), *layer.parameters()
    assert_close(*(with_gradients(y, tensors) for y in (layer(x, mask), layer(x) * (mask > 0))))
    assert not layer(x, 0 * mask).any()


@pytest.mark.filterwarnings("ignore:This overload of addmm")
def test_bad_calls(mmcv_ops):
    x, rois = torch.ones(1, 4, 3, 3), torch.tensor([[0.0, 0, 0, 2, 2]])
    for message, call in {
        "offset has shape": lambda: mmcv_ops.deform_roi_pool(x, rois, x, 3),
        "image index": lambda: mmcv_ops.deform_roi_pool(x, rois + 1, x[:, :2], 3),
        "padding is too small": lambda: mmcv_ops.MaskedConv2d(4, 4, 3)(x, x[:, 0]),
        "in one group": lambda: mmcv_ops.MaskedConv2d(4, 4, 1, groups=2)(x, x[:, 0]),
    }.items():
        with pytest.raises(ValueError, match=message):
            call()


def test_they_follow_the_patch(mmcv_ops):
    x = torch.ones(1, 1, 2, 2)
    subpixel.unpatch()
    with pytest.raises(NotImplementedError, match=r"carafe_forward.*undone"):
        mmcv_ops.carafe(x, x, 1, 1, 1)
    subpixel.patch()
    assert torch.equal(mmcv_ops.CARAFE(1, 1, 1)(x, x), x)


@pytest.mark.parametrize("mode", ["default", "N"])
@pytest.mark.parametrize("ranks", [1, 2])
def test_sync_batch_norm(mmcv_ops, monkeypatch, mode, ranks):
    """Every rank has the same data, so a reduction multiplies."""
    monkeypatch.setattr(torch.distributed, "get_world_size", lambda group: ranks)
    monkeypatch.setattr(torch.distributed, "all_reduce", lambda tensor, group: tensor.mul_(ranks))
    ours, theirs = randomise(mmcv_ops.SyncBatchNorm(3, stats_mode=mode)), torch.nn.BatchNorm2d(3)
    theirs.load_state_dict(ours.state_dict())
    x = (3 * torch.randn(2, 3, 4, 5) + 1).contiguous(memory_format=torch.channels_last).requires_grad_()
    grad = torch.randn_like(x)
    actual, expected = ours(x), theirs(torch.cat([x] * ranks))
    assert_close(actual, expected[:2])
    assert_close(ours.state_dict(), theirs.state_dict())
    assert_close(
        torch.autograd.grad(actual, [x, *ours.parameters()], grad),
        torch.autograd.grad(expected, [x, *theirs.parameters()], torch.cat([grad / ranks] * ranks)),
    )
    assert ours(x[:0]).shape == (0, 3, 4, 5) and ours(x.half()).dtype == torch.half
    with pytest.raises(ValueError, match="weight has shape"):
        ours(x[:, :1])
