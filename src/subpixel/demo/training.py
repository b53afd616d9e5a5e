"""Training on one pair of images."""

import copy
import dataclasses
import time

import numpy as np
import torch
from tqdm import trange

from subpixel.demo.images import Pair
from subpixel.demo.network import Aligner, Deform, alignment_loss, image_pyramid, resized_flow, warp
from subpixel.ops.deform_conv import deform_conv2d

LEARNING_RATE = 3e-3


@dataclasses.dataclass(frozen=True)
class Alignment:
    """The aligned source (H, W, 3), the flow (2, H, W), and offsets (18, h, w) from coarse to fine."""

    image: np.ndarray
    flow: np.ndarray
    offsets: list[np.ndarray]


class Trainer:
    """A network, its optimizer and the pair that it learns to align."""

    def __init__(self, pair: Pair) -> None:
        self.target, self.source = (
            torch.from_numpy(image)[None].permute(0, 3, 1, 2) for image in (pair.target, pair.source)
        )
        self.pyramid = image_pyramid(self.target, self.source)
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(0)
            self.network = Aligner()
        self.optimizer = torch.optim.Adam(self.network.parameters(), LEARNING_RATE, betas=(0.9, 0.99))

    def step(self, deform: Deform = deform_conv2d) -> float:
        """Take one training step, and return the loss before it."""
        loss = alignment_loss(self.network(self.target, self.source, deform), self.pyramid, deform)
        self.optimizer.zero_grad()
        loss.backward()
        self.optimizer.step()
        return loss.item()

    def fit(self, steps: int) -> list[float]:
        """Train with a progress bar, and return each step's loss."""
        # A short warm-up, then a straight line down to zero.
        schedule = torch.optim.lr_scheduler.LambdaLR(
            self.optimizer, lambda done: min((done + 1) / 20, 1, 2 * (1 - done / steps))
        )
        losses = []
        for _ in (progress := trange(steps, desc="training", unit="step")):
            losses.append(self.step())
            schedule.step()
            progress.set_postfix(loss=f"{losses[-1]:.4f}", refresh=False)
        return losses

    def step_seconds(self, contestants: dict[str, Deform], rounds: int = 3) -> dict[str, float]:
        """Time a whole step with each function in turn, on a copy of the network. Return the medians."""
        spare = copy.deepcopy(self)
        times: dict[str, list[float]] = {name: [] for name in contestants}
        for _ in range(rounds):
            for name, deform in contestants.items():
                start = time.perf_counter()
                spare.step(deform)
                times[name].append(time.perf_counter() - start)
        return {name: float(np.median(samples)) for name, samples in times.items()}

    @torch.no_grad()
    def alignment(self) -> Alignment:
        estimates = self.network(self.target, self.source, deform_conv2d)
        flow = resized_flow(estimates[-1].flow, self.target)
        image = warp(self.source, flow, deform_conv2d)[0].permute(1, 2, 0)
        return Alignment(image.numpy(), flow[0].numpy(), [offset[0].numpy() for _, offset in estimates])


def step_times(trainer: Trainer) -> str:
    """Return a line that compares a step's time with torchvision's."""
    try:
        from torchvision.ops import deform_conv2d as peer
    except (ImportError, OSError, RuntimeError) as error:  # the last two: built for another PyTorch
        ours = trainer.step_seconds({"subpixel": deform_conv2d})["subpixel"]
        return f"One training step: {1000 * ours:.0f} ms with subpixel; torchvision is missing ({error})"
    ours, theirs = trainer.step_seconds({"subpixel": deform_conv2d, "torchvision": peer}).values()
    return (
        f"One training step: {1000 * ours:.0f} ms with subpixel, "
        f"{1000 * theirs:.0f} ms with torchvision ({theirs / ours:.1f}× as long)"
    )
