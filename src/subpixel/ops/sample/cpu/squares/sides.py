"""How a sample's two taps on one axis relate to the two pixels of its square."""

from collections.abc import Sequence
from typing import NamedTuple

from subpixel.cpu.kernels.vector import Value, build, floor, maximum, minimum, select


def width() -> int:
    """Count the positions of a vector."""
    return max(build.isa.lanes(4), 4)


def first_pixel(p: Value, n: Value) -> Value:
    """Return where the square starts on an axis of ``n`` pixels. For a NaN that is at 0."""
    return minimum(maximum(floor(p), 0), n - 2)


class Side(NamedTuple):
    share: Value  # of the high tap
    is_before: Value  # whether the low tap lies before the square,
    is_after: Value  # or the high one after it
    lacks_low: Value  # whether that tap is the fill
    lacks_high: Value

    @classmethod
    def of(cls, p: Value, n: Value, is_blank: Value) -> "Side":
        whole, reach = floor(p), select(is_blank, n - n, float("inf"))
        is_before, is_after = whole < 0, whole > n - 2
        lacks_low = (whole < 0 - reach) | (whole > n - 1 + reach)
        lacks_high = (whole < -1 - reach) | (whole > n - 2 + reach)
        return cls(p - whole, is_before, is_after, lacks_low, lacks_high)

    def taps(self, pixels: Sequence[Value], fill: Value | float) -> tuple[Value, Value]:
        """Return the values of the low and the high tap, from those of the square's two pixels."""
        low, high = select(self.is_after, pixels[1], pixels[0]), select(self.is_before, pixels[0], pixels[1])
        return select(self.lacks_low, fill, low), select(self.lacks_high, fill, high)

    def weights(self) -> tuple[Value, Value]:
        """Return the weights of the square's two pixels."""
        low, high = select(self.lacks_low, 0, 1 - self.share), select(self.lacks_high, 0, self.share)
        return (
            select(self.is_after, 0, low) + select(self.is_before, high, 0),
            select(self.is_before, 0, high) + select(self.is_after, low, 0),
        )
