"""Where resizing puts its samples, and how it weighs pixels. All numbers come from resize itself."""

import matplotlib.pyplot as plt
import numpy as np
from drawing import BLUE, GREEN, GREY, ORANGE, cell, save

import subpixel as sp

figure, (left, right) = plt.subplots(1, 2, figsize=(9.5, 3), layout="constrained")

MODES = ("half_pixel", "align_corners", "asymmetric")
for row, mode in enumerate(MODES):
    for pixel in range(6):
        cell(left, pixel, 1.3 * row, "", BLUE)
    # Resizing a ramp reads off the positions.
    positions = sp.resize(np.arange(6.0), [4], mode="linear", coordinate_transformation_mode=mode)
    left.scatter(positions, [1.3 * row] * 4, 36, ORANGE, zorder=2)
left.set(
    title="6 pixels to 4: where the outputs lie", xlim=(-0.6, 5.6), ylim=(3.2, -0.6), xlabel="input pixel"
)
left.set_yticks(1.3 * np.arange(3), MODES)
left.tick_params(length=0)
left.spines[:].set_visible(False)

for mode, antialias, color in ("linear", False, GREY), ("linear", True, BLUE), ("cubic", True, GREEN):
    weights = sp.resize(np.eye(20), [5], axes=[0], mode=mode, antialias=antialias)[2]
    right.plot(weights, ".-", color=color, label=mode + ", antialias" * antialias)
right.set(
    title="20 pixels to 5: the weights of the middle output", xticks=range(0, 20, 2), xlabel="input pixel"
)
right.legend(frameon=False, fontsize=9)
right.spines[["top", "right"]].set_visible(False)
save(figure, "resize")
