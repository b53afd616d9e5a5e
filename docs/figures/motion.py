"""The window of a correlation, and where forward warping adds a pixel."""

import itertools

import matplotlib.pyplot as plt
from drawing import BLUE, GREY, ORANGE, arrow, cell, pixel_grid, save

figure, (window, pushed) = plt.subplots(1, 2, figsize=(8.5, 3.5), layout="constrained")
for axes in window, pushed:
    pixel_grid(axes, 5, 7)

window.set_title("correlate: radius=1, centre (1.5, 3.25)")
for x, y in itertools.product(range(2, 6), range(4)):
    cell(window, x, y, "", BLUE, alpha=0.12)
for tap, (i, j) in enumerate(itertools.product((-1, 0, 1), repeat=2)):
    window.scatter(3.25 + j, 1.5 + i, 22, ORANGE)
    window.text(3.35 + j, 1.4 + i, tap, color=ORANGE)
window.text(3.5, 4, "the pixels that are read", color=BLUE, ha="center", va="center")

pushed.set_title("forward_warp: pixel (3, 1), flow (−1.5, 3.25)")
cell(pushed, 1, 3, "", GREY)
for (x, share), y in itertools.product(((4, "⅜"), (5, "⅛")), (1, 2)):
    cell(pushed, x, y, share, BLUE)
arrow(pushed, (1, 3), (4.25, 1.5), ORANGE)
save(figure, "motion")
