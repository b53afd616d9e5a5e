"""Replacements for deformable attention written with ``grid_sample``, as mmcv and transformers have it."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

import subpixel
from subpixel.compat.routing import under_autocast


def attend(
    value: Tensor, value_spatial_shapes: Any, sampling_locations: Tensor, attention_weights: Tensor
) -> Tensor:
    dtype = torch.promote_types(value.dtype, attention_weights.dtype)
    if under_autocast(value):  # where the originals end in float32
        dtype = torch.promote_types(dtype, torch.float32)
    return subpixel.deform_attention(
        value.to(dtype), value_spatial_shapes, sampling_locations, attention_weights
    )


def attend_unevenly(
    value: Tensor,
    value_spatial_shapes: Any,
    sampling_locations: Tensor,
    attention_weights: Tensor,
    num_points_list: Sequence[int],
    method: str = "default",
) -> Tensor | None:
    """RT-DETRv2's form: one axis of samples, with a count for each level. ``"discrete"`` is declined."""
    if method != "default" or sampling_locations.ndim != 5:
        return None
    most = max(num_points_list)

    def by_level(samples: Tensor, filler: float) -> Tensor:
        if min(num_points_list) == most:
            return samples.unflatten(3, (-1, most))
        levels = samples.split(list(num_points_list), 3)
        return torch.stack(
            [F.pad(level, (0, 0, 0, most - level.shape[3]), value=filler) for level in levels], 3
        )

    locations = by_level(sampling_locations, -2.0)  # the filling lies outside every level
    weights = by_level(attention_weights[..., None], 0.0)[..., 0]
    return attend(value, value_spatial_shapes, locations, weights)
