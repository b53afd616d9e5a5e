"""Integers keep every bit, ties go one way for every type, and long sums keep their digits."""

from fractions import Fraction

import numpy as np
import pytest
import torch
from onnx.helper import make_node
from support.onnx_graphs import normal

import subpixel as sp

ODD = 2**53 + 1


def run(operator, *inputs, **attributes):
    names = ["" if x is None else f"x{slot}" for slot, x in enumerate(inputs)]
    node, given = make_node(operator, names, ["y"], **attributes), [x for x in inputs if x is not None]
    return sp.onnx.backend.run_node(node, given, opset_version=20)[0]


def centres(shape):
    """The grid that reads each pixel, and one beyond the border."""
    axes = np.meshgrid(*((2 * np.arange(n) + 1) / n - 1 for n in shape), indexing="ij")
    points = np.stack(axes[::-1], -1).reshape(-1, len(shape))
    beyond = [[0] * (len(shape) - 1) + [3]]
    return np.float32([*points, *beyond]).reshape(1, *[1] * (len(shape) - 1), -1, len(shape))


@pytest.mark.parametrize("shape", [(2, 2), (2, 1, 1, 2)])
@pytest.mark.parametrize(
    "values",
    [
        np.int64([ODD, -ODD, 2**63 - 1, -(2**63)]),
        np.uint64([ODD, 2**64 - 1, 2**63 + 1, 3]),
        np.bool_([1, 0, 1, 1]),
        np.float32([np.inf, 1, np.nan, 2]),
    ],
    ids=lambda values: values.dtype.name,
)
def test_nearest_grid_sample_copies_bits(values, shape):
    result = run("GridSample", values.reshape(1, 1, *shape), centres(shape), mode="nearest")
    np.testing.assert_array_equal(result.ravel(), np.append(values, np.zeros(1, values.dtype)), strict=True)


def test_a_slice_of_weight_0_spoils_nothing():
    x = np.float32([1, 2, np.inf, np.nan]).reshape(1, 1, 2, 1, 1, 2)
    assert run("GridSample", x, centres((2, 1, 1, 2))).ravel()[:2].tolist() == [1, 2]


@pytest.mark.parametrize("mode", ["linear", "cubic"])
@pytest.mark.parametrize(
    "value",
    [np.uint8(255), np.int32(-1_000_003), np.int64(ODD), np.int64(-(2**63) + 1), np.uint64(2**64 - 3)],
    ids=str,
)
def test_a_flat_image_of_integers_stays_flat(value, mode):
    x = np.full((1, 1, 5, 6), value)
    assert set(run("GridSample", x, normal(1, 20, 20, 2), mode=mode, padding_mode="border").flat) == {value}
    assert set(run("Resize", x, None, np.float32([1, 1, 2.3, 1.7]), mode=mode).flat) == {value}


@pytest.mark.parametrize(
    "values",
    [
        np.uint8([0, 2, 8, 255]),
        np.int16([0, -2, -8, 2]),
        np.int64([ODD, ODD + 2, -(2**63), 2**63 - 1, -3, 2**32 - 1, 2**32 + 1]),
        np.uint64([2**64 - 1, 2**64 - 3, 1, 2**63]),
    ],
    ids=lambda values: values.dtype.name,
)
def test_averages_of_integers_are_exact(values):
    pairs = zip(values[:-1].tolist(), values[1:].tolist(), strict=True)
    exact = [Fraction((4 - k) * a + k * b, 4) for a, b in pairs for k in range(4)]
    options = {"mode": "linear", "coordinate_transformation_mode": "asymmetric"}
    assert run("Resize", values, None, np.float32([4]), **options)[:-4].tolist() == list(map(round, exact))
    padded = np.resize(values, 8).reshape(1, 1, 1, 8)
    grid = np.stack([(np.arange(len(exact)) / 2 + 1) / 8 - 1, np.zeros(len(exact))], 1)[None, None]
    assert run("GridSample", padded, grid).ravel().tolist() == list(map(int, exact))


def test_an_overshoot_saturates_and_a_fill_is_itself():
    grid = np.float32([[[[-0.5, 0], [0.5, 0]]]])
    for dtype in np.uint8, np.int64, np.uint64:
        low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
        step = np.array([[[[low, low, high, high]]]], dtype)
        assert run("GridSample", step, grid, mode="cubic", padding_mode="border").ravel().tolist() == [
            low,
            high,
        ]
    options = {"coordinate_transformation_mode": "tf_crop_and_resize", "extrapolation_value": -7.0}
    result = run(
        "Resize", np.int64([ODD, ODD]), np.float32([0, 2]), None, np.int64([3]), mode="linear", **options
    )
    assert result.tolist() == [ODD, ODD, -7]


@pytest.mark.parametrize(
    ("operator", "inputs", "attributes", "expected"),
    [
        ("ReduceMean", [np.int64([2**63 - 1, 2**63 - 3, 2**63 - 4])], {}, [2**63 - 3]),
        ("ReduceMean", [np.int64([-ODD, -ODD - 1])], {}, [-ODD]),
        ("ReduceMean", [np.int32([-3, 2])], {}, [0]),
        ("Shrink", [np.int64([ODD, -ODD, 0])], {}, [ODD, -ODD, 0]),
        ("Shrink", [np.int64([ODD, -ODD, 1, -1])], {"bias": 2.5}, [ODD - 3, 3 - ODD, -1, 1]),
        ("Pow", [np.int64([3, ODD, 9]), np.float32([39, 1, 0.5])], {}, [3**39, ODD, 3]),
        ("Div", [np.int64([-(2**63), 7, -7]), np.int64([-1, -1, 2])], {}, [-(2**63), -7, -3]),
        ("Div", [np.int32([-(2**31)]), np.int32([-1])], {}, [-(2**31)]),
    ],
)
def test_integer_arithmetic_keeps_every_bit(operator, inputs, attributes, expected):
    result = run(operator, *inputs, **attributes).ravel()
    np.testing.assert_array_equal(result, np.array(expected, inputs[0].dtype), strict=True)


def test_long_sums_keep_their_digits():
    x = torch.rand(1, 1, 4_000_000).numpy()
    length = np.linalg.norm(x.astype("f8"))
    np.testing.assert_allclose(run("ReduceL2", x), length, rtol=1e-6)
    np.testing.assert_allclose(run("GlobalLpPool", x), length, rtol=1e-6)
    np.testing.assert_allclose(run("LpNormalization", x), x / length, rtol=1e-6)
    np.testing.assert_allclose(run("Softmax", x.reshape(-1, 2), axis=0).sum(0, "f8"), 1, rtol=1e-4)
