"""What ``check_consistency`` returns."""

import dataclasses
from typing import NamedTuple

import torch


class Row(NamedTuple):
    dtype: torch.dtype
    device: torch.device
    backend: str
    layout: str
    output_error: float
    gradient_error: float
    tolerance_used: float
    failure: str


@dataclasses.dataclass(frozen=True, repr=False)
class ConsistencyReport:
    """One row for each variant that ran. It prints as a table.

    A row has ``dtype``, ``device``, ``backend`` and ``layout``; ``output_error`` and
    ``gradient_error``, the largest errors as fractions of each result's largest value;
    ``tolerance_used``, which is above 1 in a failure; and ``failure``, a message or ``""``.

    >>> sp.testing.check_consistency(torch.neg, torch.ones(2), dtypes=["float32"]).rows[0].output_error
    0.0
    """

    rows: tuple[Row, ...]

    def __repr__(self) -> str:
        header = ("dtype", "device", "backend", "layout", "output error", "gradient error", "tolerance used")
        lines = [(*header, ""), *map(_cells, self.rows)]
        widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
        return "\n".join("  ".join(map(str.ljust, line, widths)).rstrip() for line in lines)


def _cells(row: Row) -> tuple[str, ...]:
    variant = dtype_name(row.dtype), str(row.device), row.backend, row.layout
    errors = f"{row.output_error:.1e}", f"{row.gradient_error:.1e}", f"{row.tolerance_used:.2g}"
    return *variant, *errors, "FAILED" if row.failure else "ok"


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")
