"""The conventions of each library that ``like`` can name. ``docs/resize.md`` describes their effects."""

from typing import Literal, NamedTuple

from subpixel.ops.resize.filters import FILTERS

_EVERY_MODE, _BEYOND_ONNX = ("nearest", "label", "area", *FILTERS), tuple(FILTERS)[2:]

# How the position of a nearest pixel is computed, and so which rounding errors it has: see ``nearest``.
Arithmetic = Literal["exact", "float32", "float64", "reciprocal", "summed", "torch", "torch_float64", "xla"]


class Conventions(NamedTuple):
    """Says how one library resizes. The defaults are those of ONNX."""

    nearest_coordinates: str = "half_pixel"  # the default coordinate_transformation_mode of "nearest"
    antialiased: tuple[str, ...] = _BEYOND_ONNX  # the modes that antialias by default
    as_pillow: tuple[str, ...] = _BEYOND_ONNX  # the modes that default to a = −0.5 and exclude_outside
    antialiases_as_pillow: bool = False  # whether antialiasing brings those defaults too
    may_empty: tuple[str, ...] = ()  # the modes that accept a new length of 0
    takes_scales: bool = True  # otherwise it knows only the lengths, so that the scale is m/n
    float64_scales: bool = False
    rounds_lengths: bool = False  # whether n·scale is rounded to the nearest length, rather than down
    copies: Literal["", "axis", "array"] = ""  # what is left as it is at any scale, if its size is unchanged
    floor_picks: Arithmetic = "exact"  # for "asymmetric" with "floor"
    centred_picks: Arithmetic = "exact"  # for "half_pixel" with "round_prefer_ceil"
    area: Literal["covered", "touched", "centres", "without_slivers"] = "covered"  # see ``areas``
    lanczos_radius: int = 3
    rounded_each_pass: tuple[str, ...] = ()  # the dtypes that are rounded after each axis
    flat_linear: tuple[int, ...] = ()  # the item sizes at which "linear" keeps a flat region exactly flat,
    flat_filters: tuple[int, ...] = ()  # and those at which the other filters do


_TORCH = Conventions(
    nearest_coordinates="asymmetric", antialiases_as_pillow=True, may_empty=("area",), float64_scales=True,
    copies="axis", floor_picks="torch", centred_picks="torch", area="touched", rounded_each_pass=("uint8",),
)  # fmt: skip
_PILLOW = Conventions(
    antialiased=_EVERY_MODE, as_pillow=_EVERY_MODE, takes_scales=False, centred_picks="summed",
    area="centres", rounded_each_pass=("uint8", "uint16"), flat_linear=(4, 8), flat_filters=(4, 8),
)  # fmt: skip
CONVENTIONS = {
    "onnx": Conventions(),
    "torch": _TORCH,
    "pillow": _PILLOW,
    "opencv": Conventions(
        nearest_coordinates="asymmetric", antialiased=(), as_pillow=(), float64_scales=True,
        rounds_lengths=True, copies="array", floor_picks="reciprocal", centred_picks="summed",
        area="without_slivers", lanczos_radius=4, flat_linear=(4, 8), flat_filters=(8,),
    ),
    "tensorflow": Conventions(
        antialiased=(), antialiases_as_pillow=True, takes_scales=False, floor_picks="float32",
        centred_picks="float32",
    ),
    "jax": Conventions(
        antialiased=_EVERY_MODE, as_pillow=_EVERY_MODE, may_empty=_EVERY_MODE, takes_scales=False,
        centred_picks="xla",
    ),
    # Two libraries pick other nearest pixels for one dtype, which then becomes part of ``like``.
    "torch_float64": _TORCH._replace(floor_picks="torch_float64", centred_picks="torch_float64"),
    "pillow_uint16": _PILLOW._replace(centred_picks="float64"),
}  # fmt: skip
