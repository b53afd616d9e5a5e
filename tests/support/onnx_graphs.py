"""Small ONNX models, and ONNX Runtime as their oracle."""

import os

import numpy as np
import onnx
import torch
from onnx import helper, numpy_helper

from support.peers import needs, require

DYNAMO = needs("torch", "2.9")  # for tests of the default exporter


def make_model(nodes, inputs, outputs=("y",), opset=19, **stored):
    """``inputs`` maps names to example arrays, of which only type and rank are kept."""
    declared = [
        helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(x.dtype), [None] * x.ndim)
        for name, x in inputs.items()
    ]
    results = [helper.make_empty_tensor_value_info(name) for name in outputs]
    initializers = [numpy_helper.from_array(np.asarray(x), name) for name, x in stored.items()]
    graph = helper.make_graph(nodes, "test", declared, results, initializers)
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", opset)], ir_version=10)


def normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape).astype(np.float32)


def onnxruntime_session(model):
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    runtime = require("onnxruntime")
    options = runtime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    source = model.SerializeToString() if isinstance(model, onnx.ModelProto) else model
    return runtime.InferenceSession(source, options, providers=["CPUExecutionProvider"])


def in_onnxruntime(model):
    """A model or a path, as a function from inputs to a list of tensors."""
    session = onnxruntime_session(model)

    def run(*inputs):
        feed = {entry.name: np.asarray(x) for entry, x in zip(session.get_inputs(), inputs, strict=True)}
        return [torch.from_numpy(result) for result in session.run(None, feed)]

    return run


def run_onnxruntime(model, *inputs):
    return in_onnxruntime(model)(*inputs)
