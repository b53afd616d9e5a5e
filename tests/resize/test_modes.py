"""Area, the wider filters, and 16-bit integers, on every backend and framework."""

import itertools

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal
from support.peers import needs, require

import subpixel as sp
from subpixel.ops.resize import LIBRARIES, MODES

AREAS = [("area", like) for like in ("onnx", "torch", "opencv", "pillow")]
FILTERS = [("lanczos", "onnx"), ("lanczos", "opencv"), ("lanczos5", "jax"), ("hamming", "pillow")]
each_kind = pytest.mark.parametrize(("mode", "like"), [*AREAS, *FILTERS, ("mks2021", "pillow")])
each_integer = pytest.mark.parametrize("dtype", ["uint16", "int16"])


def extremes(random, shape, dtype):
    limits = np.iinfo(dtype)
    return random.choice(np.array([limits.min, limits.min + 9, limits.max - 4, limits.max], dtype), shape)


def test_area_is_the_mean_of_what_an_output_covers(run, random):
    for height, width, h, w in random.integers(1, 14, (30, 4)).tolist():
        image = random.random((height, width))
        expected = image.repeat(h, 0).repeat(w, 1).reshape(h, height, w, width).mean((1, 3))
        assert_allclose(run(sp.resize, image, (h, w), mode="area"), expected, 0, 1e-14)
    # With scales, the last pixel lies beyond the last output.
    assert_allclose(run(sp.resize, np.arange(6.0), scales=[0.4], mode="area"), [0.8, 3.2], 1e-6)


def test_torchs_area_is_adaptive_pooling(run, random):
    image = random.random((2, 11, 7))
    expected = torch.nn.functional.adaptive_avg_pool2d(torch.tensor(image), (4, 9))
    assert_allclose(run(sp.resize, image, (4, 9), mode="area", like="torch"), expected, 0, 1e-14)


def test_area_settles_edges_as_opencv_and_pillow_do(random):
    cv2, Image = require("cv2"), require("PIL.Image")
    pairs = itertools.product((2, 3, 6, 14, 26, 49), range(1, 100))
    for n, m in [*pairs, (1920, 1281), (1001, 1000), (1999, 1000)]:  # the last leave slivers
        row = random.random((1, n), np.float32)
        for like, expected in (
            ("opencv", cv2.resize(row, (m, 1), interpolation=cv2.INTER_AREA)),
            ("pillow", Image.fromarray(row).resize((m, 1), Image.BOX)),
        ):
            with sp.backend("reference"):
                found = sp.resize(row, (1, m), mode="area", like=like)
            assert np.abs(found - expected).max() < 5e-7, (like, n, m)


def test_opencvs_area_by_scales(run, random):
    cv2 = require("cv2")
    for fy, fx in itertools.product((0.25, 0.3, 0.99, 1, 1.01, 2.3), repeat=2):
        image = random.random(random.integers(5, 40, 2), np.float32)
        expected = cv2.resize(image, None, fx=fx, fy=fy, interpolation=cv2.INTER_AREA)
        assert_allclose(run(sp.resize, image, scales=(fy, fx), mode="area", like="opencv"), expected, 0, 5e-7)


def test_lanczos_antialiases_unless_the_library_does_not(random):
    image = random.random((19, 8))
    expected = sp.interpolate(image[None, None], (5, 13), mode="lanczos", antialias=True)[0, 0]
    for like in LIBRARIES:
        found = sp.resize(image, (5, 13), mode="lanczos", like=like)
        assert np.allclose(found, expected) == (like not in ("opencv", "tensorflow"))


@pytest.mark.parametrize("mode", ["linear", "cubic"])
def test_other_names(mode, random):
    volume = random.random((4, 5, 6))
    for like in LIBRARIES:
        found, expected = (sp.resize(volume, (7, 2, 3), mode=name, like=like) for name in (f"bi{mode}", mode))
        assert_array_equal(found, expected)


@each_kind
def test_the_gradient_is_the_transpose(mode, like, run_anywhere, random):
    for sizes in [(4, 3), (3, 11)][run_anywhere.backend == "triton" :]:
        image, grad = random.standard_normal((9, 7, 2)), random.standard_normal((*sizes, 2))
        options = {"mode": mode, "like": like, "data_format": "HWC"}
        result, gradient = run_anywhere.with_gradient(sp.resize, image, grad.reshape, sizes, **options)
        with sp.backend("reference"):
            matrix = sp.resize(np.eye(63).reshape(9, 7, 63), sizes, **options).reshape(-1, 63)
        assert_allclose(result.reshape(-1, 2), matrix @ image.reshape(63, 2), 0, 1e-12)
        assert_allclose(gradient.reshape(63, 2), matrix.T @ grad.reshape(-1, 2), 0, 1e-12)


@each_integer
@pytest.mark.parametrize("mode", [mode for mode in MODES if not mode.startswith(("bi", "tri", "label"))])
def test_16_bits_are_rounded_and_clamped_once(mode, dtype, run, random):
    image = extremes(random, (2, 7, 9), dtype)
    exact = run(sp.resize, image.astype(np.float64), (13, 5), mode=mode)
    found = run(sp.resize, image, (13, 5), mode=mode)
    assert found.dtype == dtype
    assert np.abs(found - exact.clip(np.iinfo(dtype).min, np.iinfo(dtype).max)).max() <= 0.53


def test_halves_round_away_from_zero(run_anywhere):
    row = np.int16([-32768, -32767, -3, -2, -1, 0, 0, 1, 2, 3, 32766, 32767])
    assert run_anywhere(sp.resize, row, [6], mode="area").tolist() == [-32768, -3, -1, 1, 3, 32767]
    row = np.uint16([0, 1, 32767, 32768, 65534, 65535])
    assert run_anywhere(sp.resize, row, [3], mode="area").tolist() == [1, 32768, 65535]


@each_integer
def test_16_bits_outside_a_crop(dtype, run_anywhere):
    crop = {"coordinate_transformation_mode": "tf_crop_and_resize", "roi": (0, 2), "extrapolation_value": 1e9}
    found = run_anywhere(sp.resize, np.array([10, 30], dtype), [5], mode="linear", **crop)
    assert found.tolist() == [10, 20, 30, *[np.iinfo(dtype).max] * 2]


@each_integer
@pytest.mark.parametrize("backend", ["cpu", "reference"])
def test_16_bits_in_every_framework(backend, dtype, random):
    jax, image = require("jax"), extremes(random, (7, 9, 3), dtype)

    def call(x):
        return sp.resize(x, (13, 5), mode="lanczos", like="pillow", data_format="HWC")

    expected, swapped = call(image).astype(int), image.astype(image.dtype.newbyteorder())
    with sp.backend(backend):
        for found in call(swapped), call(torch.tensor(image)).numpy(), jax.jit(call)(image):
            assert found.dtype == dtype
            assert_allclose(found, expected, 0, 2)


class Resizes(torch.nn.Module):
    def __init__(self, kinds):
        super().__init__()
        self.kinds = kinds
        self.eval()

    def forward(self, x):
        targets = {"sizes": (4, 5)}, {"scales": (0.3, 1.7)}
        return [
            sp.resize(x, mode=m, like=like, data_format="HWC", **to)
            for m, like in self.kinds
            for to in targets
        ]


def test_compiled_without_a_break():
    model, image = Resizes([("area", "opencv"), ("bicubic", "pillow")]), torch.rand(14, 9, 3)
    torch.testing.assert_close(torch.compile(model, fullgraph=True, backend="eager")(image), model(image))


@needs("torch", "2.9")
def test_onnx_export_at_a_fixed_size():
    run_onnxruntime = require("support.onnx_graphs").run_onnxruntime
    model, image = Resizes([*AREAS, *FILTERS]), torch.rand(14, 9, 3)
    program = torch.onnx.export(model, (image,), dynamo=True, verbose=False)
    torch.testing.assert_close(list(run_onnxruntime(program.model_proto, image)), model(image))


@needs("torch", "2.9")
@pytest.mark.parametrize(
    ("mode", "dtype", "named"),
    [
        ("area", torch.float32, "mode='area' at a dynamic size"),
        ("linear", torch.int16, "mode='linear' on int16"),
    ],
)
def test_onnx_export_refuses_by_name(mode, dtype, named):
    image, dynamic = torch.ones(14, 9, 3, dtype=dtype), ({0: torch.export.Dim.DYNAMIC},)
    with pytest.raises(torch.onnx.OnnxExporterError, match=f"subpixel cannot export .*{named}"):
        torch.onnx.export(
            Resizes([(mode, "opencv")]), (image,), dynamo=True, dynamic_shapes=dynamic, verbose=False
        )
