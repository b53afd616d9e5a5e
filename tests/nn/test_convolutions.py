"""The convolution layers and Upsample, against the layers that they replace."""

import copy
import math
import pickle

import pytest
import torch
import torch.nn.functional as F
from support.modules import patched, randomise, with_gradients
from support.peers import require
from torch.testing import assert_close

from subpixel import nn

WINDOW = {"kernel_size": (3, 2), "stride": (2, 1), "padding": (1, 2), "dilation": (1, 2), "groups": 2}
PACKS = ["DeformConv2dPack", "ModulatedDeformConv2dPack"]


def randn(*shape):
    return torch.randn(*shape, dtype=torch.float64, requires_grad=True)


def assert_same_layer(ours, theirs, *inputs, **keywords):
    ours.load_state_dict(theirs.state_dict())
    results = [
        with_gradients(layer.double()(*inputs, **keywords), [*inputs, *layer.parameters()])
        for layer in (ours, theirs)
    ]
    assert_close(*results)


def test_deform_conv_is_torchvisions_from_the_same_seed():
    theirs = require("torchvision").ops.DeformConv2d
    torch.manual_seed(3)
    expected = theirs(6, 4, **WINDOW)
    torch.manual_seed(3)
    layer = nn.DeformConv2d(6, 4, **WINDOW)
    assert_close(layer.state_dict(), expected.state_dict())
    assert_same_layer(layer, expected, randn(2, 6, 7, 6), randn(2, 36, 4, 8), randn(2, 18, 4, 8))


@pytest.mark.parametrize("name", PACKS)
def test_packs_load_mmcv_checkpoints(name):
    require("mmcv")
    with patched():
        theirs = randomise(getattr(require("mmcv.ops"), name)(6, 4, **WINDOW, deform_groups=3))
        assert_same_layer(getattr(nn, name)(6, 4, **WINDOW, deformable_groups=3), theirs, randn(2, 6, 7, 6))


def test_modulated_pack_splits_its_prediction():
    layer, x = randomise(nn.ModulatedDeformConv2dPack(4, 3, 3, padding=1)).double(), randn(2, 4, 5, 5)
    predicted = layer.conv_offset(x)
    expected = require("torchvision").ops.deform_conv2d(
        x, predicted[:, :18], layer.weight, layer.bias, padding=1, mask=predicted[:, 18:].sigmoid()
    )
    assert_close(layer(x), expected)


@pytest.mark.parametrize(
    ("name", "share", "bound"), [(PACKS[0], 1.0, math.sqrt(6 / 72)), (PACKS[1], 0.5, 1 / math.sqrt(144))]
)
def test_fresh_packs(name, share, bound):
    layer, x = getattr(nn, name)(16, 32, 3, padding=1, groups=2), torch.randn(1, 16, 4, 4)
    assert 0.98 * bound < layer.weight.abs().max() <= bound
    assert_close(layer(x), share * F.conv2d(x, layer.weight, padding=1, groups=2))


@pytest.mark.parametrize("name", PACKS)
@pytest.mark.parametrize("copy_of", [lambda m: m, copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m))])
def test_packs_load_old_key_names(name, copy_of):
    def network():
        block = torch.nn.Module()
        block.conv2 = getattr(nn, name)(2, 2, 3)
        return torch.nn.Sequential(block, getattr(nn, name)(2, 2, 1))

    expected = randomise(network()).state_dict()
    old = {key.replace(".conv_offset", "_offset"): value for key, value in expected.items()}
    assert {"0.conv2_offset.weight", "1_offset.bias"} <= old.keys()
    model = copy_of(network())
    model.load_state_dict(old)
    assert_close(model.state_dict(), expected)
    assert "1_offset.bias" in old


@pytest.mark.parametrize(
    "build",
    [
        lambda **layout: nn.DeformConv2dPack(4, 6, 3, 2, 1, **layout),
        lambda **layout: nn.ModulatedDeformConv2dPack(4, 6, 3, 2, 1, **layout),
        lambda **layout: nn.ConvTranspose2d(4, 6, 3, 2, 1, **layout),
        lambda **layout: nn.Upsample((7, 3), mode="bicubic", **layout),
    ],
)
def test_channels_last(build):
    first, last, x = build().double(), build(data_format="NHWC").double(), randn(2, 4, 5, 6)
    last.load_state_dict((randomise(first) if first.state_dict() else first).state_dict())
    assert_close(last(x.movedim(1, -1)), first(x).movedim(1, -1))


def test_conv_transpose_is_torchs():
    arguments = (4, 6, (3, 2), (2, 3), (1, 0), (1, 2), 2, True, (1, 2))
    ours, theirs = nn.ConvTranspose2d(*arguments), torch.nn.ConvTranspose2d(*arguments)
    assert_same_layer(ours, theirs, randn(2, 4, 3, 4))
    assert_same_layer(ours, theirs, randn(4, 3, 4))
    assert_same_layer(ours, theirs, randn(2, 4, 3, 4), output_size=(5, 13))
    assert_same_layer(ours, theirs, randn(2, 4, 3, 4), output_size=torch.Size((2, 6, 6, 12)))


@pytest.mark.parametrize("activation", ["relu", "ReLU", torch.relu, torch.nn.ReLU()])
def test_activation_follows_the_bias(activation):
    layer, x = nn.ConvTranspose2d(2, 3, 2, activation=activation), torch.randn(2, 2, 3, 3)
    assert_close(layer(x), F.conv_transpose2d(x, layer.weight, layer.bias).relu())


@pytest.mark.parametrize(
    ("options", "kernel"),
    [
        ({"input_size": (2, 2), "output_size": (28, 28)}, (27, 27)),
        ({"input_size": (3, 4), "output_size": (8, 9), "stride": 2, "padding": [1, 0, 0, 0]}, (5, 3)),
        ({"input_size": (3, 3), "output_size": (10, 9), "stride": 2, "dilation": 2}, (3, 3)),
    ],
)
def test_kernel_size_is_inferred(options, kernel):
    layer = nn.ConvTranspose2d(2, 3, **options)
    assert layer.weight.shape == (2, 3, *kernel)
    assert layer(torch.randn(1, 2, *options["input_size"])).shape == (1, 3, *options["output_size"])


@pytest.mark.parametrize(
    ("shape", "arguments"),
    [
        ((2, 3, 5), (None, 2.5, "linear")),
        ((2, 3, 4, 5), (None, (2, 3))),
        ((2, 3, 4, 5), ((7, 6), None, "bicubic", True)),
        ((2, 3, 4, 5), (None, 1.7, "bilinear", False, True)),
        ((1, 2, 3, 4, 3), (5, None, "trilinear")),
    ],
)
def test_upsample_is_torchs(shape, arguments):
    assert_same_layer(nn.Upsample(*arguments), torch.nn.Upsample(*arguments), randn(*shape))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: nn.DeformConv2d(4, 6, 3, groups=4), "groups must be a divisor of out_channels"),
        (lambda: nn.DeformConv2d(4, 6, 0), "kernel_size"),
        (lambda: nn.DeformConv2d(4, 6, 3, convention="caffe"), "convention"),
        (lambda: nn.DeformConv2d(2, 4, 1)(torch.ones(1, 4, 2, 2), torch.ones(1, 2, 2, 2)), "2 channels"),
        (lambda: nn.DeformConv2dPack(4, 6, 3, deform_groups=3), "deform_groups"),
        (lambda: nn.DeformConv2dPack(4, 6, 3, padding=(0, 1, 0, 1)), "padding"),
        (lambda: nn.DeformConv2dPack(4, 6, 3, deform_groups=2, deformable_groups=2), "not both"),
        (lambda: nn.ConvTranspose2d(2, 2, output_size=5), "give kernel_size"),
        (lambda: nn.ConvTranspose2d(2, 2, input_size=9, output_size=5), "output_size must be at least"),
        (lambda: nn.ConvTranspose2d(2, 2, 3, input_size=2, output_size=9), "output_size must be from"),
        (lambda: nn.ConvTranspose2d(2, 2, 3, 2, 0, 1, output_size=9), "not both"),
        (lambda: nn.ConvTranspose2d(2, 2, 3, activation="rectify"), "activation"),
        (lambda: nn.ConvTranspose2d(2, 2, 3, padding_mode="reflect"), "padding_mode"),
        (lambda: nn.Upsample(2, data_format="CHW"), "data_format"),
    ],
)
def test_bad_arguments(call, message):
    with pytest.raises(ValueError, match=message):
        call()
