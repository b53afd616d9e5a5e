"""Each operator in each type that its schema allows, against ONNX Runtime and ONNX's reference."""

import contextlib

import ml_dtypes
import numpy as np
import pytest
import torch
from onnx import defs, numpy_helper
from onnx.reference import ReferenceEvaluator
from support.onnx_graphs import onnxruntime_session
from support.onnx_nodes import CALLS, Case, cases, typings, versions
from support.peers import needs, older, require

from subpixel.onnx import backend, load
from subpixel.onnx.converters import CONVERTERS

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning", "ignore:Casting complex")

HALVES = (np.dtype(np.float16), np.dtype(ml_dtypes.bfloat16))
OPERATORS = sorted(name for name in CONVERTERS if CALLS.get(name) != [] and versions(name))
# Older releases of the reference and of ONNX Runtime lack these in some type, or get them wrong.
LATE = ("GlobalLpPool", "LRN", "LpNormalization", "OneHot", "ScatterElements")
EACH = [pytest.param(name, marks=needs("onnx", "1.24") if name in LATE else ()) for name in OPERATORS]
OPERATORS = [name for name in OPERATORS if name not in LATE or not older("onnx", "1.24")]
SAMPLING = ("Resize", "Upsample")


def small(shape, dtype, slot):
    random = np.random.default_rng(slot)
    x = random.integers(-24, 25, shape) / 4
    if dtype.kind == "c":
        x = x + 1j * random.integers(-3, 3, shape)
    elif dtype.kind == "b":
        x = x > 0
    elif dtype.kind == "u" or "e8m0" in dtype.name:
        x = 16 * np.ceil(abs(x) + 0.1)  # no weighted average of these is a tie
    return np.asarray(x).astype(dtype)


def positive(shape, dtype, slot):
    """Casting a negative float to an unsigned type is undefined."""
    return abs(small(shape, np.dtype("f8"), slot) + 0.125).astype(dtype)


def around(size):
    def draw(shape, dtype, slot):
        random = np.random.default_rng(slot)
        return np.asarray(size * random.uniform(1, 2, shape) * random.choice([1, 1, -1], shape)).astype(dtype)

    return draw


def with_nan(shape, dtype, slot):
    x = small(shape, dtype, slot)
    if "float" in dtype.name:
        x.flat[slot + 1 :: 11] = np.nan
    return x


def in_runtime(case):
    return onnxruntime_session(case.model()).run(None, case.feed())


def in_reference(case):
    return ReferenceEvaluator(case.model()).run(None, case.feed())


def in_float32(oracle, case, types, results):
    """What the oracle gives if the inputs of these types are float32, rounded as ``results`` are."""

    def run(part):
        inputs = list(case.inputs)
        for slot, x in enumerate(inputs):
            if x is not None and x.dtype in types and (slot == 0 or x.dtype != np.int64):  # not axes
                inputs[slot] = (part(x) if x.dtype.kind == "c" else x).astype("f4")
        return oracle(case._replace(inputs=inputs))

    expected = run(np.real)
    if case.inputs[0].dtype.kind == "c":  # only linear operators take these
        expected = [a + 1j * b for a, b in zip(expected, run(np.imag), strict=True)]
    elif case.operator in SAMPLING and results[0].dtype.kind in "iub":
        expected = [x.round() if results[0].dtype.kind == "i" else x.round().clip(0) for x in expected]
    return [np.asarray(x).astype(result.dtype) for x, result in zip(expected, results, strict=True)]


def answers(case, results):
    """The oracles differ where the standard is silent, and each lacks some types.

    Both overflow in 16 bits at times, so for those types only their float32 results count.
    """
    halves = [x.dtype for x in case.feed().values() if x.dtype in HALVES and "Cast" not in case.operator]
    for oracle in () if halves else (in_runtime, in_reference):
        with contextlib.suppress(Exception):
            yield oracle(case)
    for oracle in in_runtime, in_reference:
        with contextlib.suppress(Exception):
            yield in_float32(oracle, case, [*halves, case.inputs[0].dtype], results)


def agree(result, expected):
    expected = np.asarray(expected)
    if (result.dtype, result.shape) != (expected.dtype, expected.shape):
        return False
    if result.dtype.kind in "iub":
        return np.array_equal(result, expected)
    rtol = {1: 0, 2: float(ml_dtypes.finfo(result.dtype).eps)}.get(result.itemsize, 1e-5)  # one rounding
    return np.allclose(result.astype(complex), expected.astype(complex), rtol, 1e-5, equal_nan=True)


def is_right(case, dtype=None):
    results = backend.run_model(case.model(), case.feed())
    assert dtype is None or results[0].dtype == dtype, str(case)
    return any(all(map(agree, results, expected)) for expected in answers(case, results))


def sweep(operator, opset, schema, chosen, draw):
    """Check all calls in these typings, and return how many there were."""
    require("onnxruntime")
    draw = positive if "Cast" in operator and draw is small else draw
    output = schema.outputs[0].type_str
    every = [
        (case, types.get(output)) for types in chosen for case in cases(operator, opset, schema, types, draw)
    ]
    assert [str(case) for case, dtype in every if not is_right(case, dtype)] == []
    return len(every)


def alike(schema, dtype):
    """The typing with ``dtype`` in the most places, if the first input can have it."""
    fitting = [types for types in typings(schema) if next(iter(types.values())) == dtype]
    return sorted(fitting, key=lambda types: list(types.values()).count(dtype))[-1:]


@pytest.mark.parametrize("operator", EACH)
def test_each_type_in_the_newest_version_and_float16_in_the_oldest(operator):
    oldest, newest = versions(operator)[0], versions(operator)[-1]
    every, chosen = typings(newest[1]), {}
    for types in every:
        chosen.update(dict.fromkeys(types.items(), tuple(types.items())))
    assert sweep(operator, *newest, map(dict, dict.fromkeys(chosen.values())), small)
    sweep(operator, *oldest, alike(oldest[1], np.float16), small)


@pytest.mark.slow
@pytest.mark.parametrize("operator", EACH)
def test_all_types_in_all_versions(operator):
    for opset, schema in versions(operator):
        assert sweep(operator, opset, schema, typings(schema), small)


@pytest.mark.parametrize("size", [300, 30000])
def test_float16_overflows_only_if_the_result_does(size):
    newest = [(name, *versions(name)[-1]) for name in OPERATORS if "Cast" not in name]
    assert sum(sweep(*version, alike(version[2], np.float16), around(size)) for version in newest) > 150


def test_nan_goes_where_it_does_in_an_oracle():
    # Both oracles keep or drop a NaN in a maximum by its place. Upsample has only ONNX Runtime, which
    # spreads one through weights of 0 where the reference's Resize does not. In GridSample both do.
    unsettled = ["GridSample", "MaxPool", "ScatterElements", "Upsample"] + ["Resize"] * older("onnx", "1.24")
    newest = [
        (name, *versions(name)[-1]) for name in OPERATORS if name not in unsettled and "Cast" not in name
    ]
    count = sum(sweep(*version, alike(version[2], np.float32), with_nan) for version in newest)
    assert count > (140 if older("onnx", "1.24") else 150)


def full(value, *shape):
    return np.full(shape, value, np.float16)


def zero_d(value, dtype):
    return np.array(value, dtype)


NAN, LAST = np.nan, 2**64 - 1
PADDED = {"kernel_shape": [2, 2], "pads": [0, 0, 1, 1]}
DOUBLE = np.float32([2])


@pytest.mark.parametrize(
    ("operator", "opset", "inputs", "attributes", "expected"),
    [
        ("AveragePool", 19, [full(30000, 1, 1, 2, 2)], PADDED, [30000] * 4),
        ("LpPool", 18, [full(300, 1, 1, 2, 2)], {"kernel_shape": [2, 2]}, [600]),
        ("Gemm", 13, [full(60000, 1, 2), full(1, 2, 1)], {"alpha": 0.25}, [30000]),
        ("Einsum", 12, [full(60000, 2), full(0.25, 1)], {"equation": "i,j->j"}, [30000]),
        ("ReduceProd", 13, [np.float16([[512, 512], [1 / 512, 1 / 512]])], {}, [1]),
        ("Sign", 13, [np.float32([NAN, -2, 0])], {}, [NAN, -1, 0]),
        ("Sign", 13, [np.float16([NAN, 3])], {}, [NAN, 1]),
        ("MaxPool", 12, [np.float32([[[NAN, 1, 2, NAN]]])], {"kernel_shape": [2]}, [NAN, 2, NAN]),
        ("Clip", 7, [np.float16([-1, 60000])], {"min": 0.0}, [0, 60000]),
        ("Pad", 7, [np.float16([1])], {"pads": [1, 0], "value": -3e38}, [-np.inf, 1]),
        ("Pow", 15, [np.float16([-1]), np.int64([2049])], {}, [-1]),
        ("Pow", 15, [zero_d(3, "i8"), np.int8([7])], {}, [2187]),
        ("Pow", 15, [zero_d(2, "f4"), np.float16([20])], {}, [2**20]),
        ("MatMul", 13, [np.uint32([2**31, 3]), np.uint32([1, 5])], {}, [2**31 + 15]),
        ("CumSum", 14, [np.uint32([2**31, 3]), zero_d(0, "i8")], {}, [2**31, 2**31 + 3]),
        ("Gemm", 13, [np.int64([[2**55 + 1]]), np.int64([[1]])], {"alpha": 2.0}, [2**56 + 2]),
        ("ReduceSum", 13, [np.uint64([LAST - 1, 1])], {}, [LAST]),
        ("ReduceMin", 13, [np.uint32([])], {}, [2**32 - 1]),
        ("Sign", 13, [np.uint64([LAST, 0])], {}, [1, 0]),
        (
            "Resize",
            13,
            [np.int32([0, 2**30 + 5]), None, DOUBLE],
            {"mode": "linear"},
            [0, 2**28 + 1, 3 * 2**28 + 4, 2**30 + 5],
        ),
        ("Resize", 13, [np.int8([-128, 127]), None, DOUBLE], {"mode": "cubic"}, [-128, -70, 69, 127]),
        ("Resize", 13, [np.uint64([LAST]), None, DOUBLE], {"mode": "linear"}, [LAST] * 2),
        ("Upsample", 9, [np.int64([2**63 - 1]), DOUBLE], {"mode": "linear"}, [2**63 - 1] * 2),
        (
            "ScatterElements",
            29,
            [np.int8([100]), np.int64([0, 0]), np.int8([100, 101])],
            {"reduction": "mean"},
            [100],
        ),
    ],
)
def test_at_the_limits_of_a_type(operator, opset, inputs, attributes, expected):
    if opset > defs.onnx_opset_version():
        pytest.skip(f"needs a release of onnx with opset {opset}")
    case = Case(operator, opset, inputs, attributes, 1)
    (result,) = backend.run_model(case.model(), case.feed())
    np.testing.assert_array_equal(result.ravel(), np.array(expected, inputs[0].dtype), strict=True)


def test_pooling_adds_up_in_float32_under_autocast():
    x = full(30000, 1, 1, 2, 2)
    with torch.autocast("cpu", torch.float16):
        assert load(Case("AveragePool", 19, [x], PADDED, 1).model())(torch.tensor(x)).unique() == 30000


def test_lp_pool_has_a_gradient_at_zero():
    x = torch.tensor([[[0.0, 0, 3, 4]]], requires_grad=True)
    case = Case("LpPool", 18, [np.zeros((1, 1, 4), "f4")], {"kernel_shape": [2], "strides": [2]}, 1)
    load(case.model())(x).sum().backward()
    torch.testing.assert_close(x.grad, torch.tensor([[[0, 0, 0.6, 0.8]]]))


def test_batch_normalization_of_mixed_types_trains_as_pytorchs():
    x, ones = torch.randn(4, 2, 3), np.ones(2, np.float16)
    case = Case("BatchNormalization", 15, [x.clone().numpy(), ones, ones, ones, ones], {}, 1)
    model = case.model()
    model.graph.initializer.extend(numpy_helper.from_array(ones, f"x{i}") for i in range(1, 5))
    module, mean, variance = load(model).train(), torch.ones(2), torch.ones(2)
    expected = torch.nn.functional.batch_norm(x, mean, variance, torch.ones(2), torch.ones(2), training=True)
    result = module(x)
    torch.testing.assert_close([result, module.x3, module.x4], [expected, mean.half(), variance.half()])
    result.sum().backward()
    assert module.x2.grad.tolist() == [12, 12]
