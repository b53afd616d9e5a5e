"""Deformable convolution, v1 and v2."""

from subpixel.core.call import Call
from subpixel.core.record import Array
from subpixel.core.window import conv_size
from subpixel.ops import arguments as check
from subpixel.ops.arguments import IntOrPair, Padding
from subpixel.ops.deform_conv.record import BORDERS, OPERATOR, DeformConv
from subpixel.ops.public import forgotten_padding, kernel_first, other_format, public

CONVENTIONS = tuple(BORDERS)


@public(forgotten_padding, other_format, kernel_first((3, 2, 0, 1)), scripted="torchvision.ops:deform_conv2d")
def deform_conv2d(
    input: Array,
    offset: Array,
    weight: Array,
    bias: Array | None = None,
    stride: IntOrPair = 1,
    padding: Padding | str = 0,
    dilation: IntOrPair = 1,
    mask: Array | None = None,
    *,
    convention: str = "torchvision",
    data_format: str = "NCHW",
) -> Array:
    """Convolve ``input`` with a kernel whose taps move by ``offset`` at every output pixel.

    With G weight groups, D offset groups and K = kh·kw taps (G and D follow from the shapes):

    1. Tap (i, j) of output pixel (oy, ox) lies at ``y = oy·stride − top + i·dilation + dy``, and x
       alike. For offset group d, dy is channel ``2·(d·K + i·kw + j)`` of ``offset`` and dx the next.
    2. The input is sampled there bilinearly. Pixels outside the image count as 0.
    3. The sample is multiplied by channel ``d·K + i·kw + j`` of ``mask``.
    4. The samples are summed with ``weight`` as in a grouped convolution, and ``bias`` is added.

    Args:
        input: (N, C, H, W).
        offset: (N, 2·D·K, Ho, Wo), in input pixels.
        weight: (O, C/G, kh, kw), in either data format.
        bias: (O,).
        stride: an int or (h, w).
        padding: an int, (h, w), (top, bottom, left, right), ((top, bottom), (left, right)), ``"valid"``
            for 0, or ``"same"`` for a result of ceil(n / stride), with an odd remainder at the high end.
        dilation: an int or (h, w).
        mask: (N, D·K, Ho, Wo), used as given: apply any sigmoid first.
        convention: the border rule. ``"torchvision"`` and ``"mmcv"`` (also Paddle's) give the same
            values; at a coordinate of exactly −1 the first takes the slope from the right and the
            second takes 0. ``"mxnet"`` is MXNet's v1 rule: 0 outside [0, n), and the edge pixel's
            full value from n − 1 to n.
        data_format: ``"NCHW"`` or ``"NHWC"``, for input, offset, mask and the result.

    Returns:
        (N, O, Ho, Wo), with the kind, dtype and memory layout of ``input``.
    """
    framework = check.float_arrays(
        {"input": input, "offset": offset, "weight": weight}, {"bias": bias, "mask": mask}
    )
    nhwc = check.is_nhwc(data_format)
    batch, channels, height, width = check.image("input", input, nhwc)
    check.has_pixels(height, width)
    _check_weight(weight, channels)
    if bias is not None:
        check.shape("bias", bias, (weight.shape[0],), "one value an output channel")

    kernel = weight.shape[2], weight.shape[3]
    stride, dilation = check.pair("stride", stride), check.pair("dilation", dilation)
    sides = check.window_padding(padding, (height, width), kernel, stride, dilation)
    options = DeformConv(stride, sides, dilation, check.choice("convention", convention, CONVENTIONS))
    size = conv_size((height, width), kernel, options)
    check.window_fits((height, width), kernel, size, options)

    def per_pixel(count: int) -> tuple[int, ...]:
        return (batch, *size, count) if nhwc else (batch, count, *size)

    taps = kernel[0] * kernel[1]
    groups = max(check.image("offset", offset, nhwc)[1] // (2 * taps), 1)
    check.shape("offset", offset, per_pixel(2 * groups * taps), "2·kh·kw channels an offset group")
    if channels % groups != 0:
        raise ValueError(
            f"offset of shape {tuple(offset.shape)} has {groups} offset groups, "
            f"expected a divisor of the {channels} channels of input"
        )
    if mask is not None:
        check.shape("mask", mask, per_pixel(groups * taps), "kh·kw channels an offset group")
    return Call(framework, OPERATOR, (input, offset, mask, weight, bias), options, nhwc)


def _check_weight(weight: Array, channels: int) -> None:
    check.rank("weight", weight, 4, "O, C/groups, kh, kw")
    if weight.shape[0] * weight.shape[1] * weight.shape[2] * weight.shape[3] == 0:
        raise ValueError(f"weight must not be empty, got shape {tuple(weight.shape)}")
    if channels == 0 or channels % weight.shape[1] != 0:
        raise ValueError(
            f"input has {channels} channels, expected groups × {weight.shape[1]} "
            f"for weight of shape {tuple(weight.shape)}"
        )
    groups = channels // weight.shape[1]
    if weight.shape[0] % groups != 0:
        raise ValueError(
            f"weight of shape {tuple(weight.shape)} has {weight.shape[0]} output channels, "
            f"expected a multiple of its {groups} groups"
        )
