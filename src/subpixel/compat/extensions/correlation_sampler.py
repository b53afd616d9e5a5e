"""The layer of the package spatial-correlation-sampler."""

from torch import Tensor, nn

from subpixel.compat.hooks import counters
from subpixel.compat.hooks.errors import as_compiled
from subpixel.compat.operators.motion import spatial_correlation_sample
from subpixel.ops.arguments import IntOrPair

_sample = counters.counted(
    "spatial_correlation_sampler.spatial_correlation_sample", as_compiled(spatial_correlation_sample)
)


class SpatialCorrelationSampler(nn.Module):
    """Correlates two (N, C, H, W) maps over a patch of shifts. Each option is a number or (h, w)."""

    def __init__(
        self, kernel_size: IntOrPair = 1, patch_size: IntOrPair = 1, stride: IntOrPair = 1,
        padding: IntOrPair = 0, dilation: IntOrPair = 1, dilation_patch: IntOrPair = 1,
    ) -> None:  # fmt: skip
        super().__init__()
        self.kernel_size, self.patch_size, self.stride = kernel_size, patch_size, stride
        self.padding, self.dilation, self.dilation_patch = padding, dilation, dilation_patch

    def forward(self, input1: Tensor, input2: Tensor) -> Tensor:
        window = self.stride, self.padding, self.dilation, self.dilation_patch
        return _sample(input1, input2, self.kernel_size, self.patch_size, *window)
