"""Whole detectors of transformers, patched against unpatched. Weights are random: nothing is fetched."""

import copy

import torch
from torch import Tensor, nn

from subpixel import patch_report
from subpixel.bench.model import CONTEXTS, TOLERANCE, summarised, training_step
from subpixel.bench.plan import MODEL, Model
from subpixel.bench.race import Contestant, Pace, race
from subpixel.bench.results import FORWARD, NCHW, Row
from subpixel.bench.runtimes import load
from subpixel.bench.steps import Step

OBJECTS = 7


def build(title: str) -> nn.Module:
    """Build the detector with this title from its default configuration."""
    library = load("transformers")
    if title == "RT-DETR":
        return library.RTDetrForObjectDetection(library.RTDetrConfig())
    config = library.DeformableDetrConfig(  # its own ResNet-50, where the default is timm's
        backbone_config=library.ResNetConfig(out_indices=[2, 3, 4]),
        backbone=None,
        use_timm_backbone=False,
        use_pretrained_backbone=False,
    )
    return library.DeformableDetrForObjectDetection(config)


@torch.no_grad()
def _as_if_trained(model: nn.Module, image: Tensor) -> None:
    for name, layer in model.named_modules():
        if isinstance(layer, nn.Linear) and name.endswith(("sampling_offsets", "attention_weights")):
            # At their usual zero, every sample would lie on a pixel's centre, where its slope jumps.
            nn.init.normal_(layer.weight, std=layer.in_features**-0.5)
        elif isinstance(layer, nn.BatchNorm2d):
            layer.momentum = None
    if any(isinstance(layer, nn.BatchNorm2d) for layer in model.modules()):
        model.train()(pixel_values=image)  # without statistics, the features would fade to nothing


def _step(model: nn.Module, image: Tensor, labels: list[dict[str, Tensor]], phase: str) -> Step:
    def predict(**targets: object) -> tuple[Tensor, Tensor]:
        with torch.random.fork_rng(devices=[image.device] if image.is_cuda else []):
            torch.manual_seed(0)  # the same dropout and denoising for both
            output = model(pixel_values=image, **targets)
        return torch.cat([output.logits, output.pred_boxes], -1), output.loss

    model.train(phase != FORWARD)
    if phase == FORWARD:
        return torch.no_grad()(lambda: predict()[:1])
    return training_step(model, lambda: predict(labels=labels))


def measure(subject: Model, phase: str, pace: Pace, device: torch.device) -> Row:
    """Time inference, or a training step with the model's own loss, patched and unpatched."""
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        model, image = build(subject.title), torch.randn(1, 3, *subject.size)
        _as_if_trained(model, image)
        boxes = torch.cat([0.3 + 0.4 * torch.rand(OBJECTS, 2), 0.1 + 0.3 * torch.rand(OBJECTS, 2)], 1)
    labels = [{"boxes": boxes.to(device), "class_labels": torch.arange(OBJECTS, device=device) % 2}]
    contestants = [
        Contestant(
            name,
            NCHW,
            _step(copy.deepcopy(model).to(device), image.to(device), labels, phase),
            tolerance=1e-3 if phase == FORWARD else TOLERANCE,
            arrange=list if phase == FORWARD else summarised,
            context=context,
        )
        for name, context in CONTEXTS.items()
    ]
    row = Row(MODEL, subject.name, phase)
    race(row, contestants, pace, device)
    if not any(each.calls for each in patch_report().replaced):
        row.seconds.clear()
        row.left_out.setdefault("unpatched", "is all that ran: patch() does not know this transformers")
    return row
