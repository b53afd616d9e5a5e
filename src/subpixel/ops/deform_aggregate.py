"""Deformable aggregation, the core of DCNv3 and DCNv4."""

from subpixel.frameworks import Array
from subpixel.geometry.options import DeformAggregate
from subpixel.geometry.window import conv_size
from subpixel.ops import arguments as check
from subpixel.ops.arguments import IntOrPair, Padding
from subpixel.ops.call import Call


def deform_aggregate(
    input: Array,
    offset: Array,
    mask: Array,
    kernel_size: IntOrPair,
    stride: IntOrPair = 1,
    padding: Padding = 0,
    dilation: IntOrPair = 1,
    *,
    offset_scale: float = 1.0,
    remove_center: bool = False,
    data_format: str = "NHWC",
) -> Array:
    """Sum weighted samples around each pixel, with weights and offsets per pixel and group.

    With G groups (they follow from the shapes) and K = kh·kw taps, one fewer with ``remove_center``:

    1. Taps are numbered column by column. With ``c = dilation·(kw − 1) // 2``, the tap in column j
       lies at ``x = ox·stride − left + c + offset_scale·(j·dilation − c + dx)``, and y alike.
    2. The group's channels are sampled there bilinearly. Pixels outside the image count as 0.
    3. The K samples are summed with ``mask``.

    Args:
        input: (N, H, W, C), with C a multiple of G.
        offset: (N, Ho, Wo, G·K·2), as (dx, dy) for each group and tap.
        mask: (N, Ho, Wo, G·K), used as given: DCNv3 applies a softmax first, DCNv4 does not.
        kernel_size: an int or (kh, kw).
        stride: an int or (h, w).
        padding: an int, (h, w), (top, bottom, left, right) or ((top, bottom), (left, right)).
        dilation: an int or (h, w).
        offset_scale: stretches the offsets and the regular grid about the window's centre.
        remove_center: leave out tap (kh // 2, kw // 2).
        data_format: ``"NHWC"`` or ``"NCHW"``, for input, offset, mask and the result.

    Returns:
        (N, Ho, Wo, C), with the kind, dtype and memory layout of ``input``.
    """
    return bind(
        input, offset, mask, kernel_size, stride, padding, dilation, offset_scale, remove_center, data_format
    ).run()


def bind(
    input: Array,
    offset: Array,
    mask: Array,
    kernel_size: IntOrPair,
    stride: IntOrPair,
    padding: Padding,
    dilation: IntOrPair,
    offset_scale: float,
    remove_center: bool,
    data_format: str,
) -> Call:
    framework = check.float_arrays({"input": input, "offset": offset, "mask": mask})
    nhwc = check.is_nhwc(data_format)
    options = DeformAggregate(
        check.pair("kernel_size", kernel_size),
        check.pair("stride", stride),
        check.padding(padding),
        check.pair("dilation", dilation),
        check.real("offset_scale", offset_scale),
        check.flag("remove_center", remove_center),
    )
    taps = options.kernel_size[0] * options.kernel_size[1] - int(options.remove_center)
    if taps == 0:
        raise ValueError("remove_center leaves no tap of a kernel_size of 1")
    input = check.image(framework, "input", input, nhwc)
    batch, channels, height, width = input.shape
    size = conv_size((height, width), options.kernel_size, options)
    check.window_fits((height, width), options.kernel_size, size, options)

    def per_pixel(count: int) -> tuple[int, ...]:
        return (batch, *size, count) if nhwc else (batch, count, *size)

    moved_mask = check.image(framework, "mask", mask, nhwc)
    groups = max(moved_mask.shape[1] // taps, 1)
    check.shape("mask", mask, per_pixel(groups * taps), "one channel for each group and tap")
    check.shape("offset", offset, per_pixel(2 * groups * taps), "two channels for each channel of mask")
    if channels % groups != 0:
        raise ValueError(
            f"mask of shape {tuple(mask.shape)} has {groups} groups, "
            f"expected a divisor of the {channels} channels of input"
        )
    arrays = {"input": input, "offset": check.image(framework, "offset", offset, nhwc), "mask": moved_mask}
    moved = ("input", "offset", "mask", "output") if nhwc else ()
    return Call(framework, "deform_aggregate", arrays, options, moved)
