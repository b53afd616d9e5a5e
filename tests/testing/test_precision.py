"""check_consistency turns reduced precision off however it was turned on, and leaves each switch as found."""

import contextlib
import operator

import pytest
import torch
from support.peers import older
from torch import backends

from subpixel.testing import check_consistency

if older("torch", "2.9"):
    pytest.skip("needs torch 2.9 or later", allow_module_level=True)

# Those for cuDNN's operators come last, because nothing brings back their initial state.
SETTINGS = [
    "",
    "backends.fp32_precision = 'tf32'",
    "backends.fp32_precision = 'ieee'",
    "backends.fp32_precision = 'bf16'",
    "backends.cudnn.fp32_precision = 'tf32'",
    "backends.fp32_precision = backends.cuda.matmul.fp32_precision = 'tf32'",
    "backends.mkldnn.conv.fp32_precision = backends.mkldnn.rnn.fp32_precision = 'bf16'",
    "backends.mkldnn.set_flags(_fp32_precision='bf16')",
    "backends.cuda.matmul.allow_tf32 = True",
    "torch.set_float32_matmul_precision('high')",
    "torch.set_float32_matmul_precision('medium'); backends.cuda.matmul.fp32_precision = 'ieee'",
    "backends.cudnn.allow_tf32 = True",
    "backends.cudnn.allow_tf32 = False; backends.fp32_precision = 'tf32'",
    "backends.cudnn.conv.fp32_precision = 'ieee'; backends.cudnn.rnn.fp32_precision = 'tf32'",
]
LEAVES = operator.attrgetter(
    "cuda.matmul", "mkldnn.matmul", "mkldnn.conv", "mkldnn.rnn", "cudnn.conv", "cudnn.rnn"
)(backends)
OLDER = (
    lambda: backends.cudnn.allow_tf32,
    lambda: backends.cuda.matmul.allow_tf32,
    torch.get_float32_matmul_precision,
)


def check(function):
    check_consistency(function, torch.ones(2), dtypes="float32", backends="auto", layouts="contiguous")


@contextlib.contextmanager
def after(setting):
    exec(setting, {"torch": torch, "backends": backends})
    try:
        yield
    finally:
        torch.set_float32_matmul_precision("highest")
        backends.mkldnn.set_flags(_fp32_precision="none")
        for switch in (backends, backends.cudnn, *LEAVES[:4]):
            switch.fp32_precision = "none"
        if "cudnn.allow_tf32" in setting or "cudnn.conv" in setting:
            backends.cudnn.allow_tf32 = True


def readings():
    found = [switch.fp32_precision for switch in (backends, backends.cudnn, backends.mkldnn, *LEAVES)]
    for read in OLDER:
        try:
            found.append(read())
        except RuntimeError:
            found.append("mixed")
    return found


def behaviour():
    """The readings now and after later changes, which tell an inherited value from a switch's own."""
    found = [readings()]
    for parent in (backends, backends.cudnn):
        for value in ("ieee", "tf32", "none"):
            parent.fp32_precision = value
            found.append(readings())
    backends.mkldnn.set_flags(_fp32_precision="ieee")
    return [*found, readings()]


@pytest.mark.parametrize("setting", SETTINGS)
def test_float32_is_checked_in_full_and_the_settings_come_back(setting):
    seen = set()

    def function(x):
        seen.update(switch.fp32_precision for switch in LEAVES)
        assert not backends.cuda.matmul.allow_tf32 and torch.get_float32_matmul_precision() == "highest"
        return x * x

    with after(setting):
        expected = behaviour()
    with after(setting):
        check(function)
        with pytest.raises(ZeroDivisionError):
            check(lambda x: 1 / 0)
        assert behaviour() == expected
    assert seen == {"ieee"}


@pytest.mark.parametrize("setting", SETTINGS)
def test_a_function_may_use_cudnns_older_switch(setting):
    def function(x):
        assert not backends.cudnn.allow_tf32 and {switch.fp32_precision for switch in LEAVES} == {"ieee"}
        with backends.cudnn.flags(enabled=False):
            return x * x

    with after(f"backends.cudnn.allow_tf32 = True; {setting}"):
        before = readings()
        check(function)
        assert readings() == before


@pytest.mark.filterwarnings("ignore:.*_FP32Precision")
def test_the_public_switches_serve_when_the_private_one_is_gone(monkeypatch):
    monkeypatch.delattr(backends.m, "_FP32Precision")
    test_float32_is_checked_in_full_and_the_settings_come_back(SETTINGS[1])


def test_switches_that_pytorchs_test_utilities_have_locked(monkeypatch):
    before = readings()
    monkeypatch.setattr(backends.m, "__allow_nonbracketed_mutation_flag", False)
    check(torch.sin)
    assert backends.flags_frozen() and readings() == before
