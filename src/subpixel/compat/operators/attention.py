"""Multi-scale deformable attention, in the forms of Deformable DETR's kernels and of ``grid_sample`` code."""

import itertools
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from subpixel.compat.hooks.errors import UNSUPPORTED, Declined
from subpixel.compat.operators import passes
from subpixel.compat.operators.tensors import wide
from subpixel.core.call import Call
from subpixel.frameworks.torch.composite import is_autocast
from subpixel.frameworks.torch.layout import with_gradient_order
from subpixel.ops import arguments as check
from subpixel.ops.deform_attention import deform_attention
from subpixel.ops.public import BINDERS

Shapes = Tensor | Sequence[Sequence[int]]  # the height and width of each level


def bind(
    value: Tensor, spatial_shapes: Tensor, level_start_index: Tensor, sampling_loc: Tensor,
    attn_weight: Tensor, im2col_step: int,
) -> Call:  # fmt: skip
    """Check the arguments of the compiled ``ms_deform_attn_forward``, and return the operator's call."""
    framework = check.float_arrays({"value": value})
    check.rank("value", value, 4, "N, S, heads, channels")
    shapes = check.integer_array(framework, "spatial_shapes", spatial_shapes)
    starts = check.integer_array(framework, "level_start_index", level_start_index)
    check.shape("spatial_shapes", shapes, (*shapes.shape[:1], 2), "levels, 2")
    check.shape("level_start_index", starts, (len(shapes),), "one for each level")

    value, shapes = packed(value, shapes, starts)
    if isinstance(sampling_loc, Tensor) and isinstance(attn_weight, Tensor) and sampling_loc.ndim == 6:
        samples = sampling_loc.shape[:5]
        if attn_weight.shape == (*samples[:3], samples[3:].numel()):  # the kernels see only the memory
            attn_weight = attn_weight.reshape(samples)
    return BINDERS[deform_attention](value, shapes, flat_outside(sampling_loc, shapes), attn_weight)


ms_deform_attn_forward, ms_deform_attn_backward = passes.pair(
    "ms_deform_attn", bind, gradients=("value", "sampling_loc", "attn_weight"), grad_after="attn_weight"
)


def packed(value: Tensor, shapes: Tensor, starts: Tensor) -> tuple[Tensor, Tensor]:
    """Lay the levels one after another, as our operator wants. The kernels find each at its start index.

    Returns the value and the shapes to use with it.
    """
    if shapes.is_cpu and starts.is_cpu:
        return _sliced(value, shapes.tolist(), starts.tolist()), shapes
    return gathered(value, shapes.to(value.device), starts.to(value.device))


def gathered(value: Tensor, shapes: Tensor, starts: Tensor) -> tuple[Tensor, Tensor]:
    """Pack without reading the levels, which would wait for a GPU and end a graph's capture.

    Nothing can be raised, so levels outside the value get empty shapes, for which the operator gives NaN.
    """
    length, areas = value.shape[1], shapes.prod(1)
    ends, places = areas.cumsum(0), torch.arange(length, device=value.device)
    levels = (places[:, None] >= ends[:-1]).sum(1)
    sources = (places + (starts + areas - ends)[levels]).clamp(0, max(length - 1, 0))
    return value.index_select(1, sources), shapes * ((starts >= 0) & (starts + areas <= length)).all()


def _sliced(value: Tensor, shapes: list[list[int]], firsts: list[int]) -> Tensor:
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
    """Detach the samples that are one pixel outside or more: the kernels give them no slope, and we would."""
    if not (torch.is_grad_enabled() and isinstance(locations, Tensor) and locations.requires_grad):
        return locations
    if locations.ndim != 6 or shapes.shape != locations.shape[3::2]:
        return locations  # the operator says what is wrong
    sizes = shapes.to(locations.device).flip(1)[:, None].expand(locations.shape[3:]).contiguous()
    fixed = locations.detach()
    return torch.where(wide(fixed) * sizes <= -0.5, fixed, locations)


def attend(
    value: Tensor, value_spatial_shapes: Shapes, sampling_locations: Tensor, attention_weights: Tensor
) -> Tensor:
    """Replace the ``grid_sample`` form. Gradients get its layouts, on which earlier layers may rely."""
    return _attend(value, value_spatial_shapes, sampling_locations, _heads_first(attention_weights))


def _heads_first(samples: Tensor) -> Tensor:
    """Have the gradient laid out with the heads before the queries."""
    return with_gradient_order(samples, [0, 2, 1, *range(3, samples.ndim)]) if samples.ndim > 3 else samples


def _attend(value: Tensor, shapes: Shapes, sampling_locations: Tensor, attention_weights: Tensor) -> Tensor:
    """Run the operator, with the dtype of the ``grid_sample`` form and its layout of the value's gradient."""
    dtype = torch.promote_types(value.dtype, attention_weights.dtype)
    if is_autocast(value):  # where the originals end in float32
        dtype = torch.promote_types(dtype, torch.float32)
    if value.ndim == 4 and value.shape[0] != 1:  # at a batch of 1 the operator gives this layout itself
        value = with_gradient_order(value, [0, 2, 3, 1])
    return deform_attention(value.to(dtype), shapes, sampling_locations, attention_weights)


def attend_unevenly(
    value: Tensor, value_spatial_shapes: Shapes, sampling_locations: Tensor, attention_weights: Tensor,
    num_points_list: Sequence[int], method: str = "default",
) -> Tensor | Declined:  # fmt: skip
    """Replace RT-DETRv2's form, which has one axis of samples and a count of them for each level."""
    if method != "default" or sampling_locations.ndim != 5:
        return UNSUPPORTED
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
