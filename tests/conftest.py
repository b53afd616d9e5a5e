import collections
import gc
import os
import subprocess
import sys

import pytest
import torch
from hypothesis import HealthCheck, settings
from support import exporters, interpreter, patching, programs, xla
from support.peers import older, require

from subpixel.core import cache
from subpixel.core.program import Program

# Two peers report their use over the network unless told not to.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
os.environ.setdefault("OPENVINO_TELEMETRY_OPTOUT", "1")

_STARTUP = os.path.join(os.path.dirname(__file__), "support", "startup")
os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), _STARTUP]))
os.environ.setdefault("TORCHINDUCTOR_VEC_ISA_OK", "1")  # Otherwise it compiles a program to try each set.

# The tests of JAX are of its CPU kernels, also where it has a GPU.
os.environ.setdefault("JAX_PLATFORMS", "cpu")

if not torch.cuda.is_available():
    os.environ.setdefault("TRITON_INTERPRET", "1")

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


def pytest_collection_finish():
    interpreter.speed_up()
    patching.speed_up()
    # Each full collection would walk the millions of objects that the peers' imports leave.
    gc.freeze()
    gc.set_threshold(100_000, 30)


@pytest.fixture(autouse=True)
def _fresh_start():
    cache.clear()
    exporters.speed_up()
    # torch.manual_seed would also keep a traceback for each kind of accelerator that has not started.
    (torch if torch.cuda.is_available() else torch.default_generator).manual_seed(0)


@pytest.fixture
def kernel_calls(monkeypatch):
    """Counts the programs that run, under keys such as "cpu.roi_align.backward"."""
    calls = collections.Counter()

    def count(program, step):
        calls[f"{program.backend}.{step.operator.name}.{'forward' if step.is_forward else 'backward'}"] += 1

    programs.watch(count, monkeypatch.setattr)
    return calls


@pytest.fixture
def planned(monkeypatch):
    """The operators of the passes that are planned."""
    names, plan = [], Program.plan
    monkeypatch.setattr(Program, "plan", lambda *call: names.append(call[1].operator.name) or plan(*call))
    return names


@pytest.fixture
def quick_compiler(monkeypatch):
    """XLA without most of its optimisations, which take longer than these small calls."""
    config, name = require("jax").config, "jax_disable_most_optimizations"
    before = config.read(name)
    config.update(name, True)
    xla.speed_up(monkeypatch.setattr)
    yield
    config.update(name, before)


@pytest.fixture
def jax_in_float64():
    jax = require("jax")
    with (jax.experimental if older("jax", "0.8") else jax).enable_x64(True):
        yield


@pytest.fixture
def python(tmp_path):
    """Run Python in a fresh process, in a folder that comes first on its path."""

    def run(*arguments, status=0, **variables):
        paths = os.pathsep.join(filter(None, [str(tmp_path), os.environ.get("PYTHONPATH")]))
        done = subprocess.run(
            [sys.executable, *arguments],
            cwd=tmp_path,
            env=os.environ | {"PYTHONPATH": paths} | variables,
            capture_output=True,
            text=True,
            timeout=600,
        )
        assert done.returncode == status, done.stderr
        return done

    return run
