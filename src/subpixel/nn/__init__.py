"""PyTorch modules. Importing this package also registers every ``torch.ops.subpixel`` operator.

Each module takes the arguments and the checkpoints of the one that it replaces, so the names and
shapes of parameters are a stored format.
"""

import subpixel.frameworks.torch.operators  # noqa: F401
from subpixel.nn.alignment import SecondOrderDeformableAlignment
from subpixel.nn.conv_transpose import ConvTranspose2d
from subpixel.nn.correlation import CorrelationPyramid
from subpixel.nn.deform_aggregate import DCNv3, DCNv4
from subpixel.nn.deform_attention import MultiScaleDeformableAttention
from subpixel.nn.deform_conv import (
    DeformConv1d,
    DeformConv1dPack,
    DeformConv2d,
    DeformConv2dPack,
    DeformConv3d,
    DeformConv3dPack,
    ModulatedDeformConv1dPack,
    ModulatedDeformConv2dPack,
    ModulatedDeformConv3dPack,
)
from subpixel.nn.roi_align import MultiScaleRoIAlign, RoIAlign, RoIAlign3d
from subpixel.nn.upsample import Upsample

__all__ = [
    "ConvTranspose2d",
    "CorrelationPyramid",
    "DCNv3",
    "DCNv4",
    "DeformConv1d",
    "DeformConv1dPack",
    "DeformConv2d",
    "DeformConv2dPack",
    "DeformConv3d",
    "DeformConv3dPack",
    "ModulatedDeformConv1dPack",
    "ModulatedDeformConv2dPack",
    "ModulatedDeformConv3dPack",
    "MultiScaleDeformableAttention",
    "MultiScaleRoIAlign",
    "RoIAlign",
    "RoIAlign3d",
    "SecondOrderDeformableAlignment",
    "Upsample",
]
