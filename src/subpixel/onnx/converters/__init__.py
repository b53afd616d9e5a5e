"""What each ONNX operator does, in terms of subpixel's and PyTorch's. Each module is one family."""

from subpixel.onnx.converters import (  # noqa: F401  (importing a family registers its converters)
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

__all__ = ["CONVERTERS"]
