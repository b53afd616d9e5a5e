"""What each ONNX operator does, in terms of subpixel's and PyTorch's. Each module is one family."""

from subpixel.onnx.converters import (
    casts,
    detection,
    elementwise,
    grids,
    indexing,
    layers,
    reductions,
    sampling,
    shapes,
    windows,
)
from subpixel.onnx.converters.table import CONVERTERS

FAMILIES = (casts, detection, elementwise, grids, indexing, layers, reductions, sampling, shapes, windows)

__all__ = ["CONVERTERS"]
