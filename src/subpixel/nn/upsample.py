"""PyTorch's ``Upsample``, on :func:`subpixel.interpolate`."""

from typing import Any

from torch import Tensor, nn

from subpixel.core.annotations import DataFormat
from subpixel.nn import parts
from subpixel.ops import arguments as check
from subpixel.ops.resize.interpolate import Mode, checked_antialias, interpolate

_PLAIN = {"antialias": False, "data_format": "NCHW"}  # the defaults of the options that PyTorch's layer lacks


class Upsample(nn.Upsample):
    """:func:`subpixel.interpolate` with fixed options: ``torch.nn.Upsample``.

    Args:
        size, scale_factor: the new lengths or their factors, for each spatial axis or for all. Give one.
        mode, align_corners, recompute_scale_factor, antialias, data_format: as for the function.
    """

    def __init__(
        self,
        size: Any = None,
        scale_factor: Any = None,
        mode: Mode = "nearest",
        align_corners: bool | None = None,
        recompute_scale_factor: bool | None = None,
        *,
        antialias: bool = False,
        data_format: DataFormat = "NCHW",
    ) -> None:
        if check.is_sequence(scale_factor):  # PyTorch's constructor knows tuples only
            scale_factor = tuple(scale_factor)
        super().__init__(size, scale_factor, mode, align_corners, recompute_scale_factor)
        self.mode: Mode
        self.antialias = checked_antialias(antialias, mode)
        self.data_format = parts.data_format(data_format)

    def forward(self, input: Tensor) -> Tensor:
        arguments = self.size, self.scale_factor, self.mode, self.align_corners, self.recompute_scale_factor
        return interpolate(input, *arguments, self.antialias, data_format=self.data_format)

    def __prepare_scriptable__(self) -> nn.Module:
        arguments = self.size, self.scale_factor, self.mode, self.align_corners, self.recompute_scale_factor
        return parts.for_torchscript(self, lambda: nn.Upsample(*arguments), **_PLAIN)

    def extra_repr(self) -> str:
        unset = dict.fromkeys(("size", "scale_factor", "align_corners"))
        return parts.describe(self, "mode", **unset, **_PLAIN)
