"""Transposed convolution on the CPU. Each pass goes to the kernels whose plan costs least.

``rows`` takes any call; the others decline one for which they would need too much memory.
"""

import contextlib
from collections.abc import Sequence
from typing import Any

import numpy as np

from subpixel.cpu import threads, views
from subpixel.cpu.program import Program
from subpixel.ops.conv_transpose.cpu import (
    columns_plan,
    depthwise_plan,
    gaps_plan,
    planes_plan,
    rows_plan,
    windows,
)
from subpixel.ops.conv_transpose.cpu.problem import Pass, Problem
from subpixel.ops.conv_transpose.cpu.records import Axis
from subpixel.ops.conv_transpose.record import ConvTranspose

PLANS: tuple[Any, ...] = (
    planes_plan.Plan,
    depthwise_plan.Plan,
    columns_plan.Forward,
    columns_plan.Backward,
    rows_plan.Plan,
)


class _LeftToWindows(Exception):
    """Raising this undoes any copy that was planned for the other kernels."""


def forward(
    program: Program,
    out: np.ndarray,
    input: np.ndarray,
    weight: np.ndarray,
    bias: Any,
    options: ConvTranspose,
) -> None:
    if not _plan(program, Pass.FORWARD, options, out, input, weight, bias):
        windows.forward(program, out, input, weight, bias, options)


def backward(
    program: Program,
    grads: Sequence[Any],
    grad: np.ndarray,
    input: np.ndarray,
    weight: np.ndarray,
    options: ConvTranspose,
) -> None:
    d_input, d_weight = grads

    def mend(branch: Program, is_finite: bool) -> None:
        """A margin of zeros times an infinite gradient is NaN, even for taps that do not read that pixel."""
        if not is_finite:
            windows.backward(branch, (None, grads[1]), grad, input, weight, options)

    if d_input is not None and _plan(program, Pass.INPUT, options, grad, d_input, weight):
        d_input = None
    if d_weight is not None and (plan := _plan(program, Pass.WEIGHT, options, grad, input, d_weight)):
        if isinstance(plan, planes_plan.Plan) and plan.has_margin:
            program.branch(views.is_finite, d_weight, mend)
        d_weight = None
    if d_input is not None or d_weight is not None:
        windows.backward(program, (d_input, d_weight), grad, input, weight, options)


def _plan(
    program: Program,
    step: Pass,
    options: ConvTranspose,
    result: np.ndarray,
    input: np.ndarray,
    weight: np.ndarray,
    bias: np.ndarray | None = None,
) -> object:
    """Write the cheapest plan and return it, or return None if the pass is left to ``windows``."""
    sizes = input.shape[2:], result.shape[2:], weight.shape[2:]
    down, across = map(Axis, *sizes, options.stride, options.dilation, options.padding[::2])
    if across.n == across.m == across.kernel == 1:  # one column lies in memory as one row does
        down, across = across, down
    real = views.real_type((result, input, weight, bias))
    with contextlib.suppress(_LeftToWindows), program.section():
        arrays = program.flat(input), program.flat(weight), program.flat(result), bias
        problem = Problem(program, step, real, threads.count(), options.groups, (down, across), *arrays)
        inner = gaps_plan.closed(problem)
        plans, by_windows = (
            sorted((plan(inner) for plan in PLANS), key=lambda plan: plan.cost),
            windows.cost(problem),
        )
        if plans[0].cost >= by_windows:
            raise _LeftToWindows
        program.note(_costs(plans, by_windows))
        if inner is not problem and step is not Pass.FORWARD:
            gaps_plan.copy(problem, inner)
        plans[0].write()
        if inner is not problem and step is Pass.FORWARD:
            gaps_plan.copy(problem, inner)
        return plans[0]
    program.note(_costs(plans, by_windows))
    return None


def _costs(plans: Sequence[Any], by_windows: float) -> str:
    costs = {"windows": by_windows}
    for plan in plans:
        costs.setdefault(type(plan).__module__.rpartition(".")[2].removesuffix("_plan"), plan.cost)
    return "The cheapest plan runs: " + ", ".join(
        f"{name} {f'costs {cost:.2g}' if cost < np.inf else 'declines'}"
        for name, cost in sorted(costs.items(), key=lambda item: item[1])
    )
