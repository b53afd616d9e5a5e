"""`subpixel check`, and the catalog that it runs."""

import importlib
import re
from operator import imul

import pytest
import torch

import subpixel as sp
from subpixel.catalog import LAYOUTS, OPERATORS, SAMPLES, Case
from subpixel.cli import main
from subpixel.cpu import isa


def test_every_operator_passes_on_its_kernels(capsys, kernel_calls):
    status = main(["check"])
    printed = capsys.readouterr().out
    assert status == 0, printed
    rows = {line.split()[0]: line.split()[1:] for line in printed.splitlines() if line}
    for name, operator in OPERATORS.items():
        good, bad = len(operator.samples), len(operator.bad_calls)
        assert rows[name][:3] == [f"{n}/{n}" for n in (good, good + len(operator.exact), bad)]
        assert rows[name][-1] == "ok"
        assert kernel_calls[f"cpu.{name.replace('interpolate', 'resize')}.backward"]
    assert f"subpixel {sp.__version__}" in printed and f"torch {torch.__version__}" in printed
    assert rows["backend"] == ["cpu"]
    assert rows["instruction"] == ["set", *isa.current().name.split()]
    assert rows["threads"] == [str(torch.get_num_threads())]


def test_a_faulty_kernel_fails_the_command(capsys, monkeypatch):
    kernels = importlib.import_module("subpixel.ops.deform_attention.cpu")
    backward = kernels.backward

    def one_percent_off(program, destinations, *arguments):
        backward(program, destinations, *arguments)
        if destinations[1] is not None:
            program.call(imul, destinations[1], 1.01)

    operator = OPERATORS["deform_attention"]
    monkeypatch.setitem(OPERATORS, operator.name, operator._replace(samples=operator.samples[1:2]))
    monkeypatch.setattr(kernels, "backward", one_percent_off)
    assert main(["check", "deform_attention", "--device", "cpu"]) == 1
    printed = capsys.readouterr().out
    assert (
        "FAILED deform_attention-one_level, gradients: The first derivative (order 1) for sampling_loc"
        in printed
    )
    assert "FAILED deform_attention-one_level, consistency" in printed
    assert "roi_align" not in printed


def test_processes_save_each_row_and_go_on_past_one_that_dies(python, tmp_path):
    (tmp_path / "dying.py").write_text(
        "import os, sys\n"
        "from subpixel import cli\n"
        "from subpixel.testing import operators\n"
        "operators.check_operator = lambda samples, device: (\n"
        "    os._exit(1) if samples.name == 'warp' else operators.Verdict(samples.name))\n"
        "if __name__ == '__main__':\n"
        "    sys.exit(cli.main('check warp splat --jobs 1 --output report.txt'.split()))\n"
    )
    printed = python("dying.py", status=1).stdout
    assert re.search(r"FAILED warp: BrokenProcessPool.*splat .* ok", printed, re.DOTALL)
    assert (tmp_path / "report.txt").read_text("utf-8") == printed


class WithoutRule(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x.clone())
    backward = staticmethod(lambda ctx, grad: grad)


class WithoutSecondRule(WithoutRule):
    backward = staticmethod(lambda ctx, grad: WithoutRule.apply(grad))
    jvp = staticmethod(lambda ctx, tangent: tangent)


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (WithoutRule.apply, r"\(order 1\) .* raised in forward mode"),
        (WithoutSecondRule.apply, r"\(order 2\) .* raised in forward mode"),
        (lambda x: torch.autograd.forward_ad.unpack_dual(x).primal, r"\(order 1\) .* forward mode 0\."),
    ],
    ids=["missing", "missing at order 2", "zeros"],
)
def test_an_operator_must_have_forward_mode(capsys, monkeypatch, spoil, message):
    operator, run = OPERATORS["interpolate"], Case.run
    monkeypatch.setitem(OPERATORS, operator.name, operator._replace(samples=operator.samples[:1]))
    monkeypatch.setattr(Case, "run", lambda *args, **kwargs: spoil(run(*args, **kwargs)))
    assert main(["check", operator.name]) == 1
    (failure,) = (line for line in capsys.readouterr().out.splitlines() if line.startswith("FAILED"))
    assert re.search(message, failure)


@pytest.mark.parametrize("device", ["gpu", "cuda:99", "meta"])
def test_an_unusable_device_is_one_line(capsys, device):
    assert main(["check", "--device", device]) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert f"--device {device} cannot be used" in line


def test_an_unknown_operator_lists_the_known(capsys):
    with pytest.raises(SystemExit):
        main(["check", "conv"])
    assert "deform_conv2d, deform_conv1d" in capsys.readouterr().err


def test_the_catalog_holds_every_public_operator():
    assert set(OPERATORS) == set(sp.__all__) - {
        "backend",
        "explain",
        "patch",
        "patch_report",
        "set_num_threads",
        "unpatch",
        "vjp",
    }


@pytest.mark.parametrize("sample", SAMPLES, ids=repr)
def test_a_sample_is_the_same_call_in_every_layout(sample):
    expected = sample.to_nchw("output", sample.to("torch").run())
    for layout in LAYOUTS:
        case = sample.to("torch", layout=layout)
        torch.testing.assert_close(case.to_nchw("output", case.run()), expected)
