"""A training step of a ResNet-50 whose stages C3 to C5 use torchvision's deformable convolution."""

import contextlib
import copy
from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn

from subpixel.bench.plan import MODEL, RESNET
from subpixel.bench.race import Contestant, Pace, race
from subpixel.bench.results import CHANNELS_LAST, NCHW, OURS, TRAINING, Row
from subpixel.bench.runtimes import load, patched
from subpixel.bench.steps import Step

FORMATS = {NCHW: torch.contiguous_format, CHANNELS_LAST: torch.channels_last}
TOLERANCE = 2e-2  # rounding errors grow over fifty layers, and flip ReLUs


class _Deformable(nn.Module):
    """Takes the place of a bottleneck's 3×3 convolution."""

    def __init__(self, plain: nn.Conv2d) -> None:
        super().__init__()
        channels = plain.in_channels
        self.deform = load("torchvision").ops.DeformConv2d(channels, channels, 3, plain.stride, 1, bias=False)
        self.predictor = nn.Conv2d(channels, 27, 3, plain.stride[0], 1)
        # At their usual zero, the predictors would make every layer a plain convolution.
        nn.init.normal_(self.predictor.weight, std=0.3 / channels**0.5)
        assert self.predictor.bias is not None
        nn.init.normal_(self.predictor.bias, std=2)

    def forward(self, x: Tensor) -> Tensor:
        offset, mask = self.predictor(x).split([18, 9], dim=1)
        return self.deform(x, offset, mask.sigmoid())


def _resnet() -> nn.Module:
    model = load("torchvision").models.resnet50(weights=None)
    for block in (*model.layer2, *model.layer3, *model.layer4):
        block.conv2 = _Deformable(block.conv2)
        nn.init.constant_(block.bn3.weight, 0.1)  # small branches, as after training, keep errors small
    return model


def training_step(model: nn.Module, predict: Callable[[], tuple[Tensor, Tensor]]) -> Step:
    """Make a step of SGD on ``model``, where ``predict`` returns the model's result and its loss."""
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-5, momentum=0.9)

    def step() -> list[Tensor]:
        optimizer.zero_grad()
        result, loss = predict()
        loss.backward()
        optimizer.step()
        return [result, *(weight.grad for weight in model.parameters() if weight.grad is not None)]

    return step


def _classifying(model: nn.Module, image: Tensor) -> Step:
    label = torch.zeros(1, dtype=torch.int64, device=image.device)
    return training_step(model, lambda: (logits := model(image), nn.functional.cross_entropy(logits, label)))


def summarised(results: Sequence[Tensor]) -> list[Tensor]:
    """Return the result, and the length of each parameter's gradient."""
    return [results[0], torch.stack([gradient.norm() for gradient in results[1:]])]


CONTEXTS: dict[str, Callable[[], contextlib.AbstractContextManager[None]]] = {
    "unpatched": contextlib.nullcontext,
    OURS: lambda: patched(cuda=True),
}


def measure(pace: Pace, device: torch.device, side: int = RESNET.size[0]) -> Row:
    """Time the same model and image patched and unpatched, in both layouts."""
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        model, image = _resnet().to(device), torch.randn(1, 3, side, side).to(device)
    contestants = [
        Contestant(
            name,
            layout,
            _classifying(copy.deepcopy(model).to(memory_format=form), image.to(memory_format=form)),  # type: ignore[call-overload]
            tolerance=TOLERANCE,
            arrange=summarised,
            context=context,
        )
        for name, context in CONTEXTS.items()
        for layout, form in FORMATS.items()
    ]
    row = Row(MODEL, RESNET._replace(size=(side, side)).name, TRAINING)
    race(row, contestants, pace, device)
    return row
