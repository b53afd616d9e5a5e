"""Operators that run a subgraph. They are Python's own branches and loops, so gradients flow through them."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from subpixel.onnx.converters import traced
from subpixel.onnx.converters.sequences import listed
from subpixel.onnx.converters.table import Ints, Passed, axis_index, converts
from subpixel.onnx.sizes import Held, Sizes, as_tensor

Declared = tuple[torch.dtype | None, Ints]  # an output's type and shape, with 0 for an unknown length
_UNBOUNDED = 2**62  # exporters give a `while` the largest count


@dataclass(frozen=True)
class Body:
    """A subgraph, with the values that it reads from the graphs around it."""

    run: traced.Run
    captured: dict[str, Held]
    declared: list[Declared]

    def __call__(self, *inputs: Held) -> list[Held]:
        return self.run(self.captured, inputs)


def _single(value: Held, what: str) -> Any:
    """Return the one number in a condition or a count."""
    if not isinstance(value, (Sizes, Tensor)):
        raise TypeError(f"the {what} must be a tensor, got {type(value).__name__}")
    if isinstance(value, Tensor) and torch.jit.is_tracing():
        raise NotImplementedError(f"tracing would fix the {what} at this input's: export with dynamo=True")
    array = value.array if isinstance(value, Sizes) else value
    if any(length != 1 for length in array.shape):
        raise ValueError(f"the {what} must have one element, got shape {tuple(array.shape)}")
    return array.item()


@converts("If")
def if_(condition: Passed, *, then_branch: Body, else_branch: Body) -> tuple[Held, ...]:
    holds = _single(condition, "condition")
    if traced.is_symbolic(holds):
        captured = then_branch.captured | else_branch.captured
        return traced.branch(condition, (then_branch.run, else_branch.run), captured)
    return tuple(then_branch() if holds else else_branch())


@converts("Loop")
def loop(
    count: Passed, condition: Passed, *carried: Passed, body: Body, steady: bool, device: torch.device
) -> tuple[Held, ...]:
    """Run a Loop node. ``steady`` says that the body's condition is the same on every trip."""
    count = Sizes.of(_UNBOUNDED) if count is None else count
    condition = Sizes.of(True, torch.bool) if condition is None else condition
    limit, scanned = _single(count, "trip count"), body.declared[1 + len(carried) :]
    state, trips = list(carried), list[list[Held]]()
    while traced.is_symbolic(limit) or len(trips) < limit:
        number, holds = Sizes.of(len(trips)), _single(condition, "condition")
        if traced.is_symbolic(limit) or traced.is_symbolic(holds):
            if scanned:
                raise NotImplementedError("scan outputs can be exported only for a fixed number of trips")
            return traced.repeat((count, number, condition), state, body.run, body.captured, device)
        if not holds:
            break
        if steady and trips and limit >= _UNBOUNDED:
            raise ValueError("the loop would never end: it has no trip count, and its condition stays true")
        condition, *results = body(number, condition, *state)
        state = results[: len(state)]
        trips.append(results[len(state) :])
    return *state, *_stacked(trips, scanned, device)


def _stacked(trips: Sequence[Sequence[Held]], declared: list[Declared], device: torch.device) -> list[Tensor]:
    """Stack each scan output over the trips, along a new first axis."""
    if trips:
        return [torch.stack([as_tensor(x, device) for x in column]) for column in zip(*trips, strict=True)]
    if any(dtype is None for dtype, _ in declared):
        raise ValueError("the body never ran, and the model does not give the type of its scan outputs")
    return [torch.empty(0, *shape, dtype=dtype, device=device) for dtype, shape in declared]


@converts("Scan")
def scan(
    *inputs: Tensor,
    body: Body,
    num_scan_inputs: int,
    directions: Ints | None = None,
    scan_input_axes: Ints | None = None,
    scan_input_directions: Ints | None = None,
    scan_output_axes: Ints | None = None,
    scan_output_directions: Ints | None = None,
    opset: int,
    device: torch.device,
) -> tuple[Tensor, ...]:
    state, scanned = inputs[:-num_scan_inputs], list(inputs[-num_scan_inputs:])
    if opset < 9:
        return _scan_batch(state[0], state[1:], scanned, directions, body, device)
    for slot, axis in enumerate(scan_input_axes or ()):
        scanned[slot] = scanned[slot].movedim(axis_index(axis, scanned[slot].ndim), 0)
    final, stacks = _scan(state, _turned(scanned, scan_input_directions), body, device)
    stacks = _turned(stacks, scan_output_directions)
    for slot, axis in enumerate(scan_output_axes or ()):
        stacks[slot] = stacks[slot].movedim(0, axis_index(axis, stacks[slot].ndim))
    return *final, *stacks


def _turned(tensors: list[Tensor], directions: Ints | None) -> list[Tensor]:
    if not directions:
        return tensors
    return [x.flip(0) if backwards else x for x, backwards in zip(tensors, directions, strict=True)]


def _zipped(columns: Sequence[Sequence[Any]], what: str) -> list[tuple[Any, ...]]:
    if len(set(lengths := [len(column) for column in columns])) > 1:
        raise ValueError(f"the {what} must have one length, got {lengths}")
    return list(zip(*columns, strict=True))


def _scan(
    state: Sequence[Held], scanned: list[Tensor], body: Body, device: torch.device
) -> tuple[list[Tensor], list[Tensor]]:
    trips = []
    for elements in _zipped([x.unbind() for x in scanned], "scan inputs"):
        results = body(*state, *elements)
        state = results[: len(state)]
        trips.append(results[len(state) :])
    return [as_tensor(x, device) for x in state], _stacked(trips, body.declared[len(state) :], device)


def _scan_batch(
    lengths: Tensor | None,
    state: Sequence[Tensor],
    scanned: list[Tensor],
    directions: Ints | None,
    body: Body,
    device: torch.device,
) -> tuple[Tensor, ...]:
    """Run Scan of opset 8, whose tensors have a batch axis in front. Shorter items are padded with zeros."""
    batch, longest = scanned[0].shape[:2]
    counts = [longest] * batch if lengths is None else lengths.tolist()
    if not counts or not all(0 < count <= longest for count in counts):
        raise ValueError(f"sequence_lens must hold one or more lengths from 1 to {longest}, got {counts}")
    items = []
    for count, *item in _zipped([counts, *(x.unbind() for x in (*state, *scanned))], "batch axes"):
        parts = _turned([x[:count] for x in item[len(state) :]], directions)
        final, stacks = _scan(item[: len(state)], parts, body, device)
        items.append([*final, *(torch.cat([x, x.new_zeros(longest - count, *x.shape[1:])]) for x in stacks)])
    return tuple(_stacked(items, [], device))


@converts("SequenceMap")
def sequence_map(*inputs: Tensor, body: Body, device: torch.device) -> tuple[list[Tensor], ...]:
    length = len(listed(inputs[0]))
    columns = [x if isinstance(x, list) else [x] * length for x in inputs]
    trips = [body(*elements) for elements in _zipped(columns, "sequences")]
    return tuple([as_tensor(trip[slot], device) for trip in trips] for slot in range(len(body.declared)))
