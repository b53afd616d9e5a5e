"""Compares a function's outputs and gradients over dtypes, devices, backends and layouts."""

import contextlib
import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor

from subpixel import settings
from subpixel.frameworks.torch import releases, triton_support
from subpixel.ops.arguments import choice
from subpixel.testing.comparison import (
    ROUNDINGS,
    Tolerance,
    checked_bound,
    element,
    magnitude,
    precision,
    scale_of,
    worst,
)
from subpixel.testing.precision import at_full_precision, has_float64
from subpixel.testing.report import ConsistencyReport, Row, dtype_name
from subpixel.testing.subject import Inputs, Subject, Tensors, floats, probes, pull_back, subject_of

DTYPES = {dtype_name(dtype): dtype for dtype in ROUNDINGS}
LAYOUTS = ("contiguous", "channels_last", "strided")
BACKENDS = ("auto", *settings.BACKENDS)

DType = torch.dtype | str
Bound = float | Mapping[Any, float] | None


class _Variant(NamedTuple):
    dtype: torch.dtype
    device: torch.device
    backend: str
    layout: str

    def __str__(self) -> str:
        return f"{dtype_name(self.dtype)} ({self.device}, backend {self.backend}, {self.layout})"


def check_consistency(
    fn: Callable[..., object],
    inputs: Inputs,
    *,
    dtypes: Sequence[DType] | None = None,
    devices: Sequence[torch.device | str] | None = None,
    backends: Sequence[str] | None = None,
    layouts: Sequence[str] | None = None,
    atol: Bound = None,
    rtol: Bound = None,
) -> ConsistencyReport:
    """Check that the outputs and gradients of ``fn`` agree over dtypes, devices, backends and layouts.

    For each dtype, the float inputs, a module's parameters and the incoming gradients are rounded to
    it. The truth is ``fn`` on those rounded values in float64, contiguous, with the reference
    backend. An element passes if ``|actual − truth| ≤ atol + rtol·|truth|``. Neither ``fn`` nor
    ``inputs`` is changed. TF32, and bfloat16 in place of float32, are off while ``fn`` runs.

    Args:
        fn: a deterministic function or module that returns tensors.
        inputs: as for :func:`check_gradients`.
        dtypes: by default float64, float32, float16 and bfloat16.
        devices: by default the CPU, the inputs' device and the machine's accelerator.
        backends: those of subpixel's operators inside ``fn``. By default ``"auto"``, which forces
            none, and each that suits the device.
        layouts: by default ``"contiguous"``, ``"channels_last"`` and ``"strided"``.
        atol: a number, or a dict by dtype. By default, ``rtol``'s default times the largest value of
            the result.
        rtol: likewise. By default 4096, 128, 2 and 2 times the eps of the four dtypes.

    Returns:
        A report that prints as a table.

    Raises:
        AssertionError: naming the variant, the output or argument, the derivative order, the worst
            element, both values and the tolerance. The table follows.

    >>> report = sp.testing.check_consistency(torch.sin, torch.rand(3), dtypes=["float32"], devices=["cpu"])
    >>> any(row.failure for row in report.rows)
    False
    """
    subject = subject_of(fn, inputs)
    atols, rtols = _bounds("atol", atol), _bounds("rtol", rtol)
    places = [_device(device) for device in _listed("devices", devices, _machine(subject))]
    types = [_dtype("dtypes", dtype) for dtype in _listed("dtypes", dtypes, list(DTYPES))]
    forced = [choice("backends", backend, BACKENDS) for backend in _listed("backends", backends, [])]
    orders = [choice("layouts", layout, LAYOUTS) for layout in _listed("layouts", layouts, LAYOUTS)]
    variants = _variants(types, places, forced, orders)
    home = next(filter(has_float64, places), torch.device("cpu"))

    rows = []
    for dtype, group in itertools.groupby(variants, lambda variant: variant.dtype):
        rounded = subject.to(torch.device("cpu"), dtype)
        truth = _evaluate(rounded, _Variant(torch.float64, home, "reference", "contiguous"), dtype)
        rows += [_judge(rounded, variant, truth, atols.get(dtype), rtols.get(dtype)) for variant in group]
    report = ConsistencyReport(tuple(rows))
    if failures := [row.failure for row in rows if row.failure]:
        raise AssertionError(f"{failures[0]}\n{len(failures)} of {len(rows)} variants failed:\n{report}")
    return report


def own_backend(device: torch.device) -> str:
    """Return the backend that subpixel has for a device."""
    if device.type == "cuda" and triton_support.why_not(device, forced=False) is None:
        return "triton"
    return "cpu" if device.type == "cpu" else "reference"


def _variants(
    dtypes: list[torch.dtype], devices: list[torch.device], backends: list[str], layouts: list[str]
) -> list[_Variant]:
    def suited(device: torch.device) -> list[str]:
        usual = list(dict.fromkeys(["auto", own_backend(device), "reference"]))
        if not backends:
            return usual
        # One that suits no device is still run, on all: it then says why, or Triton interprets.
        owned = {own_backend(other) for other in devices}
        return [backend for backend in backends if backend in usual or backend not in owned]

    variants = [
        _Variant(dtype, device, backend, layout)
        for dtype, device in itertools.product(dtypes, devices)
        if dtype != torch.float64 or has_float64(device)
        for backend, layout in itertools.product(suited(device), layouts)
    ]
    if not variants:
        raise ValueError(f"dtypes holds only float64, which the devices {devices} lack")
    return variants


@at_full_precision
def _evaluate(subject: Subject, variant: _Variant, rounding: torch.dtype) -> tuple[Tensors, Tensors]:
    """Run one variant, and return its outputs and its gradients."""
    arrange = functools.partial(_arranged, layout=variant.layout)
    subject = dataclasses.replace(subject.to(variant.device, variant.dtype), copy=arrange)
    name = cast(settings.Backend, variant.backend)
    backend = contextlib.nullcontext() if variant.backend == "auto" else settings.backend(name)
    with backend, torch.enable_grad():
        leaves = subject.leaves(subject.variables)
        outputs = subject(leaves)
        incoming = {name: arrange(x.to(rounding).to(x.dtype)) for name, x in probes(floats(outputs)).items()}
        gradients = pull_back(outputs, incoming, leaves)
    results = {name: x.detach() for name, x in outputs.items()}
    return results, {f"gradient of {name}": gradient for name, gradient in gradients.items()}


def _judge(
    subject: Subject,
    variant: _Variant,
    truth: tuple[Tensors, Tensors],
    atol: float | None,
    rtol: float | None,
) -> Row:
    try:
        found = _evaluate(subject, variant, variant.dtype)
    except Exception as error:
        return Row(*variant, math.nan, math.nan, math.inf, f"In {variant}, the function raised {error!r}")
    errors, used, failure = [0.0, 0.0], 0.0, ""
    for order, (results, truths) in enumerate(zip(found, truth, strict=True)):
        beside = magnitude(truths.values())
        for name, expected in truths.items():
            problem = f"In {variant}, the {name} (derivative order {order})"
            if name not in results or results[name].shape != expected.shape:
                failure = f"{problem} does not have the shape {tuple(expected.shape)} that it has in float64."
                return Row(*variant, math.nan, math.nan, math.inf, failure)
            scale = scale_of(expected, beside)
            default = precision(variant.dtype, scale) if expected.is_floating_point() else Tolerance(0, 0)
            tolerance = Tolerance(
                default.atol if atol is None else atol, default.rtol if rtol is None else rtol
            )
            difference = worst(results[name], expected, tolerance)
            errors[order] = max(errors[order], difference.largest_error / (scale or 1))
            used = max(used, difference.share)
            if difference.failed and not failure:
                values = difference.describe(dtype_name(variant.dtype), "the float64 reference")
                place = element(name, difference.at)
                failure = f"{problem} does not match. Worst element: {place}, where {values}"
    return Row(*variant, errors[0], errors[1], used, failure)


def _arranged(x: Tensor, layout: str) -> Tensor:
    """Return a copy of ``x`` in this layout."""
    if layout == "channels_last" and x.ndim in (4, 5):
        return _arranged(x.movedim(1, -1), "contiguous").movedim(-1, 1)
    if layout == "strided" and x.is_floating_point():
        return torch.stack([torch.full_like(x, math.nan), x], -1).contiguous()[..., 1]  # NaN between
    return x.clone(memory_format=torch.contiguous_format)


def _machine(subject: Subject) -> list[torch.device]:
    devices = [torch.device("cpu"), subject.device]
    accelerator = releases.accelerator()
    if accelerator is not None and accelerator.type != subject.device.type:
        devices.append(accelerator)
    return list(dict.fromkeys(devices))


def _listed(name: str, given: Any, default: Sequence[object]) -> list[Any]:
    if given is None:
        return list(default)
    items = [given] if isinstance(given, (str, torch.dtype, torch.device)) else list(given)
    if not items:
        raise ValueError(f"{name} must not be empty")
    return items


def _device(device: torch.device | str) -> torch.device:
    try:
        return torch.device(device)
    except RuntimeError as error:
        raise ValueError(f"devices must hold PyTorch devices, got {device!r}") from error


def _dtype(name: str, dtype: DType) -> torch.dtype:
    return DTYPES[choice(name, dtype_name(dtype) if isinstance(dtype, torch.dtype) else dtype, tuple(DTYPES))]


def _bounds(name: str, given: Bound) -> dict[torch.dtype, float]:
    if given is None:
        return {}
    by_dtype = given if isinstance(given, Mapping) else dict.fromkeys(DTYPES, given)
    return {
        _dtype(f"the keys of {name}", dtype): checked_bound(name, bound) for dtype, bound in by_dtype.items()
    }
