"""``trainable="layers"``, against the parameters of the PyTorch model that was exported."""

import io

import pytest
import torch
from support.onnx_graphs import DYNAMO
from support.peers import require
from torch import nn

import subpixel as sp

pytestmark = pytest.mark.filterwarnings("ignore")


def distinct(model):
    """Exporters merge equal tensors."""
    for tensor in model.state_dict().values():
        if tensor.is_floating_point():
            tensor.add_(0.01 * torch.rand_like(tensor))
    return model.eval()


def exported(model, inputs, dynamo=False, **options):
    if dynamo:
        return torch.onnx.export(model, inputs, verbose=False, **options).model_proto
    torch.onnx.export(model, inputs, file := io.BytesIO(), dynamo=False, **options)
    return file.getvalue()


def contents(tensors):
    """All values, however they are transposed or split."""
    return torch.cat([tensor.detach().flatten() for tensor in tensors]).sort().values


class Tiny(nn.Module):
    """Each kind of layer, among tables and frozen scales."""

    def __init__(self):
        super().__init__()
        frozen = require("torchvision").ops.FrozenBatchNorm2d(4)
        self.stem = nn.Sequential(nn.Conv2d(3, 4, 1, bias=False), frozen, nn.PReLU(4), nn.GroupNorm(2, 4))
        self.embed, self.norm, self.head = nn.Embedding(5, 4), nn.LayerNorm(4), nn.Linear(4, 1)
        self.attend, self.gain = nn.MultiheadAttention(4, 2, batch_first=True), nn.Parameter(torch.ones(4))
        for name, shape in {
            "positions": (1, 6, 4),
            "anchors": (1, 6, 1),
            "scale": (4,),
            "bins": (6,),
        }.items():
            self.register_buffer(name, torch.randn(shape))

    def forward(self, image, tokens):
        x = self.norm(self.stem(image).flatten(2).transpose(1, 2) + self.positions)
        words = self.embed(tokens) * self.scale
        x = self.attend(x, words, words)[0]
        x = self.gain * (x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6))
        return (self.head(x) + self.anchors)[..., 0].sigmoid() @ self.bins


@pytest.mark.parametrize(
    "options",
    [
        {"opset_version": 14},
        {"opset_version": 17, "do_constant_folding": False},
        pytest.param({"dynamo": True}, marks=[DYNAMO, pytest.mark.slow]),
    ],
    ids=str,
)
def test_only_layers_train_and_the_state_is_the_same(options):
    original, inputs = distinct(Tiny()), (torch.randn(2, 3, 2, 3), torch.tensor([[1, 4], [0, 2]]))
    file = exported(original, inputs, **options)
    everything, layers = sp.onnx.load(file), sp.onnx.load(file, trainable="layers")
    assert torch.equal(contents(layers.parameters()), contents(original.parameters()))
    assert len(contents(everything.parameters())) > len(contents(layers.parameters()))
    layers.load_state_dict(everything.state_dict())
    torch.testing.assert_close(layers(*inputs), original(*inputs))
    with pytest.raises(ValueError, match="trainable must be 'all' or 'layers', got True"):
        sp.onnx.load(file, trainable=True)


class Detector(nn.Module):
    def __init__(self):
        super().__init__()
        transformers = require("transformers")
        backbone = transformers.RTDetrResNetConfig(
            embedding_size=8, hidden_sizes=[8] * 4, depths=[1] * 4, layer_type="basic", out_indices=[2, 3, 4]
        )
        widths = dict.fromkeys(("encoder_hidden_dim", "encoder_ffn_dim", "d_model", "decoder_ffn_dim"), 16)
        heads = dict.fromkeys(("encoder_attention_heads", "decoder_attention_heads", "decoder_layers"), 2)
        channels = {"encoder_in_channels": [8] * 3, "decoder_in_channels": [16] * 3}
        config = transformers.RTDetrConfig(
            backbone_config=backbone, num_queries=5, num_labels=3, **widths, **heads, **channels
        )
        self.model = transformers.RTDetrForObjectDetection(config)
        for module in self.modules():  # or the features fade, and the best queries are a tie
            if isinstance(module, (nn.Conv2d, nn.Linear)):
                nn.init.kaiming_normal_(module.weight)

    def forward(self, pixel_values):
        result = self.model(pixel_values)
        return result.logits, result.pred_boxes


@pytest.mark.slow
@pytest.mark.parametrize(
    "options",
    [{"opset_version": 16, "do_constant_folding": False}, pytest.param({"dynamo": True}, marks=DYNAMO)],
    ids=str,
)
def test_rt_detr_trains_its_layers_but_not_its_anchors_tables_or_frozen_scales(options):
    original, image = distinct(Detector()), torch.randn(2, 3, 64, 64)
    file = exported(original, (image,), input_names=["pixel_values"], **options)
    everything, layers = sp.onnx.load(file), sp.onnx.load(file, trainable="layers")
    results, expected = layers(pixel_values=image), original(image)
    torch.testing.assert_close(results, expected, rtol=1e-4, atol=1e-5)
    for outputs in results, expected:
        sum(output.square().sum() for output in outputs).backward()

    # A file has no detach, so there the gradient reaches the layers that propose the queries too.
    detached = ("enc_output", "enc_bbox_head")
    trained = [
        w for name, w in original.named_parameters() if w.grad is not None or name.split(".")[2] in detached
    ]
    # Folding a BatchNorm into a convolution leaves a bias in place of its two vectors.
    norms = sum(module.num_features for module in original.modules() if isinstance(module, nn.BatchNorm2d))
    folded = norms if "dynamo" in options else 0
    assert len(contents(layers.parameters())) == len(contents(trained)) - folded
    assert len(contents(everything.parameters())) > len(contents(layers.parameters()))
    assert all(weight.grad is not None for weight in layers.parameters())
    if "dynamo" in options:  # the other exporter spells out the anchors of the 8², 4² and 2² cells
        assert (1, 84, 4) in [table.shape for table in layers.buffers()]
