"""FlowNet2's ``resample2d_cuda``: a backward warp that is clamped at the border."""

from torch import Tensor

from subpixel.compat.hooks.stand_ins import by_name
from subpixel.compat.operators import passes
from subpixel.frameworks.torch.composite import without_autocast
from subpixel.ops import arguments as check
from subpixel.ops.sample import warp


def _warp(image: Tensor, flow: Tensor, kernel_size: int) -> Tensor:
    if kernel_size != 1:
        raise ValueError(f"kernel_size must be 1, got {kernel_size}")
    batch, _, *size = check.image("image", image, False)
    check.shape("flow", flow, (batch, 2, *size), "x and y, at each pixel of image")
    with without_autocast(image):
        return warp(image, flow.flip(1), border="clamp", data_format="NCHW")


def forward(image: Tensor, flow: Tensor, output: Tensor, kernel_size: int, bilinear: bool = True) -> int:
    """Fill ``output``. Without ``bilinear``, halves are rounded up."""
    passes.write({"output": output}, [_warp(image, flow if bilinear else (flow + 0.5).floor(), kernel_size)])
    return 1


def backward(
    image: Tensor, flow: Tensor, grad_output: Tensor, grad_image: Tensor, grad_flow: Tensor, kernel_size: int,
    bilinear: bool = True,
) -> int:  # fmt: skip
    """Add to ``grad_image`` and fill ``grad_flow``. As in the original, this is always bilinear."""
    grads = passes.recomputed(_warp, grad_output, image, flow, kernel_size, wanted=(0, 1))
    passes.write({"grad_image": grad_image, "grad_flow": grad_flow}, grads, added=("grad_image",))
    return 1


FUNCTIONS = by_name(forward, backward)
