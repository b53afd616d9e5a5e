"""The imported module: its parameters, training, and errors."""

import copy
import pickle

import numpy as np
import onnx
import pytest
import torch
from onnx import TensorProto, helper, numpy_helper
from onnx.helper import make_node
from support.onnx_graphs import DYNAMO, make_model, normal, run_onnxruntime
from support.peers import require
from torch.export import Dim

import subpixel as sp

X = normal(2, 3, 6, 5)


def constant(name, value):
    return make_node("Constant", [], [name], value=numpy_helper.from_array(np.asarray(value)))


@pytest.fixture
def network():
    """One initializer of ones is both a weight and a running variance, as exporters leave it."""
    nodes = [
        constant("conv.weight", normal(4, 3, 3, 3)),
        constant("scales", np.float32([1, 1, 2, 2])),
        make_node("Conv", ["x", "conv.weight"], ["a"], pads=[1] * 4),
        make_node("BatchNormalization", ["a", "ones", "shift", "mean", "ones"], ["b"], momentum=0.75),
        make_node("Clip", ["b", "low"], ["c"]),
        make_node("Resize", ["c", "", "scales"], ["features"], mode="linear"),
        make_node("Mul", ["features", "half"], ["d"]),
        make_node("Shape", ["d"], ["shape"]),
        make_node("Gather", ["shape", "zero"], ["batch"]),
        make_node("Unsqueeze", ["batch", "front"], ["batches"]),
        make_node("Concat", ["batches", "rest"], ["flat"], axis=0),
        make_node("Reshape", ["d", "flat"], ["e"]),
        make_node("ReduceMean", ["e", "last"], ["f"], keepdims=0),
        make_node("Cast", ["f"], ["g"], to=TensorProto.DOUBLE),
        make_node("MatMul", ["g", "head"], ["y"]),
    ]
    floats = {"ones": np.ones(4, np.float32), "shift": normal(4), "mean": normal(4, seed=1)}
    floats.update(low=np.float32([0]), half=np.float32(0.5), head=normal(4, 2).astype(np.float64))
    integers = {"zero": np.int64(0), "front": np.int64([0]), "rest": np.int64([4, -1]), "last": np.int64([2])}
    return make_model(nodes, {"x": X}, **floats, **integers)


def test_weights_are_parameters_and_nothing_else_is(network):
    model = sp.onnx.load(network)
    assert isinstance(model, torch.nn.Module) and not model.training
    assert {name for name, _ in model.named_parameters()} == {"conv_weight", "ones", "shift", "head"}
    assert set(model.state_dict()) == {"conv_weight", "ones", "shift", "head", "mean", "ones_"}


@pytest.mark.parametrize("shape", [(2, 3, 6, 5), (5, 3, 1, 9)])
def test_sizes_are_dynamic(network, shape, tmp_path):
    onnx.save(network, tmp_path / "model.onnx")
    (expected,) = run_onnxruntime(network, normal(*shape))
    for source in (
        network,
        network.SerializeToString(),
        tmp_path / "model.onnx",
        str(tmp_path / "model.onnx"),
    ):
        result = sp.onnx.load(source)(torch.tensor(normal(*shape)))
        torch.testing.assert_close(result, expected, rtol=1e-5, atol=1e-5)


def test_training_matches_the_same_network_in_pytorch(network):
    model, x = sp.onnx.load(network).train(), torch.tensor(X)
    conv, norm = torch.nn.Conv2d(3, 4, 3, padding=1, bias=False), torch.nn.BatchNorm2d(4, momentum=0.25)
    conv.weight.data, norm.bias.data = model.conv_weight.data.clone(), model.shift.data.clone()
    norm.running_mean, head = model.mean.clone(), torch.nn.Parameter(model.head.data.clone())

    def twin(x):
        features = torch.nn.functional.interpolate(norm(conv(x)).relu(), scale_factor=2, mode="bilinear")
        return (features / 2).mean((2, 3)).double() @ head

    pairs = [(model, model.parameters()), (twin, [conv.weight, norm.weight, norm.bias, head])]
    for function, parameters in pairs:
        optimizer = torch.optim.SGD(parameters, lr=0.1)
        for _ in range(3):
            optimizer.zero_grad()
            function(x).square().sum().backward()
            optimizer.step()
    model.eval()
    norm.eval()
    torch.testing.assert_close(model.ones_, norm.running_var)
    torch.testing.assert_close(model(x), twin(x), rtol=1e-4, atol=1e-5)
    assert not torch.equal(model.conv_weight, sp.onnx.load(network).conv_weight)


def test_it_pickles_copies_and_changes_type(network):
    model, x = sp.onnx.load(network), torch.tensor(X)
    for other in (pickle.loads(pickle.dumps(model)), copy.deepcopy(model)):
        assert torch.equal(other(x), model(x))
    expected = model(x)
    torch.testing.assert_close(model.double()(x.double()), expected, rtol=1e-5, atol=1e-5)
    assert model.to("meta")(x.double().to("meta")).shape == (2, 2)


@DYNAMO
def test_it_exports_again_with_dynamic_sizes(network):
    shapes = ((dict.fromkeys((0, 2, 3), Dim.DYNAMIC),),)
    again = torch.onnx.export(sp.onnx.load(network), (torch.tensor(X),), dynamic_shapes=shapes, verbose=False)
    results = (run_onnxruntime(model, normal(3, 3, 4, 9)) for model in (again.model_proto, network))
    torch.testing.assert_close(*results, rtol=1e-5, atol=1e-5)


def test_it_stops_at_named_tensors_even_before_unsupported_nodes(network):
    network.graph.node[-1].op_type = "Mystery"
    model = sp.onnx.load(network, outputs=["features", "shape", "a"])
    features, shape, a = model(torch.tensor(X))
    assert (features.shape, shape.tolist(), a.shape) == ((2, 4, 12, 10), [2, 4, 12, 10], (2, 4, 6, 5))
    assert "head" not in model.state_dict()
    with pytest.raises(ValueError, match="none called \\['featurs'\\]"):
        sp.onnx.load(network, outputs=["featurs"])
    with pytest.raises(TypeError, match="outputs must be a list"):
        sp.onnx.load(network, outputs="a")


def test_weights_that_an_exporter_merged_train_apart():
    nodes = [make_node("Identity", ["a"], ["b"]), make_node("Mul", ["x", "a"], ["z"])]
    model = sp.onnx.load(
        make_model([*nodes, make_node("Add", ["z", "b"], ["y"])], {"x": X}, a=normal(5)), trainable="all"
    )
    assert model.a.data_ptr() != model.b.data_ptr() and len(list(model.parameters())) == 2


def test_the_numbers_of_a_formula_are_not_weights():
    nodes = [constant("three", np.float32([3])), constant("gain", np.float32([1.25]))]
    nodes += [make_node("Add", ["x", "three"], ["a"]), make_node("Mul", ["a", "gain"], ["b"])]
    nodes += [make_node("Add", ["b", "mask"], ["y"])]
    model = sp.onnx.load(make_model(nodes, {"x": X}, mask=np.float32([0, -np.inf])), trainable="all")
    assert [name for name, _ in model.named_parameters()] == ["gain"]


def test_statistics_given_as_inputs_are_not_written():
    node = make_node("BatchNormalization", ["x", "w", "w", "mean", "variance"], ["y"])
    model = sp.onnx.load(make_model([node], {"x": X, "mean": normal(3), "variance": normal(3)}, w=normal(3)))
    mean = torch.ones(3)
    model.train()(torch.tensor(X), mean, mean)
    assert mean.tolist() == [1, 1, 1]


def test_dropout_follows_the_mode():
    model = sp.onnx.load(make_model([make_node("Dropout", ["x"], ["y"], ratio=0.75)], {"x": X}, opset=10))
    ones = torch.ones(4000)
    assert torch.equal(model(ones), ones)
    dropped = model.train()(ones)
    assert dropped.unique().tolist() == [0, 4] and abs(dropped.mean() - 1) < 0.1


def test_local_functions_are_inlined():
    body, opsets = [make_node("Add", ["a", "a"], ["b"])], [helper.make_opsetid("", 19)]
    model = make_model([make_node("Twice", ["x"], ["y"], domain="mine")], {"x": X})
    model.functions.append(helper.make_function("mine", "Twice", ["a"], ["b"], body, opsets))
    model.opset_import.append(helper.make_opsetid("mine", 1))
    assert sp.onnx.load(model)(torch.ones(1)).item() == 2


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("name", "opset"),
    [
        ("shufflenet_v2_x0_5", 10),
        pytest.param("mobilenet_v3_small", 14, marks=pytest.mark.slow),
        pytest.param("convnext_tiny", 20, marks=pytest.mark.slow),
        pytest.param("swin_t", 17, marks=pytest.mark.slow),
    ],
)
def test_torchvision_models(name, opset, tmp_path):
    original, x = (
        require("torchvision").models.get_model(name, num_classes=5).eval(),
        torch.randn(2, 3, 64, 64),
    )
    torch.onnx.export(original, (x,), tmp_path / "model.onnx", dynamo=False, opset_version=opset)
    torch.testing.assert_close(sp.onnx.load(tmp_path / "model.onnx")(x), original(x), rtol=1e-4, atol=1e-5)


def test_everything_unsupported_is_in_one_error():
    nodes = [
        make_node("Det", ["x"], ["a"]),
        make_node("Det", ["a"], ["b"]),
        make_node("Relu", ["b"], ["c"], domain="com.example"),
        make_node("Relu", ["c"], ["d"], slope=2.0),
        make_node("Resize", ["d", "", "scales"], ["e"], mode="sinc"),
        make_node("Resize", ["e", "", "scales"], ["f"], antialias=1),
        make_node("DeformConv", ["f", "cube", "f"], ["g"]),
        make_node("Gelu", ["g"], ["h"]),
        make_node("Flatten", ["h"], ["i"], axis="one"),
        make_node("Concat", ["i"], ["j"]),
        make_node("Cast", ["j"], ["y"], to=TensorProto.STRING),
    ]
    with pytest.raises(NotImplementedError) as raised:
        sp.onnx.load(make_model(nodes, {"x": X}, scales=normal(4), cube=normal(1, 1, 2, 2, 2, 2)))
    assert str(raised.value).split("\n  - ")[1:] == [
        "Cast with to=STRING",
        "Concat with no attribute axis",
        "DeformConv with 4 spatial axes",
        "Flatten with attribute axis of type STRING",
        "Relu with attribute slope",
        "Resize with mode='sinc'",
        "operator Det (2 nodes)",
        "operator Gelu at opset 19",
        "operator com.example.Relu",
    ]


@pytest.mark.parametrize("opset", [5, 1000])
def test_opsets_out_of_range_are_refused(opset):
    with pytest.raises(NotImplementedError, match=f"opset {opset}"):
        sp.onnx.load(make_model([make_node("Relu", ["x"], ["y"])], {"x": X}, opset=opset))


def test_every_truncation_and_foreign_file_is_an_error(network, tmp_path):
    whole, path = network.SerializeToString(), tmp_path / "model.onnx"
    for length in range(len(whole)):
        with pytest.raises(ValueError, match="not an ONNX model, or is truncated"):
            sp.onnx.load(whole[:length])
    for content in (b"some text\n", pickle.dumps({"weight": 1})):
        path.write_bytes(content)
        with pytest.raises(ValueError, match=r"model\.onnx is not an ONNX model"):
            sp.onnx.load(path)
    with pytest.raises(FileNotFoundError):
        sp.onnx.load(tmp_path / "absent.onnx")
    with pytest.raises(TypeError, match="path_or_model"):
        sp.onnx.load(network.graph)


def test_malformed_graphs_are_errors(network):
    short = copy.deepcopy(network)
    short.graph.initializer[0].raw_data = b"1234"
    with pytest.raises(ValueError, match="cannot read tensor 'ones'"):
        sp.onnx.load(short)
    del network.graph.node[0]
    with pytest.raises(ValueError, match=r"no earlier node gives \['conv.weight'\]"):
        sp.onnx.load(network)


def test_names_are_only_names():
    names = ["forward", "training", "a.b", "a/b", "0", "print('x')"]
    model = make_model(
        [make_node("Sum", ["x", *names], ["y"])], {"x": X}, **dict.fromkeys(names, np.float32([1]))
    )
    module = sp.onnx.load(model, trainable="all")
    assert module(torch.zeros(1)).item() == len(list(module.parameters())) == 6


def test_bad_calls_name_the_input_or_the_node(network):
    model = sp.onnx.load(network)
    with pytest.raises(TypeError, match=r"takes the inputs \('x',\), got 0"):
        model()
    with pytest.raises(TypeError, match=r"input 'x' must be a torch\.Tensor"):
        model(X)
    with pytest.raises(RuntimeError, match="in the ONNX Conv node 'a'"):
        model(torch.ones(1, 2, 6, 6))


def test_inputs_go_by_name_too():
    names = ("a", "input.1", "b")
    nodes = [make_node("Concat", names, ["y"], axis=0)]
    model, (a, b, c) = sp.onnx.load(make_model(nodes, dict.fromkeys(names, X))), torch.arange(3.0)[:, None]
    assert model(b=c, a=a, **{"input.1": b}).tolist() == model(a, b, b=c).tolist() == [0, 1, 2]
    for arguments, keywords in ((a, b), {"c": c}), ((a, b, c), {"a": a}), ((a,), {"b": c}):
        with pytest.raises(
            TypeError, match=rf"takes the inputs .* the keywords \('{next(iter(keywords))}',\)"
        ):
            model(*arguments, **keywords)
    with pytest.raises(TypeError, match=r"model\(\*\*inputs\)"):
        model({"a": a})


def test_every_storage_can_still_be_resized(network):
    model, x = sp.onnx.load(network), torch.tensor(X)
    sp.onnx.backend.run_node(make_node("Neg", ["x"], ["y"]), [x])
    nodes = [make_node("Dropout", ["x"], ["y", "mask"], seed=1)]
    results = sp.onnx.load(make_model(nodes, {"x": X}, ["y", "mask", "w"], w=normal(2))).train()(x)
    tensors = [x, *results, *model.parameters(), *model.buffers()]
    assert [tensor.untyped_storage().resizable() for tensor in tensors] == [True] * 12


def test_backend_interface(network):
    backend = sp.onnx.backend
    assert backend.supports_device("CPU") and not backend.supports_device("TPU")
    assert backend.supports_device("CUDA") == torch.cuda.is_available()
    prepared, (expected,) = backend.prepare(network), run_onnxruntime(network, X)
    for results in (
        prepared.run([X]),
        prepared.run({"x": X}),
        prepared.run(X),
        backend.run_model(network, [X]),
    ):
        np.testing.assert_allclose(results["y"], expected.numpy(), rtol=1e-5)
    with pytest.raises(ValueError, match="device"):
        backend.prepare(network, "TPU")
    with pytest.raises(ValueError, match="keys"):
        prepared.run({"image": X})
