"""What each ONNX operator does, in terms of subpixel's and PyTorch's. Each module is one family."""

from subpixel.onnx.converters import (
    casts,
    control,
    detection,
    elementwise,
    grids,
    indexing,
    layers,
    openmmlab,
    reductions,
    sampling,
    sequences,
    shapes,
    windows,
)
from subpixel.onnx.converters.table import CONVERTERS

FAMILIES = (
    casts,
    control,
    detection,
    elementwise,
    grids,
    indexing,
    layers,
    openmmlab,
    reductions,
    sampling,
    sequences,
    shapes,
    windows,
)

__all__ = ["CONVERTERS"]
