"""The sampler's modes and borders, as data that every backend reads.

On each axis, a position goes through the steps that :class:`AxisRule` lists. That leaves a first pixel and a
fraction t, and each of the mode's taps weighs its pixel by a polynomial in t.
"""

import functools
import math
import platform
from collections.abc import Sequence
from fractions import Fraction
from typing import Literal, NamedTuple, get_args

Kernel = Literal["nearest", "linear", "cubic", "spline2", "spline3", "spline4", "spline5"]
Mode = Literal[Kernel, "bilinear", "trilinear", "bicubic"]
ReadingMode = Literal[Mode, "label"]
Border = Literal["constant", "clamp", "mirror", "reflect", "wrap"]
MODES, BORDERS = get_args(Kernel), get_args(Border)
SYNONYMS = {"bilinear": "linear", "trilinear": "linear", "bicubic": "cubic"}
TAPS = {"nearest": 1, "linear": 2, "cubic": 4, "spline2": 3, "spline3": 4, "spline4": 5, "spline5": 6}
# SciPy's "constant" and "wrap". They act on the position, and the taps of one inside are mirrored.
CUT, CYCLE = "cut", "cycle"
# PyTorch's and ONNX's padding mode for each border. Their "reflection" mirrors if corners are aligned.
PADDING_MODES = {"constant": "zeros", "clamp": "border", "mirror": "reflection", "reflect": "reflection"}
FAR = 2.0**40  # any position beyond counts as this one
_EXACT = 1 << 22  # float32 holds positions up to here to half a pixel,
FINE = 1 << 12  # and up to here so finely that the 256 levels of a photograph cannot tell
SPLINE_MARGIN = 12  # pixels by which SciPy extends a constant or clamped image before its prefilter

# The four weights of Keys' cubic filter with a = −0.75, in the form of `polynomials`.
_KEYS = ((0, -0.75, 1.5, -0.75), (1, 0, -2.25, 1.25), (0, 0.75, 1.5, -1.25), (0, 0, -0.75, 0.75))
# The roots inside the unit circle of each B-spline's values at the whole numbers.
POLES = {
    "spline2": (8**0.5 - 3,),
    "spline3": (3**0.5 - 2,),
    "spline4": (-0.36134122590022018, -0.013725429297339121),
    "spline5": (-0.43057534709997379, -0.043096288203264654),
}
# Internal modes that return a spline's coefficient at the nearest pixel.
POLES |= {f"{mode} coefficient": poles for mode, poles in POLES.items()}
TAPS |= {mode: 1 for mode in POLES if mode not in TAPS}


class Sampler(NamedTuple):
    """The options of the sampler's operators. Exported programs hold these fields, so there are no others.

    ``like`` names another library's conventions: "torch", "torch_aligned", "scipy", or "scipy_raw" for no
    prefilter. For our own it has any of these words:

    - "raw": a spline has no prefilter.
    - "label": the linear taps vote, as ``ops.sample.labels`` says.
    - "antialias": each output is a mean of samples, as ``ops.sample.probes`` says.
    - "fills": ``origin`` holds the fill of each channel instead.
    """

    verb: str  # which operation this is: "sample", "warp" or "splat"
    size: Sequence[int] = ()  # of the result of "warp" and "splat"
    mode: str = "linear"
    border: str = "constant"
    fill: float = 0.0
    like: str = ""
    numbers: Sequence[float] = ()  # a matrix row by row, if no array gives it: JAX would narrow that
    origin: Sequence[float] = ()  # added to an output's index before the matrix applies
    orders: Sequence[int] = ()  # of the derivative that is computed, one for each component of a position

    @property
    def is_grid(self) -> bool:
        """Whether positions run from −1 to 1, and list the axes backwards."""
        return self.like.startswith("torch")

    @property
    def is_scipy(self) -> bool:
        return self.like.startswith("scipy")

    @property
    def is_filtered(self) -> bool:
        return self.mode in POLES and "raw" not in self.like

    @property
    def votes(self) -> bool:
        return "label" in self.like

    @property
    def antialiases(self) -> bool:
        return "antialias" in self.like

    @property
    def has_fills(self) -> bool:
        return "fills" in self.like

    @property
    def fills(self) -> Sequence[float]:
        """The fill of each channel, or the one of all."""
        return self.origin if self.has_fills else (self.fill,)

    @property
    def start(self) -> Sequence[float]:
        """What is added to an output's index before the matrix applies, if anything."""
        return () if self.has_fills else self.origin

    @property
    def margin(self) -> int:
        return SPLINE_MARGIN if self.is_filtered and self.border in ("constant", "clamp") else 0

    @property
    def copies(self) -> bool:
        """Whether each sample is a copy of a pixel, bit for bit."""
        return self.mode == "nearest" and self.verb != "splat" and not any(self.orders)

    @property
    def picks(self) -> bool:
        """Whether each sample is one of the pixels, or the fill."""
        return self.copies or self.votes

    @property
    def outside(self) -> float:
        """This is the result at a position outside the image."""
        return 0.0 if any(self.orders) else self.fill

    @property
    def drops_nan(self) -> bool:
        """Whether a NaN position is outside, as in those of SciPy's modes that move positions."""
        return self.is_scipy and self.border not in ("constant", "clamp")

    def sums_in_float64(self, itemsize: int, is_whole: bool) -> bool:
        """Say whether sums are in float64, for pixels of this many bytes that are integers or not."""
        return itemsize == 8 or (is_whole and (itemsize > 2 or self.is_scipy))

    def places_in_float64(self, size: Sequence[int], itemsize: int, is_whole: bool, given: int) -> bool:
        """Say whether positions are in float64, for an image as :meth:`sums_in_float64` describes it.

        ``given`` is the positions' own item size, which counts as 8 for integers. The image has no say in
        the nearest and label modes, so that a mask and its picture get the same pixels.
        """
        longest, blends = max(*size, *self.size, 0), self.mode != "nearest" and not self.votes
        if self.antialiases or (blends and self.sums_in_float64(itemsize, is_whole)):
            return True
        if self.verb == "warp":  # in float32, an index would cost a position part of its fraction
            is_photograph = itemsize == 1 and blends and longest <= FINE
            return not (is_photograph and self.border in ("constant", "clamp"))
        return given == 8 or self.is_scipy or longest > _EXACT

    def slack(self, size: Sequence[int]) -> float:
        """Return a bound on the rounding error of a position that a matrix gives in float64.

        One that is this close to a whole number is that number. So a position that is on the outermost
        pixel by exact arithmetic is inside, and reads no other pixel.
        """
        return 2.0**-50 * (max(size) + sum(self.size))


class Extension(NamedTuple):
    """Index i reads pixel j = i mod ``period``, or ``turn`` − j if there is no such pixel.

    Without a period it reads the nearest pixel, or if ``blank`` the fill.
    """

    period: int = 0
    turn: int = 0
    blank: bool = False


def extension(border: str, n: int) -> Extension:
    if border in ("constant", "clamp") or n == 1:
        return Extension(blank=border == "constant")
    if border == "wrap":
        return Extension(n)
    return Extension(2 * n, 2 * n - 1) if border == "reflect" else Extension(2 * n - 2, 2 * n - 2)


def filter_border(border: str) -> str:
    """Return the border by which the prefilter extends the image, beyond its margin."""
    return {"wrap": "wrap", "reflect": "reflect", "clamp": "reflect"}.get(border, "mirror")


class Fold(NamedTuple):
    """Moves a position that is beyond the outer pixels' centres, as some libraries do.

    With r its distance from ``base`` modulo ``period``, it goes to ``base`` + r; or to ``base`` + ``period``
    − r once r has reached ``turn_up`` (``turn_down`` for a position below ``base``).
    """

    period: float = 0  # 0: it stays
    base: float = 0
    turn_up: float = 0
    turn_down: float = 0


class AxisRule(NamedTuple):
    """Lists the steps that lead from a position on one axis to its taps."""

    n: int  # pixels, the margins among them
    order: int
    # 1. The position is (value + origin)·scale + shift. For a grid's rounding, see `fuses_grid`.
    origin: float
    scale: float
    shift: float
    # 2. Beyond these it is outside, and so is the whole sample.
    lowest: float
    highest: float
    # 3. It is folded.
    fold: Fold
    # 4. It is clamped to these, and has no slope there.
    floor: float
    ceiling: float
    # 5. It is rounded down, or for an odd number of taps to the nearest. The first tap is this far on.
    first: int
    extension: Extension


def axes(options: Sampler, size: Sequence[int]) -> list[AxisRule]:
    orders = options.orders[::-1] if options.is_grid else options.orders
    return [_axis(options, n, order) for n, order in zip(size, orders, strict=True)]


def _axis(options: Sampler, n: int, order: int) -> AxisRule:
    taps, border, margin = TAPS[options.mode], options.border, options.margin
    reach = taps / 2 + margin  # from an outer pixel to where no tap reads the image
    affine, inside, limits, fold = (0.0, 1.0, 0.0), (-math.inf, math.inf), (-FAR, FAR), Fold()
    if options.is_grid:
        affine = (1.0, (n - 1) / 2, 0.0) if options.like == "torch_aligned" else (1.0, n / 2, -0.5)
    if border == "constant":
        inside = -reach, n - 1 + reach
    elif border == CUT:
        inside = 0, n - 1
    if border in ("constant", "clamp") or n == 1:
        limits = -taps - margin, n + taps + margin

    moves = options.is_grid and taps <= 2
    if n > 1 and border == CYCLE:
        fold = Fold(n - 1, 0, math.inf, 0)
    elif n > 1 and (moves or (options.is_scipy and taps == 1)):  # it decides ties
        if border == "reflect":
            fold = Fold(2 * n, -0.5, n, n)
        elif border == "mirror":
            fold = Fold(2 * n - 2, 0, n - 1 if moves else n, n - 1)
    if moves and border != "constant":
        limits, border = (0, n - 1), "constant"
    padded, first = n + 2 * margin, margin - (taps - 1) // 2
    return AxisRule(padded, order, *affine, *inside, fold, *limits, first, extension(border, padded))


def fuses_grid(rank: int, on_cpu: bool) -> bool:
    """Say whether PyTorch rounds a grid's product and sum as one. Its x86 code for volumes rounds each.

    The identity grid lies within rounding of whole pixels, where slopes jump, so this decides gradients.
    For the same reason a fused position is then moved to its fold's ``base`` and back, as PyTorch does.
    """
    return not (rank == 3 and on_cpu and platform.machine().lower() in ("x86_64", "amd64"))


@functools.cache
def polynomials(mode: str, order: int = 0) -> tuple[tuple[float, ...], ...]:
    """Return the coefficients of a derivative of each tap's weight, from the constant term up."""
    taps = TAPS[mode]
    rows = _KEYS if mode == "cubic" else [_b_spline(taps - 1, tap - (taps - 1) // 2) for tap in range(taps)]
    return tuple(
        tuple(float(row[i] * math.perm(i, order)) if i < taps else 0.0 for i in range(order, order + taps))
        for row in rows
    )


def _b_spline(degree: int, pixel: int) -> list[Fraction]:
    """Return the piece that weighs ``pixel`` for a small positive t, from the sum of truncated powers."""
    total = [Fraction(0)] * (degree + 1)
    for knot in range(degree + 2):
        start = Fraction(degree + 1, 2) - knot - pixel
        for power in range(degree + 1 if start >= 0 else 0):
            term = math.comb(degree + 1, knot) * math.comb(degree, power) * start ** (degree - power)
            total[power] += (-1) ** knot * term / math.factorial(degree)
    return total


def integer_limits(lowest: int, highest: int, double: bool) -> tuple[float, float]:
    """Return the floats to which an integer result is clipped. The upper one is rounded down."""
    return float(lowest), float(highest + 1 - max((highest + 1) >> (53 if double else 24), 1))


def whole_number(value: float, lowest: int, highest: int) -> int:
    """Round ``value`` for an integer image, with halves away from zero, and clip it. NaN becomes 0."""
    if not lowest < value < highest:
        return 0 if math.isnan(value) else lowest if value <= lowest else highest
    return math.trunc(value) + math.trunc(2 * (value - math.trunc(value)))


def horizon(pole: float, itemsize: int) -> int:
    """Return the distance from which a pixel's share in a spline's coefficient is lost in rounding."""
    return math.ceil((-40 if itemsize == 8 else -19) / math.log(-pole))
