"""What stands in for the names that older releases of PyTorch lack. It is run on every release."""

import pytest
import torch
from support.cases import BASIC, functional
from support.evaluation import tensors
from support.peers import older

import subpixel as sp
from subpixel.frameworks.torch import internals, operators, releases


def test_an_eager_call_skips_the_dispatcher(monkeypatch, kernel_calls):
    assert internals.HAS_SHORTCUT
    for binding in operators.BINDINGS["deform_conv2d"]:
        monkeypatch.setattr(binding, "op", None)
    case = BASIC["deform_conv2d"]
    functional(case)(*tensors(case, requires_grad=True)).sum().backward()
    assert kernel_calls == {"cpu.deform_conv2d.forward": 1, "cpu.deform_conv2d.backward": 1}


def test_only_ordinary_tensors_are_eager():
    plain = torch.ones(2, 2)
    with torch.inference_mode():
        assert internals.is_eager([plain, torch.ones(2)])
    for other in plain.to("meta"), plain.to_sparse(), plain._neg_view(), plain.cfloat().conj():
        assert not internals.is_eager([plain, other])


@pytest.mark.parametrize("strict", [False, True])
def test_the_call_stack_tells_exporting_from_compiling(strict):
    class Asking(torch.nn.Module):
        def forward(self, x):
            return x + 1 if releases._is_exporting() else x - 1

    zero = torch.zeros(1)
    assert torch.export.export(Asking(), (zero,), strict=strict).module()(zero) == 1
    assert Asking()(zero) == torch.compile(Asking(), backend="eager", fullgraph=True)(zero) == -1


def test_a_missing_feature_names_its_release(monkeypatch):
    monkeypatch.setattr(releases, "_RELEASE", (2, 10))
    releases.require("2.9", "Flying")
    with pytest.raises(RuntimeError, match=r"Flying needs PyTorch 2\.11 or later"):
        releases.require("2.11", "Flying")


@pytest.mark.filterwarnings("ignore")
def test_the_default_onnx_exporter_names_the_release_that_it_needs(monkeypatch, tmp_path):
    if not older("torch", "2.9"):
        monkeypatch.setattr(releases, "_RELEASE", (2, 8))
    monkeypatch.chdir(tmp_path)  # where a failed export leaves its report
    layer, path = sp.nn.Upsample(scale_factor=2).eval(), str(tmp_path / "layer.onnx")
    with pytest.raises(Exception) as caught:
        torch.onnx.export(layer, (torch.ones(1, 1, 2, 2),), path, dynamo=True)
    assert "dynamo=True needs PyTorch 2.9" in str(caught.getrepr(style="short"))
