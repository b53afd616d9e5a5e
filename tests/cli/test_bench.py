"""`subpixel bench` with real peers, on cut-down workloads. No time is judged."""

import dataclasses
import json
import os
import sys

import numpy as np
import pytest
import torch
from support.peers import OWN_BACKBONE, needs, require

from subpixel.bench import detectors, latency, memory, model, operators, runtimes
from subpixel.bench.plan import DETECTORS
from subpixel.bench.race import Pace
from subpixel.catalog import OPERATORS
from subpixel.cli import main

CPU = torch.device("cpu")
ONCE = Pace(rounds=1, turn=0, budget=0, fewest=1)
RUNTIMES = ["onnxruntime", "openvino"]
PEERS = {
    "deform_conv2d": ["torchvision", *RUNTIMES],
    "roi_align": ["torchvision", *RUNTIMES],
    "roi_align3d": ["grid_sample"],
    "resize": ["torch", *RUNTIMES],
    "interpolate": ["torch", *RUNTIMES],
    "conv_transpose2d": ["torch", *RUNTIMES],
    "deform_attention": ["grid_sample"],
    "deform_aggregate": ["grid_sample"],
}


def cut_down(workload):
    """A workload's channels and options, on a corner of its maps or a few of its boxes or queries."""
    case = workload.build()
    corner = np.s_[:, :9, :11] if case.data_format == "NHWC" else np.s_[..., :9, :11]
    cuts = dict.fromkeys(case.images, corner)
    options = dict(case.options)
    if case.operator.startswith("roi_align"):
        cuts = {"input": np.s_[:, :8], "boxes": np.s_[::40]}
    elif case.operator == "deform_attention":
        cuts = dict.fromkeys(("sampling_locations", "attention_weights"), np.s_[:, :20])
    for name in {"size", "sizes"} & set(options):
        options[name] = (4, 5) if options["antialias"] else (18, 22)
    arrays = {name: np.ascontiguousarray(array[cuts.get(name, ...)]) for name, array in case.arrays.items()}
    return dataclasses.replace(case, arrays=arrays, options=options)


@pytest.fixture(autouse=True)
def _one_round(monkeypatch):
    require("torchvision")
    monkeypatch.setattr(operators, "FULL", ONCE)
    monkeypatch.setattr(operators, "QUICK", ONCE)


@pytest.mark.parametrize(
    ("operator", "index"),
    [
        *(pytest.param("deform_conv2d", index, marks=needs("onnxruntime", "1.32")) for index in (5, 8)),
        *(("roi_align", index) for index in (0, 2)),
        ("roi_align3d", 0),
        *(("resize", index) for index in (0, 1, 2, 4)),
        ("interpolate", 1),
        *(("conv_transpose2d", index) for index in (1, 2, 5)),
        ("deform_attention", 0),
        ("deform_aggregate", 1),
    ],
)
def test_every_peer_computes_the_same_thing(operator, index):
    for name in RUNTIMES:
        if runtimes.why_missing(name):
            require(name)
    case = cut_down(OPERATORS[operator].workloads[index])
    for phase, peers in (("forward", PEERS[operator]), ("training", PEERS[operator][:1])):
        row = operators.measure(case, phase, CPU, absent=(), quick=True)
        assert row.left_out == {}
        assert set(row.seconds) == {"subpixel", "floor", *peers}
        assert row.layouts == (["NCHW", "channels-last"] if case.images else ["NCHW"])


def test_the_command_writes_tables_json_and_a_chart(tmp_path, monkeypatch, capsys, kernel_calls):
    record = OPERATORS["deform_conv2d"]
    small = tuple(load._replace(build=lambda load=load: cut_down(load)) for load in record.workloads)
    monkeypatch.setitem(OPERATORS, "deform_conv2d", record._replace(workloads=small))
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    figures, chart = tmp_path / "figures.json", tmp_path / "chart.png"
    words = ["--rows", "centernet", "--skip", "openvino", "--json", str(figures), "--chart", str(chart)]

    assert main(["bench", "deform_conv2d", *words]) == 0
    printed, report = capsys.readouterr().out, json.loads(figures.read_text())
    assert "Missing peer: onnxruntime" in printed
    assert f"torch: {torch.__version__.partition('+')[0]}" in printed
    forward, training = report["rows"]
    assert set(training["seconds"]) == {*forward["seconds"], "gradient penalty", "subpixel on JAX"}
    assert set(forward["seconds"]) == {"subpixel", "torchvision", "floor", "float16", "bfloat16"}
    assert 0 < training["memory"]["subpixel"]["NCHW"] < training["memory"]["limit"]["NCHW"]
    assert len(report["targets"]) == 9
    assert all(target["partial"] and target["label"] in printed for target in report["targets"])
    assert require("PIL.Image").open(chart).format == "PNG"
    assert kernel_calls["cpu.deform_conv2d.backward"]


def test_scratch_memory_is_the_peak_of_a_step():
    assert memory.scratch(lambda: np.ones(1 << 20).sum()) == pytest.approx(8 << 20, rel=0.01)


def test_telemetry_is_off_before_a_peer_is_imported(monkeypatch):
    names, seen = ("ORT_DISABLE_TELEMETRY", "OPENVINO_TELEMETRY_OPTOUT"), []
    for name in names:
        monkeypatch.setenv(name, "0")
    with monkeypatch.context() as patch:
        patch.setattr(runtimes.importlib, "import_module", lambda _: seen.extend(map(os.environ.get, names)))
        runtimes.load("openvino")
    assert seen == ["1", "1"]


def test_the_patched_model_runs_our_kernels_and_agrees(kernel_calls):
    row = model.measure(ONCE, CPU, side=64)
    assert row.left_out == {}
    assert set(row.seconds) == {"subpixel", "unpatched"}
    assert kernel_calls["cpu.deform_conv2d.backward"] == 13 * 2 * 2  # layers, layouts, steps


def test_a_small_detector_is_compared_and_timed(monkeypatch, kernel_calls):
    library = require("transformers")
    stages = library.ResNetConfig(
        embedding_size=8, hidden_sizes=[8] * 4, depths=[1] * 4, out_indices=[2, 3, 4]
    )
    sizes = {"d_model": 64, "num_queries": 8, "encoder_layers": 1, "decoder_layers": 2}
    config = library.DeformableDetrConfig(backbone_config=stages, **OWN_BACKBONE, **sizes)
    monkeypatch.setattr(detectors, "build", lambda title: library.DeformableDetrForObjectDetection(config))
    for phase in ("forward", "training"):
        row = detectors.measure(DETECTORS[0]._replace(size=(64, 96)), phase, ONCE, CPU)
        assert (row.left_out, set(row.seconds)) == ({}, {"subpixel", "unpatched"})
    assert kernel_calls == {"cpu.deform_attention.forward": 12, "cpu.deform_attention.backward": 6}


@pytest.mark.slow
def test_the_whole_detectors_agree(tmp_path):
    require("transformers")
    assert main(["bench", "--rows", "DETR", "--quick", "--json", str(tmp_path / "figures.json")]) == 0
    rows = json.loads((tmp_path / "figures.json").read_text())["rows"]
    assert [set(row["seconds"]) for row in rows] == [{"subpixel", "unpatched"}] * 4


def test_without_transformers_its_rows_say_so(monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "transformers", None)
    assert main(["bench", "model", "--rows", "RT-DETR", "--skip", "openvino", "onnxruntime", "jax"]) == 0
    assert "- RT-DETR, 1×3×640×640: unpatched needs transformers" in capsys.readouterr().out


def test_a_tiny_call_is_timed_for_tensors_and_arrays(kernel_calls):
    assert [label.rpartition(" ")[2] for label in latency.tiny_call(ONCE)] == ["PyTorch", "NumPy"]
    assert kernel_calls["cpu.deform_conv2d.forward"] == 4


@pytest.mark.slow
def test_first_calls_compile_in_one_process_and_load_in_the_next():
    seconds = latency.first_calls()
    assert seconds["Later process, first call"] < seconds["Empty cache, first call"]


@pytest.mark.parametrize(
    ("words", "complaint"),
    [
        (["conv3d"], "unknown operator 'conv3d'"),
        (["roi_align", "--rows", "EDVR"], "no row contains 'EDVR'"),
        (["model", "--rows", "YOLO"], "Deformable DETR, 1×3×512×640; RT-DETR"),
        (["--skip", "forward", "training"], "no phase"),
        (["--device", "abacus"], "cannot use 'abacus'"),
        (["--device", "cuda:99"], "cannot use 'cuda:99'"),
        (["kvstore", "--device", "cuda"], "only with --device cpu"),
    ],
)
def test_bad_requests_get_one_line(words, complaint, capsys):
    assert main(["bench", *words]) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert complaint in line
