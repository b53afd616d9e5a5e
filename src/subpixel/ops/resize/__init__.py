"""Resizing along any axes: ONNX's Resize, and other libraries' versions of it."""

from collections.abc import Sequence
from typing import Any, Literal, get_args

from subpixel.core import first_use
from subpixel.core.annotations import ArrayOrImageT, DataFormat
from subpixel.core.call import Call, Framework
from subpixel.core.record import Array
from subpixel.frameworks import adapters
from subpixel.ops import arguments as check
from subpixel.ops.fills import filled
from subpixel.ops.public import deferred, public
from subpixel.ops.resize.filters import FILTERS
from subpixel.ops.resize.libraries import CONVENTIONS
from subpixel.ops.resize.options import INTEGERS, Resize
from subpixel.ops.resize.record import OPERATOR

Mode = Literal[
    "nearest", "label", "area", "bilinear", "trilinear", "bicubic", "linear", "cubic", "lanczos", "lanczos5",
    "hamming", "mks2013", "mks2021",
]  # fmt: skip
CoordinateMode = Literal[
    "half_pixel", "half_pixel_symmetric", "pytorch_half_pixel", "align_corners", "asymmetric",
    "tf_half_pixel_for_nn", "tf_crop_and_resize",
]  # fmt: skip
NearestMode = Literal["round_prefer_floor", "round_prefer_ceil", "floor", "ceil"]
Library = Literal["onnx", "torch", "opencv", "pillow", "tensorflow", "jax"]
Policy = Literal["stretch", "not_larger", "not_smaller"]
Format = Literal[DataFormat, "CHW", "HWC"]
MODES, COORDINATE_MODES, NEAREST_MODES = get_args(Mode), get_args(CoordinateMode), get_args(NearestMode)
LIBRARIES, POLICIES, FORMATS = get_args(Library), get_args(Policy), get_args(Format)
_SYNONYMS: dict[Mode, Mode] = {"bilinear": "linear", "trilinear": "linear", "bicubic": "cubic"}
_PICTURES = "subpixel.ops.resize.pictures"
_CROPPING = "coordinate_transformation_mode='tf_crop_and_resize'"
_FILTERING = "a filter, such as mode 'linear' or 'cubic'"


@public()
def resize(
    input: ArrayOrImageT,
    sizes: int | Sequence[int] | None = None,
    scales: float | Sequence[float] | None = None,
    *,
    mode: Mode = "nearest",
    axes: int | Sequence[int] | None = None,
    like: Library = "onnx",
    coordinate_transformation_mode: CoordinateMode | None = None,
    nearest_mode: NearestMode | None = None,
    cubic_coeff_a: float | None = None,
    exclude_outside: bool | None = None,
    antialias: bool | None = None,
    roi: Sequence[float] | None = None,
    extrapolation_value: float = 0.0,
    keep_aspect_ratio_policy: Policy = "stretch",
    data_format: Format = check.UNSTATED,
) -> ArrayOrImageT:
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
    5. Label weighs as linear does, and takes the label with the greatest total weight. A tie goes to the
       nearest pixel's label if that is among the best, and else to the smallest.

    >>> sp.resize(np.array([0.0, 4.0]), 4, mode="linear")
    array([0., 1., 3., 4.])

    Args:
        input: any dtype for nearest, and integers or bool for label; otherwise floats, or uint8, uint16 or
            int16, which are rounded and clamped. Or a PIL image, whose axes are (height, width). Its colours
            are weighed by their alpha. With ``like="pillow"``, palette and bilevel images are resized by
            nearest in any mode but label.
        sizes: the new lengths, in the order of the axes; or one length for all.
        scales: in place of ``sizes``.
        mode: ``"nearest"``; ``"label"``; ``"linear"``, ``"bilinear"`` or ``"trilinear"``; ``"cubic"`` or
            ``"bicubic"``; ``"area"``, which is also OpenCV's ``INTER_AREA`` and Pillow's ``BOX``, by
            ``like``; ``"lanczos"``, of radius 3, or 4 like OpenCV; JAX's ``"lanczos5"``; or Pillow's
            ``"hamming"``, ``"mks2013"`` or ``"mks2021"``.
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
        antialias: widen the filter when shrinking. Not for nearest or label; area always averages.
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
    # For a tensor, torch.compile need not look further. Whoever has a PIL image has imported Pillow.
    is_picture = not adapters.is_tensor(input) and adapters.is_instance(input, "PIL.Image", "Image")
    array: Array = first_use.module(_PICTURES).outline(input) if is_picture else input
    framework, shape = adapters.of("input", array), array.shape
    nhwc = _is_nhwc(data_format, shape) and not is_picture
    mode, like = check.choice("mode", mode, MODES), check.choice("like", like, LIBRARIES)
    mode = _SYNONYMS.get(mode, mode)
    stated, axes = axes is not None, _axes(axes, sizes, scales, shape, nhwc)
    if not stated and not is_picture:
        check.refuse_unstated_channels_last("input", shape, len(axes), data_format)
    _check_policy(keep_aspect_ratio_policy, scales, shape, axes)
    coordinates = _coordinate_mode(coordinate_transformation_mode, mode, like)
    fill = _fill(extrapolation_value, roi, coordinates)
    nearest = _nearest_mode(nearest_mode, mode, like, coordinates)
    slope, exclude, widen = _filter(cubic_coeff_a, exclude_outside, antialias, mode, like, coordinates)
    options = Resize(
        axes,
        () if sizes is None else checked_sizes("sizes", sizes, shape, axes, like, mode),
        () if scales is None else checked_scales("scales", scales, len(axes)),
        mode=mode,
        coordinate_transformation_mode=coordinates,
        nearest_mode=nearest,
        cubic_coeff_a=slope,
        exclude_outside=exclude,
        antialias=widen,
        roi=_roi(roi, len(axes)) if coordinates == "tf_crop_and_resize" else (),
        extrapolation_value=fill,
        keep_aspect_ratio_policy=keep_aspect_ratio_policy,
        like=like,
    )
    if is_picture:
        return deferred(first_use.module(_PICTURES), OPERATOR, (input,), options)
    call = resize_call(framework, array, options, nhwc, scales is None)
    return filled(call, "extrapolation_value", extrapolation_value)


def _check_policy(policy: str, scales: object, shape: Sequence[int], axes: Sequence[int]) -> None:
    if check.choice("keep_aspect_ratio_policy", policy, POLICIES) == "stretch":
        return
    if scales is not None:
        raise ValueError(f"keep_aspect_ratio_policy {policy!r} goes with sizes, not with scales")
    if any(shape[axis] == 0 for axis in axes):
        raise ValueError(f"keep_aspect_ratio_policy cannot scale the empty axes of shape {tuple(shape)}")


def _coordinate_mode(given: str | None, mode: str, like: str) -> str:
    if given is None:
        return CONVENTIONS[like].nearest_coordinates if mode == "nearest" else "half_pixel"
    check.choice("coordinate_transformation_mode", given, COORDINATE_MODES)
    if mode == "area" and given != "half_pixel":
        raise ValueError(
            f"coordinate_transformation_mode must be 'half_pixel' for mode 'area', got {given!r}"
        )
    return given


def _fill(value: object, roi: object, coordinates: str) -> float:
    fill = check.fill_value("extrapolation_value", value)
    if coordinates != "tf_crop_and_resize" and (roi is not None or fill != 0):
        raise check.no_effect("extrapolation_value" if roi is None else "roi", _CROPPING)
    return fill


def _nearest_mode(given: str | None, mode: str, like: str, coordinates: str) -> str:
    if given is None:
        from_edge = coordinates in ("asymmetric", "tf_half_pixel_for_nn") and mode != "label"
        return "round_prefer_floor" if like == "onnx" else "floor" if from_edge else "round_prefer_ceil"
    if mode not in ("nearest", "label"):
        raise check.no_effect("nearest_mode", "mode='nearest' or 'label'")
    return check.choice("nearest_mode", given, NEAREST_MODES)


def _filter(
    slope: float | None, exclude: bool | None, antialias: bool | None, mode: str, like: str, coordinates: str
) -> tuple[float, bool, bool]:
    """Check ``cubic_coeff_a``, ``exclude_outside`` and ``antialias``. None becomes the library's choice."""
    filters, library = mode in FILTERS, CONVENTIONS[like]
    if slope is not None and mode != "cubic":
        raise check.no_effect("cubic_coeff_a", "mode='cubic'")
    if exclude is not None and check.flag("exclude_outside", exclude) and not filters:
        raise check.no_effect("exclude_outside", _FILTERING)
    if antialias is None:
        antialias = mode in library.antialiased
    elif not check.flag("antialias", antialias) and mode == "area":
        raise check.no_effect("antialias", _FILTERING)
    elif antialias and mode in ("nearest", "label"):
        raise ValueError(f"antialias goes with {_FILTERING}, not with {mode!r}")
    antialias = filters and bool(antialias)
    as_pillow = mode in library.as_pillow or (antialias and library.antialiases_as_pillow)
    as_pillow = as_pillow or (like == "tensorflow" and mode == "cubic" and coordinates == "half_pixel")
    slope = (-0.5 if as_pillow else -0.75) if slope is None else check.real("cubic_coeff_a", slope)
    return slope, as_pillow if exclude is None else bool(exclude), antialias


def _is_nhwc(data_format: str, shape: Sequence[int]) -> bool:
    """Say whether the last axis holds channels."""
    if check.choice("data_format", data_format, FORMATS) in ("NCHW", "NHWC"):
        return data_format == "NHWC"
    if len(shape) not in (2, 3):
        raise ValueError(
            f"data_format {data_format!r} is for one image, of 2 or 3 axes, but input has shape "
            f"{tuple(shape)}: for a batch, pass 'N{data_format}'"
        )
    return data_format == "HWC" and len(shape) == 3


def resize_call(
    framework: Framework, input: Array, options: Resize, nhwc: bool, elastic: bool = False
) -> Array:
    """Check the dtype, and return the ``Call`` that stands for the result. It views NHWC images as NCHW."""
    dtype = framework.dtype_name(input)
    if dtype.endswith("not dense") or dtype.startswith(("qint", "quint")):
        raise TypeError(f"input must be a dense array that is not quantised, got {dtype}")
    if options.mode == "label":
        if dtype != "bool" and dtype not in check.INTEGERS:
            raise TypeError(f"input must hold integers or bool for mode 'label', got {dtype}")
    elif options.mode != "nearest" and dtype not in check.FLOATS and dtype not in INTEGERS:
        raise TypeError(
            f"input must have a dtype among {(*check.FLOATS, *INTEGERS)}, except for nearest and "
            f"label, got {dtype}"
        )
    check.unmasked("input", input)
    if framework.NAME == "jax":
        options = _without_symbolic_axes(input.shape, options)
    as_nchw = nhwc and input.ndim == 4
    axes = tuple([(0, 2, 3, 1)[axis] for axis in options.axes]) if as_nchw else options.axes
    like = options.like
    if options.mode == "nearest" and f"{like}_{dtype}" in CONVENTIONS:
        like = f"{like}_{dtype}"
    if as_nchw or like != options.like:
        fields: Any = [axes, *[*options][1:-1], like]  # PyTorch 2.6 cannot trace a named tuple's slice
        options = Resize(*fields)
    return Call(framework, OPERATOR, (input,), options, as_nchw, False, "fixed size" if elastic else "")


def _without_symbolic_axes(shape: Sequence[object], options: Resize) -> Resize:
    """Drop the axes whose length is symbolic under ``jax.export``, and check that they stay as they are."""
    wanted: Sequence[object] = options.sizes or [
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
    name: str, value: object, shape: Sequence[int], axes: Sequence[int], like: str, mode: str
) -> tuple[int, ...]:
    """Return one new length for each axis. An empty axis stays empty."""
    sizes, may_be_zero = [], mode in CONVENTIONS[like].may_empty
    for axis, size in zip(axes, _each_axis(name, value, len(axes))):  # noqa: B905
        empty = shape[axis] == 0
        sizes.append(check.integer(name, size, 0 if empty or may_be_zero else 1))
        if empty and sizes[-1] != 0:
            raise ValueError(f"{name} asks for length {size} from an empty axis of input {tuple(shape)}")
    return tuple(sizes)


def checked_scales(name: str, value: object, count: int) -> tuple[float, ...]:
    scales = tuple([check.real(name, scale) for scale in _each_axis(name, value, count)])
    if any(scale <= 0 for scale in scales):
        raise ValueError(f"{name} must be above 0, got {value!r}")
    return scales


def _each_axis(name: str, value: object, count: int) -> Sequence[object]:
    if not check.is_sequence(value):
        return [value] * count
    if len(value) != count:
        raise ValueError(f"{name} must have {count} values, one for each resized axis, got {value!r}")
    return value


def _axes(axes: object, sizes: object, scales: object, shape: Sequence[int], nhwc: bool) -> tuple[int, ...]:
    if (sizes is None) == (scales is None):
        raise ValueError("give exactly one of sizes and scales")
    name, given = ("sizes", sizes) if scales is None else ("scales", scales)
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


def _roi(roi: object, count: int) -> tuple[float, ...]:
    if not check.is_sequence(roi) or len(roi) != 2 * count:
        raise ValueError(
            f"roi must have {2 * count} values for 'tf_crop_and_resize', all starts and then all ends, "
            f"got {roi!r}"
        )
    return tuple([check.real("roi", side) for side in roi])
