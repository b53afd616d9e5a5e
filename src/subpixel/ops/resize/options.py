"""The checked options of resizing."""

from collections.abc import Sequence
from typing import NamedTuple

# Values of `like`. Two libraries pick other nearest pixels for one dtype, which is then part of the name.
TORCH = ("torch", "torch_float64")
PILLOW = ("pillow", "pillow_uint16")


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
    like: str  # whose arithmetic settles output sizes, ties and 8-bit rounding

    @property
    def scales_by_lengths(self) -> bool:
        """Whether the library knows only the new lengths, so that each axis has the scale m/n."""
        if self.scales:
            return self.like in (*PILLOW, "tensorflow", "jax")
        return self.keep_aspect_ratio_policy == "stretch" or self.like != "onnx"

    def only(self, kept: Sequence[int]) -> "Resize":
        """These options for some of their axes, given by their places in ``axes``."""
        axes, sizes, scales = (tuple(field[index] for index in kept if field) for field in self[:3])
        return self._replace(axes=axes, sizes=sizes, scales=scales)  # type: ignore[arg-type]
