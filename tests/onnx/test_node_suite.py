"""The onnx package's own backend tests."""

import re
import warnings
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import numpy_helper
from onnx.backend.test.case.node import collect_testcases
from onnx.backend.test.loader import DATA_DIR
from onnx.backend.test.runner import Runner
from support.peers import needs, older

from subpixel.onnx import backend
from subpixel.onnx.converters import CONVERTERS
from subpixel.onnx.order import nested
from subpixel.onnx.reading import unwrapped

COUNTED = "1.24.0"  # the release of onnx whose tests are counted here
COUNTS = {"Upsample": 1, "Resize": 39, "RoiAlign": 3, "DeformConv": 4, "ConvTranspose": 11, "GridSample": 18}
OURS = set(COUNTS)
TYPES_TORCH_LACKS = re.compile(r"STRING|U?INT[24]|FLOAT[46]\w+" + "|FLOAT8E8M0" * older("torch", "2.7"))
# Function bodies, spelled out node by node, whose results need more precision than their type has.
BEYOND_PRECISION = re.compile(
    r"test_(logsoftmax_small_log_probability_.*|attention_4d_causal_fp16)_expanded(_ver18)?"
)
# Older releases of onnx expect other results of these.
REVISED = re.compile(
    r"test_(resize_downsample_scales_(linear|cubic)_align_corners|l2normalization_axis_0"
    r"|averagepool_3d_dilations_large_count_include_pad_is_1_ceil_mode_is_True)"
)
LIGHT_MODELS = sorted(Path(DATA_DIR, "light").glob("*.onnx"))
MANUAL = Path(__file__).parents[2] / "docs" / "onnx.md"


def operators(case):
    return {node.domain + node.op_type for node in nested(case.model.graph.node)}


def has_torch_types(case):
    graph = case.model.graph
    values = [unwrapped(value.type)[1] for value in (*graph.input, *graph.output)]
    names = [onnx.TensorProto.DataType.Name(value.tensor_type.elem_type) for value in values]
    return all(v.HasField("tensor_type") for v in values) and not any(map(TYPES_TORCH_LACKS.fullmatch, names))


def array(value):
    if isinstance(value, list):
        return arrays(value)
    if isinstance(value, onnx.TensorProto):
        return numpy_helper.to_array(value)
    return None if value is None else np.asarray(value)


def arrays(values):
    return [array(value) for value in values]


def assert_similar(expected, results, rtol, atol):
    """ONNX's own comparison, which by itself does not look into sequences and optionals."""
    for wanted, result in zip(expected, results, strict=True):
        assert type(result) is type(wanted)
        if isinstance(wanted, list):
            assert_similar(wanted, result, rtol, atol)
        elif wanted is not None:
            assert result.dtype == wanted.dtype
            if (
                np.__version__.startswith("1.") and wanted.dtype.kind == "V"
            ):  # it cannot compare narrow floats
                wanted, result = wanted.astype(np.float32), result.astype(np.float32)
            Runner.assert_similar_outputs([wanted], [result], rtol, atol)


@pytest.fixture(scope="module")
def cases():
    """Every node test whose operators are all supported."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        everything = collect_testcases(None)
    if older("onnx", COUNTED):
        everything = [case for case in everything if not REVISED.fullmatch(case.name)]
    return [case for case in everything if operators(case) <= CONVERTERS.keys()]


def assert_count(chosen, count):
    """Other releases of onnx have other tests, but never none."""
    assert len(chosen) == count if onnx.__version__ == COUNTED else chosen


def failures(cases):
    failed = {}
    for case in cases:
        assert case.data_sets, case.name
        try:
            for inputs, expected in case.data_sets:
                results = backend.run_model(case.model, arrays(inputs))
                assert_similar(arrays(expected), results, case.rtol, case.atol)
        except Exception as error:
            failed[case.name] = f"{type(error).__name__}: {error}"[:400]
    return failed


@pytest.mark.parametrize("operator", sorted(OURS))
def test_all_node_tests_of_our_operators_pass(cases, operator):
    chosen = [case for case in cases if operators(case) == {operator}]
    assert_count(chosen, COUNTS[operator])
    assert failures(chosen) == {}


def test_all_other_node_tests_with_types_that_pytorch_has_pass(cases):
    chosen = [case for case in cases if has_torch_types(case) and not operators(case) <= OURS]
    chosen = [case for case in chosen if not BEYOND_PRECISION.fullmatch(case.name)]
    assert len(chosen) > 1000
    assert_count(chosen, 959 + 576 - 19)
    assert failures(chosen) == {}


@needs("onnx", COUNTED)
def test_bodies_beyond_their_precision_are_within_one_rounding(cases):
    chosen = [case for case in cases if BEYOND_PRECISION.fullmatch(case.name)]
    assert_count(chosen, 19)
    for case in chosen:
        ((inputs, (expected,)),) = case.data_sets
        (result,), step = backend.run_model(case.model, inputs), np.finfo(expected.dtype).eps
        np.testing.assert_allclose(result, expected, rtol=step, atol=step, err_msg=case.name)


def test_node_tests_with_other_types_are_refused_at_load(cases):
    others = [case for case in cases if not has_torch_types(case)]
    assert_count(others, 74)
    assert [case.name for case in others if backend.is_compatible(case.model)] == []


def test_the_manual_lists_the_operators_and_counts(cases):
    manual = MANUAL.read_text("utf-8")
    assert [name for name in CONVERTERS if not re.search(rf"\b{name}\b", manual)] == []
    assert f"onnx {COUNTED}" in manual
    if onnx.__version__ == COUNTED:
        for operator in OURS:
            count = sum(operators(case) == {operator} for case in cases)
            assert f"| {operator} | {count} of {count} |" in manual
        others = [case.name for case in cases if has_torch_types(case) and not operators(case) <= OURS]
        for expanded in (False, True):
            names = [name for name in others if ("_expanded" in name) == expanded]
            passing = sum(not BEYOND_PRECISION.fullmatch(name) for name in names)
            assert f"| {passing} of {len(names)} |" in manual


def test_there_are_nine_light_models():
    assert len(LIGHT_MODELS) == 9


@pytest.mark.parametrize("path", LIGHT_MODELS, ids=lambda path: path.stem)
def test_light_model_gives_its_stored_output(path):
    expected = numpy_helper.to_array(onnx.load_tensor(path.with_name(f"{path.stem}_output_0.pb")))
    count = 3 * 224 * 224
    image = (np.arange(count).reshape(1, 3, 224, 224) / count).astype(np.float32)  # as ONNX's runner feeds it
    Runner.assert_similar_outputs([expected], backend.run_model(path, [image]), rtol=1e-3, atol=1e-7)
