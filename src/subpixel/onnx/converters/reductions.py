"""Operators that work along axes: reductions, scans, softmax and ranking."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from subpixel.frameworks.torch.releases import is_exporting
from subpixel.onnx.converters.table import Fixed, Ints, axis_index, converts, register_all, scalar
from subpixel.onnx.converters.widening import in_float32, modular, real, signed, with_unsigned
from subpixel.onnx.sizes import is_known

Reduce = Callable[[Tensor, Ints, bool], Tensor]
_LONG = 2**14  # terms, past which a plain sum in float32 loses digits


def _reduction(reduce: Reduce) -> Callable[..., Tensor]:
    def convert(
        x: Tensor, axes: Ints | None = None, *, keepdims: int, noop_with_empty_axes: int = 0
    ) -> Tensor:
        if axes:
            return reduce(x, axes, bool(keepdims)).to(x.dtype)
        if noop_with_empty_axes or x.ndim == 0:  # what surrounds the sum, such as a square, still applies
            return reduce(x[None], [0], False).to(x.dtype)
        return reduce(x, list(range(x.ndim)), bool(keepdims)).to(x.dtype)

    return convert


def _extreme(largest: bool) -> Reduce:
    def reduce(x: Tensor, axes: Ints, keep: bool) -> Tensor:
        if any(x.shape[axis] == 0 for axis in axes):
            return x.new_full(_sum(x, axes, keep).shape, bounds(x.dtype)[not largest])
        return signed(x).amax(axes, keep) if largest else signed(x).amin(axes, keep)

    return reduce


def bounds(dtype: torch.dtype) -> tuple[float, float]:
    """Return the lowest and the highest value of a type."""
    if dtype == torch.bool:
        return False, True
    if dtype.is_floating_point:
        return -math.inf, math.inf
    return torch.iinfo(dtype).min, torch.iinfo(dtype).max


@modular
def _sum(x: Tensor, axes: Ints, keep: bool) -> Tensor:
    return x.sum(axes, keep)


@with_unsigned
def _mean(x: Tensor, axes: Ints, keep: bool) -> Tensor:
    count = math.prod([x.shape[axis] for axis in axes])
    if x.is_floating_point() or count == 0:
        return real(x).mean(axes, keep)
    # Quotients and remainders add up without overflow, and without a float that would lose bits.
    rest = (x.long() % count).sum(axes, keep)
    floor = (x.long() // count).sum(axes, keep) + rest // count
    return floor + ((floor < 0) & (rest % count != 0))


def norm(x: Tensor, p: int, axes: Ints, keep: bool) -> Tensor:
    """Take the p-norm. A long axis is summed apart, since PyTorch's own norm would lose several digits."""
    if not is_known(math.prod([x.shape[axis] for axis in axes]) > _LONG):
        return torch.linalg.vector_norm(x, p, axes, keep)
    return root((x.abs() ** p).sum(axes, keep), p)


def root(sums: Tensor, p: int) -> Tensor:
    """Take the p-th root, with a gradient of 0 at 0, where the root has no slope."""
    return torch.where(sums == 0, 0, torch.where(sums == 0, 1, sums) ** (1 / p))


def _product(x: Tensor, axes: Ints, keep: bool) -> Tensor:
    for axis in sorted((axis_index(axis, x.ndim) for axis in axes), reverse=True):
        x = x.prod(axis, keep)
    return x


_REDUCTIONS: dict[str, Reduce] = {
    "ReduceL1": lambda x, axes, keep: _sum(x.abs() if x.dtype.is_signed else x, axes, keep),
    "ReduceL2": lambda x, axes, keep: norm(real(x), 2, axes, keep),
    "ReduceLogSum": lambda x, axes, keep: real(x).sum(axes, keep).log(),
    "ReduceLogSumExp": lambda x, axes, keep: real(x).logsumexp(axes, keep),
    "ReduceMax": _extreme(largest=True),
    "ReduceMean": _mean,
    "ReduceMin": _extreme(largest=False),
    "ReduceProd": modular(in_float32(_product)),
    "ReduceSum": _sum,
    "ReduceSumSquare": modular(in_float32(lambda x, axes, keep: (x * x).sum(axes, keep))),
}
register_all({name: _reduction(reduce) for name, reduce in _REDUCTIONS.items()})


def _position(find: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def convert(x: Fixed, *, axis: int, keepdims: int, select_last_index: int = 0) -> Tensor:
        x = signed(x)
        if select_last_index:
            return x.shape[axis] - 1 - find(x.flip(axis), axis, bool(keepdims))
        return find(x, axis, bool(keepdims))

    return convert


def _along_axis(function: Callable[[Tensor, int], Tensor]) -> Callable[..., Tensor]:
    def convert(x: Tensor, *, axis: int, opset: int) -> Tensor:
        if opset >= 13 or axis_index(axis, x.ndim) == x.ndim - 1:
            return function(x, axis)
        return function(x.flatten(axis), -1).reshape(x.shape)  # over all axes from ``axis`` on

    return convert


def _log_softmax(x: Tensor, axis: int) -> Tensor:
    """Take the log-softmax with ``log1p``, since PyTorch's rounds that of a probability near 1 to 0."""
    if is_exporting() or x.numel() == 0:
        return x.log_softmax(axis)
    largest, winner = x.detach().max(axis, keepdim=True)
    shifted = real(x) - largest
    terms = shifted.exp().scatter(axis, winner, shifted.gather(axis, winner).expm1())
    return (shifted - terms.sum(axis, keepdim=True).log1p()).to(x.dtype)


def _softmax(x: Tensor, axis: int) -> Tensor:
    """Take the softmax. A long axis is moved last, since PyTorch sums the others inaccurately."""
    if is_known(x.shape[axis] > _LONG):
        return x.movedim(axis, -1).softmax(-1).movedim(-1, axis)
    return x.softmax(axis)


def _hardmax(x: Tensor, axis: int) -> Tensor:
    return torch.zeros_like(x).scatter(axis, x.argmax(axis, keepdim=True), 1)


def _top_k(x: Tensor, k: int, *, axis: int, largest: int = 1, sorted: int = 1) -> tuple[Tensor, Tensor]:
    # Ties go to the lower index, which torch.topk does not promise. Unsorted allows any order.
    values, indices = x.sort(dim=axis, descending=bool(largest), stable=True)
    return values.narrow(axis, 0, scalar(k)), indices.narrow(axis, 0, scalar(k))


register_all(
    {
        "ArgMax": _position(torch.argmax),
        "ArgMin": _position(torch.argmin),
        "Hardmax": _along_axis(_hardmax),
        "LogSoftmax": _along_axis(_log_softmax),
        "Softmax": _along_axis(_softmax),
        "TopK": with_unsigned(_top_k),
    }
)


@converts("CumSum")
@modular
@in_float32
def cumulative_sum(x: Tensor, axis: int, *, exclusive: int, reverse: int) -> Tensor:
    axis = scalar(axis)
    sums = (x.flip(axis) if reverse else x).cumsum(axis, dtype=x.dtype)
    if exclusive and x.shape[axis] > 0:
        first = torch.zeros_like(sums.narrow(axis, 0, 1))
        sums = torch.cat([first, sums], axis).narrow(axis, 0, x.shape[axis])
    return sums.flip(axis) if reverse else sums
