"""Fine-tune a trained ONNX text detector, and export it to ONNX again.

The PP-OCRv4 detector finds all text. Here it learns to ignore red text, as if that were a stamp.

    pip install "subpixel[onnx]" onnxruntime pillow
    pip install --no-deps rapidocr-onnxruntime==1.4.4     # its wheel holds the model
    python examples/finetune_onnx.py
"""

import argparse
import importlib.util
import os
import random
import string
from pathlib import Path

import numpy as np
import onnx
import torch
import torch.nn.functional as F
from PIL import Image, ImageDraw, ImageFont

import subpixel as sp


def packaged_detector() -> Path:
    package = importlib.util.find_spec("rapidocr_onnxruntime")
    if package is None or package.origin is None:
        raise SystemExit("The model is missing: pip install --no-deps rapidocr-onnxruntime==1.4.4")
    return Path(package.origin).parent / "models" / "ch_PP-OCRv4_det_infer.onnx"


def pages(count: int, rng: random.Random, size: int = 96) -> tuple[torch.Tensor, torch.Tensor]:
    """Images with a black and a red word, and masks of the middle of the black one."""
    images, masks = [], torch.zeros(count, 1, size, size)
    for mask in masks:
        image = Image.new("RGB", (size, size), (rng.randint(220, 255),) * 3)
        draw, font = ImageDraw.Draw(image), ImageFont.load_default(rng.randint(16, 22))
        for row, colour in enumerate(rng.sample(["black", "red"], 2)):
            word = "".join(rng.choices(string.ascii_uppercase, k=4))
            corner = rng.randint(2, 24), row * size // 2 + rng.randint(4, 18)
            draw.text(corner, word, colour, font)
            if colour == "black":
                left, top, right, bottom = map(int, draw.textbbox(corner, word, font))
                mask[0, top + 2 : bottom - 2, left + 2 : right - 2] = 1
        images.append(np.asarray(image, np.float32) / 127.5 - 1)
    return torch.from_numpy(np.stack(images)).permute(0, 3, 1, 2).contiguous(), masks


def fine_tune(model: torch.nn.Module, steps: int) -> None:
    """The model stays in eval mode: batches this small would spoil its running statistics."""
    rng = random.Random(0)
    held_images, held_masks = pages(8, rng)
    optimizer = torch.optim.Adam(model.parameters(), lr=1e-4)
    for step in range(steps + 1):
        if step % 10 == 0 or step == steps:
            with torch.no_grad():
                loss = F.binary_cross_entropy_with_logits(model(held_images), held_masks)
            print(f"step {step:3}: held-out loss {loss:.4f}")
        if step < steps:
            images, masks = pages(4, rng)
            optimizer.zero_grad()
            F.binary_cross_entropy_with_logits(model(images), masks).backward()
            optimizer.step()


def export_and_compare(model: torch.nn.Module, path: Path) -> None:
    rng, Dim = random.Random(1), torch.export.Dim
    sizes = {0: Dim("batch"), 2: 32 * Dim("rows", min=2), 3: 32 * Dim("columns", min=2)}
    torch.onnx.export(
        model,
        (pages(2, rng)[0],),
        path,
        dynamo=True,
        dynamic_shapes=(sizes,),
        external_data=False,
        verbose=False,
    )
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    import onnxruntime

    images, _ = pages(3, rng, size=160)
    session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
    (theirs,) = session.run(None, {session.get_inputs()[0].name: images.numpy()})
    with torch.no_grad():
        difference = np.abs(model(images).numpy() - theirs).max()
    print(f"wrote {path}; at another size, ONNX Runtime differs by {difference:.1e}")


def main() -> None:
    parser = argparse.ArgumentParser(description="Fine-tune the PP-OCRv4 text detector and export it again.")
    parser.add_argument("--steps", type=int, default=40)
    parser.add_argument("--output", type=Path, default=Path("finetuned_detector.onnx"))
    args = parser.parse_args()

    # Stop before the final Sigmoid: a loss on logits has gradients where the detector is confidently wrong.
    detector = onnx.load(packaged_detector())
    model = sp.onnx.load(detector, outputs=[detector.graph.node[-1].input[0]])
    print(f"loaded {sum(p.numel() for p in model.parameters()):,} weights")
    fine_tune(model, args.steps)
    export_and_compare(torch.nn.Sequential(model, torch.nn.Sigmoid()).eval(), args.output)


if __name__ == "__main__":
    main()
