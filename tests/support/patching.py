"""Makes ``patch()`` quicker in a process that has imported every peer. Fresh processes are left alone."""

import functools
import re
import sys

from subpixel.compat.hooks import edits

# These thousands of modules import nothing that a patch replaces, so searching their globals finds nothing.
_BYSTANDERS = re.compile(
    r"(dask|distributed|hypothesis|jax|matplotlib|mpmath|numba|numpy|onnx\w*|openvino|pandas|rich|scipy|sklearn"
    r"|sympy|triton|zarr|torch\.(?!utils\b)\w+)(\..*)?"
)


def speed_up():
    is_bystander = functools.cache(_BYSTANDERS.fullmatch)
    edits._loaded_modules = lambda: [
        each for name, each in sys.modules.copy().items() if not is_bystander(name)
    ]
