"""Where a bilinear sample is inside an axis of n pixels. Outside, it is 0."""

from typing import NamedTuple

# Slopes jump at whole pixels, and other libraries round a position. So one that their sum rounds up to a
# whole pixel lies on that pixel here too, unless it is further away than this.
SNAP = 2.0**-16


class Bounds(NamedTuple):
    low: int  # inside is low < p < n,
    includes_low: bool
    includes_high: bool
    clamps: bool  # whether a sample beyond the outer pixels takes their value, or fades to 0

    def for_kernels(self, slopes: bool) -> "Bounds":
        """At exactly −1 a fading sample has a slope but no value, so only slopes look at the pixels."""
        return self if slopes or self.clamps else self._replace(includes_low=False)


OPEN = Bounds(-1, False, False, clamps=False)
CLOSED = Bounds(-1, True, False, clamps=False)
EDGE = Bounds(0, True, False, clamps=True)
MARGIN = Bounds(-1, True, True, clamps=True)
