"""The options that reach a backend, after the public functions have checked them.

The fields are also the trailing arguments of the PyTorch operators, which saved programs hold:
never rename, remove or reorder one.
"""

from collections.abc import Sequence
from typing import NamedTuple


class DeformConv(NamedTuple):
    stride: Sequence[int]
    padding: Sequence[int]  # top, bottom, left, right
    dilation: Sequence[int]
    convention: str  # "torchvision", "mmcv" or "mxnet"


class ConvTranspose(NamedTuple):
    stride: Sequence[int]
    padding: Sequence[int]  # cropped from the top, bottom, left, right; a negative value extends
    dilation: Sequence[int]
    groups: int


class RoIAlign(NamedTuple):
    output_size: Sequence[int]
    spatial_scale: float
    sampling_ratio: int  # 0 is adaptive
    aligned: bool
    mode: str  # "avg", "max" or "onnx_max"
    position_sensitive: bool
    channels_last: bool  # the memory layout of the result


class Resize(NamedTuple):
    axes: Sequence[int]  # distinct and not negative
    sizes: Sequence[int]  # one an axis, before the aspect policy; empty when there are scales
    scales: Sequence[float]  # one an axis; empty when there are sizes
    mode: str  # "nearest", "linear", "cubic", "lanczos" or "area"
    coordinate_transformation_mode: str
    nearest_mode: str
    cubic_coeff_a: float
    exclude_outside: bool
    antialias: bool
    roi: Sequence[float]  # all starts, then all ends; or empty
    extrapolation_value: float
    keep_aspect_ratio_policy: str
    like: str  # whose arithmetic settles output sizes, ties and 8-bit rounding; also "torch_float64"


class DeformAttention(NamedTuple):
    """Deformable attention has no options: its level shapes are an array."""


class DeformAggregate(NamedTuple):
    kernel_size: Sequence[int]
    stride: Sequence[int]
    padding: Sequence[int]  # top, bottom, left, right
    dilation: Sequence[int]
    offset_scale: float
    remove_center: bool
