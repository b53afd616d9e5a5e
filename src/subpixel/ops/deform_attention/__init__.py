"""Multi-scale deformable attention."""

from collections.abc import Callable, Sequence

from subpixel.core.annotations import ArrayT, NDArray
from subpixel.core.record import Array
from subpixel.ops import arguments as check
from subpixel.ops.deform_attention.record import OPERATOR, DeformAttention, check_levels
from subpixel.ops.public import deferred, public


@public()
def deform_attention(
    value: ArrayT | NDArray,
    spatial_shapes: ArrayT | NDArray | Sequence[Sequence[int]],
    sampling_locations: ArrayT | NDArray,
    attention_weights: ArrayT | NDArray,
) -> ArrayT:
    """Sum a few weighted samples of a feature pyramid for each query and head.

    With M heads of width E, L levels, P points and Q queries:

    1. Location (x, y) on a level of size (H, W) is the pixel position (x·W − 0.5, y·H − 0.5), so
       0 and 1 are the outer edges of the map.
    2. The head's channels are sampled there bilinearly. Pixels outside the level count as 0.
    3. The L·P samples are summed with ``attention_weights``.

    >>> value, centre = np.arange(4.0).reshape(1, 4, 1, 1), np.full((1, 1, 1, 1, 1, 2), 0.5)
    >>> sp.deform_attention(value, [(2, 2)], centre, np.ones((1, 1, 1, 1, 1)))
    array([[[1.5]]])

    Args:
        value: (N, S, M, E): the levels one after another, each row by row.
        spatial_shapes: (L, 2) integers (H, W) whose areas add up to S; an array or a list.
        sampling_locations: (N, Q, M, L, P, 2), as (x, y).
        attention_weights: (N, Q, M, L, P), used as given: apply any softmax first.

    Returns:
        (N, Q, M·E), of the kind and dtype of ``value``.
    """
    framework = check.float_arrays(
        {"value": value, "sampling_locations": sampling_locations, "attention_weights": attention_weights},
        others=[spatial_shapes],
    )
    check.rank("value", value, 4, "N, S, heads, channels")
    shapes = check.integer_array(framework, "spatial_shapes", spatial_shapes)
    if shapes.ndim != 2 or shapes.shape[0] == 0 or shapes.shape[1] != 2:
        raise ValueError(f"spatial_shapes has shape {tuple(shapes.shape)}, expected (levels, 2)")
    _check_sizes(framework.values, value, None, None, shapes)

    axes = "N, queries, heads, levels, points"
    check.rank("sampling_locations", sampling_locations, 6, axes + ", 2")
    queries, points = sampling_locations.shape[1], sampling_locations.shape[4]
    expected = (value.shape[0], queries, value.shape[2], shapes.shape[0], points, 2)
    check.shape("sampling_locations", sampling_locations, expected, axes + ", 2")
    check.shape("attention_weights", attention_weights, expected[:-1], axes)
    operands = value, sampling_locations, attention_weights, shapes
    check_values = _check_sizes if shapes is spatial_shapes else None  # A list is part of a call's key.
    return deferred(framework, OPERATOR, operands, DeformAttention(), check_values=check_values)


def _check_sizes(
    values: Callable[[Array], Array | None], value: Array, locations: Array, weights: Array, shapes: Array
) -> None:
    known = values(shapes)
    if known is not None and isinstance(value.shape[1], int):
        check_levels(known.tolist(), value.shape[1])
