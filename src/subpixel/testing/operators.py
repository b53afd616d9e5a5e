"""Run the checks over the catalog's calls of one operator."""

import dataclasses
import math
from collections.abc import Callable
from functools import partial

import torch

from subpixel import settings
from subpixel.catalog import BadCall, Case, Samples
from subpixel.core.cases import LAYOUTS
from subpixel.testing.consistency import DTYPES, check_consistency
from subpixel.testing.gradients import check_derivatives
from subpixel.testing.precision import has_float64
from subpixel.testing.report import dtype_name
from subpixel.testing.subject import subject_of

KINDS = ("gradients", "consistency", "bad calls")


@dataclasses.dataclass
class Verdict:
    operator: str
    tried: dict[str, int] = dataclasses.field(default_factory=lambda: dict.fromkeys(KINDS, 0))
    passed: dict[str, int] = dataclasses.field(default_factory=lambda: dict.fromkeys(KINDS, 0))
    errors: dict[str, float] = dataclasses.field(default_factory=lambda: dict.fromkeys(DTYPES, math.nan))
    failures: list[str] = dataclasses.field(default_factory=list)

    def attempt(self, kind: str, call: object, check: Callable[[], None]) -> None:
        """Count one check. Whatever it raises is a finding, and the other checks go on."""
        self.tried[kind] += 1
        try:
            check()
        except Exception as error:
            self.failures.append(
                f"{call!r}, {kind}: {error if isinstance(error, AssertionError) else repr(error)}"
            )
        else:
            self.passed[kind] += 1


def check_operator(operator: Samples, device: torch.device) -> Verdict:
    """Check every sample's derivatives and consistency, and that every bad call is refused."""
    verdict = Verdict(operator.name)
    dtype = "float64" if has_float64(device) else "float32"

    def gradients(case: Case) -> None:
        check_derivatives(subject_of(case.run, case.arrays), needs_forward_mode=True)

    def consistency(case: Case) -> None:
        for row in check_consistency(case.run, case.arrays, devices=[device]).rows:
            name = dtype_name(row.dtype)
            verdict.errors[name] = max(row.output_error, row.gradient_error, verdict.errors[name])

    for sample in operator.samples:
        case = sample.to("torch", dtype, device=device, requires_grad=True)
        verdict.attempt("gradients", case, partial(gradients, case))
        verdict.attempt("consistency", case, partial(consistency, case))
    for sample in operator.exact:
        verdict.attempt("consistency", sample, partial(_check_exact, sample, device))
    for bad in operator.bad_calls:
        verdict.attempt("bad calls", bad, partial(_check_refused, bad))
    return verdict


def _check_exact(case: Case, device: torch.device) -> None:
    with settings.backend("reference"):
        truth = case.to("torch", "float32").run()
    for layout in LAYOUTS[:2]:
        found = case.to("torch", "float32", device=device, layout=layout).run().cpu()
        if wrong := int((found != truth).sum()):
            raise AssertionError(f"{wrong} of {truth.numel()} values differ from the reference's in {layout}")


def _check_refused(bad: BadCall) -> None:
    try:
        bad.case.to("torch").run()  # on the CPU, where box indices can be read
    except bad.error as error:
        if bad.argument not in str(error):
            raise AssertionError(f"the error does not name {bad.argument}: {error}") from error
    else:
        raise AssertionError(f"no {bad.error.__name__} was raised for {bad.argument}")
