"""The method and the arithmetic, with invented contestants and times."""

import itertools

import pytest
import torch
from support.peers import require

from subpixel.bench import operators, tables
from subpixel.bench import race as method
from subpixel.bench.plan import EVERY_OPERATOR, RESNET, Plan
from subpixel.bench.race import QUICK, Contestant, Pace, difference, race
from subpixel.bench.results import NCHW, OURS, Report, Row
from subpixel.bench.tables import markdown
from subpixel.catalog import OPERATORS

CPU = torch.device("cpu")
PACE = Pace(rounds=3, turn=0, budget=10, fewest=1)
ONES = torch.ones(100_000)


def raced(*contestants):
    row = Row("deform_conv2d", "invented", "forward")
    race(row, contestants, PACE, CPU)
    return row


def giving(name, *results):
    return Contestant(name, "NCHW", lambda: results)


def test_contestants_alternate_and_a_slow_one_sits_out_but_not_a_stalled_one(monkeypatch):
    order = []
    clocks = {"torch": iter([6, 7]), "subpixel": iter([1, 500, 2])}

    def logged(name):
        return Contestant(name, "NCHW", lambda: order.append(name) or [ONES])

    monkeypatch.setattr(method, "_clock", lambda call, device: call() and next(clocks[order[-1]]))
    row = raced(logged("torch"), logged("subpixel"))
    assert order == ["torch", "subpixel"] * 3 + ["subpixel"]
    assert row.seconds == {"torch": {"NCHW": 6.5}, "subpixel": {"NCHW": 2}}


def test_a_wrong_result_of_ours_voids_the_row():
    row = raced(giving("torch", ONES), giving("subpixel", 1.01 * ONES))
    assert row.failed
    assert not row.seconds
    assert "differs from torch" in markdown(Report("cpu", {}, [row]))


def test_a_wrong_or_failing_peer_is_named_and_not_timed():
    broken = Contestant("openvino", "NCHW", lambda: 1 / 0)
    row = raced(giving("torch", ONES), giving("subpixel", ONES), giving("onnxruntime", -ONES), broken)
    assert not row.failed
    assert list(row.seconds) == ["torch", "subpixel"]
    assert row.left_out["openvino, NCHW"] == "failed: division by zero"
    assert "onnxruntime, NCHW" in row.left_out


def test_only_a_gradient_may_have_a_rare_outlier():
    def spoilt(count, value=2.0):
        return torch.cat([torch.full((count,), value), ONES[count:]])

    assert difference([ONES + 1e-4, spoilt(1)], [ONES, ONES], 1e-3) is None
    assert "the result" in difference([spoilt(1)], [ONES], 1e-3)
    assert "0.1% of gradient 1" in difference([ONES, spoilt(100)], [ONES, ONES], 1e-3)
    assert "not finite" in difference([ONES, spoilt(1, torch.nan)], [ONES, ONES], 1e-3)
    assert "shape" in difference([ONES[:1]], [ONES], 1e-3)


def both(nchw, channels_last):
    return {"NCHW": nchw, "channels-last": channels_last}


def test_the_peer_is_taken_in_our_layout_or_in_its_only_one():
    seconds = {"subpixel": both(2, 1), "torch": both(10, 3), "openvino": {"NCHW": 4}, "floor": both(1, 0.5)}
    row = Row("resize", "invented", "forward", seconds)
    assert [row.speedup(layout) for layout in row.layouts] == [2, 3]
    assert row.time("floor", "NCHW") == 0.5


def test_the_summary_has_geometric_means_and_the_lowest_of_each_layout():
    def row(name, ours, theirs):
        seconds = {"subpixel": ours, "torchvision": {"NCHW": theirs}, "floor": both(1, 0.5)}
        return Row("deform_conv2d", name, "training", seconds)

    rows = [row("EDVR", both(1, 2), 10), row("Depthwise", both(10, 20), 900)]
    report = Report("cpu", {}, rows, {"Tiny call, NumPy": 1e-4, "Later process, first call": 1.5})
    lines = [[cell.strip() for cell in line.split("|")[1:-1]] for line in markdown(report).splitlines()]
    assert ["EDVR", "1000 / 2000", "10000", "500", "10.0× / 5.00×", "2.00× / 4.00×"] in lines
    assert ["deform_conv2d", "training", "2", "30.0× / 15.0×", "10.0× / 5.00×"] in lines
    assert ["Tiny call, NumPy", "0.10"] in lines


def test_draws_follow_from_the_seed_and_cover_all_choices():
    some, more, other = (
        Plan(random=count, seed=seed).draws() for count, seed in ((20, 0), (200, 0), (20, 1))
    )
    assert some == more[:20] and all(a != b for a, b in zip(some, other, strict=True))
    assert {draw.operator for draw in more} == set(EVERY_OPERATOR)
    assert {draw.dtype for draw in more} == {"float32", "float64", "float16", "bfloat16", "uint8"}
    assert len({(draw.layout, draw.phase) for draw in more}) == 4
    assert Plan(random=20, rows=("#17:",)).draws() == [some[17]]


def test_the_worst_of_a_random_run_are_raced_again_until_all_listed_have_been(monkeypatch):
    from subpixel.bench import suite

    calls, short, full = [], [0.5, 0.6, 3, 0.9], [2, 0.7, 3, 1]

    def measure(number, phase, device, missing, pace, layouts, dtype):
        calls.append(number)
        theirs = (full if pace is method.FULL else short)[number]
        return Row("resize", "", phase, {"subpixel": {"NCHW": 1}, "torch": {"NCHW": theirs}})

    monkeypatch.setattr(suite, "WORST", 2)
    monkeypatch.setattr(suite.Draw, "build", lambda draw: draw.number)
    monkeypatch.setattr(suite.operators, "against_peers", measure)
    rows = suite._drawn(Plan(random=4), CPU, (), print)
    assert (calls, [row.worst for row in rows]) == ([0, 1, 2, 3, 0, 1, 3], full)


def test_the_clock_waits_for_an_accelerator_on_both_sides(monkeypatch):
    events = []
    ticks = itertools.count()
    monkeypatch.setattr(torch.cuda, "synchronize", lambda device: events.append("wait"))
    with monkeypatch.context() as patch:
        patch.setattr(method.time, "perf_counter", lambda: events.append("tick") or next(ticks))
        method._clock(lambda: events.append("call"), torch.device("cuda"))
    assert events == ["wait", "tick", "call", "wait", "tick"]


@pytest.mark.parametrize(
    ("plan", "workloads", "others"),
    [
        (
            Plan(),
            57,
            [
                "shapes",
                "small",
                "loader",
                "one_thread",
                "ndimage",
                "volumes",
                "programs",
                "latency",
                "model",
                "kvstore",
            ],
        ),
        (Plan(quick=True), 57, []),
        (Plan(device="cuda:1"), 57, ["shapes", "model"]),
        (Plan(names=("deform_conv2d",)), 9, ["latency"]),
        (Plan(rows=("resnet", "EDVR")), 4, []),
        (Plan(names=("model", "roi_align", "roi_align"), quick=True), 3, ["model"]),
        (Plan(rows=("detr",)), 0, ["model"]),
        (Plan(names=("model", "roi_align"), rows=("boxes to",)), 2, []),
    ],
)
def test_what_a_plan_covers(plan, workloads, others):
    assert (len(plan.workloads()), plan.others()) == (workloads, others)


def test_which_models_a_plan_covers():
    def covered(**options):
        return [f"{model.name[:3]} {model.size[1]} {phase}" for model, phase in Plan(**options).models()]

    assert len(covered()) == len(covered(names=("model",))) == 5
    assert covered(skip=("training",)) == ["Def 640 forward", "RT- 640 forward"]
    assert covered(rows=("resnet", "rt-detr"), quick=True) == ["RT- 320 forward", "RT- 320 training"]
    assert covered(names=("model",), rows=("resnet",)) == ["Res 384 training"]


def test_each_model_is_drawn_on_its_own():
    from subpixel.bench import chart

    rows = [
        Row("model", name, "training", {"subpixel": {"NCHW": 1}, "unpatched": {"NCHW": theirs}})
        for name, theirs in ((RESNET.name, 8), ("RT-DETR, 1×3×640×640", 1))
    ]
    bars = chart._bars(Report("cpu", {}, rows), "training")
    assert {title: round(bar["NCHW"]) for title, bar in bars.items()} == {
        "Deformable ResNet-50": 8,
        "RT-DETR": 1,
    }


def test_a_gpus_report_has_queued_times_and_their_means():
    def row(name, queued):
        seconds = {OURS: {NCHW: 4e-3}, "torchvision": {NCHW: 8e-3}}
        return Row("roi_align", name, "forward", seconds, queued=seconds | {OURS: {NCHW: queued}})

    lines = tables.markdown(Report("cuda", {}, [row("one", 2e-3), row("two", 5e-4)])).splitlines()
    header, _, summary = ([cell.strip() for cell in line.split("|")[4:-1]] for line in lines[-3:])
    assert dict(zip(header, summary, strict=True)) == {
        "mean speed-up": "2.00×", "lowest": "2.00×", "mean, queued": "8.00×", "lowest, queued": "4.00×",
    }  # fmt: skip


def test_the_rows_under_autocast_agree_with_torchvision(monkeypatch):
    require("torchvision")
    monkeypatch.setattr(operators.memory, "cuda_peak", lambda call, device: call()[0].itemsize)
    case = OPERATORS["deform_conv2d"].workloads[0].build()
    sizes = {
        "input": (1, 8, 6, 6),
        "offset": (1, 18, 6, 6),
        "mask": (1, 9, 6, 6),
        "weight": (8, 8, 3, 3),
        "bias": (8,),
    }
    case = case.changed(**{name: case.arrays[name][tuple(map(slice, size))] for name, size in sizes.items()})
    row = operators.under_autocast(case, "training", CPU, (), QUICK)
    assert not row.left_out and row.worst and row.memory[OURS][NCHW] == 2
