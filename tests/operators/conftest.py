"""One suite for all backends: a test that takes ``backend`` runs on each of them."""

import collections
import contextlib
from pathlib import Path

import numpy as np
import pytest
import torch
from support import evaluation
from support.gpu import send_forced_calls_to_gpu
from support.peers import require

import subpixel as sp

PACKAGES = {"cpu": "cpu", "triton": "gpu"}
# For tensors, a backend may hand these to PyTorch's own kernels.
HOSTED = {"cpu": (), "triton": ("conv_transpose2d", "resize")}

INTERPRETED = not torch.cuda.is_available()
ALWAYS_RUN = ("test_golden_file", "test_random_calls_match_the_peer")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Triton's interpreter takes about a second a call, and JAX compiles for each case.

    So only some of a test's cases run on those by default, and the others wait for the slow run.
    """
    seen = collections.Counter()
    for item in items:
        for backend, every in (("cpu-jax", 4), ("triton", 11 if INTERPRETED else 1)):
            if item.path.parent == Path(__file__).parent and f"[{backend}" in item.name:
                if seen[item.function, backend] % every and item.originalname not in ALWAYS_RUN:
                    item.add_marker(pytest.mark.slow)
                seen[item.function, backend] += 1


class Backend:
    """A forced backend with a kind of array. It proves that its kernels, and no others, do the work."""

    def __init__(self, name, kind, calls):
        self.name, self.kind, self.calls = name, kind, calls

    @contextlib.contextmanager
    def running(self, operator, directions=("forward", "backward")):
        operator = evaluation.kernel_name(operator)
        self.calls.clear()
        with sp.backend(self.name):
            yield
        package = PACKAGES.get(self.name)
        assert all(key.startswith(f"{package}.") for key in self.calls), self.calls
        if package and not (self.kind == "torch" and operator in HOSTED[self.name]):
            assert all(self.calls[f"{package}.{operator}.{d}"] for d in directions), self.calls

    def evaluate(self, case, dtype="float64", **options):
        """The result and all gradients."""
        with self.running(case.operator):
            for earlier in self.earlier_calls(case):
                evaluation.evaluate(earlier, self.kind, dtype, **options)
            return evaluation.evaluate(case, self.kind, dtype, **options)

    def forward(self, case, dtype="float64"):
        """The result alone, as float64 in NumPy."""
        with self.running(case.operator, ["forward"]):
            for earlier in self.earlier_calls(case):
                earlier.to(self.kind, dtype).run()
            return evaluation.widen(case.to(self.kind, dtype).run())

    def earlier_calls(self, case):
        """Two calls like this one with other values, after which it takes the path of a repeated call."""
        if self.name == "reference" or self.kind == "jax" or (self.name == "triton" and INTERPRETED):
            return []
        arrays = {name: np.copy(array, "K") for name, array in case.arrays.items()}
        for array in arrays.values():
            array[...] = array[::-1] / 2 if array.dtype.kind == "f" else array
        return [case.changed(**arrays)] * 2

    def seeds(self, count):
        """Seeds for a random test: fewer where kernels are interpreted, or each shape is compiled."""
        share = 20 if self.name == "triton" and INTERPRETED else 10 if self.kind == "jax" else 1
        return range(max(count // share, 1))


def _backend(request, calls):
    name, _, kind = request.param.partition("-")
    if name == "triton":
        require("triton")
        if not INTERPRETED:
            send_forced_calls_to_gpu(request.getfixturevalue("monkeypatch"))
    if kind == "jax":
        request.getfixturevalue("jax_in_float64")
        request.getfixturevalue("quick_compiler")
    return Backend(name, kind or "torch", calls)


@pytest.fixture(params=["cpu", "cpu-numpy", "cpu-jax", "reference", "triton"])
def backend(request, kernel_calls):
    return _backend(request, kernel_calls)


@pytest.fixture(params=["cpu", "reference", "triton"])
def torch_backend(request, kernel_calls):
    return _backend(request, kernel_calls)


@pytest.fixture(params=["cpu", "triton"])
def kernels(request, kernel_calls):
    """The backends with hand-written gradients, on tensors."""
    return _backend(request, kernel_calls)


@pytest.fixture
def threads():
    """``set_num_threads``, undone after the test."""
    yield sp.set_num_threads
    sp.set_num_threads(None)
