"""The deformable attention of transformers, of which every model's file has its own copy."""

from types import ModuleType

from torch import Tensor

from subpixel.compat.hooks import router
from subpixel.compat.hooks.pytorch import Original
from subpixel.compat.operators.attention import Shapes, attend, attend_unevenly


def edit(module: ModuleType) -> None:
    """Route whichever forms of the attention a model's file has."""
    router.replace(module, "MultiScaleDeformableAttention.forward", _forward, Original())
    router.replace(module, "multi_scale_deformable_attention", attend, Original())
    router.replace(module, "multi_scale_deformable_attention_v2", attend_unevenly, Original())


def _forward(
    self: object, value: Tensor, value_spatial_shapes: Tensor, value_spatial_shapes_list: Shapes,
    level_start_index: Tensor, sampling_locations: Tensor, attention_weights: Tensor, im2col_step: int,
) -> Tensor:  # fmt: skip
    return attend(value, value_spatial_shapes_list, sampling_locations, attention_weights)
