"""The package as a user receives it: built, installed elsewhere, and run without any framework."""

import email
import inspect
import os
import re
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

import subpixel

ROOT = Path(__file__).parents[1]

SIGNATURES = {
    "backend": "(name)",
    "conv_transpose2d": "(input, weight, bias=None, stride=1, padding=0, output_padding=0, groups=1, "
    "dilation=1, *, output_size=None, data_format='NCHW')",
    "correlate": "(a, b, centres=None, *, radius, dilation=1, groups=1, data_format='NCHW')",
    "deform_aggregate": "(input, offset, mask, kernel_size, stride=1, padding=0, dilation=1, *, "
    "offset_scale=1.0, remove_center=False, data_format='NHWC')",
    "deform_attention": "(value, spatial_shapes, sampling_locations, attention_weights)",
    "deform_conv2d": "(input, offset, weight, bias=None, stride=1, padding=0, dilation=1, mask=None, *, "
    "convention='torchvision', data_format='NCHW')",
    "forward_warp": "(input, flow, weight=None, *, reduce='sum', data_format='NCHW')",
    "grid_sample": "(input, grid, mode='bilinear', padding_mode='zeros', align_corners=None)",
    "interpolate": "(input, size=None, scale_factor=None, mode='nearest', align_corners=None, "
    "recompute_scale_factor=None, antialias=False, *, data_format='NCHW')",
    "resize": "(input, sizes=None, scales=None, *, mode='nearest', axes=None, like='onnx', "
    "coordinate_transformation_mode=None, nearest_mode=None, cubic_coeff_a=None, exclude_outside=None, "
    "antialias=None, roi=None, extrapolation_value=0.0, keep_aspect_ratio_policy='stretch', "
    "data_format='NCHW')",
    "roi_align": "(input, boxes, output_size, spatial_scale=1.0, sampling_ratio=-1, aligned=False, *, "
    "mode='avg', position_sensitive=False, boxes_num=None, box_grad=False, data_format='NCHW')",
    "roi_align3d": "(input, boxes, output_size, spatial_scale=1.0, sampling_ratio=-1, aligned=False, *, "
    "mode='avg', position_sensitive=False, boxes_num=None, box_grad=False, data_format='NCHW')",
    "sample": "(input, positions, *, mode='linear', border='constant', fill=0.0, prefilter=True, "
    "data_format='NCHW')",
    "set_num_threads": "(n)",
    "splat": "(values, positions, size, *, mode='linear', border='constant', prefilter=True, "
    "data_format='NCHW')",
    "warp": "(input, flow=None, *, matrix=None, size=None, mode='linear', border='constant', fill=0.0, "
    "prefilter=True, antialias=False, data_format='NCHW')",
}
SIGNATURES["deform_conv1d"] = SIGNATURES["deform_conv3d"] = SIGNATURES["deform_conv2d"]

WITHOUT_FRAMEWORKS = """
import inspect
import sys
from importlib.machinery import PathFinder

class Hiding(PathFinder):
    @classmethod
    def find_spec(cls, name, *rest):
        hidden = name in ("torch", "torchvision", "jax", "triton", "onnx", "ml_dtypes", "scipy")
        return None if hidden else super().find_spec(name, *rest)

sys.meta_path[sys.meta_path.index(PathFinder)] = Hiding

import numpy as np
from subpixel import *
import subpixel

assert subpixel.__file__.startswith(sys.argv[1]), subpixel.__file__
assert "ndimage" in dict(inspect.getmembers(subpixel)) and "nn" not in dir(subpixel)  # as help() does
image = np.array([[[[1, 2], [3, 4]]]], np.float32)
result, pullback = vjp(interpolate, image, scale_factor=2.0, mode="bilinear")
assert result[0, 0, 0].tolist() == [1, 1.25, 1.75, 2], result
assert (pullback(np.ones_like(result))["input"] == 4).all()
with backend("reference"):
    assert deform_conv2d(image, np.zeros((1, 8, 1, 1), np.float32), image).item() == 30
"""

POOLING = """
import numpy as np, subpixel as sp
assert (sp.roi_align(np.ones((1, 3, 7, 10), "f4"), np.array([[0, 1, 1, 5, 5]], "f4"), 2) == 1).all()
"""


def run(*command, **options):
    done = subprocess.run([str(part) for part in command], capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def pip(*arguments):
    run(sys.executable, "-m", "pip", *arguments, "--no-deps", "--no-build-isolation", "--quiet")


@pytest.fixture(scope="module")
def clone(tmp_path_factory):
    """A fresh repository of the package's sources."""
    folder = tmp_path_factory.mktemp("clone")
    shutil.copytree(ROOT / "src", folder / "src", ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md", "LICENSE", ".gitignore"):
        shutil.copy(ROOT / name, folder)
    outside_hooks = {name: value for name, value in os.environ.items() if not name.startswith("GIT_")}
    git = ("git", "-c", "user.name=Test", "-c", "user.email=test@example.com", "-c", "commit.gpgsign=false")
    for arguments in (("init",), ("add", "."), ("commit", "--no-verify", "-m", "Sources")):
        run(*git, *arguments, cwd=folder, env=outside_hooks)
    return folder


@pytest.fixture(scope="module")
def wheel(clone, tmp_path_factory):
    folder = tmp_path_factory.mktemp("dist")
    pip("wheel", clone, "--wheel-dir", folder)
    (built,) = folder.glob("*.whl")
    return built


def test_wheel_is_pure_typed_python(wheel):
    assert wheel.name == f"subpixel-{subpixel.__version__}-py3-none-any.whl"
    with zipfile.ZipFile(wheel) as archive:
        files = {name for name in archive.namelist() if ".dist-info/" not in name}
        metadata = email.message_from_bytes(
            archive.read(f"subpixel-{subpixel.__version__}.dist-info/METADATA")
        )
    sources = {path.relative_to(ROOT / "src").as_posix() for path in (ROOT / "src").rglob("*.py")}
    assert files == sources | {"subpixel/py.typed"}
    assert (metadata["License-Expression"], metadata["Requires-Python"]) == ("Apache-2.0", ">=3.10")
    required = {re.match(r"[\w-]+", r)[0] for r in metadata.get_all("Requires-Dist") if "extra ==" not in r}
    assert required == {"array-api-compat", "llvmlite", "numba", "numpy", "platformdirs"}


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_installed_package_works_without_frameworks(source, wheel, clone, tmp_path):
    site = tmp_path / "site"
    pip("install", wheel if source == "wheel" else f"git+{clone.as_uri()}", "--target", site, "--no-compile")
    elsewhere = {"cwd": tmp_path, "env": {**os.environ, "PYTHONPATH": str(site)}}
    run(sys.executable, "-c", WITHOUT_FRAMEWORKS, site, **elsewhere)
    assert "bench" in run(sys.executable, site / "bin" / "subpixel", "--help", **elsewhere)


@pytest.mark.slow
def test_the_made_wheel_carries_kernels_and_compiles_only_what_it_lacks(tmp_path):
    site, cache, ready = tmp_path / "site", tmp_path / "cache", f"{sys.prefix}/wheel.installed"
    places = f"VENV={sys.prefix}", f"STAGE={tmp_path / 'stage'}", f"DIST={tmp_path}"
    run("make", "--old-file", ready, "wheel", *places, "KERNELS=roi_align --dtype float32", cwd=ROOT)
    pip("install", *tmp_path.glob("*.whl"), "--target", site, "--no-compile")
    carried = [*site.glob("subpixel/cpu/compiled/*")]
    assert carried and len(carried) % 5 == 0  # three instruction sets, of which two for Windows too

    variables = os.environ | {"PYTHONPATH": str(site), "SUBPIXEL_CACHE_DIR": str(cache)}
    run(sys.executable, "-c", POOLING, cwd=tmp_path, env=variables)
    assert not cache.exists()
    for path in carried:
        path.write_bytes(path.read_bytes()[:-1])
    run(sys.executable, "-c", POOLING, cwd=tmp_path, env=variables)
    assert any(cache.iterdir())


def test_import_loads_no_framework_and_no_compiler():
    loaded = run(sys.executable, "-c", "import sys, subpixel; print(*sys.modules)").split()
    assert not {"numpy", "torch", "torchvision", "jax", "numba", "llvmlite", "triton", "onnx"} & set(loaded)


def test_public_names():
    assert sorted(subpixel.__all__) == sorted(
        [*SIGNATURES, "explain", "patch", "patch_report", "unpatch", "vjp"]
    )


@pytest.mark.parametrize("name", SIGNATURES)
def test_public_signature(name):
    parameters = inspect.signature(getattr(subpixel, name)).parameters.values()
    bare = inspect.Signature([p.replace(annotation=p.empty) for p in parameters])
    assert str(bare) == SIGNATURES[name]
