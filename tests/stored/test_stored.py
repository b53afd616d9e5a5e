"""What earlier releases stored opens whole, and gives the results that it gave then."""

import functools
import operator
import pickle
from pathlib import Path

import pytest
import torch
from support.peers import needs, require

import subpixel as sp
import subpixel.nn

FORMATS = sorted(Path(__file__).parent.glob("format-*"))
assert FORMATS

pytestmark = pytest.mark.parametrize("folder", FORMATS, ids=lambda folder: folder.name)


@pytest.fixture
def write():
    require("onnx")
    return require("stored.write")


@needs("numpy", "2.0")  # to read its pickles
def test_pickled_modules(folder, write):
    modules, calls = (
        torch.load(folder / "modules.pt", weights_only=False),
        torch.load(folder / "state_dicts.pt"),
    )
    assert {type(module).__name__ for module in modules.values()} >= {"DCNv3", "OnnxModule", "Upsample"}
    for name, module in modules.items():
        call = calls[name]
        torch.testing.assert_close(module(*call["inputs"]), call["result"], msg=name)
        torch.testing.assert_close(module.state_dict(), call["state"], rtol=0, atol=0)
        assert repr(pickle.loads(pickle.dumps(module))) == repr(module)
        assert module.train()(*call["inputs"]).shape == call["result"].shape


def test_state_dicts(folder, write):
    layers = write.layers()
    for name, call in torch.load(folder / "state_dicts.pt").items():
        module = layers[name][0].eval()
        module.load_state_dict(call["state"])
        torch.testing.assert_close(module(*call["inputs"]), call["result"], msg=name)


@needs("numpy", "2.0")
def test_a_pickled_parent_still_renames_old_keys(folder, write):
    parent = torch.load(folder / "modules.pt", weights_only=False)["DeformConv2dPack"]
    state = {
        key.replace("0.conv_offset", "0_offset"): value + 1 for key, value in parent.state_dict().items()
    }
    parent.load_state_dict(state)
    assert torch.equal(parent[0].conv_offset.bias, state["0_offset.bias"])


def test_pickled_functions(folder):
    functions = pickle.loads((folder / "functions.pickle").read_bytes())
    assert functions.pop("partial")(torch.ones(1, 1, 2, 2)).shape == (1, 1, 3, 4)
    assert len(functions) >= 12
    assert functions == {name: operator.attrgetter(name)(sp) for name in functions}


@needs("torch", "2.9")  # to read its archives
@pytest.mark.parametrize("name", ["forward", "backward"])
def test_exported_programs(folder, name, kernel_calls):
    results = torch.load(folder / "results.pt")
    found = torch.export.load(folder / f"{name}.pt2").module()(*results["inputs"])
    torch.testing.assert_close(found, results[name], rtol=1e-10, atol=1e-10)
    assert sum(key.endswith(name) for key in kernel_calls) >= 6


@needs("torch", "2.9")
def test_exported_options(folder):
    if folder.name == "format-1":
        pytest.skip("it had neither the sampler nor these modes of resize")
    inputs, expected = torch.load(folder / "results.pt")["options"]
    found = torch.export.load(folder / "options.pt2").module()(*inputs)
    torch.testing.assert_close(found, expected, rtol=1e-10, atol=1e-10)


@needs("numpy", "2.0")
def test_pickles_open_in_a_process_that_never_patched(folder, write, python):
    python("-c", f"import torch; torch.load({str(folder / 'modules.pt')!r}, weights_only=False)")


def test_onnx_files(folder, write):
    inputs, expected = torch.load(folder / "results.pt")["onnx"]
    torch.testing.assert_close(sp.onnx.load(folder / "exported.onnx")(*inputs), expected)


def test_store_state(folder):
    saved, store = torch.load(folder / "store.pt"), sp.distributed.KVStore()
    store.set_optimizer(functools.partial(torch.optim.Adam, lr=0.1))
    store.load_state_dict(saved["state"])
    for key, value in saved["pushes"].items():
        store.push(key, value)
        torch.testing.assert_close(store.pull(key), saved["pulled"][key])
