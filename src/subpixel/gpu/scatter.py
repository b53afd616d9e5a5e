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

from subpixel.gpu import buffers, device, program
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


def accumulate(view: Tensor | None, like: Tensor, run: Callable[[Sink], None]) -> None:
    """Fill ``view`` with what ``run`` scatters, at the addresses of that view packed as ``like`` is."""
    wide = buffers.sum_dtype(like.dtype)
    if view is None:
        unused = program.scratch((1,), wide)
        return run(Sink(unused, unused, unused, False, False))
    with buffers.filled(view, like.dtype, wide) as total:
        sum_into(total, run)


def sum_into(total: Tensor, run: Callable[[Sink], None]) -> None:
    """Fill the dense ``total``, of float32 or float64, with the sum of what ``run`` scatters."""
    program.call(Tensor.zero_, total)
    if not torch.are_deterministic_algorithms_enabled():
        return run(Sink(total, total, total, True, False))
    scale, fixed = (program.scratch(total.shape, each, total.stride()) for each in (total.dtype, torch.int64))
    program.call(Tensor.zero_, scale)
    program.call(Tensor.zero_, fixed)
    run(Sink(total, scale, fixed, True, False))
    program.call(_choose_units, scale, fixed)
    run(Sink(total, scale, fixed, True, True))
    program.call(Tensor.addcdiv_, total, fixed, scale)


def unit_of(sink: Sink) -> int:
    """Count the neighbouring channels that a thread should hold, to add them at once.

    Without vector atomics that is one, so that a warp's additions fall into few sectors.
    """
    is_vector = sink.fixed.dtype == torch.float32 and device.has_vector_atomics()
    return buffers.vector(torch.float32) if is_vector else 1


def _choose_units(scale: Tensor, fixed: Tensor) -> None:
    torch.div(fixed.to(scale.dtype).reciprocal_().mul_(2.0**61), scale, out=scale)
    scale.clamp_(max=torch.finfo(scale.dtype).max / 4)
    integer, exponent = EXPONENT[scale.dtype]
    scale.view(integer).bitwise_and_(exponent)
    fixed.zero_()


@device_function
def scatter(sink: Sink, corners: Corners, channel: tl.tensor, lanes: tl.tensor, value: tl.tensor) -> None:
    """Add ``value``, times each corner's weight, to that corner. This is the adjoint of sampling."""
    for k in tl.static_range(len(corners.address)):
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
