import collections
import importlib
import importlib.util
import os

import pytest
import torch
from hypothesis import HealthCheck, settings

from subpixel.frameworks.kernels import MODULES

# Two peers report their use over the network unless told not to.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
os.environ.setdefault("OPENVINO_TELEMETRY_OPTOUT", "1")

if not torch.cuda.is_available():
    os.environ.setdefault("TRITON_INTERPRET", "1")

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


@pytest.fixture
def kernel_calls(monkeypatch):
    """Counts entries into the kernels, under keys such as "cpu.roi_align.backward"."""
    calls = collections.Counter()

    def count(module, direction, key):
        kernel = getattr(module, direction)

        def counted(*args, **kwargs):
            calls[key] += 1
            kernel(*args, **kwargs)  # returning no program keeps later calls from being replayed uncounted

        monkeypatch.setattr(module, direction, counted)

    monkeypatch.setattr("subpixel.frameworks.torch.launch._programs", {})
    for package in ("cpu", "gpu") if importlib.util.find_spec("triton") else ("cpu",):
        for operator, name in MODULES.items():
            if importlib.util.find_spec(f"subpixel.{package}.{name}"):
                module = importlib.import_module(f"subpixel.{package}.{name}")
                for direction in ("forward", "backward"):
                    count(module, direction, f"{package}.{operator}.{direction}")
    return calls
