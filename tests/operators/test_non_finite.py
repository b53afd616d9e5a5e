"""Infinities and NaN go where they belong and nowhere else."""

import numpy as np
import pytest
from support import oracles
from support.cases import VARIANTS, each, make, sampled
from support.evaluation import assert_close, evaluate, reference, widen
from support.peers import require

import subpixel as sp

DEFORMABLE = {
    **{name: make("deform_conv2d", convention=name) for name in ("torchvision", "mxnet")},
    "grouped": make("deform_conv2d", groups=2, offset_groups=2, convention="mmcv"),
    "depthwise": make("deform_conv2d", groups=4, outputs=1, offset_groups=2),
    "attention": make("deform_attention"),
    "aggregate": make("deform_aggregate", groups=2),
}


def with_values(case, name, positions, values):
    array = case.arrays[name].copy()
    array.flat[positions] = values
    return case.changed(**{name: array})


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@each(DEFORMABLE)
def test_a_vast_or_infinite_coordinate_is_outside(case, dtype, backend):
    (name,) = case.coordinates
    positions = np.arange(0, case.arrays[name].size, 5)
    vast = np.resize([np.inf, -np.inf, 1e30, -1e30, 2.0**31, -(2.0**31), 2.0**32 + 1, 3e38], len(positions))
    actual = backend.evaluate(with_values(case, name, positions, vast), dtype)
    assert_close(actual, reference(with_values(case, name, positions, 1000)), 1e-5)


@each(DEFORMABLE)
def test_a_nan_coordinate_spoils_just_the_outputs_that_it_feeds(case, backend):
    (name,), clean = case.coordinates, reference(case)
    # A coordinate with a gradient is inside the image: moving it shows which outputs it feeds.
    position = np.flatnonzero(widen(clean[name]))[3]
    fed = widen(reference(with_values(case, name, position, 1000))["output"] != clean["output"]) > 0
    assert fed.any()
    actual = backend.evaluate(with_values(case, name, position, np.nan))
    assert_close(actual["output"], np.where(fed, np.nan, widen(clean["output"])))
    assert_close(actual[sampled(case)][1], clean[sampled(case)][1], where="the other image's gradient")


@pytest.mark.parametrize("far", [-1000, 1000])
@each(
    {
        **DEFORMABLE,
        **{mode: make("roi_align", mode=mode, box_grad=True) for mode in ("avg", "max", "onnx_max")},
    }
)
def test_a_sample_outside_ignores_infinite_pixels(case, far, backend):
    (name,), image = case.coordinates, sampled(case)
    moved = case.arrays[name] + ([0, far, 0, far, 0] if name == "boxes" else far)
    case = case.changed(**{name: moved})
    spoilt = case.changed(**{image: np.full_like(case.arrays[image], np.inf)})
    assert_close(backend.evaluate(spoilt), reference(case))


@pytest.mark.parametrize("layout", ["NCHW", "channels_last"])
@pytest.mark.parametrize(
    "case",
    [
        *DEFORMABLE.values(),
        make("roi_align", size=(9, 11), boxes=6, sampling_ratio=1),
        make("roi_align", size=(9, 11), boxes=6),
        make("interpolate"),
        make("interpolate", mode="nearest"),
        make("resize", size=(9, 11), sizes=(7, 13)),
        make("conv_transpose2d", groups=2, padding=1),
    ],
    ids=lambda case: case.operator,
)
def test_an_infinite_pixel_spoils_only_the_outputs_that_read_it(case, layout, backend):
    image, case = sampled(case), case.to(layout=layout)
    positions = np.array([0, case.arrays[image].size // 2 + 27, case.arrays[image].size - 1])
    clean = widen(reference(case)["output"])
    read = widen(reference(with_values(case, image, positions, 1e6))["output"]) != clean
    spoilt = case.changed(**{image: case.arrays[image].copy(order="K")})
    spoilt.arrays[image].flat[positions] = np.inf
    actual = backend.forward(spoilt)
    assert read.any() and not np.isfinite(actual[read]).any()
    if case.operator == "interpolate":  # here some taps touch a pixel with a weight of 0
        read |= widen(reference(with_values(case, image, positions, np.nan))["output"].isnan()) > 0
    assert_close(actual[~read], clean[~read])


@pytest.mark.parametrize("value", [np.inf, np.nan])
@each(VARIANTS)
def test_a_non_finite_incoming_gradient_propagates(case, value, backend):
    """Loss scalers look for it in the parameters' gradients."""
    output = widen(reference(case)["output"])
    grad = np.zeros(output.shape)
    # The largest result reads pixels, unless it is the value for points outside the crop.
    grad.flat[np.where(output == case.options.get("extrapolation_value"), 0, np.abs(output)).argmax()] = 1
    reached = reference(case, grad=grad)
    actual = backend.evaluate(case, grad=np.where(grad, value, 0))
    for name in case.differentiable:
        assert not np.isfinite(widen(actual[name])[np.abs(widen(reached[name])) > 1e-12]).any(), name
    assert widen(reached[sampled(case)]).any()


@pytest.mark.parametrize("value", [np.nan, np.inf])
@pytest.mark.parametrize("mode", ["max", "onnx_max"])
def test_a_maximum_does_not_hide_a_non_finite_pixel(mode, value, backend):
    case = make("roi_align", batch=1, channels=2, mode=mode, output_size=(1, 2), spatial_scale=1)
    case = case.changed(boxes=np.array([[0, 0.1, 0.1, 4.8, 3.8]]))
    expected = widen(reference(case)["output"])
    case.arrays["input"][0, 1, 2, 1] = expected[0, 1, 0, 0] = value
    assert_close(backend.forward(case), expected)


@pytest.mark.parametrize("value", [np.inf, np.nan])
@pytest.mark.parametrize("size", [(5, 7), (9, 230)], ids=str)
@pytest.mark.parametrize(
    "window", [{"stride": 1}, {"dilation": 2, "output_padding": 1}, {"stride": 3}], ids=str
)
def test_a_non_finite_weight_spoils_only_the_outputs_that_its_tap_reaches(window, size, value, backend):
    case = make("conv_transpose2d", size=size, groups=2, **window)
    positions = [0, case.arrays["weight"].size - 1]
    clean = widen(oracles.conv_transpose2d(**case.to("torch").arrays, **case.options))
    reached = widen(reference(with_values(case, "weight", positions, 1e6))["output"]) - clean
    actual = backend.forward(with_values(case, "weight", positions, value))
    assert_close(actual[np.abs(reached) < 1e-9], clean[np.abs(reached) < 1e-9])
    assert not np.isfinite(actual[np.abs(reached) >= 1e-9]).any()


@pytest.mark.parametrize(
    ("operator", "kind"), [("roi_align", "torch"), ("roi_align", "jax"), ("roi_align3d", "torch")]
)
def test_the_reference_keeps_a_non_finite_gradient_to_its_bin_and_its_box(operator, kind, request):
    if kind == "jax":
        request.getfixturevalue("quick_compiler")
    case = make(operator, sampling_ratio=0, box_grad=True)
    output = widen(reference(case)["output"])
    grad = np.ones(output.shape)
    grad.flat[np.abs(output).argmax()] = np.inf
    with sp.backend("cpu"):
        wanted = evaluate(case, "torch", "float32", grad=grad)
    with sp.backend("reference"):
        found = evaluate(case, kind, "float32", grad=grad)
    for name, axes in ("input", ()), ("boxes", 1):
        ours, theirs = widen(found[name]), widen(wanted[name])
        is_finite = np.isfinite(theirs).all(axes)
        assert is_finite.any() and not is_finite.all()
        np.testing.assert_array_equal(np.isfinite(ours).all(axes), is_finite)
        assert_close(ours[is_finite], theirs[is_finite], 1e-5)


@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_an_exported_roi_align_keeps_a_non_finite_gradient_to_its_bin(dtype, quick_compiler):
    """``jax.export`` takes the path of JAX's GPUs, on which an average is a product of matrices."""
    jax, export = require("jax"), require("jax.export")
    input, boxes = np.ones((2, 1, 9, 9), dtype), np.array([[0, 0.2, 0.2, 7.4, 7.4]], np.float32)
    grad = np.array([[[[np.inf, 1], [1, 1]]]], dtype)

    def gradient(input, grad):
        return jax.vjp(lambda input: sp.roi_align(input, boxes, 2), input)[1](grad)[0]

    found = widen(export.export(jax.jit(gradient))(input, grad).call(input, grad))
    wanted = widen(gradient(input, grad))
    assert (np.isfinite(found) == np.isfinite(wanted)).all() and not np.isfinite(wanted).all()
    assert_close(found[np.isfinite(wanted)], wanted[np.isfinite(wanted)], 2e-3)
