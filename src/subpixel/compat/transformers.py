"""The deformable attention of transformers. Every model file has its own copy, under one of three names."""

from collections.abc import Callable
from types import ModuleType
from typing import Any

from torch import Tensor

from subpixel.compat import attention, edits
from subpixel.compat.routing import Original, route


def edit(module: ModuleType) -> None:
    _replace(vars(module).get("MultiScaleDeformableAttention"), "forward", _forward)
    _replace(module, "multi_scale_deformable_attention", attention.attend)
    _replace(module, "multi_scale_deformable_attention_v2", attention.attend_unevenly)


def _replace(owner: Any, name: str, ours: Callable[..., Any]) -> None:
    theirs = getattr(owner, "__dict__", {}).get(name)
    if theirs is None or theirs.__module__ == route.__module__:  # or patched through another module
        return
    if edits.same_parameters(theirs, ours):
        edits.set_attribute(owner, name, route(theirs, ours, Original()))


def _forward(
    self: Any,
    value: Tensor,
    value_spatial_shapes: Tensor,
    value_spatial_shapes_list: Any,
    level_start_index: Tensor,
    sampling_locations: Tensor,
    attention_weights: Tensor,
    im2col_step: int,
) -> Tensor:
    return attention.attend(value, value_spatial_shapes_list, sampling_locations, attention_weights)
