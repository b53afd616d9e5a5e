"""The attention layer against mmcv's own, and DCNv3 and DCNv4 against their definitions."""

import itertools

import pytest
import torch
import torch.nn.functional as F
from support.modules import patched, randomise, with_gradients
from support.peers import require
from torch.testing import assert_close

from subpixel import nn

LEVELS = torch.tensor([[3, 5], [2, 3]])


def randn(*shape):
    return torch.randn(*shape, dtype=torch.float64, requires_grad=True)


@pytest.fixture
def mmcv_attention():
    """mmcv's class, which runs its own ``grid_sample`` code once the patch is undone."""
    require("mmcv")
    with patched():
        return require("mmcv.ops").MultiScaleDeformableAttention


@pytest.mark.parametrize(("batch_first", "columns", "ratio"), [(False, 2, 1.0), (True, 4, 0.5)])
def test_attention_is_mmcvs(mmcv_attention, batch_first, columns, ratio):
    arguments = (16, 4, 2, 3, 64, 0.0, batch_first)
    theirs = randomise(mmcv_attention(*arguments, value_proj_ratio=ratio)).double()
    ours = nn.MultiScaleDeformableAttention(*arguments, value_proj_ratio=ratio).double()
    ours.load_state_dict(theirs.state_dict())
    query, position, value = (randn(*((2, n) if batch_first else (n, 2)), 16) for n in (7, 7, 21))
    reference = torch.rand(2, 7, 2, columns, dtype=torch.float64, requires_grad=True)
    padding = torch.rand(2, 21) < 0.2

    def run(layer):
        result = layer(query, None, value, None, position, padding, reference, LEVELS, attn_mask=None)
        return with_gradients(result, [query, position, value, reference, *layer.parameters()])

    assert_close(run(ours), run(theirs))


def test_attention_starts_as_mmcvs(mmcv_attention):
    ours, theirs = nn.MultiScaleDeformableAttention().state_dict(), mmcv_attention().state_dict()
    for name, expected in theirs.items():
        if name.endswith("proj.weight"):
            assert_close(ours[name].abs().max(), expected.abs().max(), rtol=1e-3, atol=0)
        else:
            assert_close(ours[name], expected)


def test_attention_without_the_identity():
    plain = randomise(nn.MultiScaleDeformableAttention(8, 2, 2, dropout=0.0, add_identity=False))
    residual = nn.MultiScaleDeformableAttention(8, 2, 2, dropout=0.0)
    residual.load_state_dict(plain.state_dict())
    query, reference = torch.randn(21, 2, 8), torch.rand(2, 21, 1, 2)
    expected = residual(query, reference_points=reference, spatial_shapes=LEVELS) - query
    assert_close(plain(query, reference_points=reference, spatial_shapes=LEVELS.tolist()), expected)


def aggregate(value, offset, weight, scale, remove_center):
    """A 3×3 window with padding 1. ``offset`` is (N, H, W, G, K, 2) and ``weight`` (N, H, W, G, K)."""
    _, height, width, groups, _ = weight.shape
    taps = [tap for tap in itertools.product((-1, 0, 1), repeat=2) if tap != (0, 0) or not remove_center]
    pixels = torch.stack(torch.meshgrid(torch.arange(width), torch.arange(height), indexing="xy"), -1)
    parts = []
    for group, planes in enumerate(value.movedim(-1, 1).chunk(groups, 1)):
        total = 0
        for number, tap in enumerate(taps):
            position = pixels + scale * (torch.tensor(tap) + offset[:, :, :, group, number])
            grid = (2 * position + 1) / torch.tensor([width, height]) - 1
            total = (
                total + F.grid_sample(planes, grid, align_corners=False) * weight[:, None, ..., group, number]
            )
        parts.append(total)
    return torch.cat(parts, 1).movedim(1, -1)


def gated(layer, result, value, features):
    share = (
        features @ layer.center_feature_scale_proj_weight.T + layer.center_feature_scale_proj_bias
    ).sigmoid()
    return torch.lerp(result.unflatten(3, (2, -1)), value.unflatten(3, (2, -1)), share[..., None]).flatten(3)


@pytest.mark.parametrize("remove_center", [False, True])
def test_dcnv3(remove_center):
    layer = nn.DCNv3(6, group=2, offset_scale=1.5, center_feature_scale=True, remove_center=remove_center)
    layer, x = randomise(layer).double(), randn(2, 4, 5, 6)
    depthwise, norm = layer.dw_conv[0], layer.dw_conv[1][1]
    features = F.conv2d(x.movedim(-1, 1), depthwise.weight, depthwise.bias, padding=1, groups=6)
    features = F.gelu(F.layer_norm(features.movedim(1, -1), [6], norm.weight, norm.bias, 1e-6))
    offset, weight = layer.offset(features).view(2, 4, 5, 2, -1, 2), layer.mask(features).view(2, 4, 5, 2, -1)
    value = layer.input_proj(x)
    result = aggregate(value, offset, weight.softmax(-1), 1.5, remove_center)
    expected = layer.output_proj(gated(layer, result, value, features))
    assert_close(*(with_gradients(y, [x, *layer.parameters()]) for y in (layer(x), expected)))


@pytest.mark.parametrize("remove_center", [False, True])
def test_dcnv4(remove_center):
    layer = nn.DCNv4(6, group=2, dw_kernel_size=3, center_feature_scale=True, remove_center=remove_center)
    layer, x, taps = randomise(layer).double(), randn(2, 4, 5, 6), 9 - remove_center
    predicted = layer.offset_mask(layer.offset_mask_dw(x.movedim(-1, 1)).movedim(1, -1))
    predicted = predicted[..., : 6 * taps].reshape(2, 4, 5, 2, 3 * taps)
    offset, value = predicted[..., : 2 * taps].unflatten(4, (taps, 2)), layer.value_proj(x)
    result = aggregate(value, offset, predicted[..., 2 * taps :], 1.0, remove_center)
    expected = layer.output_proj(gated(layer, result, value, result))
    assert_close(layer(x), expected)
    results = layer(x.flatten(1, 2), (4, 5)), expected.flatten(1, 2)
    assert_close(*(with_gradients(y, [x, *layer.parameters()]) for y in results))


def test_fresh_layers():
    x, layer = torch.randn(1, 4, 4, 8), nn.DCNv3(8, norm_layer="BN", act_layer="ReLU")
    box_average = F.avg_pool2d(layer.input_proj(x).movedim(-1, 1), 3, 1, 1).movedim(1, -1)
    assert_close(layer(x), layer.output_proj(box_average))
    assert "dw_conv.1.0.running_mean" in layer.state_dict()
    bare = nn.DCNv4(8, without_pointwise=True)
    assert list(bare.state_dict()) == ["offset_mask.weight", "offset_mask.bias"]
    assert torch.equal(bare(x.flatten(1, 2)), torch.zeros(1, 16, 8))


@pytest.mark.parametrize("version", [nn.DCNv3, nn.DCNv4])
@pytest.mark.parametrize(
    ("options", "part"),
    [
        ({"stride": 2}, lambda y: y[:, ::2, ::2]),
        ({"pad": 0}, lambda y: y[:, 1:-1, 1:-1]),
        ({"pad": (0, 1, 1, 0), "stride": (1, 3)}, lambda y: y[:, 1:, :-1:3]),
    ],
)
def test_other_windows_give_part_of_the_dense_result(version, options, part):
    dense, x = randomise(version(4, group=2, center_feature_scale=True)).double(), randn(2, 5, 7, 4)
    layer = version(4, group=2, center_feature_scale=True, data_format="NCHW", **options).double()
    layer.load_state_dict(dense.state_dict())
    assert_close(layer(x.movedim(-1, 1)).movedim(1, -1), part(dense(x)))


def attend(reference, shapes=LEVELS):
    layer = nn.MultiScaleDeformableAttention(8, 2, 2)
    return layer(torch.ones(21, 1, 8), reference_points=torch.ones(reference), spatial_shapes=shapes)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: nn.MultiScaleDeformableAttention(10, 4), "num_heads"),
        (lambda: attend((1, 21, 2, 3)), "reference_points"),
        (lambda: attend((1, 20, 2, 2)), "reference_points"),
        (lambda: attend((1, 21, 2, 2), [[3, 7]]), "spatial_shapes"),
        (lambda: nn.DCNv3(10), "group"),
        (lambda: nn.DCNv3(norm_layer="GN"), "norm_layer"),
        (lambda: nn.DCNv3(dw_kernel_size=4), "dw_kernel_size"),
        (lambda: nn.DCNv3(8)(torch.ones(1, 8, 3, 3)), "NHWC with 8 channels"),
        (lambda: nn.DCNv4(8)(torch.ones(1, 12, 8)), "shape must be"),
    ],
)
def test_bad_arguments(call, message):
    with pytest.raises(ValueError, match=message):
        call()
