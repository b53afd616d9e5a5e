"""Data formats and strides change no value, and results take the promised layout."""

import numpy as np
import pytest
import torch
from support.cases import BASIC, VARIANTS, each
from support.evaluation import assert_close, assert_identical, evaluate, incoming, reference, widen

WITH_IMAGES = {name: case for name, case in VARIANTS.items() if case.images}


def is_contiguous(array):
    return array.is_contiguous() if torch.is_tensor(array) else array.flags.c_contiguous


@pytest.mark.parametrize("layout", ["NCHW", "channels_last", "NHWC"])
@each(WITH_IMAGES)
def test_layout(case, layout, backend):
    expected, case = reference(case), case.to(layout=layout)
    grad = incoming(expected["output"].shape)
    is_last = "output" in case.images and case.data_format == "NHWC"
    actual = backend.evaluate(case, grad=np.moveaxis(grad, 1, -1) if is_last else grad)
    assert_close({name: case.to_nchw(name, array) for name, array in actual.items()}, expected)

    output = actual["output"]
    if layout == "channels_last" and not case.operator.startswith(("roi_align", "grid_sample")):
        output = (torch if torch.is_tensor(output) else np).moveaxis(output, 1, -1)
    assert backend.kind == "jax" or is_contiguous(output)  # JAX shows no layouts


def transposed(array):
    return np.asfortranarray(array)


def sliced(array):
    """Every second element of a larger array, whose other elements are NaN."""
    larger, part = np.full([2 * n + 1 for n in array.shape], np.nan), (slice(1, None, 2),) * array.ndim
    larger[part] = array
    return larger[part]


def reversed_in_memory(array):
    return np.flip(np.flip(array).copy())


def read_only(array):
    return np.frombuffer(array.tobytes()).reshape(array.shape)


def unaligned(array):
    """A field of packed records: neither its address nor its strides are multiples of its item size."""
    records = np.zeros(array.shape, [("tag", "u1"), ("number", array.dtype)])
    records["number"] = array
    return records["number"]


def byte_swapped(array):
    return array.astype(array.dtype.newbyteorder())


def assert_same_as_contiguous(case, backend, prepare):
    given = []

    def noted(name, array):
        array = prepare(array)
        given.append((array, widen(array).copy()))
        return array

    assert_close(backend.evaluate(case, prepare=noted), reference(case))
    for array, before in given:
        assert_identical(array, before, "an argument was written")


@pytest.mark.parametrize("backend", ["cpu", "cpu-numpy", "reference", "triton"], indirect=True)
@pytest.mark.parametrize("view", [transposed, sliced])
@each({**BASIC, "roi_align-max": VARIANTS["roi_align-max"]})
def test_strided_arrays_and_gradients(case, view, backend):
    wrap = torch.from_numpy if backend.kind == "torch" else np.asarray
    assert_same_as_contiguous(case, backend, lambda array: wrap(view(widen(array))))


@pytest.mark.parametrize("backend", ["cpu-numpy"], indirect=True)
@pytest.mark.parametrize("view", [reversed_in_memory, read_only, unaligned, byte_swapped])
@each({**BASIC, "roi_align-max": VARIANTS["roi_align-max"]})
def test_arrays_that_only_numpy_has(case, view, backend):
    assert_same_as_contiguous(case, backend, view)


@pytest.mark.parametrize("axis", [0, 1, -1])
@each(BASIC)
def test_expanded_arrays_and_gradients(case, axis, backend):

    def expanded(name, array):
        if name == "boxes" or array.ndim == 1:
            return array
        first = array.swapaxes(0, axis)[:1].swapaxes(0, axis)
        return first.expand(array.shape) if torch.is_tensor(array) else np.broadcast_to(first, array.shape)

    expected = reference(case, prepare=lambda name, array: expanded(name, array).contiguous())
    assert_close(backend.evaluate(case, prepare=expanded), expected)


@each(BASIC)
def test_lazily_negated_tensors(case):
    def negated_view(name, array):
        return torch.complex(array, -array).conj().imag

    assert_close(evaluate(case, prepare=negated_view), reference(case))


@pytest.mark.parametrize("layout", ["channels_last", "NHWC"])
@each({name: case for name, case in BASIC.items() if case.images})
def test_a_result_may_be_changed_in_place(case, layout):
    """As by an in-place ReLU."""
    case = case.to(layout=layout)
    actual = evaluate(case, function=lambda **arguments: case.function(**arguments).relu_())
    assert_close(actual, reference(case, function=lambda **arguments: case.function(**arguments).relu()))
