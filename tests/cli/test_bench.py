"""`subpixel bench` with real peers, on cut-down workloads. No time is judged."""

import dataclasses
import json
import os
import sys

import numpy as np
import pytest
import torch
from support.peers import OWN_BACKBONE, needs, require

import subpixel
from subpixel import settings
from subpixel.bench import (
    detectors,
    draws,
    latency,
    loader,
    memory,
    model,
    one_thread,
    operators,
    race,
    raft,
    runtimes,
    shapes,
    suite,
    volumes,
)
from subpixel.bench.plan import DETECTORS, EVERY_OPERATOR
from subpixel.bench.race import Pace
from subpixel.bench.tables import WORST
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
    "correlate": ["torch"],
    "forward_warp": ["torch"],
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
    for module in (operators, suite):
        monkeypatch.setattr(module, "FULL", ONCE)
        monkeypatch.setattr(module, "QUICK", ONCE)
    monkeypatch.setattr(race, "_let_threads_sleep", lambda: None)
    monkeypatch.setattr(race.gc, "collect", lambda: None)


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
        *(("correlate", index) for index in (2, 3)),
        ("forward_warp", 1),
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
    printed, report = capsys.readouterr().out, json.loads(figures.read_text("utf-8"))
    assert "Missing peer: onnxruntime" in printed
    assert f"torch: {torch.__version__.partition('+')[0]}" in printed
    forward, training = report["rows"]
    assert set(training["seconds"]) == {*forward["seconds"], "gradient penalty", "subpixel on JAX"}
    assert set(forward["seconds"]) == {"subpixel", "torchvision", "floor", "float16", "bfloat16"}
    assert 0 < training["memory"]["subpixel"]["NCHW"] < training["memory"]["limit"]["NCHW"]
    assert "targets" not in report and "short" not in printed
    assert require("PIL.Image").open(chart).format == "PNG"
    assert kernel_calls["cpu.deform_conv2d.backward"]


@pytest.fixture
def small_draws(monkeypatch):
    for name, value in {"VALUES": (2**10, 2**11), "_RESULT": 2**10, "_SAMPLES": 2**14}.items():
        monkeypatch.setattr(draws, name, value)
    monkeypatch.setattr(draws, "_DTYPES", ("float32",))


def test_a_random_run_compares_every_operator_and_lists_the_worst(small_draws, tmp_path, capsys):
    count, figures = len(EVERY_OPERATOR), tmp_path / "figures.json"
    words = ["--seed", "3", "--quick", "--skip", "openvino", "jax", "--json", str(figures)]
    assert main(["bench", "--random", str(count), *words]) == 0
    rows, printed = json.loads(figures.read_text("utf-8"))["rows"], capsys.readouterr().out
    assert [row["operator"] for row in rows] == list(EVERY_OPERATOR)
    assert all("subpixel" in row["seconds"] and len(row["seconds"]) > 1 for row in rows)
    listed = [
        line.split("|") for line in printed.partition("lowest speed-ups")[2].splitlines() if "#" in line
    ]
    ratios = [float(cells[-2].strip(" ×")) for cells in listed]
    assert len(ratios) == min(count, WORST) and ratios == sorted(ratios)


@pytest.mark.parametrize("dtype", ["float16", "float64"])
def test_a_random_call_has_a_peer_in_any_dtype(dtype, small_draws):
    (draw,) = draws.draws(1, 0, ["deform_conv2d"], ["forward"])
    row = operators.against_peers(draw.build(), "forward", CPU, (), ONCE, ["channels-last"], dtype)
    assert set(row.seconds) == {"subpixel", "torchvision" if dtype == "float64" else "cast to float32"}


def test_the_loaders_peers_agree(monkeypatch):
    require("cv2")
    monkeypatch.setattr(loader, "PICTURES", [row for row in loader.PICTURES if row[0] != (1080, 1920)])
    rows = list(loader.measure(ONCE, ()))
    assert all(not row.left_out and {"subpixel", "torch"} <= set(row.seconds) for row in rows)
    assert sum("opencv" in row.seconds for row in rows) == 5


def test_the_rows_for_one_thread_have_one_and_their_peers_agree(monkeypatch):
    require("cv2"), require("cykooz_resizer"), require("pic_scale")
    monkeypatch.setattr(one_thread, "SHRINKS", [((75, 100), (48, 56))])
    monkeypatch.setattr(one_thread, "TINY_MAPS", [(50, 1, 7, 11)])
    counts, before = set(), torch.get_num_threads()
    monkeypatch.setattr(
        race, "_let_threads_sleep", lambda: counts.add((torch.get_num_threads(), settings.num_threads()))
    )
    rows = list(one_thread.measure(ONCE, ["forward", "training"], ()))
    assert counts == {(1, 1)} and torch.get_num_threads() == before
    # At some scales pic-scale's bilinear filter is not Pillow's.
    assert {who for row in rows for who in row.left_out} <= {"pic-scale, NCHW"}
    assert {name for row in rows for name in row.seconds} == {
        "subpixel",
        "torch",
        "opencv",
        "Pillow",
        *one_thread.PEERS,
    }


def test_a_narrow_transposed_convolution_is_timed_with_and_without_a_bias(monkeypatch, tmp_path):
    monkeypatch.setattr(shapes, "_SMALL_MAPS", ())
    monkeypatch.setattr(shapes, "_TRANSPOSED", shapes._TRANSPOSED[-1:])
    assert main(["bench", "shapes", "--skip", "openvino", "jax", "--json", str(tmp_path / "rows.json")]) == 0
    rows = json.loads((tmp_path / "rows.json").read_text("utf-8"))["rows"]
    assert [row["name"].endswith("no bias") for row in rows] == [False, False, True, True]
    assert all({"subpixel", "torch"} <= set(row["seconds"]) for row in rows)


@needs("numpy", "2")  # as volresample does
def test_zooms_agree_with_three_peers_and_labels_have_a_floor():
    require("SimpleITK"), require("volresample")
    with subpixel.backend("reference"):  # Other tests check the kernels.
        rows = [*volumes.measure(ONCE, (), (16, 16, 16))]
    assert not any(row.left_out for row in rows)
    assert [len(row.seconds) for row in rows] == [4] * 24 + [2] * 4


def test_raft_is_compared_with_itself_unpatched():
    require("torchvision")
    (row,) = raft.measure(ONCE, [(50, 57)], [])
    assert not row.left_out and row.memory["subpixel"]["NCHW"] < row.memory["unpatched"]["NCHW"]


def test_small_calls_are_compared_with_the_functions_that_they_replace(tmp_path):
    require("scipy")
    assert main(["bench", "small", "--skip", "openvino", "jax", "--json", str(tmp_path / "rows.json")]) == 0
    peers = [
        set(row["seconds"]) ^ {"subpixel"}
        for row in json.loads((tmp_path / "rows.json").read_text("utf-8"))["rows"]
    ]
    assert peers == [{"torch"}] * 2 + [{"torchvision"}] * 2 + [{"scipy"}] * 4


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
    rows = json.loads((tmp_path / "figures.json").read_text("utf-8"))["rows"]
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
        (["small", "--rows", "shift"], "timed only as a whole"),
        (["model", "--rows", "YOLO"], "Deformable DETR, 1×3×512×640; RT-DETR"),
        (["--skip", "forward", "training"], "no phase"),
        (["--device", "abacus"], "cannot use 'abacus'"),
        (["--device", "cuda:99"], "cannot use 'cuda:99'"),
        (["kvstore", "--device", "cuda"], "only with --device cpu"),
        (["--random", "0"], "--random must be from 1 to"),
        (["--random", "1000000"], "--random must be from 1 to"),
        (["--random", "5", "--seed", "-1"], "--seed must not be negative"),
        (["--seed", "1"], "--seed goes with --random"),
        (["model", "--random", "5"], "cannot draw 'model'"),
        (["--random", "5", "--chart", "chart.png"], "--chart"),
        (["--random", "5", "--rows", "#9:"], "no row contains '#9:'"),
    ],
)
def test_bad_requests_get_one_line(words, complaint, capsys):
    assert main(["bench", *words]) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert complaint in line
