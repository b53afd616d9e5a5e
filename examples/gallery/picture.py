"""What the gallery's scripts share: a row of titled images, saved under the script's name."""

import sys
from pathlib import Path

from matplotlib.figure import Figure


def panels(images, **style):
    """Draw a dict of images side by side as squares, under their keys. Returns the figure and its axes."""
    figure = Figure((9, 9 / len(images) + 0.25), layout="constrained")
    row = figure.subplots(1, len(images))
    for axes, (title, image) in zip(row, images.items(), strict=True):
        axes.imshow(image, **{"cmap": "gray", "interpolation": "nearest", "aspect": "auto", **style})
        axes.set_title(title, fontsize=10)
        axes.set_axis_off()
    return figure, row


def save(figure):
    name = f"{Path(sys.argv[0]).stem}.jpg"
    figure.savefig(name, dpi=100, pil_kwargs={"quality": 80})
    print(f"Wrote {name}")
