"""Resizing along any axes: ONNX's Resize, and other libraries' versions of it."""

import numbers
import sys
from collections.abc import Sequence
from typing import Any

from subpixel.core import first_use
from subpixel.core.call import Call
from subpixel.core.record import Array
from subpixel.frameworks import adapters
from subpixel.ops import arguments as check
from subpixel.ops.public import public
from subpixel.ops.resize.options import INTEGERS, RADIUS, Resize, may_empty
from subpixel.ops.resize.record import OPERATOR

MODES = ("nearest", "area", "bilinear", "bicubic", *RADIUS)
FORMATS = ("NCHW", "NHWC", "CHW", "HWC")
LIBRARIES = ("onnx", "torch", "opencv", "pillow", "tensorflow", "jax")
COORDINATE_MODES = (
    "half_pixel",
    "half_pixel_symmetric",
    "pytorch_half_pixel",
    "align_corners",
    "asymmetric",
    "tf_half_pixel_for_nn",
    "tf_crop_and_resize",
)
NEAREST_MODES = ("round_prefer_floor", "round_prefer_ceil", "floor", "ceil")
POLICIES = ("stretch", "not_larger", "not_smaller")
_CROPPING = "coordinate_transformation_mode='tf_crop_and_resize'"
_FILTERING = "a filter, such as mode 'linear' or 'cubic'"


@public()
def resize(
    input: Array,
    sizes: int | Sequence[int] | None = None,
    scales: float | Sequence[float] | None = None,
    *,
    mode: str = "nearest",
    axes: int | Sequence[int] | None = None,
    like: str = "onnx",
    coordinate_transformation_mode: str | None = None,
    nearest_mode: str | None = None,
    cubic_coeff_a: float | None = None,
    exclude_outside: bool | None = None,
    antialias: bool | None = None,
    roi: Sequence[float] | None = None,
    extrapolation_value: float = 0.0,
    keep_aspect_ratio_policy: str = "stretch",
    data_format: str = check.UNSTATED,
) -> Array:
    """Resize a PIL image, or an array of any rank along any axes, as ONNX's Resize or another library does.

    Each axis, of length n, is resized on its own:

    1. With ``sizes``, its new length is m and its scale is s = m/n. With ``scales``, s is given and
       m = floor(n·s), with the product in float32 as in ONNX Runtime.
    2. Output o lies at a position p that ``coordinate_transformation_mode`` defines; for
       ``"half_pixel"``, p = (o + 0.5)/s − 0.5.
    3. Nearest copies the pixel that ``nearest_mode`` rounds p to. Area averages the pixels from o/s
       to (o + 1)/s. The other modes weigh pixel i by their filter at distance i − p, times min(s, 1)
       with ``antialias``.
    4. Pixels beyond the border repeat the edge, or are dropped with ``exclude_outside``. The weights
       are scaled to add up to 1.

    Args:
        input: any dtype for nearest; otherwise floats, or uint8, uint16 or int16, which are rounded and
            clamped. Or a PIL image, whose axes are (height, width). Its colours are weighed by their
            alpha. With ``like="pillow"``, palette and bilevel images are resized by nearest in any mode.
        sizes: the new lengths, in the order of the axes; or one length for all.
        scales: in place of ``sizes``.
        mode: ``"nearest"``; ``"linear"`` or ``"bilinear"``; ``"cubic"`` or ``"bicubic"``; ``"area"``, which
            is also OpenCV's ``INTER_AREA`` and Pillow's ``BOX``, by ``like``; ``"lanczos"``, of radius 3,
            or 4 like OpenCV; JAX's ``"lanczos5"``; or Pillow's ``"hamming"``, ``"mks2013"`` or ``"mks2021"``.
        axes: the axes that ``sizes``, ``scales`` and ``roi`` describe. By default all axes, or, when
            fewer values are given, the last spatial axes of ``data_format``.
        like: ``"onnx"``, ``"torch"``, ``"opencv"``, ``"pillow"``, ``"tensorflow"`` or ``"jax"``. That
            library fills in the options left at None, and its arithmetic settles output lengths,
            ties and the rounding of integers. With ``"onnx"``, ties are settled exactly. Where the
            library takes only lengths, s is m/n however m was found.
        coordinate_transformation_mode: ``"half_pixel"``, ``"half_pixel_symmetric"``,
            ``"pytorch_half_pixel"``, ``"align_corners"``, ``"asymmetric"``,
            ``"tf_half_pixel_for_nn"`` or ``"tf_crop_and_resize"``.
        nearest_mode: ``"round_prefer_floor"``, ``"round_prefer_ceil"``, ``"floor"`` or ``"ceil"``.
        cubic_coeff_a: the cubic filter's slope at distance 1.
        exclude_outside: see step 4.
        antialias: widen the filter when shrinking. Not for nearest; area always averages.
        roi: for ``"tf_crop_and_resize"``, all starts and then all ends, with 0 and 1 at the centres
            of the first and last pixel.
        extrapolation_value: the result where ``roi`` leaves the input.
        keep_aspect_ratio_policy: ``"stretch"``; or ``"not_larger"`` or ``"not_smaller"``, which give all
            axes the smallest or the largest of the scales that ``sizes`` imply.
        data_format: ``"NCHW"`` if channels precede the spatial axes, ``"NHWC"`` if they come last. The
            batch axis is optional. If it is left out for input that looks channels-last, that is an error.
            ``"CHW"`` and ``"HWC"`` are for one image, whose channel axis is optional.

    Returns:
        An array with the kind, dtype and memory layout of ``input``; or an image with its mode.

    Raises:
        ValueError: also for an option that the others leave without effect, such as ``roi`` without cropping.
    """
    picture = input if _is_picture(input) else None
    if picture is not None:
        pictures = first_use.module("subpixel.ops.resize.pictures")
        input = pictures.outline(picture)
    framework = adapters.of("input", input)
    nhwc = _is_nhwc(data_format, input.shape) and picture is None
    mode, like = check.choice("mode", mode, MODES), check.choice("like", like, LIBRARIES)
    mode = {"bilinear": "linear", "bicubic": "cubic"}.get(mode, mode)
    if (sizes is None) == (scales is None):
        raise ValueError("give exactly one of sizes and scales")
    name, given = ("sizes", sizes) if scales is None else ("scales", scales)
    stated, axes = axes is not None, _axes(axes, name, given, input.shape, nhwc)
    if not stated and picture is None:
        check.refuse_unstated_channels_last("input", input.shape, len(axes), data_format)
    policy = check.choice("keep_aspect_ratio_policy", keep_aspect_ratio_policy, POLICIES)
    if policy != "stretch" and scales is not None:
        raise ValueError(f"keep_aspect_ratio_policy {policy!r} goes with sizes, not with scales")
    if policy != "stretch" and any(input.shape[axis] == 0 for axis in axes):
        raise ValueError(
            f"keep_aspect_ratio_policy cannot scale the empty axes of shape {tuple(input.shape)}"
        )

    # Each default is the library's choice, given the options before it.
    coordinates: Any = coordinate_transformation_mode
    if coordinates is None:
        coordinates = "asymmetric" if mode == "nearest" and like in ("torch", "opencv") else "half_pixel"
    check.choice("coordinate_transformation_mode", coordinates, COORDINATE_MODES)
    cropping, cubic, nearest = coordinates == "tf_crop_and_resize", mode == "cubic", mode == "nearest"
    if mode == "area" and coordinates != "half_pixel":
        raise ValueError(
            f"coordinate_transformation_mode must be 'half_pixel' for mode 'area', got {coordinates!r}"
        )
    fill, filters = _fill_value(extrapolation_value), mode in RADIUS
    if exclude_outside is not None:
        exclude_outside = check.flag("exclude_outside", exclude_outside)
    if antialias is not None:
        antialias = check.flag("antialias", antialias)
    for option, is_given, is_used, condition in (
        ("roi", roi is not None, cropping, _CROPPING),
        ("extrapolation_value", fill != 0, cropping, _CROPPING),
        ("nearest_mode", nearest_mode is not None, nearest, "mode='nearest'"),
        ("cubic_coeff_a", cubic_coeff_a is not None, cubic, "mode='cubic'"),
        ("exclude_outside", exclude_outside is True, filters, _FILTERING),
        ("antialias", antialias is False and mode == "area", filters, _FILTERING),
    ):
        if is_given and not is_used:
            raise check.no_effect(option, condition)
    if nearest_mode is None:
        from_edge = coordinates in ("asymmetric", "tf_half_pixel_for_nn")
        nearest_mode = (
            "round_prefer_floor" if like == "onnx" else "floor" if from_edge else "round_prefer_ceil"
        )
    beyond_onnx = filters and mode not in ("linear", "cubic")
    if antialias is None:
        antialias = filters and (like in ("pillow", "jax") or (beyond_onnx and like in ("onnx", "torch")))
    antialias = antialias and mode != "area"
    if antialias and mode == "nearest":
        raise ValueError(f"antialias goes with {_FILTERING}, not with 'nearest'")
    as_pillow = (
        like in ("pillow", "jax")
        or (beyond_onnx and like != "opencv")
        or (like in ("torch", "tensorflow") and antialias)
        or (like == "tensorflow" and mode == "cubic" and coordinates == "half_pixel")
    )
    if cubic_coeff_a is None:
        cubic_coeff_a = -0.5 if as_pillow else -0.75

    options = Resize(
        axes,
        () if sizes is None else checked_sizes("sizes", sizes, input.shape, axes, may_empty(like, mode)),
        () if scales is None else checked_scales("scales", scales, len(axes)),
        mode,
        coordinates,
        check.choice("nearest_mode", nearest_mode, NEAREST_MODES),
        check.real("cubic_coeff_a", cubic_coeff_a),
        as_pillow if exclude_outside is None else exclude_outside,
        antialias,
        _roi(roi, len(axes)) if cropping else (),
        fill,
        policy,
        like,
    )
    if picture is not None:
        return pictures.resized(
            picture, options, lambda x, o: framework.run(resize_call(framework, x, o, False))
        )
    return resize_call(framework, input, options, nhwc, scales is None)


def _is_picture(input: Any) -> bool:
    """Whoever has a PIL image has imported Pillow."""
    if adapters.is_tensor(input):  # torch.compile need not look further
        return False
    return isinstance(input, getattr(sys.modules.get("PIL.Image"), "Image", ()))


def _is_nhwc(data_format: str, shape: Sequence[int]) -> bool:
    """Whether the last axis holds channels."""
    if check.choice("data_format", data_format, FORMATS) in ("NCHW", "NHWC"):
        return data_format == "NHWC"
    if len(shape) not in (2, 3):
        raise ValueError(
            f"data_format {data_format!r} is for one image, of 2 or 3 axes, but input has shape "
            f"{tuple(shape)}: for a batch, pass 'N{data_format}'"
        )
    return data_format == "HWC" and len(shape) == 3


def resize_call(framework: Any, input: Array, options: Resize, nhwc: bool, elastic: bool = False) -> Call:
    """Check the dtype, and view a batch of NHWC images as NCHW."""
    dtype = framework.dtype_name(input)
    if dtype.endswith("not dense") or dtype.startswith(("qint", "quint")):
        raise TypeError(f"input must be a dense array that is not quantised, got {dtype}")
    if options.mode != "nearest" and dtype not in check.FLOATS and dtype not in INTEGERS:
        raise TypeError(
            f"input must have a dtype among {(*check.FLOATS, *INTEGERS)}, except for nearest, got {dtype}"
        )
    check.unmasked("input", input)
    if framework.KIND == "a JAX array":
        options = _without_symbolic_axes(input.shape, options)
    as_nchw = nhwc and input.ndim == 4
    axes = tuple([(0, 2, 3, 1)[axis] for axis in options.axes]) if as_nchw else options.axes
    like = options.like
    if options.mode == "nearest" and (like, dtype) in (("torch", "float64"), ("pillow", "uint16")):
        like = f"{like}_{dtype}"
    fields: Any = [axes, *[*options][1:-1], like]  # PyTorch 2.6 cannot trace a named tuple's slice
    return Call(framework, OPERATOR, (input,), Resize(*fields), as_nchw, False, elastic)


def _without_symbolic_axes(shape: Sequence[Any], options: Resize) -> Resize:
    """Under ``jax.export`` an axis may have a symbolic length, if it stays as it is."""
    wanted: Sequence[Any] = options.sizes or [
        shape[axis] if scale == 1 else None for axis, scale in zip(options.axes, options.scales, strict=True)
    ]
    kept = []
    for index, (axis, m) in enumerate(zip(options.axes, wanted, strict=True)):
        if isinstance(shape[axis], int) and (m is None or isinstance(m, int)):
            kept.append(index)
        elif m is None or m != shape[axis] or options.roi or options.keep_aspect_ratio_policy != "stretch":
            raise ValueError(
                f"input has shape {tuple(shape)}: axis {axis} cannot be resized at a symbolic length"
            )
    return options.only(kept)


def checked_sizes(
    name: str, value: Any, shape: Sequence[int], axes: Sequence[int], may_be_zero: bool
) -> tuple[int, ...]:
    """One length an axis. An empty axis stays empty."""
    sizes = []
    for axis, size in zip(axes, _each_axis(name, value, len(axes))):  # noqa: B905
        empty = shape[axis] == 0
        sizes.append(check.integer(name, size, 0 if empty or may_be_zero else 1))
        if empty and sizes[-1] != 0:
            raise ValueError(f"{name} asks for length {size} from an empty axis of input {tuple(shape)}")
    return tuple(sizes)


def checked_scales(name: str, value: Any, count: int) -> tuple[float, ...]:
    scales = tuple([check.real(name, scale) for scale in _each_axis(name, value, count)])
    if any(scale <= 0 for scale in scales):
        raise ValueError(f"{name} must be above 0, got {value!r}")
    return scales


def _each_axis(name: str, value: Any, count: int) -> Sequence[Any]:
    if not check.is_sequence(value):
        return [value] * count
    if len(value) != count:
        raise ValueError(f"{name} must have {count} values, one for each resized axis, got {value!r}")
    return value


def _axes(axes: Any, name: str, given: Any, shape: Sequence[int], nhwc: bool) -> tuple[int, ...]:
    rank = len(shape)
    if axes is None:
        count = len(given) if check.is_sequence(given) else max(rank - 2, min(rank, 2))
        if not 1 <= count <= rank:
            raise ValueError(
                f"{name} must have from 1 to {rank} values for input of shape {tuple(shape)}, got {given!r}"
            )
        end = rank - 1 if nhwc and count < rank else rank
        return tuple(range(end - count, end))
    listed = [check.integer("axes", axis) for axis in (axes if check.is_sequence(axes) else [axes])]
    if not listed or any(not -rank <= axis < rank for axis in listed):
        raise ValueError(f"axes must be one or more of {-rank} to {rank - 1}, got {axes!r}")
    listed = [axis % rank for axis in listed]
    if len(set(listed)) != len(listed):
        raise ValueError(f"axes must be distinct, got {axes!r}")
    return tuple(listed)


def _roi(roi: Any, count: int) -> tuple[float, ...]:
    if not check.is_sequence(roi) or len(roi) != 2 * count:
        raise ValueError(
            f"roi must have {2 * count} values for 'tf_crop_and_resize', all starts and then all ends, "
            f"got {roi!r}"
        )
    return tuple([check.real("roi", side) for side in roi])


def _fill_value(value: Any) -> float:
    """Unlike other numbers, this one may be NaN or infinite."""
    if not isinstance(value, (float, int)) and getattr(value, "ndim", None) == 0:
        value = value.item()
    if not isinstance(value, (float, int, numbers.Real)):
        raise TypeError(f"extrapolation_value must be a number, got {value!r}")
    return float(value)
