"""Optional packages that tests compare against."""

import importlib
import os

import pytest


def require(name):
    """Import a peer. A missing one skips the test, except in CI, where it fails."""
    if os.environ.get("CI"):
        return importlib.import_module(name)
    return pytest.importorskip(name)
