"""The three PP-OCR models, on a photograph of a page."""

import importlib.util
import re
import runpy
import sys
from pathlib import Path

import onnx
import pytest
import torch
from support.onnx_graphs import DYNAMO, run_onnxruntime
from support.peers import require
from torch.export import Dim

import subpixel as sp

DETECTOR = "ch_PP-OCRv4_det_infer.onnx"
RECOGNISER = "ch_PP-OCRv4_rec_infer.onnx"
CLASSIFIER = "ch_ppocr_mobile_v2.0_cls_infer.onnx"


@pytest.fixture(scope="module")
def models():
    """The folder of the models. Importing their package would need more packages."""
    package = importlib.util.find_spec("rapidocr_onnxruntime") or require("rapidocr_onnxruntime").__spec__
    return Path(package.origin).parent / "models"


@pytest.fixture(scope="module")
def page():
    grey = torch.from_numpy(require("skimage.data").page()) / 127.5 - 1
    return grey.expand(1, 3, -1, -1).contiguous()


def headline(page, width):
    return torch.nn.functional.interpolate(page[:, :, 8:38, :300], (48, width), mode="bilinear")


def matched(path, image):
    with torch.no_grad():
        result = sp.onnx.load(path)(image)
    torch.testing.assert_close(result, run_onnxruntime(path, image)[0], rtol=0, atol=1e-4)
    return result


def test_detector_finds_the_text_on_our_kernels(models, page, kernel_calls):
    text = matched(models / DETECTOR, page[:, :, :160]) > 0.5
    assert text[0, 0, 23, 20:280].all() and not text[0, 0, :12].any()
    assert (kernel_calls["cpu.resize.forward"], kernel_calls["cpu.conv_transpose2d.forward"]) == (6, 2)


def test_recogniser_reads_the_headline(models, page):
    alphabet = ["", *onnx.load(models / RECOGNISER).metadata_props[0].value.splitlines(), " "]
    codes = matched(models / RECOGNISER, headline(page, 320))[0].argmax(1).unique_consecutive()
    assert "".join(alphabet[code] for code in codes).strip() == "Region-based segmentation"


def test_classifier_tells_which_way_is_up(models, page):
    upright = headline(page, 480)[..., :192]
    assert matched(models / CLASSIFIER, torch.cat([upright, upright.flip(2, 3)])).argmax(1).tolist() == [0, 1]


@DYNAMO
@pytest.mark.slow
@pytest.mark.parametrize("name", [RECOGNISER, CLASSIFIER])
def test_a_model_that_computes_shapes_exports_again(models, page, name):
    lines, shapes = headline(page, 320).repeat(2, 1, 1, 1), (({0: Dim.DYNAMIC, 3: Dim.DYNAMIC},),)
    program = torch.onnx.export(sp.onnx.load(models / name), (lines,), dynamic_shapes=shapes, verbose=False)
    other = headline(page, 288).repeat(3, 1, 1, 1)
    results = (run_onnxruntime(model, other) for model in (program.model_proto, models / name))
    torch.testing.assert_close(*results, rtol=0, atol=1e-4)


@DYNAMO
def test_the_example_fine_tunes_and_exports(models, tmp_path, monkeypatch, capsys):
    script, output = Path(__file__).parents[2] / "examples" / "finetune_onnx.py", tmp_path / "tuned.onnx"
    monkeypatch.setattr(sys, "argv", [script.name, "--steps", "10", "--output", str(output)])
    runpy.run_path(str(script), run_name="__main__")
    printed = capsys.readouterr().out
    before, after = map(float, re.findall(r"loss (\S+)", printed))
    assert after < before / 2
    assert float(re.search(r"differs by (\S+)", printed)[1]) < 1e-4
    operators = [node.op_type for node in onnx.load(output).graph.node]
    assert (operators.count("Resize"), operators.count("ConvTranspose")) == (6, 2)
