"""Results and gradients against other libraries, over seeded random shapes and options."""

import numpy as np
import pytest
from support import oracles
from support.cases import OPERATORS, draw, make
from support.evaluation import assert_close, evaluate, reference
from support.peers import require

import subpixel as sp
from subpixel import catalog

WITH_PEER = [operator for operator in OPERATORS if hasattr(oracles, operator)]


@pytest.mark.parametrize("operator", WITH_PEER)
def test_random_calls_match_the_peer(operator, backend):
    for seed in backend.seeds(40):
        case = draw(operator, seed)
        expected = evaluate(case, function=getattr(oracles, operator))
        assert_close(backend.evaluate(case), expected, where=f"seed {seed}")
        if backend.name == "cpu":  # float32 has its own vector width and block shapes
            assert_close(backend.evaluate(case, "float32"), expected, 1e-5, where=f"seed {seed}")


@pytest.mark.parametrize(
    ("operator", "options"),
    [("resize", {}), ("deform_conv2d", {"convention": "mxnet"})],
    ids=["resize", "mxnet"],
)
def test_random_calls_without_a_peer_match_the_reference(operator, options, kernels):
    for seed in kernels.seeds(30):
        case = draw(operator, seed).changed(**options)
        assert_close(kernels.evaluate(case), reference(case), where=f"seed {seed}")


@pytest.mark.parametrize("case", catalog.SAMPLES, ids=repr)
def test_numpy_reference_and_kernels_agree_on_the_catalog(case, kernel_calls):
    expected = reference(case)
    with sp.backend("reference"):
        assert_close(case.to("numpy", "float64").run(), expected["output"])
    assert not kernel_calls
    assert_close(evaluate(case, "numpy"), expected)


@pytest.mark.parametrize("sensitive", [False, True], ids=["plain", "position_sensitive"])
@pytest.mark.parametrize("mode", ["avg", "max", "onnx_max"])
def test_roi_align_modes_and_box_gradients_match_the_definition(mode, sensitive, backend):
    for seed in backend.seeds(12):
        options = draw("roi_align", seed).options | {"mode": mode, "position_sensitive": sensitive}
        channels = (1 + seed % 3) * np.prod(options["output_size"])
        case = make("roi_align", seed, channels=channels, size=(7, 9), box_grad=True, **options)
        expected = evaluate(case, function=oracles.roi_align_by_definition)
        assert_close(backend.evaluate(case), expected, where=f"seed {seed}")


@pytest.mark.parametrize("ratio", [-1, 2])
def test_position_sensitive_matches_ps_roi_align(ratio, backend):
    options = {"output_size": 2, "sampling_ratio": ratio, "aligned": True, "position_sensitive": True}
    case = make("roi_align", channels=12, **options)
    assert_close(backend.evaluate(case), evaluate(case, function=oracles.roi_align))


def onnx_runtime(kind, inputs, **attributes):
    """The result of one ONNX node."""
    onnx, runtime = require("onnx"), require("onnxruntime")
    described = [
        onnx.helper.make_tensor_value_info(
            name, onnx.helper.np_dtype_to_tensor_dtype(array.dtype), array.shape
        )
        for name, array in inputs.items()
    ]
    node = onnx.helper.make_node(kind, list(inputs), ["y"], **attributes)
    result = onnx.helper.make_tensor_value_info("y", onnx.TensorProto.FLOAT, None)
    graph = onnx.helper.make_graph([node], kind, described, [result])
    model = onnx.helper.make_model(graph, opset_imports=[onnx.helper.make_opsetid("", 19)], ir_version=9)
    settings = runtime.SessionOptions()
    settings.log_severity_level, settings.intra_op_num_threads = 3, 1
    return runtime.InferenceSession(model.SerializeToString(), settings).run(None, inputs)[0]


def test_onnx_max_matches_onnx_runtime(torch_backend):
    for seed in torch_backend.seeds(20):
        case = draw("roi_align", seed).changed(mode="onnx_max")
        (image, boxes), options = case.to("numpy", "float32").arrays.values(), case.options
        expected = onnx_runtime(
            "RoiAlign",
            {"image": image, "boxes": boxes[:, 1:].copy(), "indices": boxes[:, 0].astype(np.int64)},
            mode="max",
            output_height=options["output_size"][0],
            output_width=options["output_size"][1],
            sampling_ratio=max(options["sampling_ratio"], 0),
            spatial_scale=float(options["spatial_scale"]),
            coordinate_transformation_mode="half_pixel" if options["aligned"] else "output_half_pixel",
        )
        assert_close(torch_backend.forward(case, "float32"), expected, 1e-5, where=f"seed {seed}")


@pytest.mark.parametrize("padding", ["same_upper", "same_lower", "valid"])
def test_named_padding_matches_onnx_runtime(padding, torch_backend):
    for kernel, stride, dilation in [
        ((3, 4), (2, 3), (1, 1)),
        ((2, 3), (1, 2), (3, 2)),
        ((5, 2), (2, 2), (1, 1)),
    ]:
        case = make("conv_transpose2d", kernel=kernel, stride=stride, dilation=dilation, padding=padding)
        inputs = case.to("numpy", "float32").arrays
        expected = onnx_runtime(
            "ConvTranspose", inputs, auto_pad=padding.upper(), strides=stride, dilations=dilation
        )
        assert_close(torch_backend.forward(case, "float32"), expected, 1e-5)
