"""GPU tensors where Triton is not installed."""

import sys

import pytest
import torch
from support.gpu import DEVICE, assert_close, derivatives
from support.gpu_cases import aggregation, convolution

import subpixel as sp
from subpixel.core import backends
from subpixel.frameworks.torch import internals


@pytest.fixture(autouse=True)
def no_triton(monkeypatch):
    import torch._dynamo  # noqa: F401  (PyTorch looks for Triton once, and must not miss it)

    monkeypatch.setitem(sys.modules, "triton", None)
    backends.warn_once.cache_clear()
    yield
    backends.warn_once.cache_clear()


def test_the_reference_runs_with_one_warning(monkeypatch):
    cases = [convolution(), aggregation()]
    expected = [derivatives("reference", *case, order=0)[0] for case in cases]
    with monkeypatch.context() as patch, pytest.warns(UserWarning, match="Triton is not installed") as caught:
        if DEVICE == "cpu":  # have the adapter take these for GPU tensors
            choose = backends.choose
            patch.setattr(backends, "choose", lambda request: choose(request._replace(device="cuda")))
            patch.setattr(internals, "is_eager", lambda tensors: False)
        actual = [call(*(tensor.to(DEVICE) for tensor in tensors)).cpu() for call, tensors in cases]
    assert len(caught) == 1
    assert_close(actual, expected)


def test_a_forced_backend_does_not_fall_back():
    with sp.backend("triton"), pytest.raises(RuntimeError, match="triton package"):
        sp.interpolate(torch.ones(1, 1, 2, 2, device=DEVICE), 4)
