"""The convolution layers for signals and volumes, and flow-guided alignment."""

import pytest
import torch
import torch.nn.functional as F
from support.convolutions import by_grid_sample
from support.modules import randomise, with_gradients
from support.peers import require

from subpixel import nn

every_rank = pytest.mark.parametrize("rank", [1, 3])


def image(rank, channels=4):
    return torch.randn(2, channels, *(5, 4, 6)[:rank], dtype=torch.float64, requires_grad=True)


@every_rank
def test_the_plain_layer_starts_as_pytorchs_convolution(rank):
    layers = []
    for kind in getattr(nn, f"DeformConv{rank}d"), getattr(torch.nn, f"Conv{rank}d"):
        torch.manual_seed(0)
        layers.append(kind(4, 6, (3, 1, 2)[:rank], 2, 1, groups=2, dtype=torch.float64))
    x = image(rank)
    expected = layers[1](x)
    offset = x.new_zeros(2, rank * layers[0].weight[0, 0].numel(), *expected.shape[2:])
    torch.testing.assert_close(layers[0](x, offset), expected)


@every_rank
@pytest.mark.parametrize("modulated", [False, True])
def test_a_pack_convolves_with_what_it_predicts(rank, modulated, kernel_calls):
    kind = getattr(nn, f"{'Modulated' * modulated}DeformConv{rank}dPack")
    layer, x = kind(4, 6, 2, 2, 1, deform_groups=2, dtype=torch.float64), image(rank)
    plain = getattr(F, f"conv{rank}d")(x, layer.weight, None, 2, 1)
    torch.testing.assert_close(layer(x), plain / 2 if modulated else plain)

    predicted, count = randomise(layer).conv_offset(x), rank * 2 * 2**rank
    mask = predicted[:, count:].sigmoid() if modulated else None
    expected = by_grid_sample(x, predicted[:, :count], layer.weight, layer.bias, 2, 1, mask=mask)
    leaves = [x, *layer.parameters()]
    torch.testing.assert_close(with_gradients(layer(x), leaves), with_gradients(expected, leaves))
    assert kernel_calls[f"cpu.deform_conv{rank}d.backward"]


@every_rank
def test_same_padding_with_channels_last(rank):
    kind, kernel = getattr(nn, f"ModulatedDeformConv{rank}dPack"), (2, 1, 3)[:rank]
    layer, x = randomise(kind(4, 6, kernel, padding="same", data_format="NHWC").double()), image(rank)
    sides, predictor = (0, 1, 0, 0, 1, 1)[: 2 * rank], layer.conv_offset
    predicted = predictor(F.pad(x, (1, 1, 0, 0, 0, 1)[-2 * rank :]))
    offset, logits = predicted.tensor_split([predictor.out_channels // (rank + 1) * rank], 1)
    expected = by_grid_sample(x, offset, layer.weight, layer.bias, padding=sides, mask=logits.sigmoid())
    torch.testing.assert_close(layer(x.movedim(1, -1)), expected.movedim(1, -1))


@every_rank
def test_bad_arguments_are_named(rank):
    kind = getattr(nn, f"DeformConv{rank}dPack")
    with pytest.raises(ValueError, match="kernel_size"):
        kind(4, 6, (3, 3))
    with pytest.raises(ValueError, match="opposite sides"):
        kind(4, 6, 3, padding=(0, 1) * rank)
    with pytest.raises(ValueError, match="input has shape"):
        kind(4, 6, 3)(torch.zeros(1, 4, 5, 5))


def aligned_by_torchvision(state, x, extra, flows, limit):
    """From a checkpoint alone. Each half of the channels is convolved by itself, around its own flow."""
    hidden = torch.cat([extra, *flows], 1)
    for index in (0, 2, 4, 6):
        hidden = F.conv2d(hidden, *[state[f"conv_offset.{index}.{p}"] for p in ("weight", "bias")], padding=1)
        hidden = F.leaky_relu(hidden, 0.1) if index < 6 else hidden
    *residues, logits = hidden.chunk(3, 1)
    total = state["bias"][:, None, None]
    for half, weight, residue, mask, flow in zip(
        x.chunk(2, 1), state["weight"].chunk(2, 1), residues, logits.sigmoid().chunk(2, 1), flows, strict=True
    ):
        offset = limit * residue.tanh().unflatten(1, (-1, 2)) + flow[:, None, [1, 0]]
        convolve = require("torchvision").ops.deform_conv2d
        total = total + convolve(half, offset.flatten(1, 2), weight, padding=1, mask=mask)
    return total


@pytest.mark.parametrize("data_format", ["NCHW", "NHWC"])
def test_alignment_matches_a_composition_over_torchvision(data_format, kernel_calls):
    layer = nn.SecondOrderDeformableAlignment(
        8, 4, 3, padding=1, deformable_groups=4, max_residue_magnitude=2, data_format=data_format
    )
    layer, inputs = randomise(layer.double(), std=0.1), [image(2, channels) for channels in (8, 12, 2, 2)]
    expected = aligned_by_torchvision(dict(layer.named_parameters()), *inputs[:2], inputs[2:], 2)
    axis, leaves = data_format.index("C"), [*inputs, *layer.parameters()]
    actual = layer(*[x.movedim(1, axis) for x in inputs]).movedim(axis, 1)
    torch.testing.assert_close(with_gradients(actual, leaves), with_gradients(expected, leaves))
    assert kernel_calls["cpu.deform_conv2d.backward"]


def test_alignment_has_the_checkpoint_of_basicvsr_plus_plus():
    layer = nn.SecondOrderDeformableAlignment(128, 64, 3, padding=1, deform_groups=16)
    expected = {"weight": (64, 128, 3, 3), "bias": (64,)}
    for index, inputs, outputs in (0, 196, 64), (2, 64, 64), (4, 64, 64), (6, 64, 432):
        expected[f"conv_offset.{index}.weight"] = (outputs, inputs, 3, 3)
        expected[f"conv_offset.{index}.bias"] = (outputs,)
    assert {name: value.shape for name, value in layer.state_dict().items()} == expected


def test_fresh_alignment_follows_the_flows_x_first():
    layer = nn.SecondOrderDeformableAlignment(2, 1, 1, deform_groups=2).double()
    x, flows = image(2, 2), torch.eye(2).double()[:, None, :, None, None].expand(2, 2, 2, 5, 4)
    moved = torch.cat([F.pad(x[:, :1], (-1, 1)), F.pad(x[:, 1:], (0, 0, -1, 1))], 1)
    torch.testing.assert_close(layer(x, image(2, 3), *flows), F.conv2d(moved, layer.weight) / 2)


def test_alignment_names_bad_arguments():
    with pytest.raises(ValueError, match="deform_groups"):
        nn.SecondOrderDeformableAlignment(6, 3, 3, padding=1, deform_groups=3)
    with pytest.raises(ValueError, match="stride"):
        nn.SecondOrderDeformableAlignment(6, 3, 3, 2, 1, deform_groups=2)
    layer = nn.SecondOrderDeformableAlignment(6, 3, 3, padding=1, deform_groups=2).double()
    with pytest.raises(ValueError, match="extra_feat"):
        layer(*[image(2, channels) for channels in (6, 6, 2, 2)])
    with pytest.raises(ValueError, match="flow_2"):
        layer(*[image(2, channels) for channels in (6, 9, 2, 3)])
