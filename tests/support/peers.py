"""Optional packages that tests compare against."""

import functools
import importlib
import importlib.metadata
import os
from pathlib import Path

import pytest
from packaging.version import Version

TRITON = "3.5"  # the oldest that runs the GPU kernels
# With these, Deformable DETR takes a `backbone_config` in transformers 4 too.
OWN_BACKBONE = {"backbone": None, "use_timm_backbone": False, "use_pretrained_backbone": False}

posix = pytest.mark.skipif(os.name != "posix", reason="needs POSIX")


def require_posix():
    """Skip the test where there are no forks, signals or guard pages."""
    if os.name != "posix":
        pytest.skip("needs POSIX")


def require(name):
    """Import a peer. A missing one skips the test, except in CI, where it fails."""
    if name.partition(".")[0] == "triton" and older("triton", TRITON):
        pytest.skip(f"needs triton {TRITON} or later", allow_module_level=True)
    if os.environ.get("CI"):
        return importlib.import_module(name)
    return pytest.importorskip(name)


@functools.cache
def pins(file):
    lines = (Path(__file__).parents[1] / file).read_text("utf-8").splitlines()
    return dict(line.split("==") for line in lines if line and not line.startswith("#"))


def older(package, release):
    """Whether the installed release is before this one. That of `make test` never is."""
    assert Version(release) <= Version(pins("constraints.txt")[package])
    try:
        return Version(importlib.metadata.version(package)).release < Version(release).release
    except importlib.metadata.PackageNotFoundError:
        return False


def needs(package, release):
    """A mark that skips a test on the older stacks."""
    return pytest.mark.skipif(older(package, release), reason=f"needs {package} {release} or later")
