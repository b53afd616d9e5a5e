"""check_gradients passes right derivatives, catches planted faults, and says where they are."""

import re
from unittest import mock

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support.faults import product, product_with
from support.peers import require
from torch.autograd.function import once_differentiable

import subpixel as sp
from subpixel.catalog import OPERATORS
from subpixel.testing import check_gradients, gradients


def operands(*shape):
    return tuple(torch.randn(*(shape or (3, 4))) for _ in range(2))


def test_right_derivatives_pass_to_the_third_order_and_inputs_are_untouched():
    x, y = operands()
    before = x.clone()
    assert check_gradients(product, (x, y), order=3) is None
    assert torch.equal(x, before) and x.dtype == torch.float32 and not x.requires_grad


@pytest.mark.parametrize("check", [check_gradients, sp.testing.check_consistency])
def test_a_function_may_work_in_place(check):
    x = torch.tensor([-1.0, 2.0], dtype=torch.float64)
    check(torch.nn.ReLU(inplace=True), x)
    assert x.tolist() == [-1, 2]


def test_a_gradient_one_percent_off_is_named_with_both_values_and_the_tolerance():
    faulty = product_with(lambda ctx, g, x, y: (2 * g * x * y, 1.01 * g * x * x))
    with pytest.raises(AssertionError) as raised:
        check_gradients(faulty, (torch.tensor([0.001, 3.0]), torch.tensor([1.0, 2.0])))
    assert re.sub(r"8\.99999\d*|9\.00000\d*", "9", str(raised.value)) == (
        "The first derivative (order 1) for y does not match. Worst element: output[1] with respect to "
        "y[1] = 2, where reverse mode gives 9.09, finite differences 9. "
        "The difference is 0.09 and the tolerance 9.18e-05 (atol 1.8e-06, rtol 1e-05)."
    )


@settings(max_examples=12)
@given(st.integers(1, 40), st.data(), st.sampled_from([1e-3, 1.0, 1e3]))
def test_one_wrong_element_is_found_at_any_scale(length, data, scale):
    wrong = data.draw(st.integers(0, length - 1))
    factor = 1 + 0.01 * (torch.arange(length) == wrong)
    faulty = product_with(lambda ctx, g, x, y: (2 * g * x * y * factor, g * x * x))
    inputs = (1 + torch.rand(length), scale * (1 + torch.rand(length)))
    check_gradients(product, inputs)
    with pytest.raises(AssertionError, match=rf"output\[{wrong}\] with respect to x\[{wrong}\]"):
        check_gradients(faulty, inputs)


def test_one_wrong_element_of_a_large_tensor_is_found(monkeypatch):
    monkeypatch.setattr(sp.testing.jacobian, "BLOCK", 16)
    factor = torch.ones(100, 200)
    factor[71, 123] = 1.01
    faulty = product_with(lambda ctx, g, x, y: (2 * g * x * y * factor, g * x * x))
    with pytest.raises(AssertionError, match=r"output\[71, 123\] with respect to x\[71, 123\]"):
        check_gradients(faulty, (1 + torch.rand(100, 200), 1 + torch.rand(100, 200)), order=1)


def test_a_missing_second_order_term():
    faulty = product_with(lambda ctx, g, x, y: (2 * g * x * y.detach(), g * x * x))
    check_gradients(faulty, operands(), order=1)
    with pytest.raises(AssertionError, match=r"\(order 2\) for y .* gradient of x\[.* reverse mode gives 0,"):
        check_gradients(faulty, operands())


def test_a_missing_term_for_the_incoming_gradient():
    faulty = product_with(lambda ctx, g, x, y: (2 * g.detach() * x * y, g * x * x))
    with pytest.raises(AssertionError, match=r"\(order 2\) for incoming gradient of output "):
        check_gradients(faulty, operands())


def test_a_fault_at_the_third_order_only():
    once = product_with(lambda ctx, g, x, y: (2 * g * x.detach() * y, g * x * x))
    faulty = product_with(lambda ctx, g, x, y: (2 * g * x * y, once(x, g)))
    check_gradients(faulty, operands(), order=2)
    with pytest.raises(AssertionError, match=r"third derivative \(order 3\) for x "):
        check_gradients(faulty, operands(), order=3)


def test_a_gradient_that_depends_on_another_inputs_requires_grad():
    faulty = product_with(
        lambda ctx, g, x, y: (2 * g * x * y, g * x * x if ctx.needs_input_grad[0] else None)
    )
    with pytest.raises(
        AssertionError, match=r"\(order 1\) for y depends on .*requires_grad.* y\[.*alone gives 0"
    ):
        check_gradients(faulty, operands())


@pytest.mark.parametrize(
    "backward",
    [
        once_differentiable(lambda ctx, g, x, y: (2 * g * x * y, g * x * x)),
        lambda ctx, g, x, y: ((2 * g * x * y).detach(), (g * x * x).detach()),
        lambda ctx, g, x, y: (2 * g * torch.tensor(x.numpy() * y.numpy()), g * x * x),
    ],
    ids=["once_differentiable", "outside_autograd", "through_numpy"],
)
def test_no_second_derivative_is_the_reason(backward):
    check_gradients(product_with(backward), operands(), order=1)
    with pytest.raises(AssertionError, match="has no second derivative"):
        check_gradients(product_with(backward), operands())


def test_torchvision_has_no_second_derivative():
    case = OPERATORS["deform_conv2d"].samples[1].to("torch")
    with pytest.raises(AssertionError, match="has no second derivative"):
        check_gradients(require("torchvision").ops.deform_conv2d, case.arrays)


def test_wrong_forward_mode():
    def tangent(factor):
        return product_with(jvp=lambda x, y, dx, dy: 2 * x * y * dx + factor * x * x * dy)

    check_gradients(tangent(1), operands())
    with pytest.raises(AssertionError, match=r"\(order 1\) for y .* forward mode"):
        check_gradients(tangent(1.01), operands())


@pytest.mark.parametrize(
    "error",
    [
        RuntimeError("a bug in my jvp"),
        RuntimeError("forward-mode AD went wrong"),
        NotImplementedError("no jvp for this stride"),
        ValueError("shapes differ"),
    ],
    ids=repr,
)
def test_a_forward_mode_rule_that_raises_fails(error):
    faulty = product_with(jvp=mock.Mock(side_effect=error))
    with pytest.raises(AssertionError, match=rf"\(order 1\) for x raised in forward mode: .*{error}"):
        check_gradients(faulty, operands())
    with pytest.raises(AssertionError, match="for y raised in forward mode"):  # though x has no rule at all
        check_gradients(lambda x, y: product(x, x) + faulty(y, y), operands())


def test_a_forward_mode_rule_whose_result_pytorch_rejects_fails():
    with pytest.raises(AssertionError, match="jvp returned an invalid number"):
        check_gradients(product_with(jvp=lambda x, y, dx, dy: (dx, dy)), operands())


@pytest.mark.parametrize(
    "function",
    [product, torch.cdist, lambda x, y: torch.func.jvp(torch.sin, (x,), (y,))],
    ids=["function", "operator", "nested"],
)
def test_a_function_that_pytorch_says_has_no_forward_mode_passes(function):
    x, y = operands()
    with pytest.raises(RuntimeError), torch.autograd.forward_ad.dual_level():
        function(torch.autograd.forward_ad.make_dual(x, y), y)
    check_gradients(function, (x, y), order=1)


def test_forward_mode_that_drops_its_tangents_draws_a_warning():
    def dropping(x):
        return torch.autograd.forward_ad.unpack_dual(x).primal.sin()

    with pytest.warns(UserWarning, match="silently gives zeros") as caught:
        check_gradients(dropping, torch.randn(3))
    assert caught.pop(UserWarning).filename == __file__


def test_an_integer_coordinate_is_called_a_kink():
    case = OPERATORS["deform_conv2d"].samples[1].to("torch")
    check_gradients(sp.deform_conv2d, case.arrays, order=1)
    case.arrays["offset"][0, 3, 1, 1] = 0
    with pytest.raises(AssertionError, match=r"(?s)offset\[0, 3, 1, 1\] = 0,.*kink.*integer coordinate"):
        check_gradients(sp.deform_conv2d, case.arrays)


@pytest.mark.parametrize(("function", "order"), [(torch.relu, 1), (torch.floor, 1), (torch.abs, 2)])
def test_other_kinks_and_jumps(function, order):
    with pytest.raises(AssertionError, match=rf"(?s)\(order {order}\).*inputs\[0\]\[1\] = 0,.*kink"):
        check_gradients(function, torch.tensor([0.3, 0.0]))


def test_a_modules_parameters_are_checked_and_left_as_they_were():
    class Layer(torch.nn.Module):
        def __init__(self, function):
            super().__init__()
            self.function, self.norm = function, torch.nn.BatchNorm1d(4)
            self.gain = torch.nn.Parameter(torch.randn(3, 4))

        def forward(self, features):
            return self.norm(self.function(features, self.gain))

    layer = Layer(product)
    before = {name: value.clone() for name, value in layer.state_dict().items()}
    check_gradients(layer, torch.randn(3, 4))
    torch.testing.assert_close(layer.state_dict(), before, rtol=0, atol=0)
    assert layer.gain.grad is None
    with pytest.raises(AssertionError, match="for parameter gain"):
        check_gradients(Layer(product_with(lambda ctx, g, x, y: (2 * g * x * y, g * x))), torch.randn(3, 4))


def test_only_marked_inputs_are_checked_if_any_is_marked():
    def frozen(x, y):
        return x * y.detach()

    x, y = operands()
    with pytest.raises(AssertionError, match="for y "):
        check_gradients(frozen, (x, y))
    check_gradients(frozen, (x.requires_grad_(), y))


def test_nested_arguments_and_results_of_other_types():
    def function(parts, index, power, last=product):
        total = last(parts[0], parts[1])[index] ** power
        return {"total": total, "rest": (total.sum(), total.argmax(), parts[0][:0])}

    with torch.no_grad():
        check_gradients(function, (list(operands()), torch.tensor([2, 0]), 2))
    faulty = product_with(lambda ctx, g, x, y: (2 * g * x * y, g * x))
    with pytest.raises(AssertionError, match=r"for parts\[1\] .* output\['total'\]"):
        check_gradients(function, {"parts": operands(), "index": 1, "power": 1, "last": faulty})


def test_tolerances_and_step_are_honoured():
    faulty = product_with(lambda ctx, g, x, y: (2 * g * x * y, 1.01 * g * x * x))
    check_gradients(faulty, operands(), order=1, rtol=0.02)
    check_gradients(faulty, operands(), order=1, atol=1.0)
    check_gradients(torch.relu, torch.tensor([1e-7]), eps=1e-9)
    with pytest.raises(AssertionError, match="kink"):
        check_gradients(torch.relu, torch.tensor([1e-7]))


def test_nan_never_passes():
    with pytest.raises(AssertionError, match=r"cannot be checked: output\[1\] is nan"):
        check_gradients(torch.sqrt, torch.tensor([1.0, -1.0]))
    with pytest.raises(AssertionError, match="reverse mode gives nan"):
        check_gradients(product_with(lambda ctx, g, x, y: (g * torch.nan, g * x * x)), operands())


def test_pytorchs_own_tests_apply():
    with pytest.raises(AssertionError, match=r"fails PyTorch's gradcheck.*NoneType"):
        check_gradients(product_with(materialize=False), operands())


def test_a_device_without_float64_is_compared_with_the_cpu(monkeypatch):
    monkeypatch.setattr(gradients, "has_float64", lambda device: False)

    def only_narrow(ctx, g, x, y):
        return 2 * g * x * (y if y.dtype == torch.float64 else y.detach()), g * x * x

    check_gradients(product, operands())
    with pytest.raises(AssertionError, match=r"gradient of y \(derivative order 2\).*float32 on cpu"):
        check_gradients(product_with(only_narrow), operands())


@pytest.mark.parametrize(
    ("arguments", "error", "name"),
    [
        ({"fn": 3}, TypeError, "fn"),
        ({"fn": lambda x: 1.0}, TypeError, "fn"),
        ({"fn": torch.argmax}, ValueError, "fn"),
        ({"inputs": 1.0}, TypeError, "inputs"),
        ({"inputs": [torch.tensor([1])]}, ValueError, "inputs"),
        ({"inputs": [torch.tensor([1j])]}, TypeError, "inputs"),
        ({"order": 0}, ValueError, "order"),
        ({"eps": 0}, ValueError, "eps"),
        ({"atol": -1}, ValueError, "atol"),
        ({"rtol": "loose"}, TypeError, "rtol"),
    ],
)
def test_bad_arguments_are_named(arguments, error, name):
    with pytest.raises(error, match=f"^{name}"):
        check_gradients(**{"fn": torch.sin, "inputs": torch.ones(2), **arguments})
