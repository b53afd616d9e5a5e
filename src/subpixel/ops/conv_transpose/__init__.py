"""Transposed convolution."""

from collections.abc import Sequence
from typing import Literal, get_args

from subpixel.core.annotations import ArrayT, DataFormat, NDArray
from subpixel.core.call import Framework
from subpixel.core.record import Array
from subpixel.core.window import same_padding
from subpixel.frameworks import adapters
from subpixel.ops import arguments as check
from subpixel.ops.arguments import IntOrPair, Padding
from subpixel.ops.conv_transpose.record import OPERATOR, ConvTranspose, transposed_size
from subpixel.ops.public import deferred, kernel_first, other_format, public

_LowerCaseName = Literal["valid", "same", "same_upper", "same_lower"]
PaddingName = Literal[_LowerCaseName, "VALID", "SAME", "SAME_UPPER", "SAME_LOWER"]
NAMED_PADDINGS = get_args(_LowerCaseName)


@public(
    other_format,
    kernel_first((2, 3, 0, 1), ", and flip Flax's along both spatial axes"),
    scripted=f"{__name__}.host:scriptable",
)
def conv_transpose2d(
    input: ArrayT | NDArray,
    weight: ArrayT | NDArray,
    bias: ArrayT | NDArray | None = None,
    stride: IntOrPair = 1,
    padding: Padding | PaddingName = 0,
    output_padding: IntOrPair = 0,
    groups: int = 1,
    dilation: IntOrPair = 1,
    *,
    output_size: IntOrPair | None = None,
    data_format: DataFormat = "NCHW",
) -> ArrayT:
    """Spread every input pixel over a window of the output: the adjoint of a convolution.

    Per axis, with input length n, kernel length k and paddings p0 and p1:

    1. Input index i and tap j add ``input[i]·weight[j]`` at ``i·stride + j·dilation − p0``.
    2. The result's length is ``base = (n − 1)·stride + dilation·(k − 1) + 1 − p0 − p1``, plus
       ``output_padding`` at the high end.
    3. ``bias`` is added everywhere.

    >>> sp.conv_transpose2d(np.ones((1, 4, 5, 5)), np.ones((4, 2, 3, 3)), stride=2).shape
    (1, 2, 11, 11)

    Args:
        input: (N, C, H, W), or one image without N. Complex and int64 tensors go to PyTorch's kernel.
        weight: (C, O/groups, kh, kw), in either data format.
        bias: (O,).
        stride, dilation: an int or (h, w).
        padding: an int, (h, w), (top, bottom, left, right), ((top, bottom), (left, right)), one pair
            for each of the four axes, or a name in any letter case. ``"valid"`` is 0.
            ``"same_upper"`` and ``"same_lower"`` (ONNX's) give n·stride, cropping an odd remainder
            at the high or the low end. ``"same"`` is Paddle's: the padding that a forward
            convolution of length n would take. It allows no dilation.
        output_padding: below the larger of stride and dilation.
        groups: a divisor of C.
        output_size: in place of ``output_padding``, from base up to but excluding base + stride.
        data_format: ``"NCHW"`` or ``"NHWC"``, for input and the result.

    Returns:
        (N, O, Ho, Wo), with the kind, dtype and memory layout of ``input``.
    """
    framework = adapters.of("input", input, (weight, bias))
    only_for_pytorch = _needs_pytorch(framework, input, weight, bias)
    if not only_for_pytorch:
        check.float_arrays({"input": input, "weight": weight}, {"bias": bias})
    nhwc, unbatched = check.is_nhwc(data_format), input.ndim == 3
    _, channels, *size = check.image("input", input[None] if unbatched else input, nhwc)
    groups = check.integer("groups", groups, 1)
    check.has_pixels(*size)
    _check_shapes(channels, weight, bias, groups)
    kernel = weight.shape[2:]

    stride, dilation = check.pair("stride", stride), check.pair("dilation", dilation)
    extra = check.pair("output_padding", output_padding, 0)
    if output_size is not None and extra != (0, 0):
        raise ValueError("give either output_size or output_padding, not both")
    form = padding_form(padding, nhwc)
    check_dilation(dilation, form)
    limits = max(stride[0], dilation[0]), max(stride[1], dilation[1])
    if extra[0] >= limits[0] or extra[1] >= limits[1]:
        raise ValueError(
            f"output_padding must be from 0 to {(limits[0] - 1, limits[1] - 1)}, "
            f"below the larger of stride and dilation, got {extra}"
        )
    if isinstance(form, str):
        top, bottom = _named_padding(form, size[0], kernel[0], stride[0], dilation[0], extra[0])
        left, right = _named_padding(form, size[1], kernel[1], stride[1], dilation[1], extra[1])
    else:
        top, bottom, left, right = form

    base = transposed_size(size, kernel, ConvTranspose(stride, (top, bottom, left, right), dilation, groups))
    if output_size is not None:
        extra = _extra_for(check.pair("output_size", output_size), base, stride)
    if base[0] + extra[0] < 1 or base[1] + extra[1] < 1:
        raise ValueError(
            f"padding {(top, bottom, left, right)} crops the whole result for input of size {tuple(size)}"
        )
    options = ConvTranspose(stride, (top, bottom - extra[0], left, right - extra[1]), dilation, groups)
    call = deferred(framework, OPERATOR, (input, weight, bias), options, nhwc, unbatched)
    if only_for_pytorch:
        from subpixel.ops.conv_transpose.host import forward

        return call.to_user(forward(call.from_user(input), call.arrays[1], call.arrays[2], options))
    return call


def _needs_pytorch(framework: Framework, input: Array, *parameters: Array | None) -> bool:
    """Say whether these are tensors of a kind that PyTorch's function takes and our kernels do not."""
    if framework.NAME != "torch":
        return False
    dtype = framework.dtype_name(input)
    return (dtype.startswith("complex") or dtype == "int64" or framework.is_special(input)) and all(
        array is None or (framework.accepts(array) and array.dtype == input.dtype) for array in parameters
    )


def padding_form(padding: object, nhwc: bool) -> str | tuple[int, ...]:
    """Return ``padding`` as a lower-case name that depends on the sizes, or as its four sides."""
    if isinstance(padding, str):
        name = check.choice("padding", padding.lower(), NAMED_PADDINGS)
        return (0, 0, 0, 0) if name == "valid" else name
    if check.is_sequence(padding) and len(padding) == 4 and all(check.is_sequence(p) for p in padding):
        unpadded = (padding[0], padding[3]) if nhwc else (padding[0], padding[1])
        if any(tuple(sides) != (0, 0) for sides in unpadded):
            raise ValueError(f"padding must be (0, 0) on the batch and channel axes, got {padding!r}")
        padding = padding[1:3] if nhwc else padding[2:]
    return check.padding(padding)


def check_dilation(dilation: tuple[int, int], padding: str | tuple[int, ...]) -> None:
    """Refuse a dilation with ``"same"``, since that rule is Paddle's and Paddle ignores the dilation."""
    if isinstance(padding, str) and padding == "same" and dilation != (1, 1):
        raise check.no_effect(f"dilation {dilation}", "any padding but 'same', such as 'same_upper'")


def _named_padding(name: str, n: int, kernel: int, stride: int, dilation: int, extra: int) -> tuple[int, int]:
    if name == "same":
        return same_padding(n, kernel, stride)
    total = extra + dilation * (kernel - 1) + 1 - stride
    if total < 0:  # a kernel shorter than the stride: extend the high end, as TensorFlow does
        return 0, total
    half = total // 2
    return (total - half, half) if name == "same_lower" else (half, total - half)


def _extra_for(wanted: Sequence[int], base: Sequence[int], stride: Sequence[int]) -> tuple[int, int]:
    extra = wanted[0] - base[0], wanted[1] - base[1]
    if not (0 <= extra[0] < stride[0] and 0 <= extra[1] < stride[1]):
        largest = base[0] + stride[0] - 1, base[1] + stride[1] - 1
        raise ValueError(f"output_size must be from {tuple(base)} to {largest}, got {tuple(wanted)}")
    return extra


def _check_shapes(channels: int, weight: Array, bias: Array | None, groups: int) -> None:
    check.rank("weight", weight, 4, "C, O/groups, kh, kw")
    if any(length == 0 for length in weight.shape):
        raise ValueError(f"weight must not be empty, got shape {tuple(weight.shape)}")
    check.shape("weight", weight, (channels, *weight.shape[1:]), "the channels of input come first")
    if channels % groups != 0:
        raise ValueError(f"groups must be a divisor of the {channels} channels of input, got {groups}")
    if bias is not None:
        check.shape("bias", bias, (weight.shape[1] * groups,), "one value an output channel")
