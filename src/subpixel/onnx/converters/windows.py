"""Convolution and pooling."""

import contextlib
import math
from collections.abc import Callable, Sequence
from typing import Any, Literal, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from subpixel.onnx.converters.reductions import norm, root
from subpixel.onnx.converters.shapes import pad_constant
from subpixel.onnx.converters.table import Ints, NodeFacts, Objection, converts, register_all
from subpixel.onnx.converters.widening import in_float32
from subpixel.onnx.sizes import is_known

AutoPad = Literal["NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER"]


class Window(NamedTuple):
    """A sliding window, with one entry for each spatial axis."""

    kernel: Ints
    strides: Ints
    dilations: Ints
    begins: Ints
    ends: Ints

    @classmethod
    def of(
        cls, kernel: Sequence[int], strides: Ints | None, dilations: Ints | None, pads: Ints | None
    ) -> "Window":
        rank = len(kernel)
        pads = pads or [0] * 2 * rank
        window = cls(list(kernel), strides or [1] * rank, dilations or [1] * rank, pads[:rank], pads[rank:])
        if any(len(entries) != rank for entries in window):
            raise ValueError(f"strides, dilations and pads must describe {rank} spatial axes")
        return window

    @property
    def spans(self) -> Ints:
        return [d * (k - 1) + 1 for k, d in zip(self.kernel, self.dilations, strict=True)]

    def padded_by(self, totals: Ints, auto_pad: str) -> "Window":
        """Share each total between the two sides. A negative one goes to the high end."""
        odd = int(auto_pad != "SAME_UPPER")
        begins: list[Any] = [(torch.sym_max(total, 0) + odd) // 2 for total in totals]
        return self._replace(begins=begins, ends=[t - b for t, b in zip(totals, begins, strict=True)])

    def over(self, x: Tensor, auto_pad: str) -> "Window":
        """Return this window with the padding that ``auto_pad`` gives it on ``x``."""
        if auto_pad == "NOTSET":
            return self
        if auto_pad == "VALID":
            return self.padded_by([0] * len(self.kernel), auto_pad)
        totals: list[Any] = [
            span - 1 if stride == 1 else torch.sym_max(span - 1 - (n - 1) % stride, 0)
            for n, span, stride in zip(x.shape[2:], self.spans, self.strides, strict=True)
        ]
        return self.padded_by(totals, auto_pad)

    def is_symmetric(self) -> bool:
        return all(is_known(begin == end) for begin, end in zip(self.begins, self.ends, strict=True))

    def suits_torch_pooling(self) -> bool:
        return self.is_symmetric() and all(2 * b <= k for b, k in zip(self.begins, self.kernel, strict=True))

    def pooled_ends(self, x: Tensor, ceil_mode: int) -> Ints:
        """Return the high paddings, with room for the partial window that ``ceil_mode`` adds."""
        if not ceil_mode:
            return self.ends
        ends = []
        for n, span, stride, begin, end in zip(
            x.shape[2:], self.spans, self.strides, self.begins, self.ends, strict=True
        ):
            last: Any = -((span - n - begin - end) // stride) * stride
            last = torch.sym_min(last, (n + begin - 1) // stride * stride)  # none starts in the padding
            ends.append(last + span - n - begin)
        return ends

    def function(self, name: str) -> Callable[..., Tensor]:
        """Return the function of ``torch.nn.functional`` with this name, for the window's rank."""
        if not 1 <= len(self.kernel) <= 3:
            raise NotImplementedError(f"{name} over {len(self.kernel)} spatial axes is not supported")
        return getattr(F, f"{name}{len(self.kernel)}d")

    def sums(self, padded: Tensor) -> Tensor:
        ones = padded.new_ones(padded.shape[1], 1, *self.kernel)
        device = padded.device.type
        is_cast = torch.amp.is_autocast_available(device) and torch.is_autocast_enabled(device)
        with torch.autocast(device, enabled=False) if is_cast else contextlib.nullcontext():
            return self.function("conv")(padded, ones, None, self.strides, 0, self.dilations, padded.shape[1])


def at_most(axes: int) -> Objection:
    """Make an objection to nodes that have more than this many spatial axes."""

    def objection(node: NodeFacts) -> str | None:
        lengths = [len(node.get(name, ())) for name in ("kernel_shape", "strides", "dilations")]
        rank = max(*lengths, len(node.get("pads", ())) // 2, node["ranks"].get(1, 0) - 2)
        return f"{rank} spatial axes" if rank > axes else None

    return objection


def kernel_of(weight: Tensor, kernel_shape: Ints | None) -> Ints:
    if kernel_shape and kernel_shape != list(weight.shape[2:]):
        raise ValueError(f"kernel_shape {kernel_shape} contradicts the weight's shape {tuple(weight.shape)}")
    return list(weight.shape[2:])


@converts("Conv", objection=at_most(3))
def conv(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    auto_pad: AutoPad,
    dilations: Ints | None = None,
    group: int,
    kernel_shape: Ints | None = None,
    pads: Ints | None = None,
    strides: Ints | None = None,
) -> Tensor:
    window = Window.of(kernel_of(weight, kernel_shape), strides, dilations, pads).over(x, auto_pad)
    if not window.is_symmetric():
        x = pad_constant(x, window.begins, window.ends)
    padding = window.begins if window.is_symmetric() else 0
    return window.function("conv")(x, weight, bias, window.strides, padding, window.dilations, group)


@converts("MaxPool", objection=at_most(3))
def max_pool(
    x: Tensor,
    *,
    auto_pad: AutoPad,
    ceil_mode: int = 0,
    dilations: Ints | None = None,
    kernel_shape: Ints,
    pads: Ints | None = None,
    storage_order: Literal[0, 1] = 0,
    strides: Ints | None = None,
    outputs: int,
) -> Tensor | tuple[Tensor, Tensor]:
    window = Window.of(kernel_shape, strides, dilations, pads).over(x, auto_pad)
    pool, floats = window.function("max_pool"), x if x.is_floating_point() else x.float()
    if outputs == 1 and window.suits_torch_pooling():
        result = pool(floats, window.kernel, window.strides, window.begins, window.dilations, bool(ceil_mode))
        return result.to(x.dtype)
    ends = window.pooled_ends(x, ceil_mode)
    padded = pad_constant(floats, window.begins, ends, -math.inf)
    if outputs == 1:
        return pool(padded, window.kernel, window.strides, 0, window.dilations).to(x.dtype)
    result, winners = pool(padded, window.kernel, window.strides, 0, window.dilations, return_indices=True)
    order = (0, 1, *reversed(range(2, x.ndim))) if storage_order else tuple(range(x.ndim))
    numbers = torch.arange(x.numel(), device=x.device).reshape([x.shape[axis] for axis in order])
    numbers = pad_constant(numbers.permute(order), window.begins, ends)
    return result.to(x.dtype), numbers.flatten(2).gather(2, winners.flatten(2)).reshape(winners.shape)


@converts("AveragePool", objection=at_most(3))
@in_float32
def average_pool(
    x: Tensor,
    *,
    auto_pad: AutoPad,
    ceil_mode: int = 0,
    count_include_pad: int,
    dilations: Ints | None = None,
    kernel_shape: Ints,
    pads: Ints | None = None,
    strides: Ints | None = None,
) -> Tensor:
    window = Window.of(kernel_shape, strides, dilations, pads).over(x, auto_pad)
    if window.suits_torch_pooling() and window.spans == window.kernel and x.ndim < 5:
        pool = window.function("avg_pool")
        return pool(x, window.kernel, window.strides, window.begins, bool(ceil_mode), bool(count_include_pad))
    ends = window.pooled_ends(x, ceil_mode)
    sums = window.sums(pad_constant(x, window.begins, ends))
    # What ceil_mode lets hang over the padding does not count, except, in ONNX's tests, with dilation.
    if count_include_pad and window.spans != window.kernel:
        return sums / math.prod(window.kernel)
    counted = pad_constant(x.new_ones(1, 1, *x.shape[2:]), window.begins, window.ends, count_include_pad)
    counted = pad_constant(counted, [0] * len(ends), [a - b for a, b in zip(ends, window.ends, strict=True)])
    return sums / window.sums(counted)


@converts("LpPool", objection=at_most(3))
@in_float32
def lp_pool(
    x: Tensor,
    *,
    auto_pad: AutoPad,
    ceil_mode: int = 0,
    dilations: Ints | None = None,
    kernel_shape: Ints,
    p: int,
    pads: Ints | None = None,
    strides: Ints | None = None,
) -> Tensor:
    window = Window.of(kernel_shape, strides, dilations, pads).over(x, auto_pad)
    sums = window.sums(pad_constant(x.abs() ** p, window.begins, window.pooled_ends(x, ceil_mode)))
    return root(sums, p)


def _spatial(x: Tensor) -> Ints:
    if x.ndim < 3:
        raise ValueError(f"global pooling needs at least 3 axes, got shape {tuple(x.shape)}")
    return list(range(2, x.ndim))


register_all(
    {
        "GlobalAveragePool": lambda x: x.mean(_spatial(x), keepdim=True),
        "GlobalLpPool": in_float32(lambda x, *, p: norm(x, p, _spatial(x), True)),
        "GlobalMaxPool": lambda x: x.amax(_spatial(x), keepdim=True),
    }
)
