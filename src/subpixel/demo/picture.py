"""The pictures that the demo writes."""

from pathlib import Path

import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from subpixel.demo.images import Pair
from subpixel.demo.registration import Stage
from subpixel.demo.training import Alignment

# The pixels whose sampling points are drawn, as fractions of (height, width).
MARKS = ((0.22, 0.25), (0.3, 0.72), (0.45, 0.48), (0.68, 0.26), (0.72, 0.82), (0.8, 0.52))
SHOWN_LEVEL = -3  # the level at 1/8 of the image's size, whose points are far enough apart to see


def draw(pair: Pair, alignment: Alignment, losses: list[float], path: Path) -> None:
    aspect = np.clip(pair.target.shape[0] / pair.target.shape[1], 0.5, 1.5)
    figure = Figure(figsize=(13, 8.1 * aspect + 0.7), layout="constrained")
    (before, after, loss), (points, aligned, shift) = figure.subplots(2, 3)

    _show(before, _overlay(pair.target, pair.source), "Before: first image in red, second in cyan")
    _show(after, _overlay(pair.target, alignment.image), "After: grey where they agree")
    _show(aligned, alignment.image.clip(0, 1), "The second image, aligned")
    _show(points, 0.6 * pair.source.clip(0, 1), "Learned sampling points (●) of six pixels (+)")
    _sampling_points(points, alignment.offsets[SHOWN_LEVEL], pair.source.shape[:2])

    _shift(figure, shift, alignment.flow, "Learned shift in pixels")

    loss.plot(np.arange(1, len(losses) + 1), losses, color="#d1495b")
    loss.set(title="Loss at each step", ylim=(0, None), box_aspect=0.95 * aspect)
    loss.spines[["top", "right"]].set_visible(False)
    loss.grid(axis="y", alpha=0.3)
    figure.savefig(path)


def draw_registration(pair: Pair, result: Stage, path: Path) -> None:
    aspect = np.clip(pair.target.shape[0] / pair.target.shape[1], 0.5, 1.5)
    figure = Figure(figsize=(13, 8.1 * aspect + 0.7), layout="constrained")
    (fixed, moving, warped), (before, after, flow) = figure.subplots(2, 3)

    _show(fixed, pair.target.clip(0, 1), "Fixed")
    _show(moving, pair.source.clip(0, 1), "Moving")
    _show(warped, result.image.clip(0, 1), "Moving, warped")
    for axes, image, when in (before, pair.source, "before"), (after, result.image, "after"):
        difference = 255 * np.abs(image - pair.target).mean(axis=2)
        _show(axes, difference, f"Difference {when}: mean {difference.mean():.1f} of 255")
        axes.images[0].set(cmap="gray", clim=(0, 128))

    _shift(figure, flow, result.flow, "Flow in pixels")
    step = min(max(pair.target.shape[:2]) // 12, *pair.target.shape[:2])
    some = np.s_[:, step // 2 :: step, step // 2 :: step]
    (y, x), (dy, dx) = np.indices(pair.target.shape[:2])[some], result.flow[some]
    flow.quiver(x, y, dx, dy, color="white", angles="xy", scale_units="xy", scale=1, width=0.004)
    figure.savefig(path)


def _shift(figure: Figure, axes: Axes, flow: np.ndarray, title: str) -> None:
    length = np.hypot(*flow)
    _show(axes, length, title)
    axes.images[0].set(cmap="magma", clim=np.percentile(length, (1, 99)))
    figure.colorbar(axes.images[0], cax=axes.inset_axes((1.02, 0, 0.03, 1)))


def _show(axes: Axes, image: np.ndarray, title: str) -> None:
    axes.imshow(image)
    axes.set_title(title)
    axes.set_axis_off()
    axes.autoscale(False)


def _overlay(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    return np.stack([first, second, second], axis=2).mean(axis=3).clip(0, 1)


def _sampling_points(axes: Axes, offset: np.ndarray, size: tuple[int, ...]) -> None:
    """Mark a few output pixels of one deformable layer, and the nine places where each reads."""
    level_size = np.array(offset.shape[1:])
    scale = np.array(size) / level_size
    window = np.indices((3, 3)).reshape(2, -1).T - 1
    for colour, mark in zip(colormaps["Set3"](np.arange(len(MARKS))), MARKS, strict=True):
        pixel = (level_size * mark).astype(int)
        taps = pixel + window + offset[:, pixel[0], pixel[1]].reshape(-1, 2)
        (y, x), (ys, xs) = (pixel + 0.5) * scale - 0.5, ((taps + 0.5) * scale - 0.5).T
        axes.plot([x, xs.mean()], [y, ys.mean()], color=colour, linewidth=1)
        axes.scatter(xs, ys, s=22, color=colour, edgecolors="black", linewidths=0.5, zorder=3)
        axes.scatter(x, y, s=110, color="white", marker="+", linewidths=1.8, zorder=4)
