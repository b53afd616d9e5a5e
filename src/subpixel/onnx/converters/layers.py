"""Matrix products, normalisation and dropout."""

import functools
from typing import Literal

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from subpixel.onnx.converters.reductions import norm
from subpixel.onnx.converters.shapes import pad_constant
from subpixel.onnx.converters.table import Ints, NodeFacts, Statistic, axis_index, converts, scalar
from subpixel.onnx.converters.widening import HALVES, in_float32, modular, real
from subpixel.onnx.reading import DTYPES

StashType = Literal[1, 10, 11, 16]  # the four float types


@converts("MatMul")
@modular
def matmul(a: Tensor, b: Tensor) -> Tensor:
    return a @ b if a.is_floating_point() else (a.cpu() @ b.cpu()).to(a.device)  # CUDA has none for integers


@converts("Einsum")
@modular
def einsum(*inputs: Tensor, equation: str) -> Tensor:
    def contract(*operands: Tensor) -> Tensor:
        return torch.einsum(equation, *operands)

    if not inputs[0].is_floating_point():
        return contract(*[x.cpu() for x in inputs]).to(inputs[0].device, inputs[0].dtype)
    # One matrix product adds up in float32 by itself.
    sums_first = "->" in equation and any(equation.count(c) == 1 for c in equation if c.isalpha())
    return contract(*inputs) if len(inputs) == 2 and not sums_first else in_float32(contract)(*inputs)


@converts("Gemm")
@modular
def gemm(
    a: Tensor, b: Tensor, c: Tensor | None = None, *, alpha: float, beta: float, transA: int, transB: int
) -> Tensor:
    a, b, c = a.mT if transA and a.ndim > 1 else a, b.mT if transB else b, c if beta != 0 else None
    if c is None and alpha == 1:
        return matmul(a, b)
    if c is not None and a.is_floating_point() and a.ndim == 2:  # one step, which adds up in float32
        return torch.addmm(c, a, b, beta=beta, alpha=alpha)
    return _scaled_product(a, b, c, alpha, beta)


@in_float32
def _scaled_product(a: Tensor, b: Tensor, c: Tensor | None, alpha: float, beta: float) -> Tensor:
    result = _times(alpha, matmul(a, b))
    result = result if c is None else result + _times(beta, c)
    return result if a.is_floating_point() else result.to(a.dtype)


def _times(factor: float, x: Tensor) -> Tensor:
    """Multiply ``x`` by a factor. Integers stay exact if the factor is whole."""
    if factor == 1:
        return x
    return int(factor) * x if factor % 1 == 0 and not x.is_floating_point() else factor * real(x)


def _per_channel(values: Tensor, x: Tensor) -> Tensor:
    return values.reshape(-1, *[1] * (x.ndim - 2))


def _statistics_as_outputs(node: NodeFacts) -> str | None:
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
    shape, dtype, x = x.shape, x.dtype, x[:, None] if x.ndim == 1 else x
    given = (mean, variance, scale, bias)
    types = {tensor.dtype for tensor in given}
    if not training_mode and (types == {dtype} or (types == {torch.float32} and dtype in HALVES)):
        return F.batch_norm(x, *given, training, 1 - momentum, epsilon).view(shape)
    wide = functools.reduce(torch.promote_types, types | {dtype}, torch.float32)
    x, scale, bias = x.to(wide), scale.to(wide), bias.to(wide)
    new_mean, new_variance = mean.to(wide, copy=True), variance.to(wide, copy=True)
    if training_mode:
        seen_variance, seen_mean = torch.var_mean(x.detach(), [0, *range(2, x.ndim)], correction=0)
        new_mean = seen_mean.lerp(new_mean, momentum)
        new_variance = seen_variance.lerp(new_variance, momentum)
        result = F.batch_norm(x, None, None, scale, bias, True, 0.0, epsilon)
    else:
        result = F.batch_norm(x, new_mean, new_variance, scale, bias, training, 1 - momentum, epsilon)
    if training:
        mean.copy_(new_mean)
        variance.copy_(new_variance)
    return result.to(dtype).view(shape), new_mean.to(mean.dtype), new_variance.to(variance.dtype)


@converts("InstanceNormalization")
@in_float32
def instance_norm(x: Tensor, scale: Tensor, bias: Tensor, *, epsilon: float) -> Tensor:
    return torch.group_norm(x, x.shape[1], scale, bias, epsilon)


def _stashed(x: Tensor, stash_type: int) -> Tensor:
    """Cast ``x`` to a type at least as precise as float32 and as the node's ``stash_type``."""
    x = real(x)
    return x.to(torch.promote_types(x.dtype, DTYPES[stash_type]))


@converts("GroupNormalization")
def group_norm(
    x: Tensor, scale: Tensor, bias: Tensor, *, epsilon: float, num_groups: int, stash_type: StashType = 1
) -> Tensor:
    normal = torch.group_norm(_stashed(x, stash_type), num_groups, None, None, epsilon)
    # Before opset 21, scale and bias have one value a group.
    scale, bias = (v.repeat_interleave(x.shape[1] // v.shape[0]) for v in (scale, bias))
    return (normal * _per_channel(scale, x) + _per_channel(bias, x)).to(torch.result_type(x, scale))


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
    result = F.layer_norm(wide, x.shape[axis:], eps=epsilon) * scale
    result = (result if bias is None else result + bias).to(torch.result_type(x, scale))
    if outputs == 1:
        return result
    variance, mean = torch.var_mean(wide, axes, correction=0, keepdim=True)
    return result, mean.to(DTYPES[stash_type]), (variance + epsilon).rsqrt().to(DTYPES[stash_type])


@converts("RMSNormalization")
def rms_norm(x: Tensor, scale: Tensor, *, axis: int, epsilon: float, stash_type: StashType) -> Tensor:
    return (F.rms_norm(_stashed(x, stash_type), list(x.shape[axis:]), eps=epsilon) * scale).to(scale.dtype)


@converts("MeanVarianceNormalization")
@in_float32
def mean_variance_norm(x: Tensor, *, axes: Ints, epsilon: float = 1e-9) -> Tensor:
    deviation, mean = torch.std_mean(x, axes or None, correction=0, keepdim=True)
    return (x - mean) / (deviation + epsilon)


@converts("LpNormalization")
@in_float32
def lp_norm(x: Tensor, *, axis: int, p: Literal[1, 2]) -> Tensor:
    length = norm(x, p, [axis], True)
    return x / torch.where(length == 0, 1, length)


@converts("LRN")
@in_float32
def local_response_norm(x: Tensor, *, alpha: float, beta: float, bias: float, size: int) -> Tensor:
    # An even window reaches further up here, and further down in PyTorch's function.
    rest = [0] * (x.ndim - 2)
    squares = pad_constant(x.square(), [(size - 1) // 2, *rest], [size // 2, *rest])
    total = sum((squares.narrow(1, i, x.shape[1]) for i in range(1, size)), squares.narrow(1, 0, x.shape[1]))
    return x / (bias + alpha / size * total) ** beta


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
        kept = torch.tensor(seed.uniform(size=tuple(x.shape)) >= ratio, device=x.device)
    return x * kept / (1 - ratio), kept if opset >= 10 else kept.to(x.dtype)
