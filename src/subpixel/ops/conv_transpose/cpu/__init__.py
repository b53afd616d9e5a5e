"""Transposed convolution on the CPU. Each pass goes to the cheapest strategy that does not decline it."""

import contextlib
import math
from collections.abc import Sequence

import numpy as np

from subpixel.cpu import threads, views
from subpixel.cpu.program import Program
from subpixel.ops.conv_transpose.cpu import gaps_plan, windows
from subpixel.ops.conv_transpose.cpu.columns_plan import BackwardColumnsStrategy, ForwardColumnsStrategy
from subpixel.ops.conv_transpose.cpu.depthwise_plan import DepthwiseStrategy
from subpixel.ops.conv_transpose.cpu.planes_plan import PlanesStrategy
from subpixel.ops.conv_transpose.cpu.problem import Pass, Problem, Strategy
from subpixel.ops.conv_transpose.cpu.records import ConvAxis
from subpixel.ops.conv_transpose.cpu.rows_plan import RowsStrategy
from subpixel.ops.conv_transpose.record import ConvTranspose

STRATEGIES = PlanesStrategy, DepthwiseStrategy, ForwardColumnsStrategy, BackwardColumnsStrategy, RowsStrategy


def forward(
    program: Program, out: np.ndarray, input: np.ndarray, weight: np.ndarray, bias: np.ndarray | None,
    options: ConvTranspose,
) -> None:  # fmt: skip
    if not _plan(program, Pass.FORWARD, options, out, input, weight, bias):
        windows.forward(program, out, input, weight, bias, options)


def backward(
    program: Program, grads: Sequence[np.ndarray | None], grad: np.ndarray, input: np.ndarray,
    weight: np.ndarray, options: ConvTranspose,
) -> None:  # fmt: skip
    d_input, d_weight = grads

    def redo_unless_finite(branch: Program, is_finite: bool) -> None:
        """A margin of zeros times an infinite gradient is NaN, even for taps that do not read that pixel."""
        if not is_finite:
            windows.backward(branch, (None, grads[1]), grad, input, weight, options)

    if d_input is not None and _plan(program, Pass.INPUT, options, grad, d_input, weight):
        d_input = None
    if d_weight is not None and (strategy := _plan(program, Pass.WEIGHT, options, grad, input, d_weight)):
        if isinstance(strategy, PlanesStrategy) and strategy.has_margin:
            program.branch(views.is_finite, d_weight, redo_unless_finite)
        d_weight = None
    if d_input is not None or d_weight is not None:
        windows.backward(program, (d_input, d_weight), grad, input, weight, options)


def _plan(
    program: Program, step: Pass, options: ConvTranspose, result: np.ndarray, input: np.ndarray,
    weight: np.ndarray, bias: np.ndarray | None = None,
) -> Strategy | None:  # fmt: skip
    """Add the cheapest strategy's launches and return it, or return None if ``windows`` is to follow."""
    sizes = input.shape[2:], result.shape[2:], weight.shape[2:]
    down, across = map(ConvAxis, *sizes, options.stride, options.dilation, options.padding[::2])
    if across.input == across.result == across.kernel == 1:  # one column lies in memory as one row does
        down, across = across, down
    real = views.real_type((result, input, weight, bias))
    with contextlib.suppress(windows.Deferred), program.section():
        problem = Problem(
            program=program, step=step, real=real, threads=threads.count(), groups=options.groups, bias=bias,
            axes=(down, across), input=program.flat(input), weight=program.flat(weight),
            result=program.flat(result),
        )  # fmt: skip
        compact = gaps_plan.compacted(problem)
        best, reasons = _cheapest([windows.WindowsStrategy(problem), *[kind(compact) for kind in STRATEGIES]])
        program.note(reasons)
        if best.problem is not problem and not problem.is_forward:
            gaps_plan.add_copy(problem, compact)
        best.add_launches()
        if best.problem is not problem and problem.is_forward:
            gaps_plan.add_copy(problem, compact)
        return best
    program.note(reasons)
    return None


def _cheapest(strategies: Sequence[Strategy]) -> tuple[Strategy, str]:
    """Return the cheapest strategy, and a text for ``explain`` that says how each one fared."""
    ranked = sorted(strategies, key=lambda each: math.inf if each.declines() else each.cost())
    verdicts = [
        f"{each.name} declines, since {reason}" if (reason := each.declines()) else
        f"{each.name} costs {each.cost():.2g}"
        for each in ranked
    ]  # fmt: skip
    return ranked[0], f"The cheapest strategy runs: {'; '.join(verdicts)}."
