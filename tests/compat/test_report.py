"""``patch_report()`` and ``subpixel run --report``."""

import dataclasses
import json
import signal
import threading
import types
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from support.modules import patched
from support.peers import posix, require
from torch.testing import assert_close

import subpixel as sp
from subpixel.compat.hooks import counters, edits

BOXES = torch.tensor([[0, 1, 1, 4, 4.5]])
POOL = "torchvision.ops.roi_align"
RUN = ("-m", "subpixel", "run", "--report")


def row(name):
    (found,) = [row for row in sp.patch_report().replaced if row.name == name]
    return found


def reasons(name):
    return {row.why: row.calls for row in sp.patch_report().left if row.name == name}


@pytest.fixture
def clock(monkeypatch):
    """A clock that moves only when ``clock.now`` is changed."""
    fake = types.SimpleNamespace(now=1.0, perf_counter=lambda: fake.now)
    monkeypatch.setattr(counters, "time", fake)
    return fake


@pytest.mark.filterwarnings("ignore")
def test_calls_of_a_library_and_why_it_kept_others(kernel_calls):
    ops, image = require("torchvision.ops"), torch.randn(1, 2, 5, 5).requires_grad_()
    with patched():
        assert "no call ran on subpixel" in str(sp.patch_report())
        for _ in range(3):
            ops.roi_align(image, BOXES, 2).sum().backward()
        ops.roi_align(image, BOXES, 0)
        ops.roi_align(image.to("meta"), BOXES.to("meta"), 2)
        torch.jit.trace(lambda image: ops.roi_align(image, BOXES, 2), image, check_trace=False)
    report = sp.patch_report()
    ops.roi_align(image, BOXES, 2)
    assert sp.patch_report() == report
    assert row(POOL).calls == kernel_calls["cpu.roi_align.forward"] == 3
    assert row(POOL).forward > 0 and row(POOL).backward > 0 and 0 < row(POOL).share < 1
    assert row("torchvision.ops.deform_conv2d").calls == 0
    assert list(reasons(POOL).values()) == [1, 1, 1]
    for words in (
        "3 calls ran on subpixel",
        "output_size",
        "for meta tensors",
        "being traced",
        "--functional",
    ):
        assert words in str(report)
    assert json.loads(json.dumps(dataclasses.asdict(report)))["replaced"][0]["name"] == POOL
    with patched():
        assert row(POOL).calls == 0


def test_time_goes_to_the_innermost_call_in_both_passes(clock, monkeypatch):
    class Costing(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, seconds):
            ctx.seconds, clock.now = seconds, clock.now + seconds
            return x + 1

        @staticmethod
        def backward(ctx, gradient):
            clock.now += 10 * ctx.seconds
            return gradient, None

    def loading():
        monkeypatch.setattr(counters, "_kernels", lambda: -1)
        clock.now += 45

    with patched():
        inner = counters.counted("inner", lambda parts: Costing.apply(parts[0], 1))
        outer = counters.counted("outer", lambda x: (Costing.apply(inner([Costing.apply(x, 1)]), 1), None))
        before = Costing.apply(torch.ones(1, requires_grad=True), 1)
        Costing.apply(outer(x=before)[0], 1).backward()
        counters.counted("inner", loading)()
    clock.now += 1000
    assert sp.patch_report().seconds == 100
    assert dataclasses.astuple(row("inner"))[1:6] == (2, 1, 10, 45, 0.56)
    assert dataclasses.astuple(row("outer"))[1:6] == (1, 2, 20, 0, 0.22)


def test_a_gpu_is_named_as_a_reason_and_as_untimed():
    from subpixel.compat.hooks import pytorch, router

    class OnGpu(torch.Tensor):
        device, is_cpu = torch.device("cuda"), False

    with patched():
        routed = router.route(lambda x: "theirs", lambda x: "ours", pytorch.Original(), "pool")
        assert routed(torch.ones(1).as_subclass(OnGpu)) == "theirs"
        sp.patch(cuda=True)
        assert routed(torch.ones(1).as_subclass(OnGpu)) == "ours"
    assert (row("pool").calls, row("pool").gpu_calls) == (1, 1)
    assert "pool, 1 call: CUDA tensors, without --cuda" in str(sp.patch_report())
    assert "only the launch is timed" in str(sp.patch_report())


def test_another_signature_is_a_reason():
    with patched(), pytest.warns(UserWarning, match="alone"):
        assert not edits.same_parameters(lambda a: 0, lambda b: 0, "pool")
    assert "signature" in next(iter(reasons("pool")))


def test_threads_lose_no_count_and_reasons_are_bounded():
    def work(thread):
        together.wait()
        for turn in range(2000):
            function()
            counters.left("f", f"shape {thread} {turn}\n" * 50, 1)

    together = threading.Barrier(4)
    with patched(), ThreadPoolExecutor(4) as pool:
        function = counters.counted("f", lambda: None)
        list(pool.map(work, range(4)))
    assert row("f").calls == sum(reasons("f").values()) == 8000
    assert len(reasons("f")) == 9 and all(len(why) <= 200 and "\n" not in why for why in reasons("f"))


def test_counting_neither_breaks_a_graph_nor_recompiles_it():
    ops, image, graphs = require("torchvision.ops"), torch.randn(1, 2, 5, 5), []

    def model(image):
        return ops.roi_align(image, BOXES, 2).sin()

    torch.compiler.reset()
    compiled = torch.compile(model, fullgraph=True, backend=lambda graph, _: graphs.append(graph) or graph)
    with patched():
        compiled(image)
        assert "only from compiled graphs" in str(sp.patch_report())
        for turn in range(3):
            counters.left(f"name {turn}", "why")
            assert_close(compiled(image), model(image))
    assert len(graphs) == 1 and "subpixel" in graphs[0].code
    assert (row(POOL).calls, row(POOL).compiled) == (3, True)


@pytest.mark.parametrize(
    ("ending", "status", "last_words"),
    [
        ("sys.stderr = None; sys.stdout.close()", 0, ""),
        ("sys.exit(7)", 7, ""),
        ("1 / 0", 1, "ZeroDivisionError"),
        ("signal.signal(2, signal.default_int_handler); signal.raise_signal(2)", -signal.SIGINT, "Interrupt"),
        ("atexit.register(print, 'goodbye', file=sys.stderr)", 0, "goodbye"),
        ("os.wait() if os.fork() else None", 0, ""),
    ],
)
@posix
def test_the_report_comes_last_and_once_and_keeps_the_status(ending, status, last_words, python, tmp_path):
    (tmp_path / "train.py").write_text(f"import atexit, os, signal, sys\n{ending}")
    done = python(*RUN, "train.py", status=status)
    before, report = done.stderr.split("subpixel: nothing was replaced")
    assert last_words in before and report.endswith("not included.\n") and not done.stdout


def test_no_report_unless_asked_and_run(python):
    assert python(*RUN[:-1], "-m", "this").stderr == ""
    assert "replaced" not in python(*RUN, "-m", "absent", status=2).stderr
    asked = python("-c", "import subpixel; print(subpixel.patch_report())")
    assert asked.stdout == "subpixel: patch() has not been called.\n"


@posix
def test_a_script_that_imports_pytorch_after_the_patch(python, tmp_path):
    (tmp_path / "train.py").write_text("""
import os, subpixel
from torch import nn, ones
for _ in range(2):
    with subpixel.backend("cpu"):
        nn.Upsample(scale_factor=2)(ones(1, 1, 2, 2))
if not os.fork():
    os._exit(subpixel.patch_report().replaced[0].calls)
print(os.wait()[1], subpixel.patch_report().replaced[0].warm_up > 0)
""")
    done = python(*RUN, "--functional", "train.py")
    assert done.stdout == "0 True\n"
    assert ["torch.nn.functional.interpolate", "2"] in [line.split()[:2] for line in done.stderr.splitlines()]
