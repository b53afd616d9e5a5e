"""The demo from start to end, and what it prints."""

from pathlib import Path

import numpy as np
import torch

from subpixel.demo.images import Pair
from subpixel.demo.picture import draw
from subpixel.demo.training import Alignment, Trainer, step_times


def run(pair: Pair, steps: int, output: Path) -> None:
    """Train on ``pair``, print the scores and the step times, and write the picture."""
    height, width = pair.target.shape[:2]
    print(f"Aligning two images of {width}×{height} pixels on {torch.get_num_threads()} threads", flush=True)
    trainer = Trainer(pair)
    losses = trainer.fit(steps)
    alignment = trainer.alignment()
    draw(pair, alignment, losses, output)
    for line in _scores(pair, alignment):
        print(line, flush=True)
    print(step_times(trainer))
    print(f"Wrote {output}")


def _scores(pair: Pair, alignment: Alignment) -> list[str]:
    before, after = (255 * np.abs(image - pair.target).mean() for image in (pair.source, alignment.image))
    lines = [f"Mean colour difference (0 to 255): {before:.1f} before, {after:.1f} after"]
    if pair.true_shift is not None:
        dy, dx = alignment.flow
        before, after = (
            np.nanmedian(np.abs(pair.true_shift)),
            np.nanmedian(np.hypot(dy, dx - pair.true_shift)),
        )
        lines.append(f"Median distance from the true match: {before:.1f} pixels before, {after:.1f} after")
    return lines
