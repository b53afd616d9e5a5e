"""The checked options of resizing."""

from collections.abc import Sequence
from typing import NamedTuple

# Values of `like`. Two libraries pick other nearest pixels for one dtype, which is then part of the name.
TORCH = ("torch", "torch_float64")
PILLOW = ("pillow", "pillow_uint16")

INTEGERS = ("uint8", "uint16", "int16")  # that every mode takes
RADIUS = {"linear": 1, "cubic": 2, "lanczos": 3, "lanczos5": 5, "hamming": 1, "mks2013": 2.5, "mks2021": 4.5}


def may_empty(like: str, mode: str) -> bool:
    """Whether the library resizes to length 0. The others refuse that."""
    return like == "jax" or (like in TORCH and mode == "area")


class Resize(NamedTuple):
    axes: Sequence[int]  # distinct and not negative
    sizes: Sequence[int] = ()  # one an axis, before the aspect policy; empty when there are scales
    scales: Sequence[float] = ()  # one an axis; empty when there are sizes
    mode: str = "nearest"  # or "area", or a filter in RADIUS
    coordinate_transformation_mode: str = "half_pixel"
    nearest_mode: str = "round_prefer_floor"
    cubic_coeff_a: float = -0.75
    exclude_outside: bool = False
    antialias: bool = False
    roi: Sequence[float] = ()  # all starts, then all ends
    extrapolation_value: float = 0.0
    keep_aspect_ratio_policy: str = "stretch"
    like: str = "onnx"  # whose arithmetic settles output sizes, ties and the rounding of integers

    @property
    def scales_by_lengths(self) -> bool:
        """Whether the library knows only the new lengths, so that each axis has the scale m/n."""
        if self.scales:
            return self.like in (*PILLOW, "tensorflow", "jax")
        return self.keep_aspect_ratio_policy == "stretch" or self.like != "onnx"

    @property
    def radius(self) -> float:
        """This is the filter's radius before antialiasing widens it, and 0 for a mode without a filter."""
        return 4 if (self.mode, self.like) == ("lanczos", "opencv") else RADIUS.get(self.mode, 0)

    def only(self, kept: Sequence[int]) -> "Resize":
        """Return these options for only some of their axes, given by their places in ``axes``."""
        axes, sizes, scales = (tuple(field[index] for index in kept if field) for field in self[:3])
        return self._replace(axes=axes, sizes=sizes, scales=scales)  # type: ignore[arg-type]
