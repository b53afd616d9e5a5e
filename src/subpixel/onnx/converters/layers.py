"""Matrix products, normalisation and dropout."""

from collections.abc import Mapping
from typing import Any, Literal

import numpy as np
import torch
import torch.nn.functional as F
from onnx import TensorProto
from torch import Tensor

from subpixel.onnx.converters.shapes import pad_constant
from subpixel.onnx.converters.table import Ints, Statistic, axis_index, converts, register_all, scalar
from subpixel.onnx.reading import DTYPES

StashType = Literal[1, 10, 11, 16]  # the four float types

register_all(
    {
        "Einsum": lambda *inputs, equation: torch.einsum(equation, *inputs),
        "MatMul": lambda a, b: a @ b,
    }
)


@converts("Gemm")
def gemm(
    a: Tensor, b: Tensor, c: Tensor | None = None, *, alpha: float, beta: float, transA: int, transB: int
) -> Tensor:
    product = (a.mT if transA and a.ndim > 1 else a) @ (b.mT if transB else b)
    result = product if alpha == 1 else alpha * product
    if c is not None and beta != 0:
        result = result + (c if beta == 1 else beta * c)
    return result if a.is_floating_point() else result.to(a.dtype)


def _per_channel(values: Tensor, x: Tensor) -> Tensor:
    return values.reshape(-1, *[1] * (x.ndim - 2))


def _statistics_as_outputs(node: Mapping[str, Any]) -> str | None:
    unsupported = node["outputs"] > 1 and not node.get("training_mode")
    return "statistics as outputs, without training_mode" if unsupported else None


@converts("BatchNormalization", objection=_statistics_as_outputs)
def batch_norm(
    x: Tensor,
    scale: Tensor,
    bias: Tensor,
    mean: Statistic,
    variance: Statistic,
    *,
    epsilon: float,
    momentum: float,
    spatial: Literal[1] = 1,
    training_mode: int = 0,
    training: bool,
) -> Tensor | tuple[Tensor, ...]:
    shape, x = x.shape, x[:, None] if x.ndim == 1 else x
    if not training_mode:
        return F.batch_norm(x, mean, variance, scale, bias, training, 1 - momentum, epsilon).view(shape)
    seen_variance, seen_mean = torch.var_mean(x.detach(), [0, *range(2, x.ndim)], correction=0)
    new_mean = torch.lerp(seen_mean.to(mean.dtype), mean, momentum)
    new_variance = torch.lerp(seen_variance.to(variance.dtype), variance, momentum)
    if training:
        mean.copy_(new_mean)
        variance.copy_(new_variance)
    return F.batch_norm(x, None, None, scale, bias, True, 0.0, epsilon).view(shape), new_mean, new_variance


@converts("InstanceNormalization")
def instance_norm(x: Tensor, scale: Tensor, bias: Tensor, *, epsilon: float) -> Tensor:
    return torch.group_norm(x, x.shape[1], scale, bias, epsilon)


def _stashed(x: Tensor, stash_type: int) -> Tensor:
    """``x`` in a type at least as precise as the one that the node asks to compute in."""
    return x.to(torch.promote_types(x.dtype, DTYPES[stash_type]))


@converts("GroupNormalization")
def group_norm(
    x: Tensor, scale: Tensor, bias: Tensor, *, epsilon: float, num_groups: int, stash_type: StashType = 1
) -> Tensor:
    normal = torch.group_norm(_stashed(x, stash_type), num_groups, None, None, epsilon).to(x.dtype)
    # Before opset 21, scale and bias have one value a group.
    scale, bias = (v.repeat_interleave(x.shape[1] // v.shape[0]) for v in (scale, bias))
    return normal * _per_channel(scale, x) + _per_channel(bias, x)


@converts("LayerNormalization")
def layer_norm(
    x: Tensor,
    scale: Tensor,
    bias: Tensor | None = None,
    *,
    axis: int,
    epsilon: float,
    stash_type: StashType,
    outputs: int,
) -> Tensor | tuple[Tensor, ...]:
    axes, wide = list(range(axis_index(axis, x.ndim), x.ndim)), _stashed(x, stash_type)
    result = F.layer_norm(wide, x.shape[axis:], eps=epsilon).to(x.dtype) * scale
    result = result if bias is None else result + bias
    if outputs == 1:
        return result
    variance, mean = torch.var_mean(wide, axes, correction=0, keepdim=True)
    return result, mean.to(DTYPES[stash_type]), (variance + epsilon).rsqrt().to(DTYPES[stash_type])


@converts("RMSNormalization")
def rms_norm(x: Tensor, scale: Tensor, *, axis: int, epsilon: float, stash_type: StashType) -> Tensor:
    return F.rms_norm(_stashed(x, stash_type), list(x.shape[axis:]), eps=epsilon).to(scale.dtype) * scale


@converts("MeanVarianceNormalization")
def mean_variance_norm(x: Tensor, *, axes: Ints, epsilon: float = 1e-9) -> Tensor:
    wide = _stashed(x, TensorProto.FLOAT)
    deviation, mean = torch.std_mean(wide, axes or None, correction=0, keepdim=True)
    return ((wide - mean) / (deviation + epsilon)).to(x.dtype)


@converts("LpNormalization")
def lp_norm(x: Tensor, *, axis: int, p: Literal[1, 2]) -> Tensor:
    norm = torch.linalg.vector_norm(x, p, axis, keepdim=True)
    return x / torch.where(norm == 0, 1, norm)


@converts("LRN")
def local_response_norm(x: Tensor, *, alpha: float, beta: float, bias: float, size: int) -> Tensor:
    # An even window reaches further up here, and further down in PyTorch's function.
    rest = [0] * (x.ndim - 2)
    squares = pad_constant(
        _stashed(x, TensorProto.FLOAT).square(), [(size - 1) // 2, *rest], [size // 2, *rest]
    )
    total = sum((squares.narrow(1, i, x.shape[1]) for i in range(1, size)), squares.narrow(1, 0, x.shape[1]))
    return (x / (bias + alpha / size * total) ** beta).to(x.dtype)


@converts("Dropout")
def dropout(
    x: Tensor,
    ratio: float | None = None,
    training_mode: bool | None = None,
    *,
    seed: np.random.RandomState | None = None,
    opset: int,
    outputs: int,
    training: bool,
) -> Tensor | tuple[Tensor, Tensor]:
    ratio = 0.5 if ratio is None else scalar(ratio)
    if not 0 <= ratio < 1:
        raise ValueError(f"ratio must be from 0 to below 1, got {ratio}")
    if not (training or scalar(training_mode)):
        return x if outputs == 1 else (x, torch.ones_like(x, dtype=torch.bool if opset >= 10 else None))
    if seed is None:
        kept = torch.rand(x.shape, device=x.device) >= ratio
    else:
        kept = torch.as_tensor(seed.uniform(size=tuple(x.shape)) >= ratio, device=x.device)
    return x * kept / (1 - ratio), kept if opset >= 10 else kept.to(x.dtype)
