"""Transposed convolution on the CPU. Each pass goes to the kernels whose plan costs least.

``rows`` takes any call; the others decline one for which they would need too much memory.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from subpixel.core.cache import cached
from subpixel.cpu import threads, views, work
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


def forward(
    out: np.ndarray, input: np.ndarray, weight: np.ndarray, bias: Any, options: ConvTranspose
) -> work.Done | None:
    if done := _run(Pass.FORWARD, options, out, input, weight, bias):
        return done
    windows.forward(out, input, weight, bias, options)
    return None


def backward(
    grads: Sequence[Any], grad: np.ndarray, input: np.ndarray, weight: np.ndarray, options: ConvTranspose
) -> list[work.Done] | None:
    (d_input, d_weight), done, is_final = grads, [], True
    if d_input is not None and (first := _run(Pass.INPUT, options, grad, d_input, weight)):
        done, d_input = [first], None
    if d_weight is not None and (second := _run(Pass.WEIGHT, options, grad, input, d_weight)):
        # A margin of zeros times an infinite gradient is NaN, even for taps that do not read that pixel.
        is_final = not second[0].plan[0]
        if is_final or views.is_finite(d_weight):
            done, d_weight = [*done, second], None
    if d_input is None and d_weight is None:
        return done if is_final else None
    windows.backward((d_input, d_weight), grad, input, weight, options)
    return None


def _run(
    step: Pass,
    options: ConvTranspose,
    result: np.ndarray,
    input: np.ndarray,
    weight: np.ndarray,
    bias: Any = None,
) -> work.Done | None:
    """None, if the pass is left to ``windows``."""
    arrays = [views.flat(result), views.flat(input), views.flat(weight)] + ([] if bias is None else [bias])
    sizes = input.shape[2:], result.shape[2:], weight.shape[2:]
    window = tuple(options.stride), tuple(options.dilation), tuple(options.padding[::2])
    layouts = tuple([(array.shape, array.strides, array.dtype) for array in arrays])
    program = _program(step, (*sizes, *window), options.groups, threads.count(), layouts)
    return program.apply(arrays) if program else None


@cached
def _program(step: Pass, axes: Any, groups: int, count: int, layouts: Any) -> work.Program | None:
    program = work.Program()
    result, input, weight, *bias = (program.array(*layout) for layout in layouts)
    down, across = map(Axis, *axes)
    if across.n == across.m == across.kernel == 1:  # one column lies in memory as one row does
        down, across = across, down
    real = views.real_type((result, input, weight, *bias))
    problem = Problem(program, step, real, count, groups, (down, across), input, weight, result, *bias)
    inner = gaps_plan.closed(problem)
    best = min((plan(inner) for plan in PLANS), key=lambda plan: plan.cost)
    if best.cost >= windows.cost(problem):
        return None
    program.plan = [isinstance(best, planes_plan.Plan) and best.has_margin]
    if inner is not problem and step is not Pass.FORWARD:
        gaps_plan.copy(problem, inner)
    best.write()
    if inner is not problem and step is Pass.FORWARD:
        gaps_plan.copy(problem, inner)
    return program
