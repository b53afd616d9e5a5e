"""The deformable attention of transformers."""

from types import ModuleType
from typing import Any

from torch import Tensor

from subpixel.compat.attention import attend, attend_unevenly
from subpixel.compat.routing import Original

__all__ = ["abilities", "attend", "attend_unevenly", "forward"]


def abilities(module: ModuleType, name: str) -> Original:
    return Original()


def forward(
    self: Any,
    value: Tensor,
    value_spatial_shapes: Tensor,
    value_spatial_shapes_list: Any,
    level_start_index: Tensor,
    sampling_locations: Tensor,
    attention_weights: Tensor,
    im2col_step: int,
) -> Tensor:
    return attend(value, value_spatial_shapes_list, sampling_locations, attention_weights)
