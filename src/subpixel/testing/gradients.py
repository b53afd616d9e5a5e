"""Checks a function's derivatives of any order against finite differences and forward mode."""

import dataclasses
import math
import re
import warnings
from collections.abc import Callable

import torch
from torch import Tensor
from torch.autograd.gradcheck import gradcheck

from subpixel.ops.arguments import integer
from subpixel.testing import jacobian
from subpixel.testing.comparison import (
    Tolerance,
    checked_bound,
    element,
    magnitude,
    precision,
    scale_of,
    unravel,
    worst,
)
from subpixel.testing.precision import at_full_precision, has_float64
from subpixel.testing.subject import Inputs, Subject, Tensors, floats, probe, probes, pull_back, subject_of

STEP, RTOL = 1e-6, 1e-5

# All the ways in which PyTorch itself says that an operator or a Function has no forward mode.
_NO_FORWARD_MODE = re.compile(
    r"Trying to use forward AD with \S+ that does not support it"
    r"|You must implement the jvp function for custom autograd\.Function"
    r"|jvp is not implemented for the c\+\+ API of custom Function"
    r"|the derivative for '.+' is not implemented"
    r"|Nested forward mode AD is not supported"
)


def check_gradients(
    fn: Callable[..., object],
    inputs: Inputs,
    order: int = 2,
    *,
    eps: float | None = None,
    atol: float | None = None,
    rtol: float | None = None,
) -> None:
    """Check the derivatives of ``fn`` at ``inputs``, in float64, from the first up to ``order``.

    At each order:

    1. Reverse mode is compared with central differences. From the second order on, the incoming
       gradients are arguments too.
    2. Each argument's gradient, asked for alone, is compared with all asked for together.
    3. Forward mode, where ``fn`` has it, is compared with reverse mode. A rule that raises fails.

    On a device without float64 these run on the CPU, and the device's float32 derivatives are then
    compared with the CPU's. Neither ``fn`` nor ``inputs`` is changed.

    Args:
        fn: a deterministic function or module that returns tensors.
        inputs: a tensor, a sequence of positional arguments or a dict of keyword arguments. The
            tensors that require grad are checked, or every float tensor if none does; so are a
            module's trainable parameters.
        order: the highest derivative to check.
        eps: the step of the differences; by default 1e-6.
        atol: by default 1e-7 of the largest value of the result and its lower derivatives.
        rtol: by default 1e-5. An entry passes if ``|actual − expected| ≤ atol + rtol·|expected|``.

    Raises:
        AssertionError: naming the argument, the order, the worst element, both values and the
            tolerance, and saying so if the cause is a kink or a derivative that ``fn`` lacks.

    >>> sp.testing.check_gradients(torch.mul, (torch.tensor([1.0, 2.0]), torch.tensor([3.0, 4.0])))
    """
    order = integer("order", order, 1)
    step = STEP if eps is None else checked_bound("eps", eps)
    if step == 0:
        raise ValueError("eps must be positive, got 0")
    atol = None if atol is None else checked_bound("atol", atol)
    rtol = RTOL if rtol is None else checked_bound("rtol", rtol)
    check_derivatives(subject_of(fn, inputs), order, step, atol, rtol)


def check_derivatives(
    given: Subject,
    order: int = 2,
    step: float = STEP,
    atol: float | None = None,
    rtol: float = RTOL,
    *,
    needs_forward_mode: bool = False,
) -> None:
    """Do the work of `check_gradients` on checked arguments. It can insist on forward mode."""
    native = has_float64(given.device)
    subject = given.to(given.device if native else torch.device("cpu"), torch.float64)

    with torch.enable_grad():
        stages, scale = [], 0.0
        for _ in range(order):
            scale = max(scale, magnitude(_finite_results(subject).values()))
            tolerance = Tolerance(max(1e-7 * scale, 1e-11) if atol is None else atol, rtol)
            _check_differences(subject, step, tolerance)
            _check_requests(subject, tolerance)
            stages.append((subject, tolerance))
            subject = subject.derived()
        # Last, so that a derivative that is missing altogether is the reason given.
        for stage, tolerance in stages:
            if not _check_forward_mode(stage, tolerance, needs_forward_mode):
                break
        if not native:
            for stage in [stage for stage, _ in stages] + [subject]:
                _check_device(stage, given.device)


def _ordinal(subject: Subject) -> str:
    """Name, for a message, the derivative that differentiating ``subject`` gives."""
    names = {0: "first derivative", 1: "second derivative", 2: "third derivative"}
    return f"{names.get(subject.order, 'derivative')} (order {subject.order + 1})"


def _finite_results(subject: Subject) -> Tensors:
    try:
        results = floats(subject())
    except RuntimeError as error:
        if subject.order == 0:
            raise
        raise AssertionError(
            f"The function has no {_ordinal(subject)}: its backward pass cannot be recorded: {error}"
        ) from error
    if not results:
        raise ValueError("fn must return a floating-point tensor")
    for name, result in results.items():
        if not (finite := result.isfinite()).all():
            index = unravel(int(finite.int().argmin()), result)
            value = float(result.detach()[index])
            raise AssertionError(
                f"The {_ordinal(subject)} cannot be checked: {element(name, index)} is {value}."
            )
    return results


def _check_differences(subject: Subject, step: float, tolerance: Tolerance) -> None:
    """Run PyTorch's checker on a random projection and, if that fails, find the entry at fault."""
    leaves = subject.leaves(subject.variables)
    centre = floats(subject(leaves))
    directions, weights = probes(leaves), probes(centre, len(leaves))
    for name in centre:
        try:
            pull_back(centre, {name: weights[name]}, leaves)
        except RuntimeError as error:
            raise AssertionError(
                f"The function has no {_ordinal(subject)}: differentiating {name} for "
                f"{', '.join(leaves)} raised: {error}"
            ) from error

    def projected(steps: Tensor) -> Tensor:
        moved = {
            name: subject.values[name] + t * directions[name] for name, t in zip(leaves, steps, strict=True)
        }
        results = subject(moved)
        sums = [((results[name] - centre[name].detach()) * weights[name]).sum().to(steps) for name in centre]
        return torch.stack(sums) + 0 * steps.sum()  # differentiable even if fn is not

    def run(atol: float) -> None:
        steps = torch.zeros(len(leaves), dtype=torch.float64, device=subject.device, requires_grad=True)
        gradcheck(projected, steps, eps=step, atol=atol, rtol=0, nondet_tol=tolerance.atol)

    try:
        run(tolerance.atol / 4)
    except Exception as error:
        if fault := jacobian.find_fault(subject, jacobian.quotients(subject, -step, step), tolerance):
            cause = _missing(subject, centre[fault.result]) or _kink(subject, fault, step)
            raise AssertionError(_describe(subject, fault, "finite differences") + cause) from None
        try:
            run(math.inf)  # the entries pass, which leaves the checker's other tests
        except Exception:
            names = ", ".join(leaves)
            raise AssertionError(
                f"The {_ordinal(subject)} for {names} fails PyTorch's gradcheck: {error}"
            ) from error


def _describe(subject: Subject, fault: jacobian.Fault, method: str) -> str:
    value = subject.values[fault.argument]
    index = unravel(fault.position, value)
    return (
        f"The {_ordinal(subject)} for {fault.argument} does not match. Worst element: "
        f"{element(fault.result, fault.result_index)} with respect to {element(fault.argument, index)} "
        f"= {float(value[index]):.10g}, where {fault.difference.describe('reverse mode', method)}"
    )


def _missing(subject: Subject, result: Tensor) -> str:
    """Explain why autograd cannot differentiate ``result``, or return "" if it can."""
    reason = f"\nThe function has no {_ordinal(subject)}: "
    if not result.requires_grad:
        return reason + "that result is computed outside autograd."
    nodes, seen = [result.grad_fn], set()
    while nodes:
        if (node := nodes.pop()) is not None and node not in seen:
            if node.name() == "torch::autograd::Error":
                return reason + "a backward pass in it is marked once_differentiable."
            seen.add(node)
            nodes += [following for following, _ in node.next_functions]
    return ""


def _kink(subject: Subject, fault: jacobian.Fault, step: float) -> str:
    """Explain a fault as a kink if the differences disagree as much among themselves; else return ""."""
    direction = jacobian.one_hot(subject.values[fault.argument], fault.position)

    def slope(low: float, high: float) -> float:
        slopes = jacobian.quotients(subject, low, high)(fault.argument, direction)
        return float(slopes[fault.result][fault.result_index])

    left, right, wide = slope(-step, 0), slope(0, step), slope(-2 * step, 2 * step)
    central, error = fault.difference.expected, abs(fault.difference.actual - fault.difference.expected)
    if not max(abs(right - left), 4 * abs(wide - central)) >= error:
        return ""
    return (
        f"\nThe function has a kink or a jump here, as sampling has at an integer coordinate: its slope is "
        f"{left:.6g} from the left and {right:.6g} from the right, so the derivative need not be wrong. Move "
        f"{fault.argument} further than eps = {step:g} from it. "
        "(Rounding to less than float64 inside the function looks the same.)"
    )


def _check_requests(subject: Subject, tolerance: Tolerance) -> None:
    """Check that no gradient depends on which others are asked for."""

    def gradients(names: tuple[str, ...]) -> Tensors:
        leaves = subject.leaves(names)
        results = floats(subject(leaves))
        return pull_back(results, probes(results), leaves)

    for name, together in gradients(subject.variables).items():
        problem = f"The {_ordinal(subject)} for {name} depends on the other arguments' requires_grad."
        try:
            alone = gradients((name,))[name]
        except Exception as error:
            raise AssertionError(f"{problem} Asking for it alone raised {error!r}") from error
        if (difference := worst(alone, together, tolerance)).failed:
            values = difference.describe("asking for it alone", "asking for all together")
            raise AssertionError(f"{problem} Worst element: {element(name, difference.at)}, where {values}")


def _check_forward_mode(subject: Subject, tolerance: Tolerance, needed: bool) -> bool:
    """Compare forward with reverse mode, for the arguments that have it; False if none has."""
    zeros = {name: torch.zeros_like(result) for name, result in floats(subject()).items()}
    carried = False
    lacking = set()

    def slopes(name: str, direction: Tensor) -> Tensors:
        nonlocal carried
        try:
            tangents = jacobian.tangents(subject, name, direction)
        except Exception as error:
            if not needed and _NO_FORWARD_MODE.search(str(error)):
                lacking.add(name)
                return zeros
            raise AssertionError(
                f"The {_ordinal(subject)} for {name} raised in forward mode: {error!r}"
            ) from error
        found = {key: x for key, x in tangents.items() if x is not None}
        carried |= bool(found)
        return zeros | found

    for name in () if needed else subject.variables:
        slopes(name, probe(subject.values[name], 0))
    names = tuple(name for name in subject.variables if name not in lacking)
    fault = jacobian.find_fault(dataclasses.replace(subject, variables=names), slopes, tolerance)
    if fault and (carried or needed):
        raise AssertionError(_describe(subject, fault, "forward mode"))
    if fault:
        warnings.warn(f"Forward mode silently gives zeros for the {_ordinal(subject)}.", stacklevel=4)
    return bool(names) and fault is None


@at_full_precision
def _check_device(subject: Subject, device: torch.device) -> None:
    """Compare float32 on ``device`` with the CPU's float64."""
    expected, actual = floats(subject()), subject.to(device, torch.float32)()
    beside = magnitude(expected.values())
    for name, truth in expected.items():
        tolerance = precision(torch.float32, scale_of(truth, beside))
        if (difference := worst(actual[name], truth, tolerance)).failed:
            values = difference.describe(f"float32 on {device}", "float64 on the CPU")
            raise AssertionError(
                f"The {name} (derivative order {subject.order}) does not match. "
                f"Worst element: {element(name, difference.at)}, where {values}"
            )
