"""What ONNX's node tests leave out, above all older opsets, against ONNX Runtime."""

import numpy as np
import pytest
import torch
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from onnx.helper import make_node
from support.onnx_graphs import make_model, normal, run_onnxruntime
from support.peers import older

import subpixel as sp

X = normal(2, 4, 5, 7)
NONE = np.zeros(0, np.float32)
BOXES = np.float32([[1, 1, 2, 2], [-2, 0.5, 6.2, 4], [3, 2, 3.3, 2.1]])
IMAGES = np.int64([1, 0, 1])


def floats(*values):
    return np.float32(values)


def ints(*values):
    return np.int64(values)


def one_node(operator, opset, inputs, attributes, outputs=1):
    """The first input is the graph's, and the others are stored."""
    names, results = [f"x{i}" for i in range(len(inputs))], [f"y{i}" for i in range(outputs)]
    node = make_node(operator, names, results, **attributes)
    return make_model(
        [node], {"x0": inputs[0]}, results, opset, **dict(zip(names[1:], inputs[1:], strict=True))
    )


def assert_as_onnxruntime(operator, opset, inputs, attributes, outputs=1):
    model = one_node(operator, opset, inputs, attributes, outputs)
    results = sp.onnx.load(model)(torch.tensor(inputs[0]))
    expected = run_onnxruntime(model, inputs[0])
    torch.testing.assert_close([results] if outputs == 1 else list(results), expected, rtol=1e-5, atol=2e-5)


ON_OUR_KERNELS = [
    ("Upsample", 7, [X], {"scales": [1.0, 1.0, 1.5, 2.0]}),
    ("Upsample", 7, [X], {"scales": [1.0, 1.0, 1.5, 2.0], "mode": "linear"}),
    ("Upsample", 9, [X, floats(1, 1, 2.5, 3)], {"mode": "linear"}),
    ("Resize", 10, [X, floats(1, 1, 0.6, 1.5)], {}),
    ("Resize", 10, [X, floats(1, 1, 0.6, 1.5)], {"mode": "linear"}),
    ("Resize", 11, [X, NONE, floats(1, 1, 0.75, 1.5)], {}),
    ("Resize", 11, [X, NONE, NONE, ints(2, 4, 9, 4)], {"mode": "cubic"}),
    (
        "Resize",
        11,
        [X, NONE, floats(1, 1, 2, 2)],
        {"coordinate_transformation_mode": "tf_half_pixel_for_nn", "nearest_mode": "floor"},
    ),
    ("RoiAlign", 10, [X, BOXES, IMAGES], {}),
    ("RoiAlign", 10, [X, BOXES, IMAGES], {"mode": "max", "output_height": 2, "sampling_ratio": 2}),
    ("RoiAlign", 16, [X, BOXES, IMAGES], {}),
    (
        "DeformConv",
        19,
        [X, normal(6, 2, 2, 2), normal(2, 32, 3, 7)],
        {"group": 2, "offset_group": 4, "pads": [0, 1, 2, 0], "strides": [2, 1]},
    ),
]
OTHERS = [
    (
        "ConvTranspose",
        7,
        [X, normal(4, 1, 3, 2), normal(2)],
        {"group": 2, "strides": [2, 3], "pads": [1, 0, 2, 1]},
    ),
    ("ConvTranspose", 11, [X, normal(4, 2, 3, 3)], {"strides": [2, 2], "auto_pad": "SAME_LOWER"}),
    ("ConvTranspose", 11, [X, normal(4, 2, 3, 3)], {"strides": [2, 2], "output_shape": [8, 16]}),
    ("ConvTranspose", 11, [X[0], normal(5, 2, 3), normal(2)], {"strides": [3], "output_padding": [2]}),
    (
        "ConvTranspose",
        11,
        [X[None], normal(2, 3, 2, 3, 2), normal(3)],
        {"strides": [2, 1, 2], "pads": [1, 0, 0, 0, 1, 2]},
    ),
    ("Conv", 7, [X, normal(6, 2, 3, 2)], {"group": 2, "dilations": [2, 1], "pads": [2, 0, 1, 1]}),
    ("Conv", 11, [X, normal(3, 4, 2, 4)], {"auto_pad": "SAME_UPPER", "strides": [2, 1]}),
    ("BatchNormalization", 7, [X, normal(4), normal(4, seed=1), normal(4, seed=2), floats(1, 2, 3, 4)], {}),
    ("Clip", 7, [X], {"min": -0.5}),
    ("Dropout", 7, [X], {"ratio": 0.3}),
    ("Flatten", 9, [X], {"axis": 4}),
    ("Gemm", 7, [X[0, 0], normal(3, 5), normal(1)], {"transA": 1, "transB": 1, "beta": 0.5}),
    ("GridSample", 16, [X, normal(2, 3, 3, 2)], {}),
    ("Hardmax", 11, [X], {}),
    ("LogSoftmax", 11, [X], {"axis": -2}),
    ("Softmax", 7, [X], {}),
    ("Pad", 7, [X], {"pads": [0, 0, 1, 2, 0, 1, 0, -1], "value": 1.5}),
    ("Pad", 7, [X], {"pads": [0, 0, 1, 2, 0, 0, 3, 0], "mode": "reflect"}),
    ("ReduceMean", 7, [X], {"axes": [1, 3], "keepdims": 0}),
    ("ReduceProd", 11, [X], {"axes": [-1, 0], "keepdims": 0}),
    ("ReduceSum", 11, [X], {}),
    ("Scatter", 9, [X[0, 0], ints(3, 0)[None], normal(1, 2)], {"axis": 1}),
    ("Slice", 9, [X], {"starts": [1, -3], "ends": [2**62, -1], "axes": [3, 2]}),
    ("Slice", 10, [X, ints(-1, -99), ints(-(2**63), -99), ints(3, 2), ints(-2, -1)], {}),
    ("Split", 7, [X], {"axis": 3, "split": [2, 5]}, 2),
    ("Split", 11, [X], {"axis": 1}, 2),
    ("Squeeze", 7, [X[:1, :, :1]], {"axes": [2]}),
    ("Unsqueeze", 11, [X], {"axes": [-1, 0]}),
    ("TopK", 9, [X.round()], {"k": 3}, 2),
    ("MaxPool", 8, [X], {"kernel_shape": [2, 3], "pads": [1, 0, 0, 2], "storage_order": 1}, 2),
]


def name_of(case):
    return f"{case[0]}-{case[1]}"


@pytest.mark.parametrize("case", ON_OUR_KERNELS, ids=name_of)
def test_our_operators_have_the_defaults_of_their_opset(case, kernel_calls):
    if case[0] == "DeformConv" and older("onnxruntime", "1.32"):
        pytest.skip("needs onnxruntime 1.32 or later")
    assert_as_onnxruntime(*case)
    operator = {"RoiAlign": "roi_align", "DeformConv": "deform_conv2d"}.get(case[0], "resize")
    assert kernel_calls[f"cpu.{operator}.forward"] > 0


@pytest.mark.parametrize("case", OTHERS, ids=name_of)
def test_other_operators(case):
    assert_as_onnxruntime(*case)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("coordinates", ["asymmetric", "tf_crop_and_resize"])
@pytest.mark.parametrize("mode", ["nearest", "linear", "cubic"])
def test_options_without_effect_are_ignored_in_silence(mode, coordinates):
    attributes = {"mode": mode, "coordinate_transformation_mode": coordinates, "nearest_mode": "floor"}
    attributes |= {"cubic_coeff_a": -0.5, "extrapolation_value": 3.0, "exclude_outside": int(mode == "cubic")}
    roi = floats(0, 0, 0.25, 0.125, 1, 1, 0.75, 1.25)
    assert_as_onnxruntime("Resize", 19, [X, roi, NONE, ints(2, 4, 8, 11)], attributes)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("mode", "idle"),
    [
        ("nearest", {"antialias": 1, "exclude_outside": 1}),
        ("linear", {"exclude_outside": 1}),
        ("linear", {"keep_aspect_ratio_policy": "not_larger"}),
    ],
)
def test_options_that_onnx_ignores_change_nothing(mode, idle):
    inputs = [X, NONE, floats(1, 1, 0.6, 2)]
    model, plain = (one_node("Resize", 19, inputs, {"mode": mode, **more}) for more in (idle, {}))
    torch.testing.assert_close([sp.onnx.load(model)(torch.tensor(X))], run_onnxruntime(plain, X))


def test_cropping_without_a_roi_takes_the_whole_image():
    options = {"mode": "linear", "coordinate_transformation_mode": "tf_crop_and_resize"}
    model = one_node("Resize", 19, [floats(0, 4), NONE, NONE, ints(5)], options)
    assert sp.onnx.load(model)(torch.tensor([0.0, 4.0])).tolist() == [0, 1, 2, 3, 4]


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    "case",
    [
        ("Resize", 19, [NONE, floats(1, 1, 2, 2)], {}),
        ("Resize", 19, [NONE, floats(2, 2)], {"axes": [2, 3], "mode": "linear"}),
        ("Upsample", 9, [floats(1, 1, 2, 2)], {}),
        ("RoiAlign", 16, [BOXES, IMAGES], {}),
        ("ConvTranspose", 11, [normal(48, 2, 2, 2)], {}),
        ("GridSample", 16, [normal(2, 3, 3, 2)], {}),
    ],
    ids=name_of,
)
def test_a_narrow_map_is_not_taken_for_channels_last(case):
    operator, opset, others, attributes = case
    assert_as_onnxruntime(operator, opset, [normal(2, 48, 64, 3), *others], attributes)


def test_one_dimensional_deform_conv_with_whole_offsets_is_a_shifted_convolution():
    x, weight, mask = normal(2, 4, 9), normal(3, 4, 2), np.full((2, 2, 8), 0.5, np.float32)
    model = one_node("DeformConv", 19, [x, weight, 2 * mask, np.zeros(3, np.float32), mask], {})
    shifted = torch.nn.functional.pad(torch.tensor(x), (-1, 1))
    torch.testing.assert_close(
        sp.onnx.load(model)(torch.tensor(x)), torch.conv1d(shifted, torch.tensor(weight)) / 2
    )


def pairs(low, high):
    return st.lists(st.integers(low, high), min_size=2, max_size=2)


@settings(max_examples=80)
@given(
    st.sampled_from(["MaxPool", "AveragePool", "LpPool"]),
    pairs(1, 4),
    pairs(1, 3),
    pairs(0, 2),
    pairs(0, 2),
    pairs(0, 1),
)
def test_pooling_with_any_padding(operator, kernel, strides, begins, ends, flags):
    assume(all(pad < k for pad, k in zip(begins + ends, 2 * kernel, strict=True)))
    attributes = {"kernel_shape": kernel, "strides": strides, "pads": begins + ends, "ceil_mode": flags[0]}
    if operator == "AveragePool":
        # Older releases of ONNX Runtime do not count the padding at the high end.
        attributes["count_include_pad"] = 0 if older("onnxruntime", "1.32") else flags[1]
    assert_as_onnxruntime(operator, 22, [X], attributes)


@settings(max_examples=80)
@given(st.integers(-9, 9), st.integers(-9, 9), st.integers(-3, 3).filter(bool))
def test_slices_of_tensors_and_of_shapes(start, end, step):
    nodes = [make_node("Shape", ["x"], ["shape"])]
    nodes += [make_node("Slice", [name, "a", "b", "axis", "c"], [f"{name}_part"]) for name in ("x", "shape")]
    bounds = {"a": ints(start), "b": ints(end), "c": ints(step), "axis": ints(-1)}
    model = make_model(nodes, {"x": X}, ["x_part", "shape_part"], **bounds)
    torch.testing.assert_close(list(sp.onnx.load(model)(torch.tensor(X))), run_onnxruntime(model, X))


def test_uint64_beyond_int64_wraps_or_raises_but_is_never_misread():
    large, two = np.uint64([2**63 + 5]), np.uint64([2])
    assert sp.onnx.backend.run_node(make_node("Add", ["a", "b"], ["y"]), [large, two])[0] == large + two
    with pytest.raises(OverflowError, match="uint64"):
        sp.onnx.backend.run_node(make_node("Greater", ["a", "b"], ["y"]), [large, two])
