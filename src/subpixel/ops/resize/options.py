"""The checked options of resizing."""

from collections.abc import Sequence
from typing import NamedTuple

from subpixel.ops.resize.filters import FILTERS
from subpixel.ops.resize.libraries import CONVENTIONS, Conventions

INTEGERS = ("uint8", "uint16", "int16")  # that every mode takes


class Resize(NamedTuple):
    axes: Sequence[int]  # distinct and not negative
    sizes: Sequence[int] = ()  # one an axis, before the aspect policy; empty when there are scales
    scales: Sequence[float] = ()  # one an axis; empty when there are sizes
    mode: str = "nearest"  # or "label", "area", or one of FILTERS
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
    def library(self) -> Conventions:
        return CONVENTIONS[self.like]

    @property
    def is_torch(self) -> bool:
        return self.like.startswith("torch")

    @property
    def scales_by_lengths(self) -> bool:
        """Whether the library knows only the new lengths, so that each axis has the scale m/n."""
        if self.scales:
            return not self.library.takes_scales
        return self.keep_aspect_ratio_policy == "stretch" or self.like != "onnx"

    @property
    def radius(self) -> float:
        """This is the filter's radius before antialiasing widens it, and 0 for a mode without a filter."""
        if self.mode == "lanczos":
            return self.library.lanczos_radius
        return FILTERS[self.mode].radius if self.mode in FILTERS else 0

    @property
    def filter_parameter(self) -> float:
        return self.cubic_coeff_a if self.mode == "cubic" else self.radius

    def only(self, kept: Sequence[int]) -> "Resize":
        """Return these options for only some of their axes, given by their places in ``axes``."""
        axes, sizes, scales = (tuple(field[index] for index in kept if field) for field in self[:3])
        return self._replace(axes=axes, sizes=sizes, scales=scales)  # type: ignore[arg-type]
