"""Our layers under `DistributedDataParallel`, against one process on the same total batch."""

import runpy
from pathlib import Path

import pytest
import torch
from support.ranks import SIZE
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from subpixel.nn import RoIAlign

UNET = Path(__file__).parents[2] / "examples" / "unet.py"
STEPS = 3


def train(model, loss_of):
    """Every step's gradients, and the final parameters."""
    optimizer, history = torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9), []
    for step in range(STEPS):
        optimizer.zero_grad()
        loss_of(model, step).backward()
        history.append([parameter.grad.clone() for parameter in model.parameters()])
        optimizer.step()
    return [*history, [parameter.detach() for parameter in model.parameters()]]


def train_unet(rank):
    """On this rank's two images of each batch, or with ``rank=None`` alone on all six."""
    torch.manual_seed(0)
    model = runpy.run_path(UNET)["UNet"](3, 2, width=4, batch_norm=False)
    for stage in model.encoder:  # offsets off the pixel grid, where sampling has a kink
        nn.init.normal_(stage.predictor.weight, std=0.05)
        nn.init.uniform_(stage.predictor.bias, 0.3, 0.7)
    images, targets = torch.randn(STEPS, 2 * SIZE, 3, 19, 14), torch.randn(STEPS, 2 * SIZE, 2, 19, 14)
    own = slice(None) if rank is None else slice(2 * rank, 2 * rank + 2)
    return train(
        model if rank is None else DistributedDataParallel(model),
        lambda model, step: nn.functional.mse_loss(model(images[step, own]), targets[step, own]),
    )


class RoIHead(nn.Module):
    def __init__(self):
        super().__init__()
        self.backbone = nn.Conv2d(3, 5, 3, stride=2)
        self.pool = RoIAlign(3, spatial_scale=0.5, aligned=True)
        self.classify = nn.Linear(5 * 3 * 3, 4)

    def forward(self, images, boxes):
        return self.classify(self.pool(self.backbone(images), boxes).flatten(1))


def train_roi_head(rank):
    """One image a rank. At each step, another rank has no boxes."""
    torch.manual_seed(0)
    model, images = RoIHead(), torch.randn(SIZE, 3, 24, 20)
    boxes = [torch.rand(count, 4) * 10 + torch.tensor([0, 0, 10, 10]) for count in (3, 0, 2)]
    labels = [torch.randint(4, (len(corners),)) for corners in boxes]
    own = list(range(SIZE)) if rank is None else [rank]

    def loss_of(model, step):
        picks = [(image + step) % SIZE for image in own]
        scores = model(images[own], [boxes[pick] for pick in picks])
        wanted = torch.cat([labels[pick] for pick in picks])
        return nn.functional.cross_entropy(scores, wanted, reduction="sum") / len(own)

    return train(model if rank is None else DistributedDataParallel(model), loss_of)


@pytest.mark.parametrize(
    ("run", "operator"),
    [(train_unet, "deform_conv2d"), (train_roi_head, "roi_align")],
    ids=["unet", "roi head"],
)
def test_three_ranks_train_as_one_process_does(ranks, kernel_calls, run, operator):
    expected = run(None)  # first, so that the ranks find the kernels compiled
    assert kernel_calls[f"cpu.{operator}.backward"] >= STEPS
    first, *others = ranks.check(run)
    for actual_step, expected_step in zip(first, expected, strict=True):
        for actual, wanted in zip(actual_step, expected_step, strict=True):
            scale = wanted.abs().max().item()  # the deep layers' gradients are tiny
            assert scale > 0
            torch.testing.assert_close(actual, wanted, rtol=0, atol=1e-4 * scale)
    torch.testing.assert_close(others, [first, first], rtol=0, atol=0)
