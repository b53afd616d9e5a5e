"""Deformable aggregation, the core of DCNv3 and DCNv4."""

from subpixel.core.annotations import ArrayT, DataFormat, NDArray
from subpixel.core.window import conv_size
from subpixel.ops import arguments as check
from subpixel.ops.arguments import IntOrPair, Padding, PaddingName
from subpixel.ops.deform_aggregate.record import OPERATOR, DeformAggregate
from subpixel.ops.public import deferred, forgotten_padding, other_format, public


@public(forgotten_padding, other_format)
def deform_aggregate(
    input: ArrayT | NDArray,
    offset: ArrayT | NDArray,
    mask: ArrayT | NDArray | None,
    kernel_size: IntOrPair,
    stride: IntOrPair = 1,
    padding: Padding | PaddingName = 0,
    dilation: IntOrPair = 1,
    *,
    offset_scale: float = 1.0,
    remove_center: bool = False,
    data_format: DataFormat = "NHWC",
) -> ArrayT:
    """Sum weighted samples around each pixel, with weights and offsets per pixel and group.

    With G groups (they follow from the shapes) and K = kh·kw taps, one fewer with ``remove_center``:

    1. Taps are numbered column by column. With ``c = dilation·(kw − 1) // 2``, the tap in column j
       lies at ``x = ox·stride − left + c + offset_scale·(j·dilation − c + dx)``, and y alike.
    2. The group's channels are sampled there bilinearly. Pixels outside the image count as 0.
    3. The K samples are summed with ``mask``.

    >>> sp.deform_aggregate(np.ones((1, 5, 5, 4)), np.zeros((1, 5, 5, 18)), None, 3, padding=1).shape
    (1, 5, 5, 4)

    Args:
        input: (N, H, W, C), with C a multiple of G.
        offset: (N, Ho, Wo, G·K·2), as (dx, dy) for each group and tap.
        mask: (N, Ho, Wo, G·K), used as given: DCNv3 applies a softmax first, DCNv4 does not. None
            stands for ones.
        kernel_size: an int or (kh, kw).
        stride, dilation: an int or (h, w).
        padding: an int, (h, w), (top, bottom, left, right), ((top, bottom), (left, right)), ``"valid"``
            for 0, or ``"same"`` for a result of ceil(n / stride), with an odd remainder at the high end.
        offset_scale: stretches the offsets and the regular grid about the window's centre.
        remove_center: leave out tap (kh // 2, kw // 2).
        data_format: ``"NHWC"`` or ``"NCHW"``, for input, offset, mask and the result.

    Returns:
        (N, Ho, Wo, C), with the kind, dtype and memory layout of ``input``.
    """
    framework = check.float_arrays({"input": input, "offset": offset}, {"mask": mask})
    nhwc = check.is_nhwc(data_format)
    batch, channels, height, width = check.image("input", input, nhwc)
    kernel = check.pair("kernel_size", kernel_size)
    stride, dilation = check.pair("stride", stride), check.pair("dilation", dilation)
    options = DeformAggregate(
        kernel_size=kernel,
        stride=stride,
        padding=check.window_padding(padding, (height, width), kernel, stride, dilation),
        dilation=dilation,
        offset_scale=check.real("offset_scale", offset_scale),
        remove_center=check.flag("remove_center", remove_center),
    )
    taps = kernel[0] * kernel[1] - int(options.remove_center)  # older torch.compile cannot read `.taps`
    if taps == 0:
        raise ValueError("remove_center leaves no tap of a kernel_size of 1")
    size = conv_size((height, width), kernel, options)
    check.window_fits((height, width), kernel, size, options)

    def per_pixel(count: int) -> tuple[int, ...]:
        return (batch, size[0], size[1], count) if nhwc else (batch, count, size[0], size[1])

    name, array, each = ("offset", offset, 2) if mask is None else ("mask", mask, 1)
    groups = max(check.image(name, array, nhwc)[1] // (each * taps), 1)
    if mask is not None:
        check.shape("mask", mask, per_pixel(groups * taps), "one channel for each group and tap")
    check.shape("offset", offset, per_pixel(2 * groups * taps), "two channels for each group and tap")
    if channels % groups != 0:
        raise ValueError(
            f"{name} of shape {tuple(array.shape)} has {groups} groups, "
            f"expected a divisor of the {channels} channels of input"
        )
    if mask is None:
        mask = framework.ones_like(offset[..., ::2] if nhwc else offset[:, ::2])
    return deferred(framework, OPERATOR, (input, offset, mask), options, nhwc)
