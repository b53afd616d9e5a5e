"""Summing the gradient of a packed image with atomics, in float32 or float64.

Float atomics land in any order, so the last bits of a sum vary. In PyTorch's deterministic mode
the kernel runs twice instead. The first pass finds how many terms each element gets, and the
largest. From these follows the finest power of two at which their sum fits 64 bits, and the
second pass adds the terms as integers of that unit. Maxima and integer sums know no order.
"""

# In a kernel, the fields of a tuple argument are Triton values.
# mypy: disable-error-code="attr-defined"

from collections.abc import Callable
from typing import NamedTuple

import torch
import triton.language as tl
from torch import Tensor

from subpixel.gpu import buffers
from subpixel.gpu.launch import device_function
from subpixel.gpu.tiles import Corners

# The integer dtype of the same width, and the bits of the exponent.
EXPONENT = {torch.float32: (torch.int32, 0xFF << 23), torch.float64: (torch.int64, 0x7FF << 52)}


class Sink(NamedTuple):
    """Where `scatter` adds. A ``fixed`` of int64 selects the deterministic kernel."""

    total: Tensor  # deterministic mode adds only infinities and NaNs here, whose sum has no order
    scale: Tensor  # the first pass leaves each element's largest term here
    fixed: Tensor  # the first pass counts terms here
    wanted: bool
    second_pass: bool


def accumulate(
    view: Tensor | None, dtype: torch.dtype, device: torch.device, run: Callable[[Sink], None]
) -> None:
    """Fill ``view`` with what ``run`` scatters, at the addresses of that view packed as ``dtype``."""
    wide = buffers.sum_dtype(dtype)
    if view is None:
        unused = torch.empty(1, dtype=wide, device=device)
        return run(Sink(unused, unused, unused, False, False))
    shape = (*view.shape[:-1], buffers.padded(view.shape[-1], dtype))
    total = view.zero_() if buffers.is_packed(view, shape, wide) else view.new_zeros(shape, dtype=wide)
    add_into(total, run)
    if total is not view:
        view.copy_(buffers.unpadded(total, view))


def add_into(total: Tensor, run: Callable[[Sink], None]) -> None:
    """Add what ``run`` scatters to ``total``, which holds dense zeros of float32 or float64."""
    if not torch.are_deterministic_algorithms_enabled():
        return run(Sink(total, total, total, True, False))
    scale, fixed = torch.zeros_like(total), torch.zeros_like(total, dtype=torch.int64)
    run(Sink(total, scale, fixed, True, False))
    torch.div(fixed.to(total.dtype).reciprocal_().mul_(2.0**61), scale, out=scale)
    scale.clamp_(max=torch.finfo(total.dtype).max / 4)
    integer, exponent = EXPONENT[total.dtype]
    scale.view(integer).bitwise_and_(exponent)
    run(Sink(total, scale, fixed.zero_(), True, True))
    total.addcdiv_(fixed.to(total.dtype), scale)


@device_function
def scatter(sink: Sink, corners: Corners, channel: tl.tensor, lanes: tl.tensor, value: tl.tensor) -> None:
    """The adjoint of sampling: add ``value``, times each corner's weight, to that corner."""
    for k in tl.static_range(4):
        add(sink, corners.address[k] + channel, corners.weight[k] * value, corners.valid[k] & lanes)


@device_function
def add(sink: Sink, address: tl.tensor, term: tl.tensor, live: tl.tensor) -> None:
    if sink.fixed.dtype.element_ty == tl.int64:
        _add_exactly(sink, address, term, live)
    else:
        tl.atomic_add(sink.total + address, term, live, sem="relaxed")


@device_function
def _add_exactly(sink: Sink, address: tl.tensor, term: tl.tensor, live: tl.tensor) -> None:
    size = tl.abs(term)
    finite = live & (size < float("inf"))
    if sink.second_pass:
        amount = (term * tl.load(sink.scale + address, finite, 0.0)).to(tl.int64)
        tl.atomic_add(sink.total + address, term, live & ~finite, sem="relaxed")
    else:
        amount = tl.full(term.shape, 1, tl.int64)
        bits: tl.constexpr = tl.int64 if term.dtype == tl.float64 else tl.int32  # ordered as the sizes are
        largest = sink.scale.to(tl.pointer_type(bits))
        tl.atomic_max(largest + address, size.to(bits, bitcast=True), finite, sem="relaxed")
    tl.atomic_add(sink.fixed + address, amount, finite, sem="relaxed")
