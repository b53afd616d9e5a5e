"""The demo's jobs from start to end, and what they print."""

import time
from pathlib import Path

import numpy as np
import torch

from subpixel.demo.images import Pair
from subpixel.demo.picture import draw, draw_registration
from subpixel.demo.registration import Stage, register
from subpixel.demo.training import Trainer, step_times


def run_network(pair: Pair, steps: int, output: Path) -> None:
    """Train on ``pair``, print the scores and the step times, and write the picture."""
    height, width = pair.target.shape[:2]
    print(f"Aligning two images of {width}×{height} pixels on {torch.get_num_threads()} threads", flush=True)
    trainer = Trainer(pair)
    losses = trainer.fit(steps)
    alignment = trainer.alignment()
    draw(pair, alignment, losses, output)
    _print_scores(pair, {"after": Stage(alignment.image, alignment.flow)})
    print(step_times(trainer))
    print(f"Wrote {output}")


def run_registration(pair: Pair, output: Path) -> None:
    """Register ``pair``, print the scores, and write the picture."""
    height, width = pair.target.shape[:2]
    print(f"Registering two images of {width}×{height} pixels by gradient descent through warp", flush=True)
    start = time.perf_counter()
    affine, final = register(pair)
    seconds = time.perf_counter() - start
    _print_scores(pair, {"with a matrix": affine, "with a flow": final})
    draw_registration(pair, final, output)
    print(f"Took {seconds:.1f} s. Wrote {output}")


def _print_scores(pair: Pair, stages: dict[str, Stage]) -> None:
    def colours(image: np.ndarray) -> str:
        return f"{255 * np.abs(image - pair.target).mean():.1f}"

    after = ", ".join(f"{colours(stage.image)} {name}" for name, stage in stages.items())
    print(f"Mean colour difference (0 to 255): {colours(pair.source)} before, {after}", flush=True)
    if (truth := pair.true_shift) is not None:
        misses = {name: np.nanmedian(np.hypot(dy, dx - truth)) for name, (_, (dy, dx)) in stages.items()}
        before = np.nanmedian(np.abs(truth))
        after = ", ".join(f"{miss:.1f} {name}" for name, miss in misses.items())
        print(f"Median distance from the true match: {before:.1f} pixels before, {after}", flush=True)
