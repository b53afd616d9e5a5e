import importlib
import sys
import textwrap

import pytest
from support.modules import patched
from support.peers import require

import subpixel
from subpixel.compat.hooks.stand_ins import Finder, StandIn


@pytest.fixture
def mmcv_ops():
    """``mmcv.ops`` of mmcv-lite, patched for the length of the test."""
    require("mmcv")
    with patched():
        import mmcv.ops

        yield mmcv.ops


@pytest.fixture
def write(tmp_path, monkeypatch):
    """Writes a module, in packages as its name says. Afterwards they are forgotten and the patch undone."""
    monkeypatch.syspath_prepend(tmp_path)

    def write_module(name, text="", suffix=".py"):
        *packages, last = name.split(".")
        for depth in range(1, len(packages) + 1):
            tmp_path.joinpath(*packages[:depth]).mkdir(exist_ok=True)
            tmp_path.joinpath(*packages[:depth], "__init__.py").touch()
        tmp_path.joinpath(*packages, last + suffix).write_text(textwrap.dedent(text))
        importlib.invalidate_caches()
        return name

    yield write_module
    subpixel.unpatch()
    written = {path.name.partition(".")[0] for path in tmp_path.iterdir()}
    for name in [name for name in sys.modules if name.partition(".")[0] in written]:
        del sys.modules[name]
    assert not [each for each in (*sys.modules.values(), *sys.meta_path) if type(each) in (StandIn, Finder)]
