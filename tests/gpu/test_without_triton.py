"""GPU tensors where the Triton kernels cannot run."""

import subprocess
import sys
import types

import pytest
import torch
from support.gpu import DEVICE, assert_close, derivatives
from support.gpu_cases import aggregation, convolution
from support.peers import require

import subpixel as sp
from subpixel.frameworks.torch import operators, triton_support


def not_installed(monkeypatch):
    import torch._dynamo  # noqa: F401  (PyTorch looks for Triton once, and must not miss it)

    monkeypatch.setitem(sys.modules, "triton", None)
    return "needs the triton package"


def too_old(monkeypatch):
    monkeypatch.setitem(sys.modules, "triton", types.SimpleNamespace(__version__="3.0.0"))
    return r"needs Triton 3\.\d or later.*found 3\.0\.0"


def with_target(monkeypatch, target):
    knobs = types.SimpleNamespace(runtime=types.SimpleNamespace(interpret=False))
    require("triton.knobs")
    monkeypatch.setattr("subpixel.gpu.device.target", target)
    monkeypatch.setitem(sys.modules, "triton", types.SimpleNamespace(__version__="3.8.0", knobs=knobs))
    monkeypatch.setenv("SUBPIXEL_TRITON_HOST_TENSORS", "1")


def no_headers(monkeypatch):
    def target():
        raise subprocess.CalledProcessError(1, ["gcc", "cuda_utils.c"])

    with_target(monkeypatch, target)
    return "needs a C compiler and Python.h"


def old_gpu(monkeypatch):
    with_target(monkeypatch, lambda: types.SimpleNamespace(backend="cuda", arch=61))
    return r"compute capability 7\.0 or later, found 6\.1"


@pytest.fixture(params=[not_installed, too_old, no_headers, old_gpu])
def cause(request, monkeypatch):
    def forget():
        for function in triton_support._fault, triton_support._warn_once:
            function.cache_clear()

    forget()
    yield request.param(monkeypatch)
    forget()


def test_the_reference_runs_with_one_warning(cause, monkeypatch, kernel_calls):
    cases = [convolution(), aggregation()]
    expected = [derivatives("reference", *case) for case in cases]
    if DEVICE == "cpu":  # have these go where GPU tensors do
        monkeypatch.setitem(operators.backends._DECLINES, "cpu", lambda request: "declines")
        gpu = operators.backends._DECLINES["gpu"]
        monkeypatch.setitem(
            operators.backends._DECLINES, "gpu", lambda call: gpu(call._replace(device="cuda"))
        )
    with pytest.warns(UserWarning, match=cause) as caught:
        actual = [derivatives(None, *case) for case in cases]
    assert len(caught) == 1 and not kernel_calls
    for ours, theirs in zip(actual, expected, strict=True):
        assert_close(ours, theirs)


def test_a_forced_backend_does_not_fall_back(cause):
    with sp.backend("triton"), pytest.raises(RuntimeError, match=cause):
        sp.interpolate(torch.ones(1, 1, 2, 2, device=DEVICE), 4)
