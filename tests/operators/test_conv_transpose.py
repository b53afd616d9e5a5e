"""What is particular to transposed convolution."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from support import oracles
from support.cases import functional, make, without
from support.evaluation import assert_close, assert_identical, evaluate, tensors
from support.planning import planning
from support.scaling import allowed_bytes, peak_bytes

import subpixel as sp
from subpixel.catalog import Case
from subpixel.cpu import isa


@pytest.mark.parametrize(
    ("kernel", "options", "expected"),
    [
        ([1, 2, 3], {}, [1, 2, 13, 20, 130, 200, 300]),
        ([1, 2, 3], {"padding": "VALID"}, [1, 2, 13, 20, 130, 200, 300]),
        ([1, 2, 3], {"padding": "SAME_UPPER"}, [1, 2, 13, 20, 130, 200]),
        ([1, 2, 3], {"padding": "Same_Lower"}, [2, 13, 20, 130, 200, 300]),
        ([1, 2, 3], {"padding": "same"}, [2, 13, 20, 130, 200]),
        ([1, 2, 3], {"output_size": (1, 8)}, [1, 2, 13, 20, 130, 200, 300, 0]),
        ([1, 2, 3], {"padding": (0, 1), "output_padding": (0, 1)}, [2, 13, 20, 130, 200, 300]),
        ([1, 2, 3], {"padding": [[0, 0], [0, 0], [0, 0], [2, 1]]}, [13, 20, 130, 200]),
        ([1], {"padding": "same_upper"}, [1, 0, 10, 0, 100, 0]),
    ],
    ids=str,
)
def test_a_row_worked_by_hand(kernel, options, expected, backend):
    arrays = {"input": np.reshape([1.0, 10, 100], (1, 1, 1, 3)), "weight": np.array([[[kernel]]], float)}
    case = Case(sp.conv_transpose2d, "", arrays, {"stride": (1, 2), **options})
    assert_identical(backend.forward(case).ravel(), expected)


@pytest.mark.parametrize(("length", "paddle", "onnx"), [(4, 8, 8), (5, 9, 10)])
def test_paddles_same_is_not_onnxs(length, paddle, onnx):
    case = make("conv_transpose2d", size=(length, length), kernel=3)
    assert case.run(padding="same").shape[2:] == (paddle, paddle)
    assert case.run(padding="same_upper").shape[2:] == (onnx, onnx)


def test_four_pairs_follow_the_data_format():
    case = make("conv_transpose2d", padding=(1, 0, 2, 1)).to(layout="NHWC")
    assert_identical(case.run(padding=[[0, 0], [1, 0], [2, 1], [0, 0]]), case.run())
    with pytest.raises(ValueError, match=r"padding.*batch and channel"):
        case.run(padding=[[0, 0], [0, 0], [1, 0], [2, 1]])


def test_positional_arguments_are_torchs(torch_backend):
    arguments = (*tensors(make("conv_transpose2d", groups=2)), (2, 3), (1, 0), (1, 2), 2, (2, 1))
    with torch_backend.running("conv_transpose2d", ["forward"]):
        assert_close(sp.conv_transpose2d(*arguments), F.conv_transpose2d(*arguments))


def test_output_size_is_output_padding_by_another_name(backend):
    case = make("conv_transpose2d", stride=(2, 3), padding=1)
    for extra in [(0, 0), (1, 0), (1, 2)]:
        expected = evaluate(case.changed(output_padding=extra), function=oracles.conv_transpose2d)
        assert_close(backend.evaluate(case.changed(output_size=expected["output"].shape[2:])), expected)


@pytest.mark.parametrize("size", [(8, 15), (11, 15), (9, 18)])
def test_output_size_out_of_range_names_the_range(size):
    with pytest.raises(ValueError, match=r"output_size.*\(9, 15\).*\(10, 17\)"):
        make("conv_transpose2d", stride=(2, 3), padding=1).run(output_size=size)


@pytest.mark.parametrize(
    "shapes",
    [
        {"channels": 6, "groups": 6, "outputs": 1, "kernel": 4, "padding": 1},
        {"channels": 3, "groups": 3, "outputs": 2},
        {"size": (1, 1), "kernel": 4, "stride": 1},
        {"kernel": 1, "stride": 3, "output_padding": 2},
        {"kernel": 2, "padding": (4, 3, 0, 5)},
        {"stride": 1, "dilation": 3, "output_padding": 2},
        {"size": (2, 2), "kernel": 27, "stride": 1, "outputs": 1},
        {"size": (2, 3), "kernel": (90, 130), "stride": (70, 140), "channels": 2, "groups": 2, "outputs": 1},
    ],
    ids=[
        "depthwise",
        "multiplier",
        "one-pixel",
        "gaps",
        "deep-crop",
        "dilated-extension",
        "large-kernel",
        "vast-kernel",
    ],
)
def test_awkward_shapes(shapes, backend):
    case = make("conv_transpose2d", **shapes)
    assert_close(backend.evaluate(case), evaluate(case, function=oracles.conv_transpose2d))


@pytest.mark.parametrize("layout", ["NCHW", "channels_last"])
@pytest.mark.parametrize(
    "window",
    [
        {"stride": (11, 130), "groups": 2},
        {"stride": (1, 60), "dilation": 2, "padding": (1, 0, 3, 62)},
        {"stride": (40, 2), "padding": (41, 1, 1, 0), "output_padding": (7, 1)},
    ],
    ids=["both", "across", "down"],
)
def test_a_long_stride_computes_only_the_pixels_that_a_tap_reaches(window, layout, threads):
    case = make("conv_transpose2d", size=(5, 7), kernel=(2, 3), **window)
    threads(3)
    for each in case, without(case, "bias"):
        expected = evaluate(each, function=oracles.conv_transpose2d)
        with sp.backend("cpu"):
            assert_close(evaluate(each.to(layout=layout)), expected)
    with planning("avx2", 1) as launches:
        evaluate(case, "numpy")
    assert [launch.kernel for launch in launches].count("gaps:copy") == 3


@pytest.mark.parametrize(
    ("input", "weight", "groups"),
    [((2, 106_664, 1, 1), (106_664, 3, 1, 1), 13_333), ((1, 191_250, 3, 3), (191_250, 8, 1, 1), 11_250)],
)
def test_many_channels_on_a_tiny_map_keep_to_the_memory_bound(input, weight, groups):
    arrays = np.zeros(input, np.float32), np.zeros(weight, np.float32)

    def call():
        return sp.conv_transpose2d(*arrays, groups=groups)

    for name in isa.KNOWN:
        with planning(name, 1):
            assert peak_bytes(call) <= allowed_bytes(arrays, [call()], 1), name


@pytest.mark.parametrize(
    "case",
    [
        make("conv_transpose2d", channels=4, size=(3, 3), kernel=1, outputs=2, stride=1),
        make("conv_transpose2d", channels=2, size=(3, 3), kernel=1, outputs=2, stride=1, padding=1).to(
            layout="NHWC"
        ),
    ],
    ids=["2x4x3x3", "NHWC-2x3x3x2"],
)
def test_whole_second_derivative_for_input_weight_and_incoming_gradient(case, torch_backend):
    with torch_backend.running("conv_transpose2d"):
        assert torch.autograd.gradgradcheck(functional(case), tensors(case, requires_grad=True))
