"""``resize`` against ONNX's reference evaluator, ONNX Runtime and exact arithmetic."""

import math
from fractions import Fraction

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from support.evaluation import assert_strictly_close
from support.peers import needs, require

import subpixel as sp

COORDINATES = [
    "half_pixel",
    "half_pixel_symmetric",
    "pytorch_half_pixel",
    "align_corners",
    "asymmetric",
    "tf_crop_and_resize",
]
ROUNDINGS = {
    "floor": math.floor,
    "ceil": math.ceil,
    "round_prefer_floor": lambda p: math.ceil(p - Fraction(1, 2)),
    "round_prefer_ceil": lambda p: math.floor(p + Fraction(1, 2)),
}


def onnx_resize(input, *, runtime=False, opset=19, roi=None, scales=None, sizes=None, **attributes):
    onnx = require("onnx")
    helper = onnx.helper
    given = {"roi": (roi, "f4" if runtime else "f8"), "scales": (scales, "f4"), "sizes": (sizes, "i8")}
    constants = {name: np.array(v, dtype) for name, (v, dtype) in given.items() if v is not None}
    names = [name if name in constants else "" for name in given]
    kind = helper.np_dtype_to_tensor_dtype(input.dtype)
    attributes = {name: int(v) if isinstance(v, bool) else v for name, v in attributes.items()}
    graph = helper.make_graph(
        [helper.make_node("Resize", ["x", *names], ["y"], **attributes)],
        "resize",
        [helper.make_tensor_value_info("x", kind, input.shape)],
        [helper.make_tensor_value_info("y", kind, None)],
        [onnx.numpy_helper.from_array(value, name) for name, value in constants.items()],
    )
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", opset)], ir_version=9)
    if runtime:
        return require("onnxruntime").InferenceSession(model.SerializeToString()).run(None, {"x": input})[0]
    return require("onnx.reference").ReferenceEvaluator(model).run(None, {"x": input})[0]


def draw(random, mode, coordinates):
    """An array of any rank, and options for some of its axes."""
    shape = random.integers(2, 9, random.integers(1, 5))
    axes = random.permutation(len(shape))[: random.integers(1, 4)]
    options = {"mode": mode, "coordinate_transformation_mode": coordinates}
    options["axes"] = (axes - len(shape) * random.integers(2, size=len(axes))).tolist()
    if mode == "nearest" or random.random() < 0.5:  # random scales leave no ties to rounding
        options["scales"] = random.uniform(0.5, 2.5, len(axes)).tolist()
    else:
        options["sizes"] = random.integers(1, 13, len(axes)).tolist()
        if random.random() < 0.5:
            options["sizes"] = [size + 2 for size in options["sizes"]]
            options["keep_aspect_ratio_policy"] = str(random.choice(["not_larger", "not_smaller"]))
    if mode == "nearest":
        options["nearest_mode"] = str(random.choice(list(ROUNDINGS)))
    else:
        options["antialias"], options["exclude_outside"] = (random.random(2) < 0.5).tolist()
        slope = float(random.choice([-0.5, -0.75, -1.0]))
        options |= {"cubic_coeff_a": slope} if mode == "cubic" else {}
    if coordinates == "tf_crop_and_resize":
        options |= {"roi": random.uniform(-0.2, 1.2, 2 * len(axes)).tolist(), "extrapolation_value": 9.0}
    return random.standard_normal(shape), options


@needs("onnx", "1.24")  # the evaluator of 1.19 divides by the length before it is rounded
@pytest.mark.parametrize("coordinates", COORDINATES)
@pytest.mark.parametrize("mode", ["nearest", "linear", "cubic"])
def test_matches_the_reference_evaluator(mode, coordinates, run_anywhere, random):
    for _ in range(2 if run_anywhere.backend == "triton" else 25):
        input, options = draw(random, mode, coordinates)
        axes = [axis % input.ndim for axis in options["axes"]]
        expected = onnx_resize(input, **{**options, "axes": axes})
        result = run_anywhere(sp.resize, input, **options)
        tolerance = 1e-5 if mode == "cubic" else 1e-6  # the evaluator's cubic weights are float32
        assert_strictly_close(result, expected, 0, tolerance, err_msg=str(options))


@pytest.mark.parametrize("coordinates", COORDINATES)
@pytest.mark.parametrize("mode", ["nearest", "linear", "cubic"])
def test_gradient_is_the_transpose(mode, coordinates, run_anywhere, random):
    for _ in range(1 if run_anywhere.backend == "triton" else 8):
        input, options = draw(random, mode, coordinates)
        options["extrapolation_value"] = 0.0
        grad = random.standard_normal(run_anywhere(sp.resize, input, **options).shape)
        _, gradient = run_anywhere.with_gradient(sp.resize, input, grad.reshape, **options)
        probe = random.standard_normal(input.shape)
        forward = np.vdot(run_anywhere(sp.resize, probe, **options), grad)
        assert_allclose(np.vdot(probe, gradient), forward, 1e-10, 1e-10, err_msg=str(options))


@pytest.mark.parametrize("coordinates", COORDINATES[:-1])
@pytest.mark.parametrize("mode", ["linear", "cubic"])
def test_matches_onnx_runtime(mode, coordinates, run, random):
    input = random.standard_normal((2, 3, 9, 7)).astype(np.float32)
    options = {"mode": mode, "coordinate_transformation_mode": coordinates}
    for target in {"sizes": (2, 3, 4, 16)}, {"scales": (1, 1, 1.7, 0.6)}:
        expected = onnx_resize(input, runtime=True, **target, **options)
        assert_strictly_close(run(sp.resize, input, **target, **options), expected, 0, 1e-5)


@pytest.mark.parametrize("mode", ["linear", "cubic"])
def test_antialiasing_matches_onnx_runtime(mode, run, random):
    input = random.standard_normal((1, 2, 30, 17)).astype(np.float32)
    options = {"sizes": (1, 2, 7, 5), "mode": mode, "antialias": True, "exclude_outside": True}
    assert_allclose(run(sp.resize, input, **options), onnx_resize(input, runtime=True, **options), 0, 1e-5)


@pytest.mark.parametrize("rounding", ROUNDINGS)
@pytest.mark.parametrize(
    ("coordinates", "position"),
    [
        ("half_pixel", lambda o, n, m: Fraction(2 * o + 1, 2 * m) * n - Fraction(1, 2)),
        ("tf_half_pixel_for_nn", lambda o, n, m: Fraction(2 * o + 1, 2 * m) * n),
        ("asymmetric", lambda o, n, m: Fraction(o * n, m)),
        ("align_corners", lambda o, n, m: Fraction(o * (n - 1), m - 1)),
    ],
)
def test_ties_are_exact(coordinates, position, rounding, run):
    options = {"coordinate_transformation_mode": coordinates, "nearest_mode": rounding}
    for n, m in (20, 6), (14, 46), (26, 22), (2, 41), (4, 6), (2, 7), (3, 99), (1080, 225), (7, 13):
        expected = [min(max(ROUNDINGS[rounding](position(o, n, m)), 0), n - 1) for o in range(m)]
        assert run(sp.resize, np.arange(n), [m], **options).tolist() == expected


def test_known_picks(run_anywhere):
    picks = run_anywhere(sp.resize, np.arange(20.0), [6], nearest_mode="round_prefer_ceil")
    assert picks.tolist() == [1, 5, 8, 11, 15, 18]
    crop = {"coordinate_transformation_mode": "tf_crop_and_resize", "roi": (0.1, 0.9)}
    assert run_anywhere(sp.resize, np.arange(6.0), [5], **crop).tolist() == [0, 1, 2, 3, 4]


def test_scales_are_float32_and_enter_the_positions(run):
    assert run(sp.resize, np.zeros(10), scales=[0.7]).shape == (7,)
    assert run(sp.resize, np.zeros(100), scales=[0.53]).shape == (52,)
    assert run(sp.resize, np.zeros(10), scales=[0.7], like="torch").shape == (7,)
    result = run(sp.resize, np.arange(4.0), scales=[1.2], mode="linear")
    assert_allclose(result, np.maximum((np.arange(4) + 0.5) / 1.2 - 0.5, 0), 1e-6)


def test_a_roi_that_ends_on_the_border_stays_inside(run):
    options = {"coordinate_transformation_mode": "tf_crop_and_resize", "extrapolation_value": -1}
    for start in 0.1, 0.3, 1 / 3, 0.7:
        for m in range(2, 12):
            assert run(sp.resize, np.arange(14.0), [m], mode="linear", roi=(start, 1), **options)[-1] == 13


@pytest.mark.parametrize("mode", ["nearest", "linear", "cubic"])
@pytest.mark.parametrize("roi", [(2, 0, 3, 1), (-1e300, 0, 1e300, 1)])
def test_a_roi_wholly_outside(mode, roi, run_anywhere):
    options = {"coordinate_transformation_mode": "tf_crop_and_resize", "extrapolation_value": np.nan}
    result, gradient = run_anywhere.with_gradient(
        sp.resize, np.ones((3, 4)), np.ones, (2, 5), mode=mode, roi=roi, **options
    )
    assert_array_equal(result, np.full((2, 5), np.nan), strict=True)
    assert not gradient.any()


@pytest.mark.parametrize("mode", ["linear", "cubic"])
def test_uint8_is_rounded_and_clamped_once(mode, run_anywhere, random):
    input = random.choice(np.array([0, 3, 250, 255], np.uint8), (2, 7, 9))
    exact = onnx_resize(input.astype(np.float64), sizes=(2, 13, 5), mode=mode)
    result = run_anywhere(sp.resize, input, (13, 5), mode=mode)
    assert result.dtype == np.uint8
    assert np.abs(result - exact.clip(0, 255)).max() <= 0.5 + 1e-4
