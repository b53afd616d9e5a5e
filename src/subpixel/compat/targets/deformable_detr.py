"""``MultiScaleDeformableAttention`` of Deformable DETR and its family, and GroundingDINO's ``_C``."""

from types import ModuleType

from subpixel.compat.hooks import router, stand_ins
from subpixel.compat.hooks.pytorch import Original
from subpixel.compat.operators.attention import attend, ms_deform_attn_backward, ms_deform_attn_forward

FUNCTIONS = stand_ins.by_name(ms_deform_attn_forward, ms_deform_attn_backward)


def edit(module: ModuleType) -> None:
    """Serve GroundingDINO's attention, which calls ``_C`` for CUDA tensors and ``grid_sample`` for others."""
    if module.__name__.startswith("groundingdino."):  # and not a copy in another package
        stand_ins.bind_import(module, "_C", "groundingdino._C")
    router.replace(module, "multi_scale_deformable_attn_pytorch", attend, Original())
