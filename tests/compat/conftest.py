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
