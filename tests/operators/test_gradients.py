"""Gradients of every order in PyTorch, and only those that are asked for."""

import itertools

import pytest
import torch
from support.cases import BASIC, VARIANTS, each, functional, make
from support.evaluation import assert_close, convert, derivatives, incoming, reference, tensors

import subpixel as sp
from subpixel.catalog import RECORDS
from subpixel.core import cache


def gradient_of(function, arrays):
    """The map from the arguments and the incoming gradient to all gradients, with a point to try it at."""

    def gradients(*values):
        *values, grad = values
        wanted = [value for value in values if value.requires_grad]
        return torch.cat(
            [g.ravel() for g in torch.autograd.grad(function(*values), wanted, grad, create_graph=True)]
        )

    return gradients, (*arrays, convert(incoming(function(*arrays).shape)).requires_grad_())


@pytest.mark.parametrize("torch_backend", ["cpu", "reference"], indirect=True)
@each(VARIANTS)
def test_three_orders_match_finite_differences(case, torch_backend):
    function, arrays = functional(case), tensors(case, requires_grad=True)
    strict = {"fast_mode": True, "atol": 1e-8, "rtol": 1e-6}
    with torch_backend.running(case.operator):
        assert torch.autograd.gradcheck(function, arrays, check_forward_ad=True, **strict)
        assert torch.autograd.gradgradcheck(function, arrays, check_fwd_over_rev=True, **strict)
        assert torch.autograd.gradgradcheck(*gradient_of(function, arrays), **strict)


MORE = {
    "deform_conv2d-depthwise": make("deform_conv2d", batch=1, groups=4, outputs=1, offset_groups=2),
    "deform_conv2d-crossed": make("deform_conv2d", batch=1, channels=6, groups=2, offset_groups=3),
}


@each({**VARIANTS, **MORE})
def test_higher_orders_match_the_reference(case, kernels):
    order = 4 if kernels.name == "cpu" else 2
    with kernels.running(case.operator):
        actual = derivatives(functional(case), tensors(case, requires_grad=True), order)
    with sp.backend("reference"):
        expected = derivatives(functional(case), tensors(case, requires_grad=True), order)
    assert_close(actual, expected, 1e-9)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@each({name: VARIANTS[name] for name in (*BASIC, "roi_align-box_grad")})
def test_second_order_in_narrow_types_and_channels_last(case, dtype):
    narrow = case.to("torch", dtype, layout="channels_last", requires_grad=True)
    arrays = tuple(narrow.arrays.values())
    actual = derivatives(functional(narrow), arrays, 2)
    with sp.backend("reference"):
        wide = [array.detach().double().requires_grad_(array.requires_grad) for array in arrays]
        assert_close(actual, derivatives(functional(narrow), wide, 2), 2e-5 if dtype == "float32" else 2**-5)


def subsets(names):
    return [chosen for n in range(1, len(names) + 1) for chosen in itertools.combinations(names, n)]


@pytest.mark.parametrize("operator", [name for name, record in RECORDS.items() if len(record.solved) > 1])
def test_only_wanted_gradients_are_computed(operator, kernels, monkeypatch):
    if (kernels.name, operator) == ("triton", "conv_transpose2d"):
        pytest.skip("PyTorch's kernel does this")
    module = RECORDS[operator].module("cpu" if kernels.name == "cpu" else "gpu")
    destinations = [RECORDS[operator].operands[index].name for index in RECORDS[operator].solved]
    backward, computed = module.backward, set()

    def noting(*arguments):
        arrays = arguments[kernels.name == "cpu"]
        computed.update(name for name, array in zip(destinations, arrays, strict=False) if array is not None)
        backward(*arguments)

    monkeypatch.setattr(module, "backward", noting)
    monkeypatch.setattr("subpixel.frameworks.torch.derivatives._few", lambda *_: 0)
    case = make(operator, batch=1, size=(3, 4))
    expected = reference(case)
    chosen = (
        subsets(case.differentiable) if kernels.name == "cpu" else [(name,) for name in case.differentiable]
    )
    for wanted, all_require_grad in itertools.product(chosen, (False, True)):
        computed.clear()
        cache.clear()
        tensor_case = case.to("torch", requires_grad=all_require_grad)
        leaves = [tensor_case.arrays[name].requires_grad_() for name in wanted]
        with kernels.running(operator, ["forward"]):
            output = tensor_case.run()
            grads = torch.autograd.grad(output, leaves, convert(incoming(output.shape)))
        assert_close(grads, [expected[name] for name in wanted], where=str(wanted))
        assert computed == set(wanted) - {"bias"}


def test_box_gradients_alone_skip_the_image_gradient(kernel_calls):
    case = VARIANTS["roi_align-box_grad"]
    image, boxes = tensors(case)
    output = functional(case)(image, boxes.requires_grad_())
    output.backward(convert(incoming(output.shape)))
    assert not kernel_calls["cpu.roi_align.backward"]
    assert_close(boxes.grad, reference(case)["boxes"])


@each(
    {
        name: BASIC[name]
        for name in ("deform_conv2d", "conv_transpose2d", "deform_attention", "deform_aggregate")
    }
)
def test_an_argument_changed_before_the_backward_pass_is_noticed(case):
    arrays = [array.clone() for array in tensors(case, requires_grad=True)]
    output = functional(case)(*arrays)
    arrays[1].add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        output.sum().backward()
