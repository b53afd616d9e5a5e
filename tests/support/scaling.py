"""How time and memory grow with ten times the pixels, boxes or queries.

For the tables of docs/limits.md: ``cd tests && python -m support.scaling``.
"""

import statistics
import time
import tracemalloc

import numpy as np

import subpixel as sp
from subpixel.cpu import memory
from support.cases import OPERATORS, make


def training_step(operator, factor, side=64):
    """The forward pass and all gradients for 2×64 float32 maps of ``factor``·side² pixels."""
    size = (side * 2, side * 5) if factor == 10 else (side, side)
    choices = {
        "deform_conv2d": {"kernel": 3, "outputs": 64},
        "deform_aggregate": {"kernel_size": 3, "groups": 4},
        "deform_attention": {"channels": 32, "queries": factor * side**2, "levels": 4, "points": 4},
        "roi_align": {"boxes": factor * 4 * side, "output_size": 7, "sampling_ratio": 2},
        "conv_transpose2d": {"kernel": 4, "padding": 1, "outputs": 64},
        "interpolate": {"scale_factor": 2},
        "resize": {"sizes": None, "scales": 0.4},
    }[operator]
    case = make(operator, **{"channels": 64, "size": size, **choices})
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


def seconds(step, repeats=7):
    def once():
        start = time.perf_counter()
        step()
        return time.perf_counter() - start

    step()
    return statistics.median(once() for _ in range(repeats))


if __name__ == "__main__":
    print("| Operator | Time grows by | Peak memory | At ten times | Grows by |\n|---|---|---|---|---|")
    for operator in OPERATORS:
        steps = [training_step(operator, factor) for factor in (1, 10)]
        (usual, tenfold), (quick, slow) = (peak_bytes(step) / 1e6 for step in steps), map(seconds, steps)
        sizes = f"{usual:.0f} MB | {tenfold:.0f} MB | {tenfold / usual:.1f}×"
        print(f"| `{operator}` | {slow / quick:.1f}× | {sizes} |")
