"""The samples of one attention query, and the order of an aggregation's taps."""

import matplotlib.pyplot as plt
import numpy as np
from drawing import BLUE, GREY, ORANGE, arrow, cell, pixel_grid, save

random = np.random.default_rng(3)
figure, panels = plt.subplots(1, 3, figsize=(9, 3.3), layout="constrained")
figure.suptitle("One query and head: P = 3 samples on each of L = 3 levels, summed by weight (dot size)")
start = 0
for level, (axes, (height, width)) in enumerate(zip(panels, ((6, 8), (3, 4), (2, 2)), strict=True)):
    pixel_grid(axes, height, width)
    size = np.array([width, height])
    query = np.array([0.45, 0.5]) * size - 0.5
    for angle in 2.1 * np.arange(3) + level + 0.4:
        point = query + random.uniform(0.2, 0.4) * np.array([np.cos(angle), np.sin(angle)]) * size
        arrow(axes, query, point, GREY, shrinkB=7)
        axes.scatter(*point, random.uniform(20, 150), ORANGE)
    axes.plot(*query, "s", color=BLUE, zorder=4)
    axes.set(aspect=0.75 * width / height, xlabel="location x", ylabel="location y" if level == 0 else "")
    axes.set(xticks=(-0.5, width - 0.5), xticklabels="01", yticks=(-0.5, height - 0.5), yticklabels="01")
    axes.set_title(f"level ({height}, {width}): value[:, {start}:{start + height * width}]")
    start += height * width
save(figure, "deform_attention")

figure, panels = plt.subplots(1, 3, figsize=(7.5, 2.3), layout="constrained")
ORDERS = {
    "deform_conv2d: (dy, dx)": (BLUE, "012345678"),
    "deform_aggregate: (dx, dy)": (ORANGE, "036147258"),
    "with remove_center": (ORANGE, "0351 6247"),
}
for axes, (title, (color, taps)) in zip(panels, ORDERS.items(), strict=True):
    for position, tap in enumerate(taps):
        if tap != " ":
            cell(axes, position % 3, position // 3, f"tap {tap}", color)
    axes.set(xlim=(-0.5, 2.5), ylim=(2.5, -0.5), aspect="equal", title=title)
    axes.axis("off")
save(figure, "deform_aggregate")
