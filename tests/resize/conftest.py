"""A test that takes ``run`` checks the CPU kernels and the reference; ``run_anywhere`` adds Triton."""

import numpy as np
import pytest
import torch
from support.gpu import send_forced_calls_to_gpu
from support.peers import require

import subpixel as sp

PACKAGES = {"cpu": "cpu", "triton": "gpu"}


class Runner:
    """Calls an operator on one backend, with NumPy arrays in and out."""

    def __init__(self, backend):
        self.backend = backend

    def __call__(self, function, array, *args, **options):
        with sp.backend(self.backend):
            if self.backend == "cpu":
                return function(array, *args, **options)
            return function(torch.from_numpy(np.array(array)), *args, **options).numpy()

    def with_gradient(self, function, array, grad, *args, **options):
        """The result, and the gradient for the incoming ``grad(shape)``."""
        with sp.backend(self.backend):
            if self.backend == "cpu":
                result, pullback = sp.vjp(function, array, *args, **options)
                return result, pullback(grad(result.shape).astype(array.dtype))["input"]
            tensor = torch.tensor(array, requires_grad=True)
            result = function(tensor, *args, **options)
        result.backward(torch.from_numpy(grad(tuple(result.shape)).astype(array.dtype)))
        return result.detach().numpy(), tensor.grad.numpy()


def _runner(request, calls):
    backend = request.param
    if backend == "triton":
        require("triton")
        if torch.cuda.is_available():
            send_forced_calls_to_gpu(request.getfixturevalue("monkeypatch"))
    yield Runner(backend)
    assert {key.split(".")[0] for key in calls} == ({PACKAGES[backend]} if backend in PACKAGES else set())


@pytest.fixture(params=["cpu", "reference"])
def run(request, kernel_calls):
    yield from _runner(request, kernel_calls)


@pytest.fixture(params=["cpu", "reference", "triton"])
def run_anywhere(request, kernel_calls):
    yield from _runner(request, kernel_calls)


@pytest.fixture
def random():
    return np.random.default_rng(0)
