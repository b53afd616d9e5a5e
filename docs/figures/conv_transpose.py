"""One axis of a transposed convolution, and what each padding keeps of it."""

import matplotlib.pyplot as plt
import numpy as np
from drawing import BLUE, GREEN, GREY, ORANGE, arrow, cell, save

PIXELS, KERNEL, STRIDE = (1, 10, 100), np.array([1, 2, 3]), 2
KEPT = {
    "padding=0": range(7),
    "padding=1": range(1, 6),
    "padding=1, output_padding=1": range(1, 7),
    '"same_upper"': range(6),
    '"same_lower"': range(1, 7),
}

figure, axes = plt.subplots(figsize=(8, 4), layout="constrained")
axes.set(xlim=(-4, 6.6), ylim=(10.4, -0.6))
axes.axis("off")
total = np.zeros(7, int)
for i, (pixel, color) in enumerate(zip(PIXELS, (BLUE, ORANGE, GREEN), strict=True)):
    cell(axes, i * STRIDE + 1, 0, pixel, color, alpha=0.4)
    arrow(axes, (i * STRIDE + 1, 0.5), (i * STRIDE + 1, 1.1 + i), color)
    for j, share in enumerate(pixel * KERNEL):
        cell(axes, i * STRIDE + j, 1.6 + i, share, color)
        total[i * STRIDE + j] += share
axes.text(-0.8, 0, "input, spread out by stride 2", ha="right", va="center")
axes.text(-0.8, 2.6, "each pixel × kernel (1, 2, 3)", ha="right", va="center")
axes.hlines(4.6, -0.5, 6.5, "black", linewidth=1)
axes.text(-0.8, 4.6, "summed, then cropped by", ha="right", va="center", color=GREY)
for row, (name, kept) in enumerate(KEPT.items()):
    axes.text(-0.8, 5.6 + row, name, ha="right", va="center", family="monospace")
    for position in kept:
        cell(axes, position, 5.6 + row, total[position], GREY)
save(figure, "conv_transpose")
