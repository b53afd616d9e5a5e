"""The record of deformable attention."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from subpixel.core.record import Array, Operand, Operator, Role, Shape, register
from subpixel.rules.bilinear import Bilinear


class DeformAttention(NamedTuple):
    """There are no options: the level shapes are an array."""


class _Rule(Bilinear):
    """The two components of a location are on its last axis."""

    def components(self, positions: Array) -> list[Array]:
        return [positions[..., 0], positions[..., 1]]

    def joined(self, parts: Sequence[Array]) -> Array:
        return self.xp.stack(parts, axis=-1)


def check_levels(shapes: Sequence[Sequence[int]], length: int) -> None:
    """Raise unless levels of these (height, width) fill exactly ``length`` positions."""
    if any(h < 1 or w < 1 for h, w in shapes) or sum(h * w for h, w in shapes) != length:
        raise ValueError(
            f"spatial_shapes must be positive sizes whose areas add up to the {length} positions "
            f"of value, got {[*map(list, shapes)]}"
        )


def _fits(options: DeformAttention, value: Shape, locations: Shape, weights: Shape, levels: Shape) -> bool:
    batch, _, heads, _ = value
    samples = (batch, locations[1], heads, levels[0], locations[4])
    return levels[1:] == (2,) and locations == (*samples, 2) and weights in (samples, (4, *samples))


def _positions_innermost(shape: Shape, strides: Shape) -> bool:
    """At a batch of 1, the gradient of value has the layout that ``grid_sample`` code gives it.

    A level's slice of a contiguous one would look channels-last but have another batch stride, and the
    backward pass of PyTorch's BatchNorm on a CPU misreads such a tensor.
    """
    return isinstance(shape[0], int) and shape[0] == 1


OPERATOR = register(
    Operator(
        name="deform_attention",
        package=__package__,
        backends=("reference", "cpu", "gpu", "onnx"),
        operands=(
            Operand("value", gradient_layout=_positions_innermost),
            Operand("sampling_locations", Role.POSITION, gradient_layout=lambda shape, strides: False),
            Operand("attention_weights", jet_rank=6, gradient_layout=lambda shape, strides: False),
            Operand("spatial_shapes", Role.CONSTANT, shared=True),
        ),
        options=DeformAttention,
        schemas=(
            "(Tensor value, Tensor sampling_locations, Tensor attention_weights, Tensor spatial_shapes, "
            "str backend) -> Tensor",
            "(Tensor grad, Tensor value, Tensor sampling_locations, Tensor attention_weights, "
            "Tensor spatial_shapes, str backend, bool[] wanted) -> (Tensor, Tensor, Tensor)",
        ),
        rule=_Rule,
        shape=lambda options, value, locations, *rest: (value[0], locations[1], value[2] * value[3]),
        fits=_fits,
        multiplications=lambda options, value, locations, *rest: 4 * math.prod(locations[:-1]) * value[3],
        channels_last=lambda options, strides: False,
    )
)
