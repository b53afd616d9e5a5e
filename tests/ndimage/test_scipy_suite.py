"""SciPy's own tests of its interpolation functions, run on ours."""

import pytest
from support.peers import needs, require

RUN = """
import sys, pytest, scipy.ndimage, subpixel

calls = []
for name in subpixel.ndimage.__all__:
    def ours(*arguments, name=name, **options):
        calls.append(name)
        with subpixel.backend(sys.argv[1]):
            return getattr(subpixel.ndimage, name)(*arguments, **options)
    theirs = getattr(scipy.ndimage, name)
    setattr(scipy.ndimage, name, ours)
    table = scipy._lib._array_api.xp_capabilities_table  # the tests look each function up in it
    table[ours], ours.__name__ = table[theirs], name

modules = [f"scipy.ndimage.tests.test_{name}" for name in ("interpolation", "splines")]
status = pytest.main(["-q", "-p", "no:cacheprovider", "--pyargs", *modules])
assert set(calls) == set(subpixel.ndimage.__all__) and len(calls) > 700
sys.exit(status)
"""


@needs("scipy", "1.17")
@pytest.mark.parametrize("backend", ["cpu", pytest.param("reference", marks=pytest.mark.slow)])
def test_scipys_tests_pass(backend, python):
    require("scipy.ndimage")
    python("-c", RUN, backend, PYTEST_DISABLE_PLUGIN_AUTOLOAD="1")
