"""One record for each public operator. The tests, ``subpixel check`` and ``subpixel bench`` share it.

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

from subpixel.catalog import (
    conv_transpose,
    deform_aggregate,
    deform_attention,
    deform_conv,
    resize,
    roi_align,
)
from subpixel.catalog.records import LAYOUTS, BadCall, Case, Operator, Workload

__all__ = ["LAYOUTS", "OPERATORS", "SAMPLES", "BadCall", "Case", "Operator", "Workload"]

OPERATORS: dict[str, Operator] = {
    operator.name: operator
    for operator in (
        deform_conv.OPERATOR,
        roi_align.OPERATOR,
        resize.RESIZE,
        resize.INTERPOLATE,
        conv_transpose.OPERATOR,
        deform_attention.OPERATOR,
        deform_aggregate.OPERATOR,
    )
}

SAMPLES: tuple[Case, ...] = tuple(sample for operator in OPERATORS.values() for sample in operator.samples)
