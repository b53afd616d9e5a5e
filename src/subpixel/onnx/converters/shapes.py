"""Operators that make tensors, or rearrange them whole."""

import math
from collections.abc import Sequence
from typing import Any, Literal

import torch
import torch.nn.functional as F
from torch import Tensor

from subpixel.onnx.converters.casts import unknown_type
from subpixel.onnx.converters.table import Fixed, Ints, axis_index, converts, register_all, scalar
from subpixel.onnx.converters.widening import modular, within
from subpixel.onnx.reading import DTYPES, E8M0
from subpixel.onnx.sizes import Sizes, is_known

BlockOrder = Literal["DCR", "CRD"]

register_all(
    {
        "Concat": lambda *inputs, axis: torch.cat(inputs, axis),
        "Identity": lambda x: x,
        "Transpose": lambda x, *, perm=None: x.permute(perm or tuple(reversed(range(x.ndim)))),
    }
)


@converts("Constant")
def constant(
    *,
    value: Tensor | None = None,
    value_float: float | None = None,
    value_floats: list[float] | None = None,
    value_int: int | None = None,
    value_ints: Ints | None = None,
) -> Tensor:
    floats = [torch.tensor(v, dtype=torch.float32) for v in (value_float, value_floats) if v is not None]
    integers = [torch.tensor(v, dtype=torch.int64) for v in (value_int, value_ints) if v is not None]
    given = [*floats, *integers] if value is None else [value, *floats, *integers]
    if len(given) != 1:
        raise ValueError(f"a Constant must have one value, got {len(given)}")
    return given[0]


@converts("ConstantOfShape")
def constant_of_shape(shape: Ints, *, value: Sizes | None = None, device: torch.device) -> Tensor:
    fill, dtype = (0.0, torch.float32) if value is None else (value.array.item(), value.dtype)
    return torch.full(shape, fill, dtype=dtype, device=device)


@converts("EyeLike", objection=unknown_type("dtype"))
def eye_like(x: Fixed, *, dtype: int | None = None, k: int) -> Tensor:
    rows, columns = (torch.arange(n, device=x.device) for n in x.shape)
    return (rows[:, None] + k == columns).to(x.dtype if dtype is None else DTYPES[dtype])


@converts("Range")
def arange(start: Fixed, limit: Fixed, delta: Fixed, *, stash_type: Literal[1] = 1) -> Tensor:
    first, step = start.item(), delta.item()
    if not start.is_floating_point():
        count = -((first - limit.item()) // step)
        return first + step * torch.arange(max(count, 0), dtype=start.dtype, device=start.device)
    wide = torch.promote_types(start.dtype, torch.float32)
    count = math.ceil((limit.item() - first) / step)
    return (first + step * torch.arange(max(count, 0), dtype=wide, device=start.device)).to(start.dtype)


@converts("Shape")
def shape_of(x: Fixed, *, start: int = 0, end: int | None = None) -> Sizes:
    return Sizes.of(list(x.shape)[start:end])


@converts("Size")
def size_of(x: Fixed) -> Sizes:
    return Sizes.of(x.numel())


@converts("Reshape")
def reshape(x: Tensor, shape: Ints, *, allowzero: int = 0) -> Tensor:
    return x.reshape([x.shape[i] if is_known(n == 0) and not allowzero else n for i, n in enumerate(shape)])


@converts("Flatten")
def flatten(x: Tensor, *, axis: int) -> Tensor:
    return x.reshape(math.prod(x.shape[:axis]), math.prod(x.shape[axis:]))


@converts("Squeeze")
def squeeze(x: Tensor, axes: Ints | None = None) -> Tensor:
    if axes is None:
        return x.squeeze()
    axes = _listed(axes)
    if any(x.shape[axis] != 1 for axis in axes):
        raise ValueError(f"cannot squeeze axes {axes} of shape {tuple(x.shape)}")
    return x.squeeze(axes)


@converts("Unsqueeze")
def unsqueeze(x: Tensor, axes: Ints) -> Tensor:
    axes = _listed(axes)
    for axis in sorted(axis_index(axis, x.ndim + len(axes)) for axis in axes):
        x = x.unsqueeze(axis)
    return x


def _listed(axes: Ints | int) -> Ints:
    return axes if isinstance(axes, list) else [axes]


@converts("Expand")
def expand(x: Tensor, shape: Ints) -> Tensor:
    return x.expand(torch.broadcast_shapes(x.shape, shape))


@converts("Tile")
def tile(x: Tensor, repeats: Ints) -> Tensor:
    return x.repeat(repeats)


@converts("Split")
def split(
    x: Tensor, split: Ints | None = None, *, axis: int, num_outputs: int | None = None, outputs: int
) -> tuple[Tensor, ...]:
    if not split:
        length, parts = x.shape[axis], num_outputs or outputs
        each = (length + parts - 1) // parts
        split = [each] * (parts - 1) + [length - each * (parts - 1)]
    return tuple(x.split(split, axis))


@converts("DepthToSpace")
@modular
def depth_to_space(x: Tensor, *, blocksize: int, mode: BlockOrder = "DCR") -> Tensor:
    if mode == "DCR":
        x = x.unflatten(1, (blocksize**2, x.shape[1] // blocksize**2)).transpose(1, 2).flatten(1, 2)
    return F.pixel_shuffle(x, blocksize)


@converts("SpaceToDepth")
@modular
def space_to_depth(x: Tensor, *, blocksize: int, mode: BlockOrder = "DCR") -> Tensor:
    blocks = F.pixel_unshuffle(x, blocksize)
    if mode == "CRD":
        return blocks
    return blocks.unflatten(1, (x.shape[1], blocksize**2)).transpose(1, 2).flatten(1, 2)


@converts("Trilu")
@modular
def triangle(x: Tensor, k: int | None = None, *, upper: int) -> Tensor:
    return (torch.triu if upper else torch.tril)(x, scalar(k) or 0)


@converts("Pad")
def pad(
    x: Tensor,
    pads: Ints,
    value: float | None = None,
    axes: Ints | None = None,
    *,
    mode: Literal["constant", "edge", "reflect", "wrap"],
) -> Tensor:
    begins, ends = [0] * x.ndim, [0] * x.ndim
    axes = list(range(x.ndim)) if axes is None else axes
    for axis, begin, end in zip(axes, pads[: len(axes)], pads[len(axes) :], strict=True):
        begins[axis], ends[axis] = begin, end
    if mode == "constant":
        return pad_constant(x, begins, ends, 0 if value in (None, []) else within(scalar(value), x.dtype))
    for axis, (begin, end) in enumerate(zip(begins, ends, strict=True)):
        if begin != 0 or end != 0:
            x = _pad_by_copying(x, axis, begin, end, mode)
    return x


def pad_constant(x: Tensor, begins: Sequence[int], ends: Sequence[int], value: float = 0) -> Tensor:
    """Pad the last axes of ``x``. A negative amount crops."""
    sides: list[Any] = [side for pair in zip(reversed(begins), reversed(ends), strict=True) for side in pair]
    if is_known(x.numel() == 0):  # older releases of PyTorch refuse to pad these
        lengths = [sum(parts) for parts in zip(x.shape[x.ndim - len(begins) :], begins, ends, strict=True)]
        if any(is_known(length == 0) for length in lengths):
            return x.reshape(*x.shape[: x.ndim - len(begins)], *lengths)
    if x.is_floating_point() and x.dtype.itemsize == 1 and x.dtype != E8M0:  # and to fill these
        return pad_constant(x.float(), begins, ends, value).to(x.dtype)
    if any(is_known(side < 0) for side in sides) and any(is_known(side > 0) for side in sides):
        x = torch.constant_pad_nd(x, [torch.sym_max(side, 0) for side in sides], value)
        sides = [torch.sym_min(side, 0) for side in sides]  # a crop may reach into the other side's padding
    return x if all(is_known(side == 0) for side in sides) else torch.constant_pad_nd(x, sides, value)


def _pad_by_copying(x: Tensor, axis: int, begin: int, end: int, mode: str) -> Tensor:
    first = max(-begin, 0)  # cropping comes first
    n = x.shape[axis] - first - max(-end, 0)
    index = torch.arange(-max(begin, 0), n + max(end, 0), device=x.device)
    if mode == "wrap":
        index = index % n
    elif mode == "reflect" and n > 1:
        index = n - 1 - (index % (2 * n - 2) - (n - 1)).abs()
    else:
        index = index.clamp(0, n - 1)
    return x.index_select(axis, index + first)
