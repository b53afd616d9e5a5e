"""How a graph is read: its functions, the order of its nodes, its names and its file."""

import copy
import io
import os
import pickle
import random
import sys
import tracemalloc

import numpy as np
import onnx
import pytest
import torch
from onnx import AttributeProto, helper
from onnx.helper import make_node
from support.onnx_graphs import make_model, normal, run_onnxruntime
from support.peers import require

import subpixel as sp
from subpixel.onnx.functions import inlined

X = np.float32([-2, 3])


def call(function, input="x", output="y", **attributes):
    return make_node(function, [input], [output], domain="mine", **attributes)


def referring(node, **references):
    for name, referent in references.items():
        node.attribute.add(name=name, ref_attr_name=referent, type=AttributeProto.FLOAT)
    return node


def function(name, body, opset=19, **defaults):
    """From ``a`` to ``b``. An attribute of None has no default."""
    opsets = [helper.make_opsetid("", opset), helper.make_opsetid("mine", 1)]
    plain = [key for key, value in defaults.items() if value is None]
    protos = [helper.make_attribute(key, value) for key, value in defaults.items() if value is not None]
    return helper.make_function("mine", name, ["a"], ["b"], body, opsets, plain, protos)


def with_functions(nodes, *functions):
    model = make_model(nodes, {"x": X})
    model.functions.extend(functions)
    model.opset_import.append(helper.make_opsetid("mine", 1))
    return model


LEAKY = function("Leaky", [referring(make_node("LeakyRelu", ["a"], ["b"]), alpha="t")], t=0.5)
PASSING = [referring(call("Leaky", "a", "b"), t="u")]


@pytest.mark.parametrize(
    ("nodes", "outer", "expected"),
    [
        ([call("Leaky")], [], -1),
        ([call("Leaky", t=0.25)], [], -0.5),
        ([call("Leaky", output="z", t=0.25), call("Leaky", "z")], [], -0.25),
        ([call("Outer")], [function("Outer", [call("Leaky", "a", "b")], t=8.0)], -1),
        ([call("Outer")], [function("Outer", PASSING, u=2.0)], -4),
        ([call("Outer", u=3.0)], [function("Outer", PASSING, u=2.0)], -6),
        ([call("Outer", output="z", u=3.0), call("Outer", "z")], [function("Outer", PASSING, u=None)], -3),
        ([call("Outer")], [function("Outer", [make_node("Neg", ["a"], ["b"])], opset=17)], 2),
        ([call("Outer")], [function("Outer", [call("Leaky", "x", "b"), call("Leaky", "a", "x")])], -0.5),
    ],
)
def test_functions_have_their_defaults(nodes, outer, expected):
    model = with_functions(nodes, LEAKY, *outer)
    before = model.SerializeToString()
    assert sp.onnx.load(model)(torch.tensor(X))[0] == expected
    assert model.SerializeToString() == before


def test_a_default_reaches_a_call_in_a_subgraph():
    branch = helper.make_graph(
        [referring(call("Leaky", "a", "c"), t="u")], "", [], [onnx.ValueInfoProto(name="c")]
    )
    body = [make_node("If", ["a"], ["b"], then_branch=branch, else_branch=branch)]
    model = with_functions([call("Outer")], LEAKY, function("Outer", body, u=None))
    (choice,) = inlined(model).graph.node
    assert [branch.g.node[0].attribute[0].f for branch in choice.attribute] == [0.5, 0.5]


def test_a_function_that_calls_itself_is_an_error():
    with pytest.raises(ValueError, match="Outer calls itself"):
        sp.onnx.load(with_functions([call("Outer")], function("Outer", [call("Outer", "a", "b")])))


def diamond():
    nodes = [
        make_node("MatMul", ["x", "w"], ["a"]),
        make_node("Split", ["a"], ["b", "c"], axis=1, num_outputs=2),
    ]
    nodes += [make_node("Tanh", ["b"], ["d"]), make_node("Mul", ["c", "c"], ["e"])]
    model = make_model([*nodes, make_node("Sub", ["d", "e"], ["y"])], {"x": normal(2, 3)}, w=normal(3, 4))
    model.graph.output[0].type.tensor_type.elem_type = onnx.TensorProto.FLOAT
    return model


def test_nodes_may_come_in_any_order():
    model, x = diamond(), normal(2, 3)
    (expected,), nodes = run_onnxruntime(model, x), list(diamond().graph.node)
    for seed in range(20):
        del model.graph.node[:]
        model.graph.node.extend(random.Random(seed).sample(nodes, len(nodes)))
        torch.testing.assert_close(sp.onnx.load(model)(torch.tensor(x)), expected)


def test_a_model_that_onnxruntime_converted_to_float16_loads():
    model = require("onnxruntime.transformers.float16").convert_float_to_float16(
        diamond(), keep_io_types=True
    )
    assert model.graph.node[0].input[0] != "x"  # the Cast of the input comes later
    (expected,) = run_onnxruntime(model, normal(2, 3))
    result = sp.onnx.load(model)(torch.tensor(normal(2, 3)))
    torch.testing.assert_close(result, expected, rtol=2**-9, atol=2**-9)  # it rounds less often


@pytest.mark.parametrize(
    ("name", "message"), [("y", "from a cycle"), ("d", "from a cycle"), ("q", r"gives \['q'\] to node 'd'")]
)
def test_a_cycle_or_a_missing_input_is_an_error(name, message):
    model = diamond()
    model.graph.node[2].input[0] = name
    with pytest.raises(ValueError, match=message):
        sp.onnx.load(model)


def summing(names):
    stored = {name: np.float32([number]) for number, name in enumerate(names)}
    return make_model([make_node("Sum", ["x", *names], ["y"])], {"x": X}, **stored)


def chinese(count):
    return [f"权重{chr(0x4E00 + number)}" for number in range(count)]


def test_names_keep_the_letters_of_every_script():
    names = {
        "权重/0": "权重_0",
        "вес.1": "вес_1",
        "भार": "भार",
        "ｗ²": "w2",
        "٣": "_٣",
        "🙂": "_",
        "🙃": "__",
    }
    module = sp.onnx.load(summing(names))
    assert list(module.state_dict()) == list(names.values())
    assert torch.export.export(module, (torch.zeros(1),), strict=False).module()(torch.zeros(1)) == sum(
        range(7)
    )


@pytest.mark.parametrize("prefix", ["", "0."])
def test_keys_that_keep_only_ascii_still_load(prefix):
    old = {"权重": "__", "偏置": "___", "__": "____", "a.b": "a_b", "é": "_", "aéb": "a_b_"}
    module = pickle.loads(pickle.dumps(copy.deepcopy(sp.onnx.load(summing(old), trainable="all"))))
    parent = torch.nn.Sequential(module) if prefix else module
    for offset, keys in (10, old.values()), (20, list(module.state_dict())):
        state = {prefix + key: torch.tensor([offset + number]) for number, key in enumerate(keys)}
        parent.load_state_dict(state)
        assert [weight.item() for weight in module.parameters()] == list(range(offset, offset + 6))
    parent.load_state_dict({f"{prefix}__": torch.zeros(1)}, strict=False)  # in both spellings, so as it is
    assert [weight.item() for weight in module.parameters()] == [20, 21, 0, 23, 24, 25]
    with pytest.raises(RuntimeError, match=r'Missing key.*"(0\.)?é"'):
        parent.load_state_dict({prefix + key: torch.zeros(1) for key in old.values() if key != "_"})


def chain(count, operator, *others, **stored):
    nodes = [make_node(operator, [f"t{i}", *others], [f"t{i + 1}"]) for i in range(count)]
    return make_model(nodes[::-1], {"t0": X}, [f"t{count}"], **stored)


def steps(action):
    """How many lines of Python run."""
    count, previous = 0, sys.gettrace()

    def trace(*_):
        nonlocal count
        count += 1
        return trace

    sys.settrace(trace)
    try:
        action()
    finally:
        sys.settrace(previous)
    return count


@pytest.mark.parametrize(
    "make",
    [
        lambda count: summing(chinese(count)),
        lambda count: summing([chr(0x2800 + number) for number in range(count)]),  # no letters
        lambda count: chain(count, "BatchNormalization", *"wwww", w=normal(2)),
    ],
    ids=["letters", "symbols", "backwards with one statistic"],
)
def test_loading_takes_steps_in_proportion(make):
    few, many = make(50), make(250)
    sp.onnx.load(few)
    assert steps(lambda: sp.onnx.load(many, trainable="layers")) < 5.2 * steps(
        lambda: sp.onnx.load(few, trainable="layers")
    )


def test_a_file_beyond_the_format_is_refused_by_its_size(tmp_path):
    with (tmp_path / "model.onnx").open("wb") as file:
        file.truncate(2_500_000_000)
    tracemalloc.start()
    try:
        with pytest.raises(ValueError, match="it has 2,500,000,000 bytes"):
            sp.onnx.load(tmp_path / "model.onnx")
        assert tracemalloc.get_traced_memory()[1] < 10**6
    finally:
        tracemalloc.stop()


def test_no_more_external_data_is_read_than_a_tensor_holds(tmp_path):
    model = summing(["w"])
    onnx.external_data_helper.set_external_data(model.graph.initializer[0], "data")
    model.graph.initializer[0].ClearField("raw_data")
    (tmp_path / "data").write_bytes(np.float32([7, 8, 9]).tobytes())
    (tmp_path / "model.onnx").write_bytes(model.SerializeToString())
    assert sp.onnx.load(tmp_path / "model.onnx").w.tolist() == [7]
    model.graph.initializer[0].external_data.add(key="length", value="12")
    (tmp_path / "model.onnx").write_bytes(model.SerializeToString())
    with pytest.raises(ValueError, match="said to have 12 bytes, but its shape takes 4"):
        sp.onnx.load(tmp_path / "model.onnx")


def saved(value):
    torch.save(value, file := io.BytesIO())
    return file.getvalue()


@pytest.mark.parametrize(
    ("source", "error", "message"),
    [
        (b"models/model.onnx", ValueError, "looks like a path.*os.fsdecode"),
        ("模型".encode(), ValueError, "looks like a path"),
        (b"", ValueError, "it is empty"),
        (saved({}), ValueError, "torch.save"),
        (b"version https://git-lfs.github.com/spec/v1\n", ValueError, "git lfs pull"),
        (b"<!DOCTYPE html>", ValueError, "web page"),
        (str(diamond()).encode(), ValueError, "text format"),
        (str(diamond()), ValueError, "holds a file's content"),
        ("file://model.onnx", FileNotFoundError, "is a URL"),
        (io.BytesIO(), TypeError, r"read\(\)"),
        (bytearray(1), TypeError, r"bytes\(\)"),
        (diamond().graph, TypeError, "whole model"),
    ],
    ids=lambda value: type(value).__name__,
)
def test_what_is_mistaken_for_a_model_is_named(source, error, message):
    with pytest.raises(error, match=message):
        sp.onnx.load(source)


def test_a_path_object_may_hold_bytes(tmp_path):
    onnx.save(diamond(), tmp_path / "model.onnx")
    (entry,) = os.scandir(os.fsencode(tmp_path))
    assert sp.onnx.load(entry).input_names == ("x",)
