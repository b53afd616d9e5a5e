"""The gallery's scripts check their own results, so running one is its test."""

import runpy
import sys
from pathlib import Path

import pytest
from support.peers import require

ROOT = Path(__file__).parents[2]
SCRIPTS = sorted(path for path in (ROOT / "examples" / "gallery").glob("*.py") if path.name != "picture.py")
each_script = pytest.mark.parametrize("script", SCRIPTS, ids=lambda script: script.stem)


@each_script
def test_the_script_compiles_and_is_in_the_gallery(script):
    compile(script.read_text(encoding="utf-8"), str(script), "exec")
    page = (ROOT / "docs" / "gallery.md").read_text(encoding="utf-8")
    assert f"examples/gallery/{script.name}" in page and f"images/gallery/{script.stem}.jpg" in page


@pytest.mark.slow
@each_script
def test_the_script_passes_its_checks_and_draws_its_picture(script, tmp_path, monkeypatch):
    require("skimage")
    require("matplotlib")
    if script.stem == "deformable_resnet":
        require("transformers")
        try:
            require("huggingface_hub").hf_hub_download("microsoft/resnet-50", "model.safetensors")
        except OSError as error:
            pytest.skip(f"microsoft/resnet-50 cannot be downloaded: {error}")
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(script.parent)
    monkeypatch.setattr(sys, "argv", [str(script)])
    runpy.run_path(str(script), run_name="__main__")
    assert require("PIL.Image").open(f"{script.stem}.jpg").width == 900
