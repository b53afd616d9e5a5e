"""Which tensors train, against the parameters of the PyTorch model that was exported."""

import io
import pickle

import numpy as np
import onnx
import pytest
import torch
from onnx.helper import make_node
from support.onnx_graphs import DYNAMO, make_model, normal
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
    everything, layers = (sp.onnx.load(file, trainable=which) for which in ("all", "layers"))
    assert torch.equal(contents(sp.onnx.load(file).parameters()), contents(original.parameters()))
    assert torch.equal(contents(layers.parameters()), contents(original.parameters()))
    assert len(contents(everything.parameters())) > len(contents(layers.parameters()))
    layers.load_state_dict(everything.state_dict())
    torch.testing.assert_close(layers(*inputs), original(*inputs))
    with pytest.raises(ValueError, match="trainable must be 'learned', 'layers' or 'all', got True"):
        sp.onnx.load(file, trainable=True)


def gradients(module, *inputs):
    module.zero_grad()
    module(*inputs).square().sum().backward()
    return {name.replace(".", "_"): weight.grad for name, weight in module.named_parameters()}


def trained(module):
    return {name for name, _ in module.named_parameters()}


class Mixed(nn.Module):
    """Learned tensors outside layers, and fixed ones inside."""

    def __init__(self):
        super().__init__()
        self.conv, self.linear = nn.Conv2d(3, 4, 1), nn.Linear(4, 4)
        for name, value in {
            "gain": 1.5,
            "logit": 0.3,
            "ceiling": 0.9,
            "power": [2.5],
            "bound": [1.25],
        }.items():
            self.register_parameter(name, nn.Parameter(torch.tensor(value)))
        self.positions = nn.Parameter(torch.randn(1, 6, 4))
        for name, shape in {
            "blur": (3, 3, 1, 1),
            "table": (1, 6, 4),
            "basis": (4, 4),
            "mean": (3, 1, 1),
        }.items():
            self.register_buffer(name, torch.randn(shape), persistent=name != "blur")

    def forward(self, image):
        x = self.conv(nn.functional.conv2d(image - self.mean, self.blur)).flatten(2).transpose(1, 2)
        x = self.linear(x + self.positions) * self.gain @ self.basis * self.logit.exp() + self.table
        x = torch.clamp(x.tanh(), max=self.ceiling)
        x = torch.clamp(x.exp(), max=self.bound) / self.bound
        return x.pow(self.power).mean(1).pow(1 / self.power)


@pytest.fixture(scope="module")
def mixed():
    """The module, an input, and the file of the default exporter."""
    torch.manual_seed(0)
    original, image = Mixed().eval(), torch.randn(2, 3, 2, 3)
    return original, image, exported(original, (image,), dynamo=True, optimize=False)


@DYNAMO
def test_marked_parameters_have_the_names_and_gradients_of_the_original(mixed):
    original, image, file = mixed
    module = pickle.loads(pickle.dumps(sp.onnx.load(file)))
    torch.testing.assert_close(gradients(module, image), gradients(original, image))
    other = Mixed().eval()
    other.load_state_dict(
        original.state_dict() | {n: w.detach() + 0.1 for n, w in original.named_parameters()}
    )
    other.blur = original.blur
    module.load_state_dict({n.replace(".", "_"): w for n, w in other.named_parameters()}, strict=False)
    torch.testing.assert_close(module(image), other(image))


@DYNAMO
def test_marks_reach_what_the_optimizer_folded(mixed):
    original, image, _ = mixed
    found, expected = (
        gradients(sp.onnx.load(exported(original, (image,), True)), image),
        gradients(original, image),
    )
    # The file holds a transpose, a cast and an exponential in place of their arguments, and a reciprocal.
    assert len(found) == len(expected) + 1
    assert set(expected) - set(found) == {"linear_weight", "ceiling", "logit"}
    assert {"blur", "table", "basis", "mean"}.isdisjoint(found)
    for name in "gain", "bound", "positions", "conv_weight", "linear_bias":
        torch.testing.assert_close(found[name], expected[name])
    (transposed,) = (gradient for gradient in found.values() if gradient.shape == (4, 4))
    torch.testing.assert_close(transposed.T, expected["linear_weight"])
    torch.testing.assert_close(found["exp"] * original.logit.exp(), expected["logit"])


def test_without_marks_the_layers_train():
    original, image = Mixed().eval(), torch.randn(2, 3, 2, 3)
    module = sp.onnx.load(exported(original, (image,), do_constant_folding=False))
    found, expected = gradients(module, image), gradients(original, image)
    for name in "conv_weight", "conv_bias", "linear_weight", "linear_bias":
        torch.testing.assert_close(found.pop(name), expected[name])
    assert found.keys() == {"basis"}  # nothing tells this buffer from a linear layer


@pytest.mark.parametrize("frozen", [False, True])
def test_a_normalisation_without_weights_gains_none(frozen):
    layers = nn.Conv2d(3, 4, 1), nn.InstanceNorm2d(4), nn.LayerNorm(3, elementwise_affine=False)
    original = nn.Sequential(*layers[: 1 if frozen else 3]).eval()
    source = torch.jit.freeze(torch.jit.script(original)) if frozen else original
    module = sp.onnx.load(exported(source, (torch.randn(2, 3, 2, 3),)))
    assert torch.equal(contents(module.parameters()), contents(original.parameters()))


@DYNAMO
def test_a_state_without_the_learned_scalars_loads_whole(mixed):
    _, image, file = mixed
    before = sp.onnx.load(file, trainable="all")
    assert {"table", "basis", "blur", "mean"} < trained(before) and "gain" not in trained(before)
    assert before.state_dict().keys() == sp.onnx.load(file).state_dict().keys()
    before.table.data += 1
    before.conv_bias.data += 1
    earlier = {f"0.{name}": weight for name, weight in before.named_parameters()}
    parent = nn.Sequential(sp.onnx.load(file))
    parent[0].gain.data += 1
    parent.load_state_dict({"0.table": before.table}, strict=False)
    assert parent[0].gain == 2.5
    parent.load_state_dict(earlier)
    assert torch.equal(parent(image), before(image))

    current = parent.state_dict()
    for key in current.keys() - earlier.keys():
        del current[key]
    del earlier["0.table"]
    for damaged in current, earlier:
        with pytest.raises(RuntimeError, match=r'Missing key.*"0\.gain"'):
            parent.load_state_dict(damaged)


class Fresh(nn.Module):
    """Its tensors equal each other, or the numbers of its formulas, as they do before training."""

    def __init__(self):
        super().__init__()
        self.first, self.second = nn.LayerNorm(4), nn.LayerNorm(4)
        self.plain = nn.LayerNorm(4, elementwise_affine=False)
        self.gain, self.other = nn.Parameter(torch.tensor(2.0)), nn.Parameter(torch.tensor(2.0))

    def forward(self, x):
        x = self.second(self.first(x).sin() * self.gain).sin() * self.other
        return self.plain(self.second(x**2.0)).sin() * 2.0 + x * self.gain


@DYNAMO
def test_tensors_that_the_exporter_stored_once_train_apart():
    original, x = Fresh().eval(), torch.randn(3, 4)
    file = exported(original, (x,), True)
    module = sp.onnx.load(file)
    torch.testing.assert_close(gradients(module, x), gradients(original, x), rtol=1e-4, atol=1e-4)
    module.gain.data += 1
    original.gain.data += 1
    torch.testing.assert_close(module(x), original(x))

    # A state of the merged tensors gives what it gave, as the file does with those values.
    earlier = {"first_weight": torch.rand(4), "first_bias": torch.rand(4)}
    module.load_state_dict(earlier)
    for tensor in file.graph.initializer:
        if (key := tensor.name.replace(".", "_")) in earlier:
            tensor.raw_data = earlier[key].numpy().tobytes()
    file.graph.ClearField("metadata_props")
    torch.testing.assert_close(module(x), sp.onnx.load(file)(x))


def test_training_info_marks_what_it_updates():
    nodes = [make_node("MatMul", ["x", "w"], ["a"]), make_node("Exp", ["logit"], ["b"])]
    model = make_model(
        [*nodes, make_node("Mul", ["a", "b"], ["y"])], {"x": normal(2)}, w=normal(2, 2), logit=np.float32(0)
    )
    assert trained(sp.onnx.load(model)) == {"w"}
    model.training_info.add().update_binding.add(key="logit", value="new_logit")
    module, x = sp.onnx.load(model), torch.ones(2)
    torch.testing.assert_close(gradients(module, x), {"logit": 2 * module(x).square().sum().detach()})


def test_slopes_embeddings_and_layers_that_give_an_exponent_train():
    model = onnx.parser.parse_model("""
        <ir_version: 10, opset_import: ["": 18]>
        g (float[2] x, int64[3] tokens) => (float[2, 2] y)
        <float slope = {0.25}, float half = {0.5}, float[2, 2] w = {1, 2, 3, 4}, int64[1] one = {1},
         int64[1] end = {3}, float[2, 2] words = {5, 6, 7, 8}, float[2, 2] anchors = {1, 3, 5, 7}> {
            exponent = MatMul (x, w)
            rest = Slice (tokens, one, end)
            embedded = Gather (words, rest)
            best = ArgMax (x)
            anchor = Gather (anchors, best)
            sum = Sum (embedded, anchor, half)
            bent = PRelu (sum, slope)
            y = Pow (bent, exponent)
        }""")
    module = sp.onnx.load(model)
    found = gradients(module, torch.tensor([0.1, 0.2]), torch.tensor([0, 1, 0]))
    assert found.keys() == {"slope", "w", "words"} and all(x is not None for x in found.values())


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
    everything, layers = sp.onnx.load(file, trainable="all"), sp.onnx.load(file)
    results, expected = layers(pixel_values=image), original(image)
    torch.testing.assert_close(results, expected, rtol=1e-4, atol=1e-5)
    for outputs in results, expected:
        sum(output.square().sum() for output in outputs).backward()

    # A file has no detach, so there the gradient reaches the layers that propose the queries too.
    detached = ("enc_output", "enc_bbox_head")
    reached = [
        w for name, w in original.named_parameters() if w.grad is not None or name.split(".")[2] in detached
    ]
    # Folding a BatchNorm into a convolution leaves a bias in place of its two vectors.
    norms = sum(module.num_features for module in original.modules() if isinstance(module, nn.BatchNorm2d))
    folded = norms if "dynamo" in options else 0
    assert len(contents(layers.parameters())) == len(contents(reached)) - folded
    assert len(contents(everything.parameters())) > len(contents(layers.parameters()))
    assert all(weight.grad is not None for weight in layers.parameters())
    if "dynamo" in options:  # the other exporter spells out the anchors of the 8², 4² and 2² cells
        assert (1, 84, 4) in [table.shape for table in layers.buffers()]
