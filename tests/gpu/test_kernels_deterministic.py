"""Gradients under ``torch.use_deterministic_algorithms``."""

import functools

import pytest
import torch
from support.gpu import DEVICE, assert_close, derivatives, deterministic
from support.gpu_cases import attention, convolution, pooling, warping

import subpixel as sp
from subpixel.core import cache
from subpixel.gpu import plans

pytestmark = pytest.mark.usefixtures("poisoned")
OVERLAPPING = [(0, 0.1 * i, 0.2 * i, 2.3, 2.9) for i in range(4)]
CASES = {
    "convolution": functools.partial(convolution, kernel=(1, 3), size=(3, 6)),
    "attention": functools.partial(attention, queries=70),
    "sampler": functools.partial(warping, border="wrap"),
    "average": functools.partial(pooling, OVERLAPPING, sampling_ratio=1),
    "maximum": functools.partial(pooling, OVERLAPPING, sampling_ratio=1, mode="max"),
}


def run_backwards(monkeypatch):
    """The interpreter runs programs in order. A GPU may not, so launch them singly, last first."""
    cache.clear()
    monkeypatch.setattr(
        plans, "launches", lambda programs: [(first, 1) for first in reversed(range(programs))]
    )


@pytest.mark.parametrize("name", CASES)
def test_gradients_do_not_depend_on_the_order_of_programs(name, monkeypatch):
    call, tensors = CASES[name]()
    tensors, wanted = [tensor.float() for tensor in tensors], None if len(tensors) > 2 else [0]
    with deterministic():
        first = derivatives("triton", call, tensors, wanted=wanted)
        run_backwards(monkeypatch)
        second = derivatives("triton", call, tensors, wanted=wanted)
    assert all(map(torch.equal, first, second))
    assert_close(first, derivatives("reference", call, tensors, wanted=wanted))


@pytest.mark.skipif(DEVICE != "cpu", reason="a GPU has no order to reverse")
def test_that_order_does_show_without_deterministic_mode(monkeypatch):
    call, tensors = CASES["attention"]()
    tensors = [tensor.float() for tensor in tensors]
    first = derivatives("triton", call, tensors, wanted=[0])
    run_backwards(monkeypatch)
    assert not torch.equal(first[1], derivatives("triton", call, tensors, wanted=[0])[1])


@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16], ids=str)
def test_other_dtypes(dtype):
    call, tensors = attention()
    tensors = [tensor.to(dtype) for tensor in tensors]
    with deterministic():
        assert_close(derivatives("triton", call, tensors), derivatives("reference", call, tensors))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_each_element_has_its_own_scale_and_non_finite_gradients_propagate(dtype):
    inf, nan, largest = torch.inf, torch.nan, torch.finfo(dtype).max
    terms = [
        (1e30, 3e29),
        (1e-25, 3e-26),
        (0, 0),
        (inf, 1),
        (-inf, -inf),
        (inf, -inf),
        (nan, 1),
        (largest, -largest),
    ]
    grad = torch.tensor(terms, dtype=dtype, device=DEVICE).T[None]
    value = torch.ones(1, 1, 1, len(terms), dtype=dtype, device=DEVICE, requires_grad=True)
    locations = torch.full((1, 2, 1, 1, 1, 2), 0.5, device=DEVICE)
    with deterministic(), sp.backend("triton"):
        sp.deform_attention(value, [(1, 1)], locations, torch.ones_like(locations[..., 0])).backward(grad)
    eps = torch.finfo(dtype).eps
    torch.testing.assert_close(value.grad.flatten(), grad.sum(1)[0], rtol=2 * eps, atol=0, equal_nan=True)
