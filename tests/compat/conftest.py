import os
import subprocess
import sys

import pytest
from support.modules import patched
from support.peers import require


@pytest.fixture
def mmcv_ops():
    """``mmcv.ops`` of mmcv-lite, patched for the length of the test."""
    require("mmcv")
    with patched():
        import mmcv.ops

        yield mmcv.ops


@pytest.fixture
def python(tmp_path):
    """Run Python in a fresh process, in a folder that comes first on its path."""

    def run(*arguments, status=0):
        paths = os.pathsep.join(filter(None, [str(tmp_path), os.environ.get("PYTHONPATH")]))
        done = subprocess.run(
            [sys.executable, *arguments],
            cwd=tmp_path,
            env=os.environ | {"PYTHONPATH": paths},
            capture_output=True,
            text=True,
        )
        assert done.returncode == status, done.stderr
        return done

    return run
