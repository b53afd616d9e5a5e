"""``MultiScaleDeformableAttention`` of Deformable DETR and its family, and GroundingDINO's ``_C``."""

import functools
import itertools

import torch
from torch import Tensor

from subpixel.compat.extensions import passes
from subpixel.core.call import Call
from subpixel.ops import arguments as check
from subpixel.ops.deform_attention import deform_attention
from subpixel.ops.public import BINDERS

__all__ = ["ms_deform_attn_backward", "ms_deform_attn_forward"]


def ms_deform_attn_forward(
    value: Tensor,
    spatial_shapes: Tensor,
    level_start_index: Tensor,
    sampling_loc: Tensor,
    attn_weight: Tensor,
    im2col_step: int,
) -> Tensor:
    call = functools.partial(bind, spatial_shapes, level_start_index)
    return passes.forward(call, value, sampling_loc, attn_weight)


def ms_deform_attn_backward(
    value: Tensor,
    spatial_shapes: Tensor,
    level_start_index: Tensor,
    sampling_loc: Tensor,
    attn_weight: Tensor,
    grad_output: Tensor,
    im2col_step: int,
) -> list[Tensor]:
    call = functools.partial(bind, spatial_shapes, level_start_index)
    return passes.backward(call, grad_output, value, sampling_loc, attn_weight)


def bind(shapes: Tensor, starts: Tensor, value: Tensor, locations: Tensor, weights: Tensor) -> Call:
    framework = check.float_arrays({"value": value})
    check.rank("value", value, 4, "N, S, heads, channels")
    shapes = check.integer_array(framework, "spatial_shapes", shapes)
    starts = check.integer_array(framework, "level_start_index", starts)
    check.shape("spatial_shapes", shapes, (*shapes.shape[:1], 2), "levels, 2")
    check.shape("level_start_index", starts, (len(shapes),), "one for each level")

    value = packed(value, shapes.tolist(), starts.tolist())
    if isinstance(locations, Tensor) and isinstance(weights, Tensor) and locations.ndim == 6:
        samples = locations.shape[:5]
        if weights.shape == (*samples[:3], samples[3:].numel()):  # the kernels see only the memory
            weights = weights.reshape(samples)
    return BINDERS[deform_attention](value, shapes, flat_outside(locations, shapes), weights)


def packed(value: Tensor, shapes: list[list[int]], firsts: list[int]) -> Tensor:
    """The levels one after another. The kernels find each where they are told to."""
    areas, length = [h * w for h, w in shapes], value.shape[1]
    if not areas or [*firsts, length] == [0, *itertools.accumulate(areas)]:
        return value
    spans = [(first, first + area) for first, area in zip(firsts, areas, strict=True)]
    if not all(0 <= first <= end <= length for first, end in spans):
        raise ValueError(
            f"level_start_index {firsts} puts levels of spatial_shapes {shapes} "
            f"outside the {length} positions of value"
        )
    return torch.cat([value[:, first:end] for first, end in spans], 1)


def flat_outside(locations: Tensor, shapes: Tensor) -> Tensor:
    """The kernels skip a sample that is exactly one pixel outside, where our operator has a slope."""
    if not (torch.is_grad_enabled() and isinstance(locations, Tensor) and locations.requires_grad):
        return locations
    if locations.ndim != 6 or shapes.shape != locations.shape[3::2]:
        return locations  # the operator says what is wrong
    sizes = shapes.to(locations.device).flip(1)[:, None].expand(locations.shape[3:]).contiguous()
    fixed = locations.detach()
    return torch.where(passes.wide(fixed) * sizes <= -0.5, fixed, locations)
