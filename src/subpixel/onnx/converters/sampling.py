"""The operators that run on subpixel's own."""

import functools
from typing import Any, Literal

import torch
from torch import Tensor

from subpixel.onnx.converters.shapes import pad_constant
from subpixel.onnx.converters.table import Fixed, Floats, Ints, NodeFacts, converts
from subpixel.onnx.converters.widening import blend, in_float32
from subpixel.onnx.converters.windows import AutoPad, Window, at_most, kernel_of
from subpixel.onnx.sizes import is_known
from subpixel.ops.conv_transpose import conv_transpose2d
from subpixel.ops.deform_conv import FUNCTIONS as DEFORM_CONVS
from subpixel.ops.resize import CoordinateMode, NearestMode, Policy, resize
from subpixel.ops.resize.interpolate import interpolate
from subpixel.ops.roi_align import roi_align
from subpixel.ops.roi_align.checks import Mode


def _resized(x: Tensor, **options: Any) -> Tensor:
    """Call :func:`subpixel.resize` on a tensor of any element type."""

    def function(values: Tensor) -> Tensor:
        return resize(values, data_format="NCHW", **options)

    return function(x) if options["mode"] == "nearest" else blend(function, x)


@converts("Upsample")
def upsample(x: Tensor, scales: Floats, *, mode: Literal["nearest", "linear"]) -> Tensor:
    """Run Upsample, or Resize of opset 10. The standard gives no coordinate rule; this is ONNX Runtime's."""
    if len(scales) != x.ndim:
        raise ValueError(f"scales must have one entry for each of the {x.ndim} axes, got {scales}")
    rule: dict[str, object] = {"mode": mode, "coordinate_transformation_mode": "asymmetric"}
    if mode == "linear":
        return _resized(x, scales=scales, axes=list(range(x.ndim)), **rule)
    for rounding, axes in (
        ("ceil", [axis for axis, scale in enumerate(scales) if not scale >= 1]),
        ("floor", [axis for axis, scale in enumerate(scales) if scale > 1]),
    ):
        if axes:
            x = _resized(x, scales=[scales[axis] for axis in axes], axes=axes, nearest_mode=rounding, **rule)
    return x


def _resize_objection(node: NodeFacts) -> str | None:
    return "mode='cubic' before opset 11" if node["mode"] == "cubic" and node["opset"] < 11 else None


@converts("Resize", objection=_resize_objection)
def resize_node(
    x: Tensor,
    roi: Floats | None = None,
    scales: Floats | None = None,
    sizes: Ints | None = None,
    *,
    mode: Literal["nearest", "linear", "cubic"],
    antialias: int = 0,
    axes: Ints | None = None,
    coordinate_transformation_mode: CoordinateMode = "half_pixel",
    cubic_coeff_a: float = -0.75,
    exclude_outside: int = 0,
    extrapolation_value: float = 0.0,
    keep_aspect_ratio_policy: Policy = "stretch",
    nearest_mode: NearestMode = "round_prefer_floor",
    opset: int,
) -> Tensor:
    if opset < 11:  # the second input is the scales
        return upsample(x, roi or [], mode="nearest" if mode == "nearest" else "linear")
    # The standard lets a node hold options that have no effect. Our operator refuses those.
    axes = axes or list(range(x.ndim))
    options: dict[str, object] = {"coordinate_transformation_mode": coordinate_transformation_mode}
    if mode == "nearest":
        options.update(nearest_mode=nearest_mode)
    elif antialias:
        options.update(antialias=True)
    if exclude_outside and (mode == "cubic" or "antialias" in options):
        options.update(exclude_outside=True)
    if mode == "cubic":
        options.update(cubic_coeff_a=cubic_coeff_a)
    if coordinate_transformation_mode == "tf_crop_and_resize":
        whole = [0.0] * len(axes) + [1.0] * len(axes)
        options.update(roi=roi or whole, extrapolation_value=extrapolation_value)
    if sizes:
        options.update(keep_aspect_ratio_policy=keep_aspect_ratio_policy)
    return _resized(x, sizes=sizes or None, scales=scales or None, axes=axes, mode=mode, **options)


@converts("mmdeploy.AdaptiveAvgPool2d")
def adaptive_average(x: Tensor, size: Ints) -> Tensor:
    return interpolate(x, size, mode="area")


@converts("RoiAlign")
def roi_align_node(
    x: Tensor,
    rois: Fixed,
    batch_indices: Fixed,
    *,
    # Opset 10 lacks this attribute and is unaligned; later ones default to "half_pixel".
    coordinate_transformation_mode: Literal["half_pixel", "output_half_pixel"] = "output_half_pixel",
    mode: Literal["avg", "max"],
    output_height: int,
    output_width: int,
    sampling_ratio: int,
    spatial_scale: float,
) -> Tensor:
    dtype = torch.promote_types(rois.dtype, torch.float32)
    boxes = torch.cat([batch_indices[:, None].to(dtype), rois.to(dtype)], 1)
    aligned, size = coordinate_transformation_mode == "half_pixel", (output_height, output_width)
    pooling: Mode = "onnx_max" if mode == "max" else mode
    return pool_boxes(x, boxes, size, spatial_scale, sampling_ratio, aligned, pooling)


def pool_boxes(
    x: Tensor, boxes: Tensor, size: tuple[int, int], scale: float, ratio: int, aligned: int, mode: Mode
) -> Tensor:
    """Run RoI Align on (K, 5) boxes, each of which starts with its image's index."""
    return roi_align(x, boxes, size, scale, ratio, bool(aligned), mode=mode, data_format="NCHW")


def _one_row_high(window: Window) -> Window:
    """Turn a 1-D window into a 2-D one that is one row high."""
    return Window(*([first, *rest] for first, rest in zip((1, 1, 1, 0, 0), window, strict=True)))


def _sides(window: Window) -> list[tuple[int, int]]:
    return list(zip(window.begins, window.ends, strict=True))


@converts("DeformConv", objection=at_most(3))
def deform_conv(
    x: Tensor,
    weight: Tensor,
    offset: Tensor,
    bias: Tensor | None = None,
    mask: Tensor | None = None,
    *,
    dilations: Ints | None = None,
    group: int,
    kernel_shape: Ints | None = None,
    offset_group: int,
    pads: Ints | None = None,
    strides: Ints | None = None,
) -> Tensor:
    window, rank = Window.of(kernel_of(weight, kernel_shape), strides, dilations, pads), weight.ndim - 2
    if rank not in DEFORM_CONVS:
        raise NotImplementedError(f"DeformConv over {rank} spatial axes is not supported")
    if x.shape[1] != group * weight.shape[1] or offset.shape[1] != offset_group * rank * weight[0, 0].numel():
        raise ValueError(
            f"group={group} and offset_group={offset_group} contradict the shapes of input "
            f"{tuple(x.shape)}, weight {tuple(weight.shape)} and offset {tuple(offset.shape)}"
        )
    return DEFORM_CONVS[rank](
        x, offset, weight, bias, window.strides, _sides(window), window.dilations, mask, data_format="NCHW"
    )


@converts("ConvTranspose", objection=at_most(3))
def conv_transpose(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    auto_pad: AutoPad,
    dilations: Ints | None = None,
    group: int,
    kernel_shape: Ints | None = None,
    output_padding: Ints | None = None,
    output_shape: Ints | None = None,
    pads: Ints | None = None,
    strides: Ints | None = None,
) -> Tensor:
    pads = None if auto_pad == "VALID" else pads
    window = Window.of(kernel_of(weight, kernel_shape), strides, dilations, pads)
    rank = len(window.kernel)
    extra = output_padding or [0] * rank
    # By how much the unpadded result is longer than n·stride.
    totals = [span + more - s for span, more, s in zip(window.spans, extra, window.strides, strict=True)]
    if output_shape:
        lengths = zip(totals, x.shape[2:], window.strides, output_shape[-rank:], strict=True)
        window = window.padded_by([total + n * stride - m for total, n, stride, m in lengths], auto_pad)
    elif auto_pad.startswith("SAME"):
        window = window.padded_by(totals, auto_pad)
    window = window._replace(ends=[end - more for end, more in zip(window.ends, extra, strict=True)])
    if rank == 1:
        return _transpose(x[:, :, None], weight[:, :, None], bias, _one_row_high(window), group)[:, :, 0]
    return _transpose(x, weight, bias, window, group)


@converts("com.microsoft.ConvTransposeWithDynamicPads", objection=at_most(3))
def conv_transpose_with_pads(
    x: Tensor,
    weight: Tensor,
    pads: Ints | None = None,
    bias: Tensor | None = None,
    *,
    auto_pad: AutoPad = "NOTSET",
    dilations: Ints | None = None,
    group: int = 1,
    kernel_shape: Ints | None = None,
    output_padding: Ints | None = None,
    strides: Ints | None = None,
) -> Tensor:
    return conv_transpose(
        x, weight, bias, auto_pad=auto_pad, dilations=dilations, group=group, kernel_shape=kernel_shape,
        output_padding=output_padding, pads=pads, strides=strides,
    )  # fmt: skip


def _transpose(x: Tensor, weight: Tensor, bias: Tensor | None, window: Window, groups: int) -> Tensor:
    """Run a transposed convolution in which a negative high padding extends the result."""
    strides, dilations = window.strides, window.dilations
    if x.ndim != 4 or not all(
        is_known(-end < stride) for end, stride in zip(window.ends, strides, strict=True)
    ):
        return _transpose_then_crop(x, weight, bias, window, groups)
    padding = [(begin, max(end, 0)) for begin, end in _sides(window)]
    extra = [max(-end, 0) for end in window.ends]
    return conv_transpose2d(x, weight, bias, strides, padding, extra, groups, dilations, data_format="NCHW")


@in_float32
def _transpose_then_crop(
    x: Tensor, weight: Tensor, bias: Tensor | None, window: Window, groups: int
) -> Tensor:
    ours = functools.partial(conv_transpose2d, data_format="NCHW")
    function = ours if x.ndim == 4 else window.function("conv_transpose")
    full = function(x, weight, None, window.strides, 0, 0, groups, window.dilations)
    result = pad_constant(full, [-begin for begin in window.begins], [-end for end in window.ends])
    return result if bias is None else result + bias.reshape(-1, *[1] * (x.ndim - 2))
