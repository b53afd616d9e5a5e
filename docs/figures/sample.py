"""The sampler's modes and borders. All pictures and curves come from sample itself."""

import matplotlib.pyplot as plt
import numpy as np
from drawing import BLUE, GREY, ORANGE, PALE, save

import subpixel as sp

MODES = ("nearest", "linear", "cubic", "spline2", "spline3", "spline4", "spline5")
BORDERS = ("constant", "clamp", "mirror", "reflect", "wrap")
SPOTS = np.random.default_rng(4).random((1, 1, 5, 5))
LETTER = np.array([[3, 3, 3, 3, 2], [3, 1, 1, 1, 1], [3, 3, 3, 1, 1], [3, 1, 1, 1, 1], [2, 1, 1, 1, 1.0]])


def show(axes, image, steps, title, limits, **options):
    """Draw the samples of ``image`` on the square grid of ``steps``."""
    grid = np.stack(np.meshgrid(steps, steps, indexing="ij"), -1)[None]
    axes.imshow(sp.sample(image, grid, **options)[0, 0], "Blues", vmin=limits[0], vmax=limits[1])
    axes.set(title=title, xticks=[], yticks=[])
    axes.spines[:].set_color(PALE)


figure = plt.figure(figsize=(10.5, 5.9), layout="constrained")
upper, lower = figure.subfigures(2, height_ratios=(5.3, 4.2))

upper.suptitle("mode: 5×5 pixels enlarged, and a pixel's weight by its distance")
x = np.linspace(-3.5, 3.5, 701)
for (picture, curve), mode in zip(upper.subplots(2, 7, height_ratios=(3, 2)).T, MODES, strict=True):
    show(picture, SPOTS, np.linspace(-0.49, 4.49, 150), mode, (-0.15, 1.15), mode=mode, border="reflect")
    curve.axhline(0, color=PALE)
    curve.plot(x, sp.sample(np.eye(41)[None, 20:21], 20 + x[None, :, None], mode=mode)[0, 0], color=BLUE)
    curve.scatter(range(-3, 4), np.eye(7)[3], 12, ORANGE, zorder=2)
    curve.set(ylim=(-0.25, 1.1), xticks=(-2, 0, 2), yticks=[])
    curve.tick_params(length=0, colors=GREY, labelsize=8)
    curve.spines[:].set_visible(False)

lower.suptitle("border: what lies around the 5×5 pixels in the frame")
for axes, border in zip(lower.subplots(1, 5), BORDERS, strict=True):
    show(axes, LETTER[None, None], np.arange(-5.0, 10), border, (0, 3.3), mode="nearest", border=border)
    axes.add_patch(plt.Rectangle((4.5, 4.5), 5, 5, fill=False, edgecolor=ORANGE, linewidth=2))
save(figure, "sample")
