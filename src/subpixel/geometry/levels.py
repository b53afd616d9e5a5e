"""The feature pyramid of deformable attention."""

from collections.abc import Sequence


def check_levels(shapes: Sequence[Sequence[int]], length: int) -> None:
    """Raise unless levels of these (height, width) fill exactly ``length`` positions."""
    if any(h < 1 or w < 1 for h, w in shapes) or sum(h * w for h, w in shapes) != length:
        raise ValueError(
            f"spatial_shapes must be positive sizes whose areas add up to the {length} positions "
            f"of value, got {list(shapes)}"
        )
