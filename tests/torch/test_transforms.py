"""torch.func and forward-mode AD, by value: a missing rule tends to give zeros rather than an error."""

import pytest
import torch
from support.cases import BASIC, VARIANTS, each, functional, make
from support.evaluation import assert_close, assert_kernels_ran, tensors
from torch import func
from torch.autograd import forward_ad

import subpixel as sp

POINT = torch.tensor([0.003, -0.002], dtype=torch.float64)


def on_a_plane(case):
    """A curved function of two numbers, which move all differentiable arguments of ``case`` at once."""
    case = case.to("torch")
    arrays = [case.arrays[name] for name in case.differentiable]
    directions = [torch.randn(*array.shape, 2, dtype=array.dtype) for array in arrays]

    def function(point):
        output = case.positional(*(a + d @ point for a, d in zip(arrays, directions, strict=True)))
        return torch.stack([output.sin().sum(), output.square().mean()])

    return function


def total(function):
    return lambda point: function(point).sum()


def slope(function):
    return lambda point: func.jvp(function, (point,), (POINT * 100,))[1]


def batched(function):
    return lambda point: func.vmap(function)(torch.stack([point, -point, point.flip(0)]))


TRANSFORMS = {
    "grad": lambda f: func.grad(total(f)),
    "jvp": slope,
    "jacrev": func.jacrev,
    "jacfwd": func.jacfwd,
    "hessian": func.hessian,
    "jacfwd(jacfwd)": lambda f: func.jacfwd(func.jacfwd(f)),
    "jacrev(jacfwd)": lambda f: func.jacrev(func.jacfwd(f)),
    "jacrev(jacrev)": lambda f: func.jacrev(func.jacrev(f)),
    "vmap(grad)": lambda f: batched(func.grad(total(f))),
    "grad(vmap)": lambda f: func.grad(total(batched(f))),
    "vmap(vmap)": lambda f: batched(batched(f)),
    "jvp(jvp(grad))": lambda f: slope(slope(func.grad(total(f)))),
    "functionalize": func.functionalize,
    "vectorized jacobian": lambda f: (
        lambda point: torch.autograd.functional.jacobian(f, point, vectorize=True)
    ),
}


@pytest.mark.parametrize("transform", TRANSFORMS)
@each({name: VARIANTS[name] for name in (*BASIC, "deform_conv2d-v1", "roi_align-max", "resize-crop")})
def test_transform(case, transform):
    function = TRANSFORMS[transform](on_a_plane(case))
    with sp.backend("reference"):
        expected = function(POINT)
    assert expected.abs().min() > 0
    assert_close(function(POINT), expected, 1e-9)


@each(VARIANTS)
def test_forward_mode_for_each_argument(case, kernel_calls):
    case = case.to("torch")
    for name in case.differentiable:
        array, tangent = case.arrays[name], torch.randn_like(case.arrays[name])
        with forward_ad.dual_level():
            actual = forward_ad.unpack_dual(case.run(**{name: forward_ad.make_dual(array, tangent)})).tangent
        with sp.backend("reference"):
            after, before = (case.run(**{name: array + step * tangent}) for step in (1e-6, -1e-6))
        assert_close(actual, (after - before) / 2e-6, 1e-7, where=name)
    assert_kernels_ran(kernel_calls, case, ["forward"])


def test_boxes_have_no_tangent_without_the_flag():
    image, boxes = tensors(BASIC["roi_align"])
    _, tangent = func.jvp(
        lambda b: functional(BASIC["roi_align"])(image, b), (boxes,), (torch.ones_like(boxes),)
    )
    assert not tangent.any()


@pytest.mark.parametrize("layout", ["NCHW", "NHWC"])
@each(VARIANTS)
def test_vmap_over_each_argument_and_over_all(case, layout):
    case = case.to("torch", layout=layout)
    function, arrays = functional(case), list(case.arrays.values())
    with_gradient = func.grad_and_value(
        lambda *values: function(*values).sin().sum(), tuple(range(len(arrays)))
    )

    def both(*values):
        return function(*values), with_gradient(*values)[0]

    for mapped in {*((i,) for i in range(len(arrays))), tuple(range(len(arrays)))}:
        calls = [[a * scale if i in mapped else a for i, a in enumerate(arrays)] for scale in (1, 1.1, 1.23)]
        stacked = [torch.stack(a, 1) if i in mapped else a[0] for i, a in enumerate(zip(*calls, strict=True))]
        output, grads = func.vmap(both, tuple(1 if i in mapped else None for i in range(len(arrays))))(
            *stacked
        )
        with sp.backend("reference"):
            for n, call in enumerate(calls):
                assert_close((output[n], [g[n] for g in grads]), both(*call), where=f"{mapped}")


def test_vmap_keeps_boxes_to_their_own_images():
    """An index past one member's batch must not reach the next member's images."""
    boxes = torch.tensor([[0.0, 0, 0, 1, 1], [-1, 0, 0, 1, 1], [1, 0, 0, 1, 1]]).expand(2, 3, 5)
    images = torch.tensor([3.0, 5]).reshape(2, 1, 1, 1, 1)
    result = func.vmap(lambda image, rows: sp.roi_align(image, rows, 1))(images, boxes)
    assert_close(result.flatten(1), torch.tensor([[3, 0, torch.nan], [5, 0, torch.nan]]))


@each({operator: make(operator, batch=0) for operator in BASIC})
def test_vmap_over_empty_batches(case):
    first, *others = tensors(case)
    mapped = func.vmap(lambda array: functional(case)(array, *others))(torch.stack([first] * 3))
    assert mapped.shape == (3, *case.run().shape)
