"""``interpolate`` as tensor code, for programs that cannot hold the operator.

An operator's schema holds only plain floats, and so would fix a scale that ``torch.export`` keeps symbolic,
such as ``16 / x.shape[2]``. And a trace holds PyTorch's function, whose nearest modes take few dtypes and
become a node that picks other pixels in ONNX.
"""

import math
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.fx.experimental import symbolic_shapes

from subpixel.core.record import Array
from subpixel.frameworks.torch.private import find
from subpixel.ops.resize import filters
from subpixel.ops.resize.onnx.picks import torch_positions

Number = Array  # a Python number, a symbolic one, or a traced tensor
Numbers = Sequence[Number]

_promise = find("torch._check")  # tells the exporter what holds for a size that comes from data
has_static_value = getattr(symbolic_shapes, "has_static_value", None)


def any_is_symbolic(scales: Numbers) -> bool:
    if has_static_value is None:  # older releases fix the scale in a strict export
        return any(isinstance(s, (torch.SymFloat, torch.SymInt)) for s in scales)
    return any(
        isinstance(s, (float, int, torch.SymFloat, torch.SymInt)) and not has_static_value(s) for s in scales
    )


def lengths(input: Tensor, axes: Sequence[int], scales: Numbers) -> list[Number]:
    """Return the result's lengths. The ONNX exporter has float32 sizes, so there a tensor gives them."""
    if not torch.onnx.is_in_onnx_export():
        return [math.floor(input.shape[axis] * scales[index]) for index, axis in enumerate(axes)]
    found = []
    for index, axis in enumerate(axes):
        found.append((_exact(scales[index], input, axes) * _wide(input.shape[axis], input)).long().item())
        if _promise is not None:
            _promise(found[-1] >= 1)
    return found


def scaled(input: Tensor, axes: Sequence[int], scales: Numbers, mode: str) -> Tensor:
    """Resize by symbolic scales, without aligned corners or antialiasing."""
    sides, steps = lengths(input, axes, scales), [_exact(scale, input, axes).reciprocal() for scale in scales]
    if mode.startswith("nearest"):
        return _nearest(input, axes, sides, steps, mode)
    result = input.to(torch.promote_types(input.dtype, torch.float32))
    for index, axis in enumerate(axes):
        result = _blended(result, axis, steps[index], sides[index], mode)
    return result.to(input.dtype)


def is_traced_alike(input: Tensor, scales: Numbers) -> bool:
    """Say whether a trace of PyTorch's function picks as for a float32 image, and keeps doing so in ONNX."""
    if input.dtype not in (torch.float32, torch.float16, torch.bfloat16, torch.uint8):
        return False
    is_whole = bool(scales) and all(not isinstance(s, Tensor) and s in (1, 2, 4, 8, 16, 32) for s in scales)
    return is_whole or not torch.onnx.is_in_onnx_export()


def traced_nearest(
    input: Tensor, axes: Sequence[int], sizes: Numbers, scales: Numbers, mode: str, recompute: bool
) -> Tensor:
    """Pick the nearest pixels by ``sizes`` or else by ``scales``, either of which the trace may follow."""
    given = [_wide(input.shape[axis], input) for axis in axes]
    factors = [_wide(scale, input) for scale in scales]
    sides = sizes or [(n * factor).long()[0] for n, factor in zip(given, factors, strict=True)]
    if sizes or recompute:
        steps = [n / _wide(m, input) for n, m in zip(given, sides, strict=True)]
        return _nearest(input, axes, sides, steps, mode)
    return _nearest(input, axes, sides, [factor.reciprocal() for factor in factors], mode)


def _wide(number: Number, like: Tensor) -> Tensor:
    """Return a number as a float64 tensor with one axis, since ONNX would narrow a scalar."""
    if isinstance(number, Tensor):
        return number.reshape(1).to(like.device, torch.float64)
    if any_is_symbolic([number]):
        return torch.ones(1, dtype=torch.float64, device=like.device) * number
    return torch.tensor([number], dtype=torch.float64, device=like.device)


def _exact(scale: Number, input: Tensor, axes: Sequence[int]) -> Tensor:
    """Return ``scale`` in float64. A quotient by a side, which the ONNX exporter narrows, is done again."""
    wide = _wide(scale, input)
    for axis in axes if torch.onnx.is_in_onnx_export() and any_is_symbolic([scale]) else ():
        side = _wide(input.shape[axis], input)
        quotient = (wide * side).round() / side
        wide = torch.where(quotient.float() == wide.float(), quotient, wide)
    return wide


def _narrow(x: Tensor) -> Tensor:
    """Round float64 to the nearest float32. An optimiser may fuse two casts that nothing stands between."""
    return x.float().neg().double().neg()


def _nearest(
    input: Tensor, axes: Sequence[int], sides: Numbers, steps: Sequence[Tensor], mode: str
) -> Tensor:
    """Pick the pixels that ``ops.resize.nearest`` picks, in tensor code."""
    wanted, result = [_wide(side, input) for side in sides], input
    image, centred, wide = wanted if len(axes) == 2 else [], mode != "nearest", input.dtype == torch.float64
    for index, axis in enumerate(axes):
        n, m = _wide(input.shape[axis], input), wanted[index]
        centres = torch.arange(sides[index], device=input.device).double() + 0.5 * centred
        positions = torch_positions(torch.where, _narrow, centres, steps[index], (n, m), image, centred, wide)
        result = result.index_select(axis, torch.where(positions < n, positions, n - 1).long())
    return result


def _blended(input: Tensor, axis: int, step: Tensor, m: int, mode: str) -> Tensor:
    n, outputs = input.shape[axis], torch.arange(m, device=input.device).double()
    position = (outputs + 0.5) * step - 0.5
    if mode != "bicubic":  # PyTorch copies an axis that keeps its length
        position = torch.where(_wide(m, input) == _wide(n, input), outputs, position)
    low = position.floor()
    t = (position - low).to(input.dtype).reshape(-1, *[1] * (input.ndim - 1 - axis))
    weights = {0: 1 - t, 1: t}
    if mode == "bicubic":
        weights = {tap: filters.cubic((t - tap).abs(), -0.75, torch) for tap in (0, 1, -1, 2)}
    terms = []
    for tap, weight in weights.items():
        pixels = input.index_select(axis, (low + tap).long().clamp(0, n - 1))
        terms.append(torch.where(weight == 0, weight, pixels * weight))  # a pixel may be infinite
    return sum(terms[1:], terms[0])
