import importlib.util
import os

import pytest
import torch
from support.peers import TRITON, older

from subpixel.frameworks.torch import internals

if older("triton", TRITON) or not (importlib.util.find_spec("triton") or os.environ.get("CI")):
    collect_ignore_glob = ["test_kernels_*.py"]


@pytest.fixture
def poisoned(monkeypatch):
    """Results and scratch buffers start as NaN, so that an element never written shows."""

    def poison(allocate):
        def poisoned(*args, **kwargs):
            tensor = allocate(*args, **kwargs)
            return tensor.fill_(torch.nan) if tensor.is_floating_point() else tensor

        return poisoned

    allocator = internals.allocator
    monkeypatch.setattr(internals, "allocator", lambda device: poison(allocator(device)))
    for owner, name in (torch.Tensor, "new_empty"), (torch, "empty_permuted"):
        monkeypatch.setattr(owner, name, poison(getattr(owner, name)))
