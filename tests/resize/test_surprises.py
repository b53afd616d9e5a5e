"""Sizes and picks where a library surprises, and errors for calls that cannot mean what they say."""

import numpy as np
import pytest
import torch
from support.peers import require
from torch.fx.experimental import symbolic_shapes

import subpixel as sp

PHOTO = np.random.default_rng(0).integers(256, size=(40, 61, 3), dtype=np.uint8)


@pytest.mark.parametrize("backend", ["cpu", "reference"])
@pytest.mark.parametrize(
    "target",
    [
        {"sizes": (16, 16), "keep_aspect_ratio_policy": "not_larger"},
        {"sizes": (17, 17), "keep_aspect_ratio_policy": "not_smaller"},
        {"scales": (0.33, 0.7)},
    ],
    ids=str,
)
def test_a_library_that_knows_only_sizes_scales_each_axis_by_its_own(target, backend):
    image = require("PIL.Image")
    with sp.backend(backend):
        found = sp.resize(PHOTO, axes=(0, 1), mode="linear", like="pillow", **target)
        for like in ("jax", "tensorflow", *(["torch", "opencv"] if "sizes" in target else [])):
            options = {"axes": (0, 1), "mode": "cubic", "like": like}
            assert np.array_equal(
                sp.resize(PHOTO, **target, **options), sp.resize(PHOTO, found.shape[:2], **options)
            )
    expected = image.fromarray(PHOTO).resize(found.shape[1::-1], image.BILINEAR)
    assert np.abs(found - np.array(expected, int)).max() <= 1


@pytest.mark.parametrize("dtype", ["u1", "<u2", ">u2", "i2", "i4", "f4", "?"])
def test_pillows_nearest_picks_for_each_dtype(dtype):
    image = require("PIL.Image")
    for n in range(2, 14):
        for m in range(1, 40):
            row = (np.arange(n) % (2 if dtype == "?" else 99)).astype(dtype)[None]
            expected = np.array(image.fromarray(row).resize((m, 1), image.NEAREST))
            assert np.array_equal(sp.resize(row, (1, m), like="pillow"), expected), (n, m)


def test_lengths_from_scales_are_onnx_runtimes():
    helper, runtime = require("onnx.helper"), require("onnxruntime")
    x, scales, y = (helper.make_tensor_value_info(name, 1, None) for name in ("x", "scales", "y"))
    graph = helper.make_graph(
        [helper.make_node("Resize", ["x", "", "scales"], ["y"])], "lengths", [x, scales], [y]
    )
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 19)], ir_version=9)
    session, imported = runtime.InferenceSession(model.SerializeToString()), sp.onnx.load(model)
    for scale in (0.7, 0.53, 0.59, 5 / 3, 1 / 3, 1.05, 2.3, 0.9):
        symbolic = torch.compile(
            lambda x, s=scale: sp.resize(x, scales=[s]).shape[0] + x[0], dynamic=True, backend="eager"
        )
        for n in (3, 10, 20, 30, 90, 100, 300, 1000, 4700):
            signal, factor = np.zeros(n, np.float32), np.float32([scale])
            (expected,) = session.run(None, {"x": signal, "scales": factor})[0].shape
            assert sp.resize(signal, scales=[scale]).shape == (expected,), (n, scale)
            assert imported(torch.tensor(signal), torch.tensor(factor)).shape == (expected,)
            assert scale not in (0.7, 0.53) or symbolic(torch.tensor(signal)) == expected


@pytest.mark.parametrize(
    ("call", "shape"),
    [
        (lambda **k: sp.resize(PHOTO, (8, 9), mode="linear", like="pillow", **k), (40, 8, 9)),
        (lambda **k: sp.resize(torch.tensor(PHOTO[None]), 8, **k), (1, 40, 8, 8)),
        (lambda **k: sp.interpolate(PHOTO[None], 8, **k), (1, 40, 8, 8)),
        (lambda **k: sp.roi_align(PHOTO[None] / 1, np.zeros((1, 5)), 2, **k), (1, 40, 2, 2)),
    ],
)
def test_input_that_looks_channels_last(call, shape):
    with pytest.raises(ValueError, match="data_format='NHWC'"):
        call()
    assert call(data_format="NCHW").shape == shape
    assert call(data_format="NHWC").shape[-1] == 3


@pytest.mark.filterwarnings("ignore")
def test_input_that_looks_channels_last_in_a_program():
    def shrink(x):
        return sp.resize(x, (8, 9), mode="linear")

    photo = torch.tensor(PHOTO / 1)
    with pytest.raises(ValueError, match="data_format"):
        torch.jit.trace(shrink, photo)
    with pytest.raises(ValueError, match="data_format"):
        require("jax").jit(shrink)(PHOTO)
    if hasattr(symbolic_shapes, "has_static_value"):  # otherwise no size is known to be fixed
        with pytest.raises(ValueError, match="data_format"):
            torch.compile(shrink, backend="eager")(photo)
    stated = torch.compile(lambda x: sp.resize(x, 8, data_format="NCHW"), backend="eager", fullgraph=True)
    assert stated(photo).shape == (40, 8, 8)


def test_a_narrow_picture_is_not_taken_for_channels():
    assert sp.resize(require("PIL.Image").new("L", (3, 40)), [2]).size == (2, 40)


def test_other_input_needs_no_data_format():
    sp.resize(PHOTO, (8, 9), axes=(0, 1)), sp.resize(PHOTO, (8, 9, 3)), sp.resize(PHOTO.T, (8, 9))
    sp.resize(np.zeros((1, 256, 7, 4)), 8), sp.interpolate(torch.tensor(PHOTO[None]), 8)  # as PyTorch
    assert sp.resize(PHOTO[..., 0], (8, 9)).shape == (8, 9)


@pytest.mark.parametrize(
    ("mode", "option"),
    [
        ("linear", {"roi": [0, 0, 0.5, 0.5]}),
        ("linear", {"extrapolation_value": 3.0}),
        ("linear", {"nearest_mode": "floor"}),
        ("linear", {"cubic_coeff_a": -0.5}),
        ("nearest", {"exclude_outside": True}),
        ("area", {"exclude_outside": True}),
        ("area", {"antialias": False}),
        ("area", {"antialias": 0}),
        ("nearest", {"exclude_outside": 1}),
    ],
    ids=str,
)
def test_an_option_without_effect(mode, option):
    def call(x):
        return sp.resize(x, (8, 9), mode=mode, **option)

    for function in call, torch.compile(call, backend="eager"):
        with pytest.raises(ValueError, match=f"{next(iter(option))} has no effect"):
            function(torch.tensor(PHOTO[..., 0]))


def test_layers_refuse_an_option_without_effect_when_they_are_built():
    with pytest.raises(ValueError, match="dilation"):
        sp.nn.ConvTranspose2d(2, 2, 3, padding="same", dilation=2)
    with pytest.raises(ValueError, match="antialias"):
        sp.nn.Upsample(scale_factor=2, antialias=True)


def test_integer_boxes_are_exact_on_float64_features():
    ramp, boxes = np.arange(64.0).reshape(1, 1, 8, 8), np.array([[0, 2**24 + 1, 0, 2**25 + 3, 2**24 + 1]])
    found, expected = (sp.roi_align(ramp, rows, 2, 2.0**-23) for rows in (boxes, boxes / 1))
    assert np.array_equal(found, expected)


def test_volumes_that_look_channels_last():
    volume, boxes = torch.zeros(1, 8, 8, 8, 3), torch.zeros(1, 7)
    for pool in sp.nn.RoIAlign3d(2), lambda *arguments: sp.roi_align3d(*arguments, 2):
        with pytest.raises(ValueError, match="data_format"):
            pool(volume, boxes)
    assert sp.nn.RoIAlign(2)(volume[0], boxes[:, :5]).shape == (1, 8, 2, 2)  # as torchvision


@pytest.mark.parametrize("backend", ["cpu", "reference"])
@pytest.mark.parametrize("mode", ["nearest", "linear", "area"])
def test_jax_resizes_to_length_zero(mode, backend):
    jax, image = require("jax"), np.ones((4, 5), np.float32)
    tensor = torch.tensor(image, requires_grad=True)

    def call(x):
        return sp.resize(x, (0, 7), mode=mode, like="jax")

    with sp.backend(backend):
        assert call(image).shape == jax.jit(call)(image).shape == call(tensor).shape == (0, 7)
        assert sp.resize(image, scales=0.1, mode=mode, like="jax").shape == (0, 0)
        call(tensor).sum().backward()
        assert jax.grad(lambda x: call(x).sum())(image).tolist() == tensor.grad.tolist() == [[0] * 5] * 4
    assert not sp.vjp(sp.resize, image, (0, 7), mode=mode, like="jax")[1](np.ones((0, 7)))["input"].any()


def test_torchs_area_resizes_to_length_zero():
    image = torch.ones(1, 2, 4, 5)
    for target in {"size": (0, 3)}, {"scale_factor": 0.22}:
        expected = torch.nn.functional.interpolate(image, mode="area", **target)
        assert sp.interpolate(image, mode="area", **target).shape == expected.shape
