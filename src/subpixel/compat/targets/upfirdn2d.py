"""StyleGAN2's ``upfirdn2d``, as rosinality's port and BasicSR build it: upsample, filter and downsample."""

from types import ModuleType

from torch import Tensor

from subpixel.compat.hooks import router
from subpixel.compat.hooks.errors import Declined
from subpixel.compat.hooks.pytorch import Original
from subpixel.compat.hooks.stand_ins import by_name
from subpixel.compat.operators.tensors import crop
from subpixel.frameworks.torch.composite import is_autocast, without_autocast
from subpixel.ops import arguments as check
from subpixel.ops.conv_transpose import conv_transpose2d


def edit(module: ModuleType) -> None:
    """Serve the function that BasicSR calls for CPU tensors."""
    router.replace(module, "upfirdn2d_native", _native, Original())


def _native(
    input: Tensor, kernel: Tensor, up_x: int, up_y: int, down_x: int, down_y: int, pad_x0: int, pad_x1: int,
    pad_y0: int, pad_y1: int,
) -> Tensor:  # fmt: skip
    if is_autocast(input):
        raise Declined("autocast is on")
    return _filter(input, kernel, up_x, up_y, down_x, down_y, pad_x0, pad_x1, pad_y0, pad_y1).contiguous()


def _filter(
    input: Tensor, kernel: Tensor, up_x: int, up_y: int, down_x: int, down_y: int, pad_x0: int, pad_x1: int,
    pad_y0: int, pad_y1: int,
) -> Tensor:  # fmt: skip
    """Filter each channel of (N, C, H, W). The padding selects a part of the full transposed convolution."""
    _, channels, *lengths = check.image("input", input, False)
    if kernel.ndim != 2:
        raise ValueError(f"kernel has shape {tuple(kernel.shape)}, expected (kh, kw)")
    up, down = check.pair("up", (up_y, up_x)), check.pair("down", (down_y, down_x))
    pads = [check.integer("pad", pad) for pad in (pad_y0, pad_x0, pad_y1, pad_x1)]
    size = [lengths[i] * up[i] + pads[i] + pads[i + 2] - kernel.shape[i] + 1 for i in range(2)]
    if min(size) < 1:
        raise ValueError(f"input of size {lengths} is too small for this kernel and padding")
    start = [kernel.shape[i] - 1 - pads[i] for i in range(2)]
    sides = [(start[i], kernel.shape[i] - up[i] - pads[i + 2]) for i in range(2)]
    if min(map(min, sides)) >= 0:
        start = [0, 0]
    else:
        sides = [(0, 0), (0, 0)]
    with without_autocast(input):
        full = conv_transpose2d(input, kernel.repeat(channels, 1, 1, 1), None, up, sides, groups=channels)
    return crop(full, start, size)[:, :, :: down[0], :: down[1]]


def upfirdn2d(input: Tensor, kernel: Tensor, *numbers: int) -> Tensor:
    """Filter an input of (N·C, H, W, 1)."""
    check.image("input", input, True)
    return _filter(input.permute(3, 0, 1, 2), kernel.detach(), *numbers).permute(1, 2, 3, 0).contiguous()


FUNCTIONS = by_name(upfirdn2d)
