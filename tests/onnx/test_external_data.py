"""Tensors in files beside the model: where those may lie, and how much of them is read."""

import os
from pathlib import Path

import numpy as np
import onnx
import pytest
import torch
from onnx import TensorProto, helper, numpy_helper
from onnx.helper import make_node
from support.onnx_graphs import make_model

import subpixel as sp

X = np.float32([1, 2])
DATA = np.float32([[1, 2], [10, 20], [100, 200], [1000, 2000], [7, 7]]).tobytes()
EXPECTED = [1112, 2224]
REFUSED = "cannot read tensor '.*': its external data is missing, short or outside"


def model_bytes(location="weights.bin", **entries):
    """It adds up an initializer, a Constant, a subgraph's initializer and a function's Constant."""

    def stored(name, row):
        tensor = TensorProto(name=name, data_type=TensorProto.FLOAT, dims=[2])
        tensor.data_location = TensorProto.EXTERNAL
        for key, value in {"location": location, "offset": 8 * row, **entries}.items():
            tensor.external_data.add(key=key, value=str(value))
        return tensor

    result = [helper.make_tensor_value_info("t", TensorProto.FLOAT, [2])]
    branch = helper.make_graph(
        [make_node("Add", ["x", "inner"], ["t"])], "b", [], result, [stored("inner", 2)]
    )
    nodes = [
        make_node("Constant", [], ["c"], value=stored("c", 1)),
        make_node("If", ["yes"], ["d"], then_branch=branch, else_branch=branch),
        make_node("Shift", ["d"], ["e"], domain="mine"),
        make_node("Sum", ["w", "c", "e"], ["y"]),
    ]
    model = make_model(nodes, {"x": X})
    model.graph.initializer.extend([stored("w", 0), numpy_helper.from_array(np.array(True), "yes")])
    body = [make_node("Constant", [], ["k"], value=stored("k", 3)), make_node("Add", ["a", "k"], ["b"])]
    model.functions.append(helper.make_function("mine", "Shift", ["a"], ["b"], body, model.opset_import))
    model.opset_import.append(helper.make_opsetid("mine", 1))
    return model.SerializeToString()


def write(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content)
    return path


def link(path, target):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.symlink_to(os.path.relpath(target, path.parent))
    return path


def result_of(path):
    return sp.onnx.load(path)(torch.tensor(X)).tolist()


def cache(root, folder="", location="weights.bin"):
    """The path of a model in a snapshot of the Hugging Face cache."""
    repository = root / "models--owner--name"
    snapshot = repository / "snapshots" / "main" / folder
    link(Path(os.path.normpath(snapshot / location)), write(repository / "blobs" / "data", DATA))
    return link(snapshot / "model.onnx", write(repository / "blobs" / "model", model_bytes(location)))


def test_data_is_read_from_the_folder_of_the_model(tmp_path, monkeypatch):
    path = write(tmp_path / "model.onnx", model_bytes())
    write(tmp_path / "weights.bin", DATA)
    assert result_of(path) == EXPECTED
    monkeypatch.chdir(tmp_path)
    with pytest.raises(ValueError, match="load the model by its path"):
        sp.onnx.load(onnx.load(path, load_external_data=False))


def test_data_may_have_a_second_hard_link_or_be_a_link_within_the_folder(tmp_path):
    os.link(
        write(tmp_path / "elsewhere", DATA),
        write(tmp_path / "a" / "model.onnx", model_bytes()).parent / "real",
    )
    link(tmp_path / "a" / "weights.bin", tmp_path / "a" / "real")
    assert result_of(tmp_path / "a" / "model.onnx") == EXPECTED


@pytest.mark.parametrize(
    ("folder", "location"),
    [("", "weights.bin"), ("onnx", "weights.bin"), ("onnx", "./parts/0"), ("onnx", "../weights.bin")],
)
def test_a_snapshot_of_the_hugging_face_cache_loads(tmp_path, monkeypatch, folder, location):
    path = cache(tmp_path / "hub", folder, location)
    linked = link(tmp_path / "linked", path.parent) / path.name
    monkeypatch.chdir(path.parent)
    assert result_of(path) == result_of(linked) == result_of(path.name) == EXPECTED


@pytest.mark.parametrize("moved", [["data"], ["data", "model"]])
def test_blobs_may_link_on_to_the_store_that_the_cache_shares(tmp_path, moved):
    path = cache(tmp_path)
    for name in moved:
        blob = tmp_path / "models--owner--name" / "blobs" / name
        shared = write(tmp_path / "blobs" / name[:2] / name, blob.read_bytes())
        blob.unlink()
        link(blob, shared)
    with pytest.raises(ValueError, match="leads out of the folder"):
        sp.onnx.load(path)
    write(tmp_path / "blobs" / ".huggingface-shared-blobs", b"1\n")
    assert result_of(path) == EXPECTED


@pytest.mark.parametrize("cached", [False, True])
@pytest.mark.parametrize(
    "fault", ["missing", "short", "folder", "parent", "absolute", "link", "linked folder"]
)
def test_data_that_is_missing_or_elsewhere_is_an_error(tmp_path, fault, cached):
    path = cache(tmp_path) if cached else write(tmp_path / "a" / "model.onnx", b"")
    write(tmp_path / "blobs" / ".huggingface-shared-blobs", b"1\n")
    outside, location = write(tmp_path / "outside" / "data", DATA), "other"
    if fault == "short":
        write(path.with_name(location), DATA[:31])
    elif fault == "folder":
        path.with_name(location).mkdir()
    elif fault == "parent":
        location = os.path.relpath(outside, path.parent)
    elif fault == "absolute":
        location = write(path.with_name(location), DATA)
    elif fault == "link":
        link(path.with_name(location), link(path.resolve().with_name("hop"), outside))
    elif fault == "linked folder":
        location = link(path.with_name(location), outside.parent).name + "/data"
    with pytest.raises(ValueError, match=REFUSED):
        sp.onnx.load(write(path, model_bytes(location)))


@pytest.mark.parametrize("entries", [{"offset": -8}, {"offset": 2**70}, {"offset": "x"}, {"length": 12}])
def test_a_bad_offset_or_length_is_an_error(tmp_path, entries):
    write(tmp_path / "weights.bin", DATA)
    with pytest.raises(ValueError, match=REFUSED):
        sp.onnx.load(write(tmp_path / "model.onnx", model_bytes(**entries)))
