"""Which channel of offset and mask moves which tap of a deformable convolution."""

import matplotlib.pyplot as plt
import numpy as np
from drawing import BLUE, GREEN, GREY, ORANGE, arrow, cell, pixel_grid, save

figure, panels = plt.subplot_mosaic("ab;cc", figsize=(9.5, 6), height_ratios=(3, 1.5), layout="constrained")

window = panels["a"]
pixel_grid(window, 6, 7)
window.set_title("The taps of a 3×3 kernel, each moved by its offset")
moves = np.random.default_rng(4).uniform(0.5, 0.9, (9, 2))
for tap, move in enumerate(moves):
    i, j = divmod(tap, 3)
    dy, dx = (1.6, 2.2) if tap == 5 else move * (i - 1, j - 1) + (tap == 4) * 0.42
    y, x = 1 + i, 1 + j
    arrow(window, (x, y), (x + dx, y + dy), "black" if tap == 5 else GREY)
    window.plot(x + dx, y + dy, ".", color="black")
    window.text(x, y, tap, ha="center", va="center", bbox={"boxstyle": "circle,pad=0.2", "fc": "white"})
arrow(window, (3.25, 2), (5.2, 2), ORANGE)
arrow(window, (5.2, 2), (5.2, 3.55), BLUE)
window.text(4.5, 1.8, "dx: channel 11", color=ORANGE, ha="center")
window.text(5.3, 3.1, "dy:\nchannel 10", color=BLUE)

table = panels["b"]
table.set(xlim=(-1.2, 7.2), ylim=(7.3, -0.9), title="Their offset channels, row by row")
for tap in range(9):
    i, j = divmod(tap, 3)
    table.text(3 * j, 2.6 * i - 0.2, f"tap {tap}", ha="center")
    cell(table, 3 * j - 0.6, 2.6 * i + 0.6, f"dy {2 * tap}", BLUE, 1.2)
    cell(table, 3 * j + 0.6, 2.6 * i + 0.6, f"dx {2 * tap + 1}", ORANGE, 1.2)

strip = panels["c"]
strip.set(xlim=(-2.3, 22), ylim=(3.1, -1.7))
for tap in range(10):
    x = 2 * tap + (0.6 if tap == 9 else 0)
    strip.text(x + 0.5, -0.7, f"tap {tap % 9}", ha="center")
    cell(strip, x, 0, 2 * tap, BLUE)
    cell(strip, x + 1, 0, 2 * tap + 1, ORANGE)
    cell(strip, x + 0.5, 1.2, tap, GREEN, 2)
for y, name in ((0, "offset"), (1.2, "mask")):
    strip.text(-0.8, y, name, ha="right", va="center")
    strip.text(20.4, y, "…", va="center")
arrow(strip, (-0.5, 2.1), (17.5, 2.1), GREY, arrowstyle="<->")
arrow(strip, (18.1, 2.1), (21.5, 2.1), GREY, arrowstyle="<-")
strip.text(8.5, 2.8, "offset group 0", ha="center")
strip.text(19.8, 2.8, "group 1", ha="center")
table.axis("off")
strip.axis("off")
save(figure, "deform_conv")
