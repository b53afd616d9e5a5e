"""Accuracy per dtype, and how time and memory grow with ten times the pixels, boxes or queries.

For the tables of docs/limits.md: ``cd tests && python -m support.scaling accuracy`` or ``growth``.
"""

import itertools
import statistics
import sys
import time
import tracemalloc

import numpy as np

import subpixel as sp
from subpixel.catalog import OPERATORS
from subpixel.cpu import memory
from support.cases import make


def usual(operator, factor=1, side=64):
    """A call as in a model, on 2×64 maps of ``factor``·side² pixels."""
    size = (side * 2, side * 5) if factor == 10 else (side, side)
    choices = dict(OPERATORS[operator].model)
    for count in {"boxes", "queries"} & set(choices):
        choices[count] = choices[count] * factor * side**2 // 64**2
    return make(operator, **{"channels": 64, "size": size, **choices})


def errors(operator):
    """For each dtype, the largest error of the output and of the gradients."""
    case = usual(operator).to("torch", coordinate_dtype="float32")
    # Boxes stay in float32: rounding them to 16 bits puts samples right on the jump at the map's border.
    arrays = {name: case.arrays[name] for name in case.differentiable}
    layouts = ["contiguous", "channels_last"]
    rows = sp.testing.check_consistency(case.run, arrays, devices="cpu", backends="cpu", layouts=layouts).rows
    by_dtype = itertools.groupby(rows, lambda row: row.dtype)
    return [np.max([(row.output_error, row.gradient_error) for row in group], 0) for _, group in by_dtype]


def training_step(operator, factor, side=64):
    """The forward pass and all gradients, in float32."""
    case = usual(operator, factor, side)
    arrays = {name: array.astype(np.float32) for name, array in case.arrays.items()}
    grad = np.ones_like(case.run(**arrays))

    def step():
        output, pullback = sp.vjp(case.function, **arrays, **case.options)
        return output, pullback(grad)

    return step


def peak_bytes(step):
    """The most that a warm step holds at once: its results and all its scratch memory."""
    step()
    memory.release()
    tracemalloc.start()
    try:
        step()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def allowed_bytes(inputs, results, threads):
    """The results, and beyond them twice the size of all arrays and 16 MB a thread."""
    given, made = (sum(array.nbytes for array in arrays) for arrays in (inputs, results))
    return made + 2 * (given + made) + threads * 16e6


def seconds(step, repeats=7):
    def once():
        start = time.perf_counter()
        step()
        return time.perf_counter() - start

    step()
    return statistics.median(once() for _ in range(repeats))


def accuracy_row(operator):
    return [f"{output:.0e} / {gradients:.0e}" for output, gradients in errors(operator)]


def growth_row(operator):
    steps = [training_step(operator, factor) for factor in (1, 10)]
    (little, much), (quick, slow) = (peak_bytes(step) / 1e6 for step in steps), map(seconds, steps)
    return [f"{slow / quick:.1f}×", f"{much / little:.1f}×", f"{little:.0f} MB", f"{much:.0f} MB"]


if __name__ == "__main__":
    row = {"accuracy": accuracy_row, "growth": growth_row}[sys.argv[1]]
    for operator in OPERATORS:
        print("|", " | ".join([f"`{operator}`", *row(operator)]), "|", flush=True)
