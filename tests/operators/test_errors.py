"""A bad call is refused by name, before any kernel runs."""

import numpy as np
import pytest
import torch
from support.cases import BASIC, each, make

from subpixel import catalog

BAD_CALLS = [bad for operator in catalog.OPERATORS.values() for bad in operator.bad_calls]
SEVERAL_ARRAYS = {name: case for name, case in BASIC.items() if len(case.arrays) > 1}


@pytest.mark.parametrize("kind", ["numpy", "torch"])
@pytest.mark.parametrize("bad", BAD_CALLS, ids=repr)
def test_bad_call(bad, kind, kernel_calls):
    with pytest.raises(bad.error, match=bad.argument):
        bad.case.to(kind).run()
    assert not kernel_calls


@pytest.mark.parametrize("name", ["offset", "mask"])
@pytest.mark.parametrize("operator", ["deform_conv2d", "deform_aggregate"])
def test_a_wrong_shape_is_quoted_beside_the_right_one(operator, name):
    case = make(operator, stride=2)
    right = case.arrays[name].shape
    for wrong in ((*right[:2], 5, 6), (right[0], right[1] - 1, *right[2:]), (1, *right[1:])):
        with pytest.raises(ValueError, match=name) as error:
            case.run(**{name: np.zeros(wrong)})
        assert str(wrong) in str(error.value) and str(right) in str(error.value)


@each(SEVERAL_ARRAYS)
def test_tensors_on_two_devices(case):
    case = case.to("torch")
    for name in list(case.arrays)[1:]:
        with pytest.raises(ValueError, match=f"{name}.*meta.*cpu"):
            case.run(**{name: case.arrays[name].to("meta")})


@each(SEVERAL_ARRAYS)
def test_arrays_of_two_frameworks(case):
    for name in list(case.arrays)[1:]:
        with pytest.raises(TypeError, match=name):
            case.run(**{name: torch.from_numpy(case.arrays[name])})


@each(BASIC)
def test_what_is_no_float_array(case):
    for name, array in case.arrays.items():
        for wrong in (array.astype(complex), array.astype(str), "text", 1.5):
            with pytest.raises(TypeError, match=name):
                case.run(**{name: wrong})


@pytest.mark.parametrize(
    ("operator", "name", "choice"),
    [
        ("deform_conv2d", "convention", "mmcv"),
        ("deform_conv2d", "data_format", "NHWC"),
        ("roi_align", "mode", "onnx_max"),
        ("resize", "mode", "cubic"),
        ("interpolate", "mode", "bicubic"),
        ("conv_transpose2d", "padding", "same_upper"),
    ],
)
def test_an_unknown_name_lists_the_choices(operator, name, choice):
    with pytest.raises(ValueError, match=f"{name}.*{choice}"):
        BASIC[operator].run(**{name: "unheard-of"})
