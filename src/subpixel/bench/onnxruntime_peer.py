"""Workloads as one-node models in ONNX Runtime."""

from collections.abc import Callable, Mapping

import numpy as np

from subpixel.bench.runtimes import load
from subpixel.catalog import Case

Arrays = dict[str, np.ndarray]
Node = tuple[str, Arrays, Mapping[str, object]]  # the operator, its inputs in order, its attributes

CONSTANTS = ("weight", "bias", "sizes")  # stored in the model, so that the runtime may pack them once
OPSET, IR_VERSION = 20, 9


def deform_conv2d(padding: int, stride: int = 1, **arrays: np.ndarray) -> Node:
    inputs = {name: arrays[name] for name in ("input", "weight", "offset", "bias", "mask")}
    input, weight, _, _, mask = inputs.values()
    attributes = {
        "kernel_shape": weight.shape[2:],
        "pads": [padding] * 4,
        "strides": [stride] * 2,
        "group": input.shape[1] // weight.shape[1],
        "offset_group": mask.shape[1] // weight[0, 0].size,
    }
    return "DeformConv", inputs, attributes


def roi_align(input: np.ndarray, boxes: np.ndarray, output_size: tuple[int, int], **options: float) -> Node:
    inputs = {"input": input, "corners": boxes[:, 1:].copy(), "images": boxes[:, 0].astype(np.int64)}
    attributes = {
        "output_height": output_size[0],
        "output_width": output_size[1],
        "spatial_scale": options["spatial_scale"],
        "sampling_ratio": max(options["sampling_ratio"], 0),
        "coordinate_transformation_mode": "half_pixel" if options["aligned"] else "output_half_pixel",
    }
    return "RoiAlign", inputs, attributes


def interpolate(input: np.ndarray, size: tuple[int, int], mode: str, antialias: bool) -> Node:
    attributes: dict[str, object] = {"mode": mode.removeprefix("bi").removeprefix("tri")}
    if mode == "nearest":
        attributes |= {"coordinate_transformation_mode": "asymmetric", "nearest_mode": "floor"}
    if antialias:
        attributes |= {"antialias": 1, "exclude_outside": 1, "cubic_coeff_a": -0.5}
    return "Resize", {"input": input, "sizes": np.array([*input.shape[:2], *size], np.int64)}, attributes


def conv_transpose2d(
    input: np.ndarray, weight: np.ndarray, stride: int, padding: int = 0, groups: int = 1, **bias: np.ndarray
) -> Node:
    attributes = {"strides": [stride] * 2, "pads": [padding] * 4, "group": groups}
    return "ConvTranspose", {"input": input, "weight": weight, **bias}, attributes


def resize(input: np.ndarray, sizes: tuple[int, int], mode: str, antialias: bool, like: str) -> Node:
    return interpolate(input, sizes, mode, antialias)


def grid_sample(input: np.ndarray, grid: np.ndarray, mode: str, align_corners: bool) -> Node:
    attributes = {"mode": mode.removeprefix("bi"), "align_corners": int(align_corners)}
    return "GridSample", {"input": input, "grid": grid}, attributes


def has(case: Case) -> bool:
    return case.operator in globals() and case.options.get("mode") != "area"


def prepare(case: Case, threads: int) -> Callable[[], list[np.ndarray]]:
    """Return a call that runs a case of NumPy arrays in a ready session."""
    runtime = load("onnxruntime")
    operator, inputs, attributes = globals()[case.operator](**case.arrays, **case.options)
    feed = {name: array for name, array in inputs.items() if name not in CONSTANTS}
    options = runtime.SessionOptions()
    options.intra_op_num_threads = threads
    options.log_severity_level = 4
    # Its workers spin while a call lasts, which is fastest, but not into the next contestant's turn.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    model = _model(operator, inputs, attributes)
    session = runtime.InferenceSession(model, options, providers=["CPUExecutionProvider"])
    return lambda: session.run(None, feed)


def _model(operator: str, inputs: Arrays, attributes: Mapping[str, object]) -> bytes:
    onnx = load("onnx")
    helper = onnx.helper
    names = ["input", "", "", "sizes"] if operator == "Resize" else list(inputs)
    types = {name: helper.np_dtype_to_tensor_dtype(array.dtype) for name, array in inputs.items()}
    fed = [name for name in inputs if name not in CONSTANTS]
    graph = helper.make_graph(
        [helper.make_node(operator, names, ["output"], **attributes)],
        operator,
        [helper.make_tensor_value_info(name, types[name], inputs[name].shape) for name in fed],
        [helper.make_tensor_value_info("output", types["input"], None)],
        [onnx.numpy_helper.from_array(array, name) for name, array in inputs.items() if name in CONSTANTS],
    )
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", OPSET)], ir_version=IR_VERSION)
    return model.SerializeToString()
