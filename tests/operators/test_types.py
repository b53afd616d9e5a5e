"""The four float types, alone and mixed."""

import ml_dtypes
import numpy as np
import pytest
from support.cases import BASIC, VARIANTS, each, make, sampled
from support.evaluation import assert_close, convert, dtype_name, reference, widen


def check(case, dtypes, backend):
    """Each array has its own dtype and is one rounding from the exact answer for the rounded inputs."""
    case = case.changed(**{name: widen(convert(a, "numpy", dtypes[name])) for name, a in case.arrays.items()})
    actual, expected = backend.evaluate(case, dtypes), reference(case)
    dtypes = {**dtypes, "output": dtypes[sampled(case)]}
    assert {name: dtype_name(array) for name, array in actual.items()} == {n: dtypes[n] for n in expected}
    noise = 1e-11 if dtypes["output"] == "float64" else 1e-5
    if backend.name == "triton" and "conv" in case.operator:  # matrix products take narrow operands
        noise = max(noise, float(ml_dtypes.finfo(dtypes["output"]).eps))
    for name in expected:
        assert_close(actual[name], expected[name], noise, float(ml_dtypes.finfo(dtypes[name]).eps), name)


@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
@each(BASIC)
def test_one_dtype(case, dtype, backend):
    check(case, dict.fromkeys(case.arrays, dtype), backend)


@pytest.mark.parametrize(
    ("features", "coordinates"),
    [("float16", "float32"), ("bfloat16", "float32"), ("float32", "float64"), ("float64", "float16")],
)
@each(
    {n: VARIANTS[n] for n in ("deform_conv2d", "roi_align-box_grad", "deform_attention", "deform_aggregate")}
)
def test_coordinates_of_another_dtype(case, features, coordinates, backend):
    check(
        case, {name: coordinates if name in case.coordinates else features for name in case.arrays}, backend
    )


@each({name: BASIC[name] for name in ("deform_conv2d", "conv_transpose2d")})
def test_half_precision_input_with_float32_parameters(case, backend):
    check(case, {**dict.fromkeys(case.arrays, "float32"), "input": "float16"}, backend)


@pytest.mark.parametrize("operator", ["deform_conv2d", "deform_aggregate"])
def test_narrow_offsets_are_added_to_the_grid_in_float32(operator, backend):
    """Past 256, bfloat16 holds not even every whole number."""
    case = make(operator, batch=1, channels=1, size=(2, 600), stride=(1, 37))
    check(case, dict.fromkeys(case.arrays, "bfloat16"), backend)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
@pytest.mark.parametrize("operator", ["deform_conv2d", "roi_align", "deform_attention", "deform_aggregate"])
def test_many_gradients_on_one_pixel_are_summed_in_float32(operator, dtype, backend):
    """Adding ones in half precision would stall at 2048 or at 256."""
    side = 64 if backend.name != "triton" else 16 * (1 + (dtype == "bfloat16"))
    count, pixel = side * side, {"batch": 1, "channels": 1, "size": (1, 1)}
    to_origin = -np.indices((side, side), float)[None]
    if operator == "roi_align":
        case = make(operator, **pixel, output_size=side, sampling_ratio=1)
        case = case.changed(boxes=np.array([[0.0, 0, 0, 1, 1]]))
    elif operator == "deform_attention":
        case = make(operator, **pixel, heads=1, levels=1, points=1, queries=count)
        case.arrays["sampling_locations"][:] = 0.5
    elif operator == "deform_conv2d":
        case = make(operator, **pixel, kernel=1, outputs=1, padding=(0, side - 1) * 2).changed(
            offset=to_origin
        )
    else:
        case = make(operator, **pixel, kernel_size=1, padding=(0, side - 1) * 2).changed(
            offset=to_origin[:, ::-1]
        )
    case = case.changed(**{n: np.ones(a.shape) for n, a in case.arrays.items() if n not in case.coordinates})
    result = backend.evaluate(case, dtype, grad=np.ones)
    for name in {sampled(case), "weight", "bias"} & set(result):
        assert result[name].item() == count, name
