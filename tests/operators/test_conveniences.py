"""Calls that users expect to work, and errors that name their cause."""

import functools
import sys

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from support.cases import BASIC, each, make
from support.evaluation import assert_close, evaluate, incoming, reference

import subpixel as sp


@pytest.mark.parametrize(("kernel", "dilation"), [(3, 1), ((2, 4), 1), (2, (3, 2))])
@pytest.mark.filterwarnings("ignore:Using padding='same'")
def test_same_padding_is_conv2ds(kernel, dilation, backend):
    x, weight = (
        make("deform_conv2d", kernel=kernel).arrays["input"],
        make("deform_conv2d", kernel=kernel).arrays["weight"],
    )
    case = BASIC["deform_conv2d"].changed(
        weight=weight,
        offset=np.zeros((2, 2 * weight[0, 0].size, 5, 6)),
        mask=np.ones((2, weight[0, 0].size, 5, 6)),
    )
    x, weight, bias = (torch.tensor(array) for array in (x, weight, case.arrays["bias"]))
    expected = F.conv2d(x, weight, bias, 1, "same", dilation)
    assert_close(backend.forward(case.changed(padding="same", dilation=dilation)), expected)


@pytest.mark.parametrize("operator", ["deform_conv2d", "deform_aggregate"])
def test_named_paddings_with_a_stride(operator):
    kernel = {"kernel" if operator == "deform_conv2d" else "kernel_size": 3}
    for name, sides in (("SAME", (1, 1, 0, 1)), ("valid", 0)):
        case = make(operator, stride=2, padding=sides, **kernel)
        assert_close(case.run(padding=name), case.run(), 0)


@pytest.mark.parametrize("layout", ["NCHW", "NHWC"])
def test_aggregation_without_a_mask(layout, backend):
    case = make("deform_aggregate", groups=2).to(layout=layout)
    expected = reference(case.changed(mask=np.ones_like(case.arrays["mask"])))
    del expected["mask"], case.arrays["mask"]
    assert_close(backend.evaluate(case.changed(mask=None)), expected)


@pytest.mark.parametrize("layout", ["NCHW", "NHWC"])
def test_one_image_without_a_batch_axis(layout, backend):
    case = make("conv_transpose2d", batch=1).to(layout=layout)
    expected = {name: array[0] if name in case.images else array for name, array in reference(case).items()}
    assert_close(backend.evaluate(case.changed(input=case.arrays["input"][0])), expected)


@each(BASIC)
def test_vjp_of_a_partial(case):
    first, *rest = case.arrays
    inner = functools.partial(case.function, case.arrays[first], **case.options)
    result, pullback = sp.vjp(functools.partial(inner, **{name: case.arrays[name] for name in rest}))
    assert_close({"output": result, **pullback(incoming(result.shape))}, evaluate(case, "numpy"), 0)


@each(BASIC)
def test_masked_arrays(case):
    for name, array in case.arrays.items():
        assert_close(case.run(**{name: np.ma.masked_array(array, False)}), case.run(), 0)
        with pytest.raises(TypeError, match=rf"{name}\.filled"):
            case.run(**{name: np.ma.masked_equal(array, array.flat[1])})
    result, pullback = sp.vjp(case.function, **case.arrays, **case.options)
    with pytest.raises(TypeError, match=r"dy\.filled"):
        pullback(np.ma.masked_array(result, True))


def test_masked_integers():
    with pytest.raises(TypeError, match=r"spatial_shapes\.filled"):
        BASIC["deform_attention"].run(spatial_shapes=np.ma.masked_equal([[5, 6], [3, 3]], 3))
    with pytest.raises(TypeError, match=r"input\.filled"):
        sp.resize(np.ma.masked_equal([1, 2], 2), [4])


@each(BASIC)
@pytest.mark.parametrize("backend_name", ["cpu", "reference"])
def test_numpy_with_the_frameworks_blocked(case, backend_name, monkeypatch):
    expected = case.run()
    for name in ("torch", "jax"):
        monkeypatch.setitem(sys.modules, name, None)
    with sp.backend(backend_name):
        assert_close(case.run(), expected)


def hwio(case, order):
    return case.changed(weight=case.arrays["weight"].transpose(order))


CONVOLUTION = make("deform_conv2d", channels=6, outputs=5, kernel=3)
LAST = {name: np.moveaxis(CONVOLUTION.arrays[name], 1, -1) for name in ("input", "offset", "mask")}


@pytest.mark.parametrize(
    ("case", "causes"),
    [
        (CONVOLUTION.changed(padding=0), ["padding=1"]),
        (make("deform_aggregate", kernel_size=3).changed(padding=0), ["padding=1"]),
        (hwio(CONVOLUTION, (2, 3, 1, 0)), ["HWIO"]),
        (hwio(make("conv_transpose2d", channels=5), (2, 3, 0, 1)), ["HWIO"]),
        (CONVOLUTION.changed(**LAST), ["'NHWC'"]),
        (hwio(CONVOLUTION, (2, 3, 1, 0)).changed(**LAST, padding=0), ["padding=1", "'NHWC'", "HWIO"]),
        (CONVOLUTION.changed(bias=np.zeros(2)), []),
    ],
)
def test_an_error_names_its_cause(case, causes):
    with pytest.raises(ValueError) as raised:
        case.run()
    assert [cause for cause in ("padding=1", "'NHWC'", "HWIO") if cause in str(raised.value)] == causes


def test_dilation_is_refused_with_paddles_same():
    with pytest.raises(ValueError, match="dilation"):
        BASIC["conv_transpose2d"].run(padding="SAME", dilation=2)
