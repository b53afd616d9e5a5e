"""Replacements for deformable attention written with ``grid_sample``, as mmcv and transformers have it.

Gradients get the layouts that such code gives them, on which the layers before may rely.
"""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from subpixel.frameworks.torch.composite import is_autocast
from subpixel.frameworks.torch.layout import with_gradient_order
from subpixel.ops.deform_attention import deform_attention


def attend(
    value: Tensor, value_spatial_shapes: Any, sampling_locations: Tensor, attention_weights: Tensor
) -> Tensor:
    weights = _heads_first(attention_weights)
    return _attend(value, value_spatial_shapes, sampling_locations, weights)


def _heads_first(samples: Tensor) -> Tensor:
    return with_gradient_order(samples, [0, 2, 1, *range(3, samples.ndim)]) if samples.ndim > 3 else samples


def _attend(value: Tensor, shapes: Any, sampling_locations: Tensor, attention_weights: Tensor) -> Tensor:
    dtype = torch.promote_types(value.dtype, attention_weights.dtype)
    if is_autocast(value):  # where the originals end in float32
        dtype = torch.promote_types(dtype, torch.float32)
    if value.ndim == 4 and value.shape[0] != 1:  # at a batch of 1 the operator gives this layout itself
        value = with_gradient_order(value, [0, 2, 3, 1])
    return deform_attention(value.to(dtype), shapes, sampling_locations, attention_weights)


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

    locations = by_level(_heads_first(sampling_locations), -2.0)  # the filling lies outside every level
    weights = by_level(_heads_first(attention_weights)[..., None], 0.0)[..., 0]
    return _attend(value, value_spatial_shapes, locations, weights)
