"""Every layer under ``torch.fx`` and the TorchScript exporter, and the arguments that users expect of it."""

import io
import pickle

import pytest
import torch
from support.modules import randomise
from support.peers import require
from torch import nn
from torch.testing import assert_close

import subpixel as sp

pytestmark = pytest.mark.filterwarnings("ignore")
PREDICTING = ("DeformConv2dPack", "ModulatedDeformConv2dPack")


class Parent(nn.Module):
    def __init__(self, layer, rest):
        super().__init__()
        self.layer, self.rest = layer, rest

    def forward(self, first):
        return self.layer(first, *self.rest)


def layers():
    require("onnx")
    found = require("stored.write").layers()
    found = {name: each for name, each in found.items() if not name.startswith(("imported", "FairMOT"))}
    assert {type(part).__name__ for layer, _ in found.values() for part in layer.modules()} >= set(
        sp.nn.__all__
    )
    return {
        name: (randomise(layer) if list(layer.parameters()) else layer, x)
        for name, (layer, x) in found.items()
    }


def test_fx_traces_each_layer_alone_and_inside_a_model():
    extraction = require("torchvision.models.feature_extraction")
    for name, (layer, (first, *rest)) in layers().items():
        parent = Parent(layer, rest).eval()
        traced = pickle.loads(pickle.dumps(torch.fx.symbolic_trace(parent)))
        alone = torch.fx.symbolic_trace(layer)
        extractor = extraction.create_feature_extractor(parent, ["layer"]).eval()
        found = traced(first), alone(first, *rest), extractor(first)["layer"]
        assert_close(found, (layer(first, *rest),) * 3, msg=name)


@pytest.mark.parametrize("opset", [11, 16])
def test_the_torchscript_exporter_with_a_dynamic_batch(opset):
    runtime = require("onnxruntime")
    for name, (layer, (first, *rest)) in layers().items():
        # The first is exported with the programs, and the node for the second has no antialiasing.
        if name in ("MultiScaleRoIAlign", "Upsample"):
            continue
        if name == "CorrelationPyramid" and opset < 12:
            continue
        parent, saved = Parent(layer, rest).eval(), io.BytesIO()
        dynamic = {"x": [0]} if not rest else None
        torch.onnx.export(
            parent,
            (first,),
            saved,
            dynamo=False,
            opset_version=opset,
            input_names=["x"],
            dynamic_axes=dynamic,
        )
        other = torch.randn(3, *first.shape[1:]) if dynamic else first.flip(0)
        (found,) = runtime.InferenceSession(saved.getvalue()).run(None, {"x": other.numpy()})
        assert_close(
            torch.from_numpy(found), parent(other), rtol=1e-4, atol=1e-4, msg=lambda m, n=name: f"{n}: {m}"
        )


@pytest.mark.parametrize(
    "name", ["DeformConv2d", *PREDICTING, "DCNv3", "DCNv4", "MultiScaleDeformableAttention"]
)
def test_dtype_and_device(name):
    arguments = (8, 8, 3) if "Conv" in name else (8,)
    for options in ({"dtype": torch.float64}, {"device": "meta", "dtype": torch.bfloat16}):
        kinds = {(p.dtype, p.device.type) for p in getattr(sp.nn, name)(*arguments, **options).parameters()}
        assert kinds == {(options["dtype"], options.get("device", "cpu"))}


@pytest.mark.parametrize("name", PREDICTING)
def test_same_padding(name):
    same, padded = (getattr(sp.nn, name)(2, 3, 3, 2, padding) for padding in ("same", 0))
    padded.load_state_dict(randomise(same).state_dict())
    x = torch.randn(1, 2, 5, 6)
    assert_close(same(x), padded(nn.functional.pad(x, (0, 1, 1, 1))))


def test_residual_is_identity_by_its_old_name():
    layer, (query, *rest) = layers()["MultiScaleDeformableAttention"]
    given, other = {"reference_points": rest[-2], "spatial_shapes": rest[-1]}, torch.randn_like(query)
    assert_close(layer.eval()(query, residual=other, **given), layer(query, **given) - query + other)
    with pytest.raises(TypeError, match="residual"):
        layer(query, identity=other, residual=other, **given)


@pytest.mark.parametrize("name", ["DCNv3", "DCNv4"])
def test_an_nchw_result_is_no_view(name):
    assert getattr(sp.nn, name)(4, data_format="NCHW")(torch.randn(1, 4, 3, 3))._base is None


def test_torchscript_refuses_what_the_original_lacks():
    with pytest.raises(NotImplementedError, match="antialias=True"):
        torch.jit.script(sp.nn.Upsample(4, mode="bilinear", antialias=True))
