"""Where RoI Align puts its bins and samples, with and without alignment."""

import matplotlib.pyplot as plt
import numpy as np
from drawing import BLUE, ORANGE, pixel_grid, save

X1, Y1, X2, Y2 = 1, 1, 6, 4
figure, panels = plt.subplots(1, 2, figsize=(8.5, 3.7), layout="constrained")
figure.suptitle(f"Box {X1, Y1, X2, Y2}, output_size=2, sampling_ratio=2")
for axes, aligned in zip(panels, (False, True), strict=True):
    pixel_grid(axes, 5, 7)
    # Nine stops an axis: the bins' edges are every fourth, and the samples the odd ones.
    x, y = (np.linspace(low, high, 9) - aligned / 2 for low, high in ((X1, X2), (Y1, Y2)))
    axes.hlines(y[::4], x[0], x[-1], BLUE, label="bins")
    axes.vlines(x[::4], y[0], y[-1], BLUE)
    axes.scatter(*np.meshgrid(x[1::2], y[1::2]), 22, ORANGE, label="samples")
    axes.set_title(f"aligned={aligned}: whole numbers are pixel {'edges' if aligned else 'centres'}")
figure.legend(*axes.get_legend_handles_labels(), loc="outside lower center", ncols=2, frameon=False)
save(figure, "roi_align")
