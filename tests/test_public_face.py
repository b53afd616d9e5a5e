"""What a user's editor shows: types that catch a misspelt option, documented arguments, and examples."""

import contextlib
import doctest
import inspect
import os
import re
import subprocess
import sys
import typing
from pathlib import Path

import numpy as np
import onnx.parser
import pytest
import torch

import subpixel as sp
from subpixel.core import taps
from subpixel.ops import deform_conv
from subpixel.ops.resize import MODES, interpolate, options

PATCHING = ("patch", "patch_report", "unpatch")
FUNCTIONS = [getattr(sp, name) for name in sp.__all__ if name not in PATCHING]
FUNCTIONS += [getattr(sp.ndimage, name) for name in sp.ndimage.__all__]
LAYERS = [getattr(sp.nn, name) for name in sp.nn.__all__]
TOOLS = [*(getattr(sp, name) for name in PATCHING), sp.onnx.load, sp.onnx.backend, sp.onnx.translation_table]
TOOLS += [getattr(part, name) for part in (sp.testing, sp.sparse, sp.distributed) for name in part.__all__]

HEADER = """
from typing import Any
import jax, numpy as np, torch, subpixel as sp
from numpy.typing import NDArray
from PIL.Image import Image
from PIL.PngImagePlugin import PngImageFile
from typing_extensions import assert_type
t: torch.Tensor; p: torch.nn.Parameter; j: jax.Array; n: NDArray[np.float32]; m: np.matrix; png: PngImageFile
"""
RIGHT = """
assert_type(sp.sample(t, p, mode="spline3", border="wrap", data_format="NHWC"), torch.Tensor)
assert_type(sp.sample(n, n), NDArray[Any])
assert_type(sp.sample(n, j), jax.Array)
assert_type(sp.splat(j, n, 4), jax.Array)
assert_type(sp.warp(t, matrix=[[1, 0, 0.5], [0, 1, 0]]), torch.Tensor)
assert_type(sp.warp(n, matrix=j), jax.Array)
assert_type(sp.grid_sample(p, p, "bicubic", "border"), torch.Tensor)
assert_type(sp.resize(m, (2, 3), mode="lanczos", like="opencv", data_format="HWC"), NDArray[Any])
assert_type(sp.resize(png, scales=0.5), Image)
assert_type(sp.resize(j, 4), jax.Array)
assert_type(sp.interpolate(input=p, scale_factor=2, mode="nearest-exact"), torch.Tensor)
assert_type(sp.roi_align(t, [t, p], 7, mode="max"), torch.Tensor)
assert_type(sp.roi_align(j, [n, j], 7), jax.Array)
assert_type(sp.roi_align3d(n, n, 7, boxes_num=[1, 2]), NDArray[Any])
assert_type(sp.deform_conv1d(n, n, n, None), NDArray[Any])
assert_type(sp.deform_conv2d(t, t, p, p, padding="SAME", convention="mmcv"), torch.Tensor)
assert_type(sp.deform_conv3d(n, n, n, mask=j), jax.Array)
assert_type(sp.conv_transpose2d(t, p, padding="same_upper"), torch.Tensor)
assert_type(sp.deform_aggregate(t, t, None, 3, padding=((1, 1), (1, 1))), torch.Tensor)
assert_type(sp.deform_attention(t, [(2, 2)], t, t), torch.Tensor)
assert_type(sp.ndimage.rotate(t, np.float32(30), mode="grid-wrap"), torch.Tensor)
assert_type(sp.ndimage.map_coordinates(n, j), jax.Array)
assert_type(sp.ndimage.affine_transform(n, m, offset=[1, 2]), NDArray[Any])
sp.ndimage.zoom([[1, 2], [3, 4]], 2).shape
assert_type(sp.vjp(sp.resize, n, 4)[0], NDArray[Any])
sp.nn.ConvTranspose2d(1, 1, 3, padding="same", activation="relu"), sp.nn.DCNv3(norm_layer="BN")
"""
MISSPELT = """
sp.sample(t, t, mode="bilnear")
sp.splat(t, t, 4, border="edge")
sp.warp(t, t, data_format="NWHC")
sp.grid_sample(t, t, padding_mode="zero")
sp.resize(n, 4, like="pytorch")
sp.interpolate(t, 4, mode="cubic")
sp.roi_align(t, t, 7, mode="mean")
sp.deform_conv2d(t, t, t, convention="mmvc")
sp.deform_aggregate(t, t, t, 3, padding="same_upper")
sp.conv_transpose2d(t, t, padding="full")
sp.ndimage.shift(n, 1, mode="clamp")
sp.backend("gpu")
sp.vjp(sp.resize, n, 4)[1](n, {"input": "skip"})
sp.nn.Upsample(4, mode="bilnear")
sp.nn.ConvTranspose2d(1, 1, 3, activation="rellu")
sp.rezise(n, 4)
"""
# Only the libraries of arrays are read, and of subpixel's functions only the signatures are checked.
MYPY_SETTINGS = """
[mypy]
follow_imports = skip
ignore_missing_imports = True
[mypy-subpixel.*,numpy.*,PIL.Image,PIL.ImageFile,PIL.PngImagePlugin,jax,jax._src.basearray]
follow_imports = silent
ignore_errors = True
[mypy-torch,torch._tensor,torch._C,torch.nn,torch.nn.parameter,torch.nn.modules,torch.nn.modules.module]
follow_imports = silent
ignore_errors = True
"""


def by_name(items):
    return pytest.mark.parametrize("public", items, ids=lambda item: item.__name__)


def test_a_type_checker_passes_right_calls_and_fails_each_misspelling(tmp_path):
    program = HEADER + RIGHT + MISSPELT
    (tmp_path / "user.py").write_text(program)
    (tmp_path / "mypy.ini").write_text(MYPY_SETTINGS)
    environment = os.environ | {"MYPYPATH": str(Path(sp.__file__).parents[1])}
    command = [sys.executable, "-m", "mypy", "--cache-dir", os.devnull, "user.py"]
    done = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
    numbers = re.findall(r"^user\.py:(\d+): error", done.stdout, re.MULTILINE)
    refused = [program.split("\n")[int(number) - 1] for number in numbers]
    assert refused == MISSPELT.strip().split("\n"), done.stdout + done.stderr


def names_in(hint):
    if typing.get_origin(hint) is typing.Literal:
        return typing.get_args(hint)
    return [name for part in typing.get_args(hint) for name in names_in(part)]


@by_name(FUNCTIONS + LAYERS)
def test_every_option_that_is_a_string_lists_its_choices(public):
    hints = typing.get_type_hints(public.__init__ if inspect.isclass(public) else public)
    for name, parameter in inspect.signature(public).parameters.items():
        if name not in ("device", "featmap_names"):
            assert str not in (hints[name], *typing.get_args(hints[name])), name
        if isinstance(parameter.default, str):
            assert parameter.default in names_in(hints[name]), name


def test_the_tables_have_a_row_for_each_choice():
    assert tuple(mode for mode in taps.TAPS if "coefficient" not in mode) == taps.MODES
    assert tuple(interpolate.MODES) == interpolate.MODE_NAMES
    assert tuple(deform_conv.record.BORDERS) == deform_conv.CONVENTIONS
    assert ("nearest", "label", "area", "bilinear", "trilinear", "bicubic", *options.FILTERS) == MODES


def test_every_name_of_an_activation_gives_its_module():
    names = names_in(typing.get_type_hints(sp.nn.ConvTranspose2d.__init__)["activation"])
    found = [type(sp.nn.ConvTranspose2d(1, 1, 1, activation=name).activation).__name__ for name in names]
    assert " ".join(found) == "ELU GELU Hardswish LeakyReLU Mish ReLU ReLU6 Sigmoid SiLU Softplus SiLU Tanh"


def described(layer):
    """The arguments in its docstring, and in those of the classes that it refers to."""
    text = inspect.cleandoc(layer.__doc__)
    names = set(", ".join(re.findall(r"^    (\w[\w, ]*): ", text.partition("Args:")[2], re.M)).split(", "))
    return names.union(*[described(getattr(sp.nn, twin)) for twin in re.findall(r":class:`(\w+)`", text)])


@by_name(LAYERS)
def test_every_layer_describes_its_arguments(public):
    assert set(inspect.signature(public).parameters) <= described(public)


@by_name(FUNCTIONS + TOOLS)
def test_the_example_in_the_docstring_gives_what_it_shows(public):
    parser, name = doctest.DocTestParser(), public.__name__
    modules = {"np": np, "onnx": onnx, "sp": sp, "torch": torch}
    example = parser.get_doctest(public.__doc__, modules, name, None, None)
    needs_kernels = public in (sp.vjp, sp.explain)  # for NumPy gradients, and for the text that it shows
    try:
        with contextlib.nullcontext() if needs_kernels else sp.backend("reference"):
            failed, attempted = doctest.DocTestRunner(verbose=False).run(example)
    finally:
        sp.set_num_threads(None)
        sp.unpatch()
    assert attempted and not failed


def test_dir_lists_the_submodules_before_they_are_loaded(monkeypatch):
    submodules = {"distributed", "ndimage", "nn", "onnx", "sparse", "testing"}
    for name in submodules:
        monkeypatch.delitem(vars(sp), name, raising=False)
    assert submodules | set(sp.__all__) <= set(dir(sp))
