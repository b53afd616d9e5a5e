"""Deformable convolution, v1 and v2, along one, two or three axes."""

import math
from collections.abc import Sequence
from typing import Literal, get_args

from subpixel.core.annotations import ArrayT, DataFormat, NDArray
from subpixel.core.call import Call
from subpixel.core.record import Array
from subpixel.core.window import conv_size
from subpixel.ops import arguments as check
from subpixel.ops.arguments import IntOrPair, Padding, PaddingName
from subpixel.ops.deform_conv.record import RECORDS, DeformConv
from subpixel.ops.public import forgotten_padding, kernel_first, other_format, public

Convention = Literal["torchvision", "mmcv", "mxnet"]
CONVENTIONS = get_args(Convention)
_WEIGHTS = {1: "O, C/groups, k", 2: "O, C/groups, kh, kw", 3: "O, C/groups, kd, kh, kw"}


@public(forgotten_padding, other_format, kernel_first((3, 2, 0, 1)), scripted="torchvision.ops:deform_conv2d")
def deform_conv2d(
    input: ArrayT | NDArray,
    offset: ArrayT | NDArray,
    weight: ArrayT | NDArray,
    bias: ArrayT | NDArray | None = None,
    stride: IntOrPair = 1,
    padding: Padding | PaddingName = 0,
    dilation: IntOrPair = 1,
    mask: ArrayT | NDArray | None = None,
    *,
    convention: Convention = "torchvision",
    data_format: DataFormat = "NCHW",
) -> ArrayT:
    """Convolve ``input`` with a kernel whose taps move by ``offset`` at every output pixel.

    With G weight groups, D offset groups and K = kh·kw taps (G and D follow from the shapes):

    1. Tap (i, j) of output pixel (oy, ox) lies at ``y = oy·stride − top + i·dilation + dy``, and x
       alike. For offset group d, dy is channel ``2·(d·K + i·kw + j)`` of ``offset`` and dx the next.
    2. The input is sampled there bilinearly. Pixels outside the image count as 0.
    3. The sample is multiplied by channel ``d·K + i·kw + j`` of ``mask``.
    4. The samples are summed with ``weight`` as in a grouped convolution, and ``bias`` is added.

    >>> image, offset, weight = np.ones((1, 4, 8, 8)), np.zeros((1, 18, 8, 8)), np.ones((6, 4, 3, 3))
    >>> sp.deform_conv2d(image, offset, weight, padding=1).shape
    (1, 6, 8, 8)

    Args:
        input: (N, C, H, W).
        offset: (N, 2·D·K, Ho, Wo), in input pixels.
        weight: (O, C/G, kh, kw), in either data format.
        bias: (O,).
        stride, dilation: an int or (h, w).
        padding: an int, (h, w), (top, bottom, left, right), ((top, bottom), (left, right)), ``"valid"``
            for 0, or ``"same"`` for a result of ceil(n / stride), with an odd remainder at the high end.
        mask: (N, D·K, Ho, Wo), used as given: apply any sigmoid first.
        convention: the border rule. ``"torchvision"`` and ``"mmcv"`` (also Paddle's) give the same
            values; at a coordinate of exactly −1 the first takes the slope from the right and the
            second takes 0. ``"mxnet"`` is MXNet's v1 rule: 0 outside [0, n), and the edge pixel's
            full value from n − 1 to n.
        data_format: ``"NCHW"`` or ``"NHWC"``, for input, offset, mask and the result.

    Returns:
        (N, O, Ho, Wo), with the kind, dtype and memory layout of ``input``.
    """
    return _call(2, input, offset, weight, bias, stride, padding, dilation, mask, convention, data_format)


@public(forgotten_padding, other_format, kernel_first((2, 1, 0)))
def deform_conv1d(
    input: ArrayT | NDArray,
    offset: ArrayT | NDArray,
    weight: ArrayT | NDArray,
    bias: ArrayT | NDArray | None = None,
    stride: int | Sequence[int] = 1,
    padding: Padding | PaddingName = 0,
    dilation: int | Sequence[int] = 1,
    mask: ArrayT | NDArray | None = None,
    *,
    convention: Convention = "torchvision",
    data_format: DataFormat = "NCHW",
) -> ArrayT:
    """:func:`deform_conv2d` along one axis, with D offset groups and G weight groups.

    Tap i of output o reads the input linearly at ``o·stride − left + i·dilation + offset[n, d·k + i, o]``.

    >>> sp.deform_conv1d(np.array([[[2.0, 4.0]]]), np.full((1, 1, 2), 0.5), np.ones((1, 1, 1)))
    array([[[3., 2.]]])

    Args:
        input: (N, C, L).
        offset: (N, D·k, Lo), in input pixels.
        weight: (O, C/G, k), in either data format. ``"NHWC"`` puts the channels of other arrays last.
        stride, dilation: an int or (int,).
        padding: an int, (int,), (left, right), ``"valid"`` or ``"same"``.
        mask: (N, D·k, Lo), used as given.
        bias, convention, data_format: as for :func:`deform_conv2d`.

    Returns:
        (N, O, Lo), with the kind, dtype and memory layout of ``input``.
    """
    return _call(1, input, offset, weight, bias, stride, padding, dilation, mask, convention, data_format)


@public(forgotten_padding, other_format, kernel_first((4, 3, 0, 1, 2)))
def deform_conv3d(
    input: ArrayT | NDArray,
    offset: ArrayT | NDArray,
    weight: ArrayT | NDArray,
    bias: ArrayT | NDArray | None = None,
    stride: int | Sequence[int] = 1,
    padding: Padding | PaddingName = 0,
    dilation: int | Sequence[int] = 1,
    mask: ArrayT | NDArray | None = None,
    *,
    convention: Convention = "torchvision",
    data_format: DataFormat = "NCHW",
) -> ArrayT:
    """:func:`deform_conv2d` along three axes, with D offset groups and G weight groups.

    The K = kd·kh·kw taps are in row-major order. For offset group d, tap t moves by channels
    ``3·(d·K + t)`` and the next two of ``offset``, which are (dz, dy, dx), and reads the input trilinearly.

    >>> sp.deform_conv3d(np.ones((1, 1, 4, 4, 4)), np.zeros((1, 24, 3, 3, 3)), np.ones((5, 1, 2, 2, 2))).shape
    (1, 5, 3, 3, 3)

    Args:
        input: (N, C, Z, H, W).
        offset: (N, 3·D·K, Zo, Ho, Wo), in input pixels.
        weight: (O, C/G, kd, kh, kw), in either data format. ``"NHWC"`` puts other arrays' channels last.
        stride, dilation: an int or (d, h, w).
        padding: an int, (d, h, w), (front, back, top, bottom, left, right), those as three pairs,
            ``"valid"`` or ``"same"``.
        mask: (N, D·K, Zo, Ho, Wo), used as given.
        bias, convention, data_format: as for :func:`deform_conv2d`.

    Returns:
        (N, O, Zo, Ho, Wo), with the kind, dtype and memory layout of ``input``.
    """
    return _call(3, input, offset, weight, bias, stride, padding, dilation, mask, convention, data_format)


FUNCTIONS = {1: deform_conv1d, 2: deform_conv2d, 3: deform_conv3d}


def _call(
    rank: int, input: Array, offset: Array, weight: Array, bias: Array | None, stride: object,
    padding: object, dilation: object, mask: Array | None, convention: str, data_format: str,
) -> Array:  # fmt: skip
    """Check the arguments at any rank, and return the ``Call`` that stands for the result."""
    framework = check.float_arrays(
        {"input": input, "offset": offset, "weight": weight}, {"bias": bias, "mask": mask}
    )
    nhwc = check.is_nhwc(data_format)
    batch, channels, *lengths = check.image("input", input, nhwc, rank)
    check.has_pixels(*lengths)
    _check_weight(weight, channels, rank)
    if bias is not None:
        check.shape("bias", bias, (weight.shape[0],), "one value an output channel")

    kernel = tuple(weight.shape)[2:]
    stride, dilation = check.per_axis("stride", stride, rank), check.per_axis("dilation", dilation, rank)
    sides = check.window_padding(padding, lengths, kernel, stride, dilation)
    options = DeformConv(stride, sides, dilation, check.choice("convention", convention, CONVENTIONS))
    size = conv_size(lengths, kernel, options)
    check.window_fits(lengths, kernel, size, options)

    def per_pixel(count: int) -> tuple[int, ...]:
        return (batch, *size, count) if nhwc else (batch, count, *size)

    taps = math.prod(kernel)
    groups = max(check.image("offset", offset, nhwc, rank)[1] // (rank * taps), 1)
    expected = per_pixel(rank * groups * taps)
    check.shape("offset", offset, expected, "a channel for each offset group, tap and axis")
    if channels % groups != 0:
        raise ValueError(
            f"offset of shape {tuple(offset.shape)} has {groups} offset groups, "
            f"expected a divisor of the {channels} channels of input"
        )
    if mask is not None:
        check.shape("mask", mask, per_pixel(groups * taps), "a channel for each offset group and tap")
    return Call(framework, RECORDS[rank], (input, offset, mask, weight, bias), options, nhwc)


def _check_weight(weight: Array, channels: int, rank: int) -> None:
    check.rank("weight", weight, rank + 2, _WEIGHTS[rank])
    shape = tuple(weight.shape)
    if math.prod(shape) == 0:
        raise ValueError(f"weight must not be empty, got shape {shape}")
    if channels == 0 or channels % shape[1] != 0:
        raise ValueError(
            f"input has {channels} channels, expected groups × {shape[1]} for weight of shape {shape}"
        )
    groups = channels // shape[1]
    if shape[0] % groups != 0:
        raise ValueError(
            f"weight of shape {shape} has {shape[0]} output channels, "
            f"expected a multiple of its {groups} groups"
        )
