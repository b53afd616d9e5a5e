"""What the operator pictures share. Run a script of this folder to redraw its picture in docs/images."""

from pathlib import Path

import matplotlib.pyplot as plt

BLUE, ORANGE, GREEN, GREY, PALE = "#1f6fb4", "#d9600f", "#2a8a57", "#777777", "#dddddd"

plt.switch_backend("agg")
plt.rcParams.update({"font.size": 10, "axes.titlesize": 10.5})


def pixel_grid(axes, height, width):
    """Draw the outlines of pixels whose centres lie at the integers, with y pointing down."""
    axes.hlines([y - 0.5 for y in range(height + 1)], -0.5, width - 0.5, PALE, zorder=0)
    axes.vlines([x - 0.5 for x in range(width + 1)], -0.5, height - 0.5, PALE, zorder=0)
    axes.set(xlim=(-0.6, width - 0.4), ylim=(height - 0.4, -0.6), aspect="equal")
    axes.set(xticks=range(width), yticks=range(height))
    axes.tick_params(length=0, colors=GREY, labelsize=8)
    axes.spines[:].set_visible(False)


def arrow(axes, start, end, color, **style):
    """Draw an arrow between two (x, y) points."""
    line = {"arrowstyle": "-|>", "color": color, "shrinkA": 0, "shrinkB": 0, **style}
    axes.annotate("", end, start, arrowprops=line, annotation_clip=False)


def cell(axes, x, y, text, color, width=1.0, alpha=0.2):
    """Draw a labelled box, centred on (x, y)."""
    corner = (x - width / 2, y - 0.5)
    axes.add_patch(plt.Rectangle(corner, width, 1, facecolor=(color, alpha), edgecolor="white", linewidth=2))
    axes.text(x, y, text, ha="center", va="center")


def save(figure, name):
    figure.savefig(Path(__file__).parents[1] / "images" / f"{name}.png", dpi=100, bbox_inches="tight")
