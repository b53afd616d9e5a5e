"""Autocast, checkpointing, inference mode, deterministic mode, and devices without data or kernels."""

import pytest
import torch
from support.cases import BASIC, VARIANTS, each, functional, sampled
from support.evaluation import (
    assert_close,
    assert_identical,
    assert_kernels_ran,
    derivatives,
    dtype_name,
    evaluate,
    reference,
    tensors,
)
from support.peers import require
from torch.utils.checkpoint import checkpoint

import subpixel as sp

CONVOLUTIONS = ("deform_conv1d", "deform_conv2d", "deform_conv3d", "conv_transpose2d")


def wrapped(case, context):
    """The operator, called inside ``context``."""

    def function(**arguments):
        with context:
            return case.function(**arguments)

    return function


@pytest.mark.parametrize("narrow", [torch.bfloat16, torch.float16], ids=str)
@each({name: VARIANTS[name] for name in (*BASIC, "roi_align-box_grad")})
def test_autocast_narrows_the_operands_of_convolutions_and_nothing_else(case, narrow, kernel_calls):
    cast = ("input", "weight", "bias") if case.operator in CONVOLUTIONS else ()

    def by_hand(**arguments):
        return case.function(**{name: a.to(narrow) if name in cast else a for name, a in arguments.items()})

    under_autocast = wrapped(case, torch.autocast("cpu", narrow))
    actual = evaluate(case, dtype="float32", function=under_autocast)
    assert_kernels_ran(kernel_calls, case)
    expected = reference(case, dtype="float32", function=by_hand)
    for result in (actual, reference(case, dtype="float32", function=under_autocast)):
        for name, array in expected.items():
            assert result[name].dtype == array.dtype
            rounded = cast and name in ("output", *cast)
            assert_close(result[name], array, torch.finfo(narrow).eps if rounded else 1e-5, where=name)


@each(BASIC)
def test_autocast_leaves_float64_alone(case):
    assert_identical(evaluate(case, function=wrapped(case, torch.autocast("cpu"))), evaluate(case))


@each(BASIC)
def test_autocast_takes_features_that_an_earlier_layer_narrowed(case):
    dtypes = {**dict.fromkeys(case.arrays, "float32"), sampled(case): "bfloat16"}
    with torch.autocast("cpu"):  # around the backward pass too, as careless code has it
        actual = evaluate(case, dtype=dtypes)
    # PyTorch's own grid_sample widens.
    assert dtype_name(actual["output"]) == ("float32" if case.operator == "grid_sample" else "bfloat16")
    assert_close(actual, reference(case, dtype=dtypes), 2**-6)


@pytest.mark.parametrize("reentrant", [False, True])
@each(BASIC)
def test_checkpointing(case, reentrant, kernel_calls):
    def gradients(run):
        arrays = tensors(case, requires_grad=True)
        run(lambda *values: functional(case)(*values).sin(), *arrays).sum().backward()
        return [array.grad for array in arrays if array.requires_grad]

    actual = gradients(lambda *call: checkpoint(*call, use_reentrant=reentrant))
    assert_kernels_ran(kernel_calls, case)
    assert kernel_calls.total() == 3  # the forward pass ran twice
    with sp.backend("reference"):
        assert_close(actual, gradients(lambda function, *arrays: function(*arrays)))


@pytest.mark.parametrize("mode", [torch.inference_mode, torch.no_grad])
@each(BASIC)
def test_modes_without_gradients(case, mode, kernel_calls):
    made_before = tensors(case, requires_grad=True)
    with mode():
        outputs = [functional(case)(*arrays) for arrays in (made_before, tensors(case))]
    assert not any(output.requires_grad for output in outputs)
    assert_kernels_ran(kernel_calls, case, ["forward"])
    assert_close(outputs, [reference(case)["output"]] * 2)


@pytest.mark.parametrize("name", ["cpu", "reference"])
@each(BASIC)
def test_training_works_after_a_first_call_in_inference_mode(case, name):
    """Nothing that a call caches may be an inference tensor."""
    with sp.backend(name):
        with torch.inference_mode():
            output = functional(case)(*tensors(case))
        assert_identical(evaluate(case)["output"], output)


@each(VARIANTS)
def test_deterministic_mode(case, kernel_calls):
    """The mode also fills new memory with NaN, which shows any element that a kernel leaves out."""
    torch.use_deterministic_algorithms(True)
    try:
        first, second = evaluate(case), evaluate(case)
    finally:
        torch.use_deterministic_algorithms(False)
    assert_kernels_ran(kernel_calls, case)
    assert_identical(second, first)
    assert_close(first, reference(case))


@pytest.mark.parametrize("layout", ["NCHW", "channels_last", "NHWC"])
@each(VARIANTS)
def test_meta_tensors_give_the_real_shapes_dtypes_and_strides(case, layout):
    case = case.to(layout=layout)
    meta, real = (
        evaluate(case, dtype="float32", prepare=lambda _, a: a.to("meta")),
        evaluate(case, dtype="float32"),
    )
    assert all(array.is_meta for array in meta.values())
    assert meta["output"].stride() == real["output"].stride()
    assert {n: (a.shape, a.dtype) for n, a in meta.items()} == {
        n: (a.shape, a.dtype) for n, a in real.items()
    }


@each(BASIC)
def test_another_default_device_and_dtype_change_nothing(case):
    expected = evaluate(case, dtype="float32")
    torch.set_default_dtype(torch.float64)
    try:
        actual = evaluate(case, dtype="float32", function=wrapped(case, torch.device("meta")))
    finally:
        torch.set_default_dtype(torch.float32)
    assert_identical(actual, expected)


@pytest.fixture(scope="module")
def other_device():
    """PyTorch's lazy device holds real values, but is neither the CPU nor a GPU."""
    require("torch._lazy.ts_backend").init()
    return torch.device("lazy")


@each(BASIC)
def test_a_device_without_kernels_runs_the_reference(case, other_device, kernel_calls):
    def move(name, array):
        return array.to(other_device)

    actual = evaluate(case, dtype="float32", prepare=move)
    assert all(array.device.type == "lazy" for array in actual.values())
    assert_close({name: array.cpu() for name, array in actual.items()}, reference(case), 1e-5)
    assert not kernel_calls
    for name in ("cpu", "triton"):
        with sp.backend(name), pytest.raises(RuntimeError, match=f"{name}.*lazy"):
            evaluate(case, prepare=move)


@each({name: VARIANTS[name] for name in (*BASIC, "roi_align-max")})
def test_a_gradient_penalty_through_a_checkpoint(case):
    def checkpointed(*arrays):
        return checkpoint(functional(case), *arrays, use_reentrant=False)

    actual = derivatives(checkpointed, tensors(case, requires_grad=True), 2)
    with sp.backend("reference"):
        assert_close(actual, derivatives(functional(case), tensors(case, requires_grad=True), 2))
