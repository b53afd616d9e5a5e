"""PyTorch's ``Upsample``, on :func:`subpixel.interpolate`."""

from typing import Any

from torch import Tensor, nn

from subpixel.nn import parts
from subpixel.ops import arguments as check
from subpixel.ops.resize.interpolate import checked_antialias, interpolate


class Upsample(nn.Upsample):
    """:func:`subpixel.interpolate` with fixed options: ``torch.nn.Upsample``."""

    def __init__(
        self,
        size: Any = None,
        scale_factor: Any = None,
        mode: str = "nearest",
        align_corners: bool | None = None,
        recompute_scale_factor: bool | None = None,
        *,
        antialias: bool = False,
        data_format: str = "NCHW",
    ) -> None:
        if check.is_sequence(scale_factor):  # PyTorch's constructor knows tuples only
            scale_factor = tuple(scale_factor)
        super().__init__(size, scale_factor, mode, align_corners, recompute_scale_factor)
        self.antialias = checked_antialias(antialias, mode)
        self.data_format = parts.data_format(data_format)

    def forward(self, input: Tensor) -> Tensor:
        return interpolate(
            input,
            self.size,
            self.scale_factor,
            self.mode,
            self.align_corners,
            self.recompute_scale_factor,
            self.antialias,
            data_format=self.data_format,
        )

    def __prepare_scriptable__(self) -> nn.Module:
        arguments = self.size, self.scale_factor, self.mode, self.align_corners, self.recompute_scale_factor
        return parts.for_torchscript(
            self, lambda: nn.Upsample(*arguments), antialias=False, data_format="NCHW"
        )

    def extra_repr(self) -> str:
        return parts.describe(
            self,
            "mode",
            size=None,
            scale_factor=None,
            align_corners=None,
            antialias=False,
            data_format="NCHW",
        )
