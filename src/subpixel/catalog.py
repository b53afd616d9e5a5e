"""The samples of each public function, for the tests, ``subpixel check`` and ``subpixel bench``.

Internal. Importing it needs NumPy only::

    for operator in OPERATORS.values():
        for sample in operator.samples:
            case = sample.to("torch", "float16", layout="NHWC")
            result = case.to_nchw("output", case.run())
        for bad in operator.bad_calls:
            bad.case.run()                      # raises bad.error, with bad.argument in its message
        for workload in operator.workloads:
            workload.build().to("torch", "float32", layout="channels_last").run()
"""

from subpixel.core import record
from subpixel.core.cases import LAYOUTS, BadCall, Case, Samples, Workload

__all__ = ["LAYOUTS", "OPERATORS", "RECORDS", "SAMPLES", "BadCall", "Case", "Samples", "Workload"]

_FOLDERS = {each.package: each for each in record.OPERATORS.values()}
# A function is served by the record of its name, or else by its folder's.
_FOUND = [
    (record.OPERATORS.get(samples.name, each), samples)
    for each in _FOLDERS.values()
    for samples in each.module("samples").SAMPLES
]

OPERATORS: dict[str, Samples] = {samples.name: samples for _, samples in _FOUND}
RECORDS: dict[str, record.Operator] = {samples.name: each for each, samples in _FOUND}
"""The record that serves each function."""

SAMPLES: tuple[Case, ...] = tuple(sample for operator in OPERATORS.values() for sample in operator.samples)
