"""The attention layer of Deformable DETR and its descendants."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from subpixel.frameworks.torch import adapter
from subpixel.nn import parts
from subpixel.ops import arguments as check
from subpixel.ops.deform_attention import deform_attention

MaybeTensor = Tensor | None  # torch.fx of PyTorch 2.4 wants equal annotations to be one object


class MultiScaleDeformableAttention(nn.Module):
    """:func:`subpixel.deform_attention` with its four linear layers: mmcv's module of this name.

    The parameters are named as in Deformable DETR, mmcv and transformers alike. Deformable DETR's own
    ``MSDeformAttn`` is ``dropout=0.0, batch_first=True, add_identity=False``.

    Args:
        embed_dims: the channels of the queries, the values and the result.
        num_heads, num_levels, num_points: each head samples ``num_points`` on each level of the pyramid.
        im2col_step: has no effect, since any batch size works.
        dropout: the probability with which an element of the attention's result is zeroed in training.
        batch_first: whether tokens are (N, length, C), and not (length, N, C).
        value_proj_ratio: the width of the projected values, as a share of ``embed_dims``.
        add_identity: whether ``query`` is added to the result if a call gives no ``identity``.
        device, dtype: those of the parameters.
    """

    def __init__(
        self,
        embed_dims: int = 256,
        num_heads: int = 8,
        num_levels: int = 4,
        num_points: int = 4,
        im2col_step: int = 64,
        dropout: float = 0.1,
        batch_first: bool = False,
        *,
        value_proj_ratio: float = 1.0,
        add_identity: bool = True,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        self.embed_dims = check.integer("embed_dims", embed_dims, 1)
        width = int(embed_dims * check.real("value_proj_ratio", value_proj_ratio))
        totals = {"embed_dims": embed_dims, "embed_dims × value_proj_ratio": width}
        self.num_heads = parts.divisor("num_heads", num_heads, **totals)
        self.num_levels = check.integer("num_levels", num_levels, 1)
        self.num_points = check.integer("num_points", num_points, 1)
        self.batch_first = check.flag("batch_first", batch_first)
        self.add_identity = check.flag("add_identity", add_identity)
        samples = self.num_heads * self.num_levels * self.num_points
        self.dropout = nn.Dropout(dropout)
        self.sampling_offsets = nn.Linear(embed_dims, 2 * samples)
        self.attention_weights = nn.Linear(embed_dims, samples)
        self.value_proj = nn.Linear(embed_dims, width)
        self.output_proj = nn.Linear(width, embed_dims)
        self.to(device, dtype).reset_parameters()

    @torch.no_grad()
    def reset_parameters(self) -> None:
        """Each head starts by looking its own way, with point p on the square of radius p + 1."""
        parts.init_zero(self.sampling_offsets)
        parts.init_zero(self.attention_weights)
        parts.init_xavier(self.value_proj)
        parts.init_xavier(self.output_proj)
        angle = torch.arange(self.num_heads) * (2 * math.pi / self.num_heads)
        direction = torch.stack([angle.cos(), angle.sin()], 1)
        direction /= direction.abs().amax(1, keepdim=True)
        radius = torch.arange(1, self.num_points + 1)
        start = self.sampling_offsets.bias.view(self.num_heads, self.num_levels, self.num_points, 2)
        start.copy_(direction[:, None, None, :] * radius[:, None])

    def forward(
        self,
        query: Tensor,
        key: MaybeTensor = None,
        value: MaybeTensor = None,
        identity: MaybeTensor = None,
        query_pos: MaybeTensor = None,
        key_padding_mask: MaybeTensor = None,
        reference_points: MaybeTensor = None,
        spatial_shapes: Tensor | Sequence[Sequence[int]] | None = None,
        level_start_index: MaybeTensor = None,
        *,
        residual: MaybeTensor = None,
        **ignored: object,
    ) -> Tensor:
        """Attend from ``query`` to a few points of ``value`` around ``reference_points``.

        Args:
            query: (Q, N, C), or (N, Q, C) if ``batch_first``. The result has this shape.
            key: unused, like ``level_start_index`` and the other keywords of a transformer layer.
            value: (S, N, C) or (N, S, C): the levels one after another. By default ``query``.
            identity: added to the result. By default ``query``, or nothing without ``add_identity``.
            query_pos: added to ``query`` before the offsets and weights are predicted.
            key_padding_mask: (N, S), True for padding.
            reference_points: (N, Q, L, 2) points (x, y), or (N, Q, L, 4) boxes (cx, cy, w, h), from 0
                to 1. L may be 1.
            spatial_shapes: (L, 2), the (H, W) of each level.
            residual: mmcv's old name for ``identity``.
        """
        identity = _given(identity, residual, query if self.add_identity else None)
        value = _tokens("value", _given(value, None, query), self.batch_first, self.embed_dims)
        query = _tokens("query", _plus(query, query_pos), self.batch_first, self.embed_dims)

        value = _masked(self.value_proj(value), key_padding_mask)
        samples = self.num_heads, self.num_levels, self.num_points
        offsets = parts.split_last(self.sampling_offsets(query), *samples)
        weights = parts.split_last(self.attention_weights(query), self.num_heads).softmax(3)
        attended = deform_attention(
            parts.split_last(value, self.num_heads),
            spatial_shapes,
            _locations(offsets, reference_points, spatial_shapes),
            parts.split_last(weights, self.num_levels),
        )
        result = self.output_proj(attended)
        result = self.dropout(result if self.batch_first else result.transpose(0, 1))
        return _plus(result, identity)

    def extra_repr(self) -> str:
        always = ("embed_dims", "num_heads", "num_levels", "num_points")
        return parts.describe(self, *always, batch_first=False, add_identity=True)


# These branch on their arguments, so each is one node to torch.fx.


@torch.fx.wrap
def _given(given: Tensor | None, by_old_name: Tensor | None, default: Any) -> Any:
    if given is not None and by_old_name is not None:
        raise TypeError("give either identity or its old name residual, not both")
    return given if given is not None else by_old_name if by_old_name is not None else default


@torch.fx.wrap
def _plus(tensor: Tensor, other: Tensor | None) -> Tensor:
    return tensor if other is None else tensor + other


@torch.fx.wrap
def _masked(value: Tensor, padding: Tensor | None) -> Tensor:
    return value if padding is None else value.masked_fill(padding.unsqueeze(-1), 0)


@torch.fx.wrap
def _tokens(name: str, tokens: Tensor, batch_first: bool, width: int) -> Tensor:
    """Check the tokens, and view them as (N, length, C)."""
    if tokens.ndim != 3 or (not torch.jit.is_tracing() and tokens.shape[2] != width):
        axes = "N, length" if batch_first else "length, N"
        raise ValueError(f"{name} has shape {tuple(tokens.shape)}, expected ({axes}, {width})")
    return tokens if batch_first else tokens.transpose(0, 1)


@torch.fx.wrap
def _locations(offsets: Tensor, reference: Tensor | None, shapes: object) -> Tensor:
    if reference is None or shapes is None:
        raise TypeError("reference_points and spatial_shapes must be given")
    batch, queries, _, levels, points, _ = offsets.shape
    leading = (batch, queries, levels)
    fits = all(given == wanted or given == 1 for given, wanted in zip(reference.shape, leading))  # noqa: B905
    if reference.ndim != 4 or not fits or reference.shape[3] not in (2, 4):
        raise ValueError(
            f"reference_points has shape {tuple(reference.shape)}, expected {leading} and then 2 or 4"
        )
    offsets = offsets.to(torch.promote_types(offsets.dtype, torch.float32))
    reference = reference[:, :, None, :, None]
    if reference.shape[-1] == 4:
        return reference[..., :2] + offsets * (0.5 / points) * reference[..., 2:]
    sizes = check.integer_array(adapter, "spatial_shapes", shapes)
    check.shape("spatial_shapes", sizes, (levels, 2), "height and width of each level")
    return reference + offsets / adapter.beside(offsets, sizes).flip(1)[:, None]
