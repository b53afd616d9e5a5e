"""Gradient requests for NumPy: each argument obeys its own."""

import itertools

import numpy as np
import pytest
from support.cases import BASIC, VARIANTS, each, make
from support.evaluation import assert_close, assert_identical, incoming, reference

import subpixel as sp


def pulled(case):
    """The pullback of ``case`` and a gradient to give it."""
    output, pullback = sp.vjp(case.function, **case.arrays, **case.options)
    return pullback, incoming(output.shape).astype(output.dtype)


@pytest.mark.parametrize("layout", ["NCHW", "NHWC"])
@each({name: VARIANTS[name] for name in (*BASIC, "roi_align-max")})
def test_every_combination_of_requests(case, layout):
    case = case.to(layout=layout)
    (pullback, grad), expected = pulled(case), reference(case)
    for requests in itertools.product(("write", "add", "null"), repeat=len(case.differentiable)):
        req = dict(zip(case.differentiable, requests, strict=True))
        out = {name: np.full(case.arrays[name].shape, 3.0) for name in req if req[name] != "null"}
        grads = pullback(grad, req=req, out=out)
        assert all(grads[name] is out[name] for name in out)
        assert_close(grads, {n: expected[n] + 3 * (req[n] == "add") for n in out}, where=str(req))


def test_positional_arguments_and_the_default_request():
    case = BASIC["deform_conv2d"]
    image, offset, mask, weight, bias = case.arrays.values()
    output, pullback = sp.vjp(sp.deform_conv2d, image, offset, weight, bias, 1, 1, 1, mask)
    assert_close({"output": output, **pullback(incoming(output.shape))}, reference(case))


@each(BASIC)
def test_null_requests_run_no_kernel(case, kernel_calls):
    pullback, grad = pulled(case)
    kernel_calls.clear()
    assert pullback(grad, req=dict.fromkeys(case.differentiable, "null")) == {}
    assert not kernel_calls


@pytest.mark.parametrize("request_", ["write", "add"])
@pytest.mark.parametrize("dtype", ["float32", "float16"])
@each(BASIC)
def test_strided_buffers(case, dtype, request_):
    case = case.to("numpy", dtype)
    pullback, grad = pulled(case)
    expected = pullback(grad)
    start = np.nan if request_ == "write" else 0
    larger = {name: np.full((*g.shape, 2), start, g.dtype) for name, g in expected.items()}
    out = {name: array[::-1, ..., 0] for name, array in larger.items()}
    pullback(grad, req=dict.fromkeys(out, request_), out=out)
    assert_close(out, expected, 2**-10 if dtype == "float16" else 1e-6)
    for array in larger.values():
        assert_identical(array[..., 1], np.full(array.shape[:-1], start))


def test_a_buffer_may_be_the_incoming_gradient():
    pullback, grad = pulled(make("deform_conv2d", kernel=3, outputs=4))
    expected = pullback(grad)
    assert_close(pullback(grad, out={"input": grad}), expected)


def test_boxes_have_a_gradient_only_with_the_flag():
    pullback, grad = pulled(BASIC["roi_align"])
    assert list(pullback(grad)) == list(pullback(grad, req={"boxes": "null"})) == ["input"]
    for asking in ({"req": {"boxes": "write"}}, {"out": {"boxes": np.zeros((3, 5))}}):
        with pytest.raises(ValueError, match="box_grad"):
            pullback(grad, **asking)


def test_box_gradients_have_the_form_of_the_boxes():
    case = make("roi_align", box_grad=True)
    case.arrays["boxes"][:, 0] = 0, 1, 1
    corners, expected = case.arrays["boxes"][:, 1:], reference(case)["boxes"][:, 1:]
    pullback, grad = pulled(case.changed(boxes=corners, boxes_num=(1, 2)))
    assert_close(pullback(grad)["boxes"], expected)
    pullback, grad = pulled(case.changed(boxes=[corners[:1], corners[1:]]))
    assert_close(pullback(grad)["boxes"], [expected[:1], expected[1:]])


@pytest.mark.parametrize(
    ("req", "out", "error", "message"),
    [
        ({"weight": "overwrite"}, {}, ValueError, "weight.*write.*add.*null"),
        ({"weights": "write"}, {}, ValueError, "weights"),
        ({"stride": "write"}, {}, ValueError, "stride"),
        ({}, {"weights": np.zeros(3)}, ValueError, "weights"),
        ({"bias": "add"}, {}, ValueError, "bias"),
        ({}, {"bias": np.zeros(4)}, ValueError, r"bias.*\(4,\).*\(3,\)"),
        ({}, {"bias": np.zeros(3, np.int64)}, (TypeError, ValueError), "bias"),
        ({}, {"bias": [0.0, 0.0, 0.0]}, TypeError, "bias"),
        ({}, {"bias": np.frombuffer(bytes(24))}, ValueError, "bias"),
    ],
    ids=["request", "name", "option", "buffer-name", "no-buffer", "shape", "dtype", "list", "read-only"],
)
def test_a_bad_request_is_refused_before_anything_is_written(req, out, error, message):
    case = BASIC["deform_conv2d"]
    (pullback, grad), untouched = pulled(case), np.zeros_like(case.arrays["input"])
    with pytest.raises(error, match=message):
        pullback(grad, req=req, out={"input": untouched, **out})
    assert not untouched.any()


def test_an_incoming_gradient_of_the_wrong_shape_is_refused():
    pullback, grad = pulled(BASIC["deform_conv2d"])
    with pytest.raises(ValueError, match=r"\(1, 3, 5, 7\).*\(2, 3, 5, 7\)"):
        pullback(grad[:1])


def test_only_operators_on_numpy_arrays_are_taken():
    with pytest.raises((TypeError, ValueError), match="deform_conv2d"):
        sp.vjp(np.sin, np.zeros(3))
    with pytest.raises(TypeError, match="NumPy"):
        pulled(BASIC["interpolate"].to("torch"))


@each(VARIANTS)
def test_the_gradient_is_that_at_the_values_of_the_call(case):
    case = case.to()
    options = {
        name: np.array(value) if name == "spatial_shapes" else value for name, value in case.options.items()
    }
    output, pullback = sp.vjp(case.function, **case.arrays, **options)
    dy = incoming(output.shape)
    expected = pullback(dy)
    for array in (output, *case.arrays.values(), *options.values()):
        if isinstance(array, np.ndarray):
            array *= 5
    assert_identical(pullback(dy), expected)


def test_a_list_of_boxes_may_change_after_the_call():
    case = make("roi_align", box_grad=True).to()
    boxes = [case.arrays["boxes"][:2, 1:], case.arrays["boxes"][2:, 1:]]
    output, pullback = sp.vjp(sp.roi_align, case.arrays["input"], boxes, **case.options)
    expected = pullback(output)
    boxes.pop()[...] = 0
    assert_identical(pullback(output), expected)
