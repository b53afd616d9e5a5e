"""What the stand-ins for optical flow share. As in compiled code, autocast has no effect."""

from collections.abc import Sequence

from torch import Tensor
from torch.nn import functional

from subpixel.compat.operators.tensors import crop
from subpixel.frameworks.torch.composite import without_autocast
from subpixel.ops import arguments as check
from subpixel.ops.arguments import IntOrPair
from subpixel.ops.correlate import Radius, correlate
from subpixel.ops.forward_warp import forward_warp


def cost_volume(
    a: Tensor, b: Tensor, centres: Tensor | None = None, *, radius: Radius, dilation: Sequence[int] | int = 1,
    groups: int = 1,
) -> Tensor:  # fmt: skip
    """Correlate, in the dtype of the arguments."""
    with without_autocast(a):
        return correlate(a, b, centres, radius=radius, dilation=dilation, groups=groups)


def splat(image: Tensor, flow: Tensor) -> Tensor:
    """Push each pixel along a flow of (N, 2, H, W), which has x first."""
    with without_autocast(image):
        return forward_warp(image, flow.flip(1)).contiguous()


def check_pair(input1: Tensor, input2: Tensor) -> tuple[int, ...]:
    """Check two batches of feature maps of one shape, and return that."""
    check.float_arrays({"input1": input1, "input2": input2})
    check.shape("input2", input2, check.image("input1", input1, False), "that of input1")
    return tuple(input1.shape)


def window_sums(
    volume: Tensor, start: Sequence[int], size: Sequence[int], kernel: Sequence[int], stride: Sequence[int],
    dilation: Sequence[int] = (1, 1),
) -> Tensor:  # fmt: skip
    """Sum each channel over ``size`` windows, the first of which begins at ``start``. Outside are zeros."""
    if min(size) < 1:
        raise ValueError(f"input1 is too small for this kernel and padding: the result would be {size}")
    spans = [(size[i] - 1) * stride[i] + (kernel[i] - 1) * dilation[i] + 1 for i in range(2)]
    volume, channels = crop(volume, start, spans), volume.shape[1]
    if tuple(kernel) == (1, 1):
        return volume[:, :, :: stride[0], :: stride[1]].contiguous()
    with without_autocast(volume):
        ones = volume.new_ones(channels, 1, *kernel)
        return functional.conv2d(volume, ones, None, stride, 0, dilation, channels).contiguous()


def spatial_correlation_sample(
    input1: Tensor, input2: Tensor, kernel_size: IntOrPair = 1, patch_size: IntOrPair = 1,
    stride: IntOrPair = 1, padding: IntOrPair = 0, dilation: IntOrPair = 1, dilation_patch: IntOrPair = 1,
) -> Tensor:  # fmt: skip
    """Sum products over the channels and a kernel, for each shift: (N, patch_h, patch_w, Ho, Wo)."""
    lengths = check_pair(input1, input2)[2:]
    kernel, patch = check.pair("kernel_size", kernel_size), check.pair("patch_size", patch_size)
    steps, pads = check.pair("stride", stride), check.pair("padding", padding, 0)
    gaps, shifts = check.pair("dilation", dilation), check.pair("dilation_patch", dilation_patch)
    size = [(lengths[i] + 2 * pads[i] - (kernel[i] - 1) * gaps[i] - 1) // steps[i] + 1 for i in range(2)]
    volume = cost_volume(input1, input2, radius=[((n - 1) // 2, n // 2) for n in patch], dilation=shifts)
    sums = window_sums(volume, [-pad for pad in pads], size, kernel, steps, gaps)
    return sums.view(len(sums), *patch, *size)


def sample_by_numbers(input1: Tensor, input2: Tensor, *numbers: int) -> Tensor:
    """Do the same, given (h, w) of the kernel, patch, padding, dilation, the patch's dilation, and stride."""
    if len(numbers) != 12:
        raise TypeError(f"expected 12 numbers after the tensors, got {len(numbers)}")
    kernel, patch, padding, dilation, dilation_patch, stride = [numbers[i : i + 2] for i in range(0, 12, 2)]
    return spatial_correlation_sample(
        input1, input2, kernel, patch, stride, padding, dilation, dilation_patch
    )
