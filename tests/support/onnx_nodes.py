"""One-node models of each supported ONNX operator, in every version and type that its schema allows."""

import itertools
from typing import NamedTuple

import numpy as np
from onnx import TensorProto, defs, helper

from support.onnx_graphs import make_model
from support.peers import older

LACKING = ("string", "int2", "int4", "float4", "float6")  # in PyTorch
if older("torch", "2.7"):
    LACKING += ("float8e8m0",)


class Data(tuple):
    """The shape of an input that takes the values under test."""


def data(*shape):
    return Data(shape)


X, ROWS, CHANNELS = data(1, 4, 3, 4), data(3, 4), data(4)
POOL = {"kernel_shape": [2, 2]}
POOLS = [
    {"X": X, **POOL},
    {"X": X, **POOL, "pads": [0, 0, 1, 1]},
    {"X": data(1, 1, 2, 3, 4), "kernel_shape": [2] * 3},
]
NORM = {"X": X, "scale": [1, 2, 0.5, -1], "B": [0, 1, 2, 3]}
STATISTICS = {
    "mean": [1, 0, 2, 3],
    "var": [4, 1, 9, 2],
    "input_mean": [1, 0, 2, 3],
    "input_var": [4, 1, 9, 2],
}
SCATTER = {"data": ROWS, "indices": [[1, 0, 2, 0]], "updates": data(1, 4)}
REPEATED = {"data": ROWS, "indices": [[1, 0, 2, 0]] * 3, "updates": ROWS}
GRID = np.arange(-6, 6).reshape(1, 2, 3, 2) * 3 / 16  # exact in every type
SIGNS = np.resize([1, 1, -1, -1, 1], (4, 4))

# The calls of an operator. Inputs and attributes go by name, and a version takes those that it has.
# Any other operator is called once, with ROWS for each input.
CALLS = {
    "AffineGrid": [{"theta": data(2, 2, 3), "size": [2, 1, 2, 4]}],
    "ArgMax ArgMin": [{"data": ROWS, "axis": 1}, {"data": ROWS, "select_last_index": 1}],
    "AveragePool LpPool MaxPool": POOLS,
    "BatchNormalization": [NORM | STATISTICS, NORM | STATISTICS | {"training_mode": 1}],
    "Cast": [{"input": ROWS}],
    "Clip": [
        {"input": ROWS, "min": 1.0},
        {"input": ROWS, "max": 3.0},
        {"input": ROWS, "min": 4.0, "max": 2.0},
    ],
    "Compress": [{"input": ROWS, "condition": [0, 1, 1], "axis": 0}, {"input": ROWS, "condition": [0, 1, 1]}],
    "Concat": [{"inputs": ROWS, "axis": 1}],
    "Conv": [
        {"X": X, "W": SIGNS.reshape(1, 4, 2, 2), "B": data(1), "pads": [0, 1, 1, 0]},
        {"X": X, "W": SIGNS.reshape(1, 4, 2, 2), "dilations": [2, 2]},
    ],
    "ConvTranspose": [
        {"X": X, "W": SIGNS.reshape(4, 1, 2, 2), "B": data(1)},
        {"X": data(1, 4, 2, 2, 3), "W": SIGNS.reshape(4, 1, 1, 2, 2), "B": data(1)},
    ],
    "CumSum": [{"x": ROWS, "axis": 1}, {"x": ROWS, "axis": 0, "reverse": 1, "exclusive": 1}],
    "DeformConv": [{"X": X, "W": SIGNS.reshape(1, 4, 2, 2), "offset": np.full((1, 8, 2, 3), 0.25)}],
    "DepthToSpace": [{"input": X, "blocksize": 2}],
    "Div": [{"A": ROWS, "B": [1, 2, 3, 7]}],
    "Dropout": [{"data": ROWS, "ratio": 0.5}],
    "Einsum": [{"Inputs": data(4, 4), "equation": "ij,jk,kl->il"}],
    "Expand": [{"input": ROWS, "shape": [2, 1, 4]}],
    "Gather": [{"data": ROWS, "indices": [2, 0], "axis": 1}, {"data": CHANNELS, "indices": [2, 0]}],
    "GatherElements": [{"data": ROWS, "indices": [[2, 0, -1, 1]]}],
    "GatherND": [{"data": ROWS, "indices": [[2, 0], [1, 3]]}],
    "Gemm": [
        {"A": ROWS, "B": SIGNS, "C": CHANNELS},
        {"A": ROWS, "B": 6 * np.eye(4), "C": [2, 4, 6, 8], "alpha": 0.5, "beta": 2.0, "transB": 1},
        {"A": ROWS, "B": data(4, 2), "C": [0, 0], "alpha": 2.0**-10},
    ],
    "GlobalAveragePool GlobalLpPool GlobalMaxPool MeanVarianceNormalization": [{"X": X}],
    "GridSample": [{"X": X, "grid": GRID, "mode": "nearest"}, {"X": X, "grid": GRID}],
    "GroupNormalization": [{"X": X, "scale": NORM["scale"], "bias": NORM["B"], "num_groups": 4}],
    "InstanceNormalization": [NORM | {"input": X}],
    "LRN": [{"X": X, "size": 3}],
    "LayerNormalization RMSNormalization": [NORM | {"Scale": NORM["scale"]}],
    "LpNormalization": [{"input": ROWS}, {"input": ROWS, "p": 1}],
    "MatMul": [{"A": ROWS, "B": SIGNS}],
    "Mod": [{"A": ROWS, "B": [1, 2, -3, 7], "fmod": 1}, {"A": ROWS, "B": [1, 2, -3, 7]}],
    "OneHot": [{"indices": [1, 0, 2], "depth": 3, "values": data(2)}],
    "Pad": [
        {"data": ROWS, "pads": [0, 1, 2, 0], "constant_value": data()},
        {"data": ROWS, "pads": [0, 1, 2, 0], "mode": "reflect"},
    ],
    "Pow": [{"X": ROWS, "Y": [0, 1, 2, 3]}],
    "Range": [{"start": 1, "limit": 9, "delta": 3}],
    "ReduceL1 ReduceL2 ReduceLogSum ReduceLogSumExp ReduceMax ReduceMean ReduceMin ReduceProd ReduceSum "
    "ReduceSumSquare": [{"data": ROWS, "axes": [1]}, {"data": ROWS}],
    "Reshape": [{"data": ROWS, "shape": [2, -1]}],
    "Resize": [
        {"X": X, "roi": [], "scales": [1, 1, 2, 2], "mode": mode} for mode in ("nearest", "linear", "cubic")
    ],
    "RoiAlign": [{"X": X, "rois": [[0.5, 0, 3, 2]], "batch_indices": [0], "output_width": 2}],
    "Scatter": [SCATTER],
    "ScatterElements": [SCATTER, *(REPEATED | {"reduction": r} for r in ("add", "mul", "max", "min"))],
    "ScatterND": [SCATTER | {"indices": [[1]]}, REPEATED | {"indices": [[1], [1], [0]], "reduction": "add"}],
    "Shrink": [{"input": ROWS, "lambd": 1.5, "bias": 1.5}],
    "Slice": [
        {"data": ROWS, "starts": [1], "ends": [3]},
        {"data": ROWS, "starts": [3], "ends": [0], "axes": [1], "steps": [-2]},
    ],
    "SpaceToDepth": [{"input": data(1, 2, 2, 4), "blocksize": 2}],
    "Split": [{"input": ROWS, "split": [1, 2]}],
    "Squeeze Unsqueeze": [{"data": data(3, 1, 4), "axes": [1]}],
    "Tile": [{"input": ROWS, "repeats": [2, 1]}],
    "TopK": [{"X": ROWS, "k": 2, "K": [2]}],
    "Trilu": [{"input": ROWS, "k": 1}],
    "Upsample": [{"X": X, "scales": [1.0, 1.0, 2.0, 2.0], "mode": mode} for mode in ("nearest", "linear")],
    "Where": [{"condition": [1, 0, 0, 1], "X": ROWS, "Y": ROWS}],
    # Their types are fixed, or an attribute's. ONNX's node tests cover them.
    "Constant ConstantOfShape NonMaxSuppression": [],
    # They take subgraphs, sequences or optionals, and only move values. test_control_flow.py covers them too.
    "If Loop Scan Optional OptionalGetElement OptionalHasElement ConcatFromSequence SplitToSequence": [],
    "SequenceAt SequenceConstruct SequenceEmpty SequenceErase SequenceInsert SequenceLength SequenceMap": [],
}
CALLS = {operator: calls for operators, calls in CALLS.items() for operator in operators.split()}


class Case(NamedTuple):
    operator: str
    opset: int
    inputs: list  # None is an omitted one
    attributes: dict
    outputs: int

    def model(self):
        names = ["" if x is None else f"x{i}" for i, x in enumerate(self.inputs)]
        results = [f"y{i}" for i in range(self.outputs)]
        node = helper.make_node(self.operator, names, results, **self.attributes)
        return make_model([node], self.feed(), results, self.opset)

    def feed(self):
        return {f"x{i}": x for i, x in enumerate(self.inputs) if x is not None}

    def __str__(self):
        return (
            f"{self.operator}-{self.opset} {[str(x.dtype) for x in self.feed().values()]} {self.attributes}"
        )


def versions(operator):
    """Each schema from opset 7 on, with the first opset that has it."""
    found = {}
    for opset in range(7, defs.onnx_opset_version() + 1):
        if defs.has(operator, opset):
            schema = defs.get_schema(operator, opset)
            found.setdefault(schema.since_version, (opset, schema))
    return [(opset, schema) for opset, schema in found.values() if not schema.deprecated]


def _dtypes(names):
    tensors = [name[7:-1] for name in names if name.startswith("tensor(")]
    kept = [name for name in sorted(tensors) if not name.removeprefix("u").startswith(LACKING)]
    return [helper.tensor_dtype_to_np_dtype(TensorProto.DataType.Value(name.upper())) for name in kept]


def typings(schema):
    """Every choice of a type for each of the schema's type variables."""
    allowed = {entry.type_param_str: entry.allowed_type_strs for entry in schema.type_constraints}
    variables = dict.fromkeys(entry.type_str for entry in schema.inputs)
    if schema.name == "Cast":
        variables["T2"] = None
    choices = [_dtypes(allowed.get(variable, [variable])) for variable in variables]
    return [dict(zip(variables, choice, strict=True)) for choice in itertools.product(*choices)]


def _typed(value, dtype):
    return np.array(np.abs(value) if dtype.kind == "u" else value).astype(dtype)


def cases(operator, opset, schema, types, draw):
    """``draw(shape, dtype, slot)`` gives the values under test."""
    for call in CALLS.get(operator, [{entry.name: ROWS for entry in schema.inputs}]):
        inputs = []
        for entry in schema.inputs:
            value, dtype = call.get(entry.name), types[entry.type_str]
            for _ in range(3 if entry.option.name == "Variadic" else 1):
                if isinstance(value, Data):
                    inputs.append(draw(value, dtype, len(inputs)))
                else:
                    inputs.append(None if value is None else _typed(value, dtype))
        attributes = {name: value for name, value in call.items() if name in schema.attributes}
        if call.get("reduction") in ("max", "min") and inputs[0].dtype.kind == "c":
            continue
        if operator == "Mod" and "fmod" not in call and "float" in inputs[0].dtype.name and opset < 28:
            continue
        if operator == "Cast":
            attributes["to"] = helper.np_dtype_to_tensor_dtype(types["T2"])
        if attributes.get("mode") == "cubic" and opset < 11:
            continue
        if operator.startswith("Scatter") and opset < {"add": 16, "mul": 16, None: 0}.get(
            call.get("reduction"), 18
        ):
            continue
        outputs = 3 if "training_mode" in attributes else 2 if operator in ("Split", "TopK") else 1
        yield Case(operator, opset, inputs, attributes, outputs)
