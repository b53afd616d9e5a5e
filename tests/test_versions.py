"""The declared lower bounds are those that `make test-oldest` runs, and pip leaves torch and NumPy alone."""

import importlib.metadata
import json
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import pytest
from hatchling.metadata.core import ProjectMetadata
from hatchling.plugin.manager import PluginManager
from packaging.requirements import Requirement
from packaging.version import Version
from support.peers import pins

ROOT = Path(__file__).parents[1]
PROJECT = ProjectMetadata(str(ROOT), PluginManager()).core
EXTRAS = sorted(set(PROJECT.optional_dependencies) - {"test"})
REQUIRED = [
    Requirement(line)
    for lines in (PROJECT.dependencies, *map(PROJECT.optional_dependencies.get, EXTRAS))
    for line in lines
]
KEPT = ("numpy", "torch")


def test_every_lower_bound_is_pinned_for_the_oldest_run():
    bounds = {(r.name, Version(s.version)) for r in REQUIRED for s in r.specifier if s.operator == ">="}
    assert {("numpy", Version("1.26")), ("torch", Version("2.4"))} < bounds
    assert bounds <= {(name, Version(pin)) for name, pin in pins("constraints-oldest.txt").items()}
    assert PROJECT.requires_python == ">=3.10"


@pytest.mark.parametrize(
    ("file", "python"), [("constraints-oldest.txt", "3.10"), ("constraints.txt", "3.11")]
)
def test_the_pins_meet_the_requirements(file, python):
    applying = [r for r in REQUIRED if r.name in pins(file)]
    applying = [r for r in applying if r.marker is None or r.marker.evaluate({"python_version": python})]
    assert applying and not [r for r in applying if pins(file)[r.name] not in r.specifier]


def test_no_extra_asks_for_torchvision():
    """Each of its releases requires one release of torch."""
    assert "torchvision" not in {requirement.name for requirement in REQUIRED}


@pytest.mark.slow  # asks the package index
@pytest.mark.parametrize("extra", ["", *EXTRAS])
def test_installing_upgrades_neither_torch_nor_numpy(extra, tmp_path):
    """pip sees this environment's two and nothing else, so it takes the newest of everything that it adds."""
    venv.create(tmp_path)
    site = Path(sysconfig.get_path("purelib", vars={"base": tmp_path}))
    for name in KEPT:
        version = importlib.metadata.version(name)
        (folder := site / f"{name}-{version}.dist-info").mkdir()
        (folder / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n")
    install = ["install", "--dry-run", "--quiet", "--report", "-", f"{ROOT}[{extra}]".removesuffix("[]")]
    report = subprocess.check_output([sys.executable, "-m", "pip", "--python", tmp_path, *install])
    added = {item["metadata"]["name"].lower() for item in json.loads(report)["install"]}
    assert {"subpixel", "numba"} <= added and not added & set(KEPT)
