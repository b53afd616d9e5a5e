"""Train a U-Net with a deformable encoder to remove noise from photographs.

    python examples/unet.py [--steps 300] [--output unet.png]

It learns from crops of four photographs that scikit-image ships, then cleans a fifth of 451×300
pixels. It needs the ``demo`` extra.
"""

import argparse

import torch
from torch import Tensor, nn

from subpixel.nn import ConvTranspose2d, DeformConv2d

TAPS = 9
NOISE = 0.15
TRAINING_PHOTOS = ("astronaut", "coffee", "rocket", "immunohistochemistry")


def activation(channels: int, batch_norm: bool) -> nn.Module:
    return nn.Sequential(nn.BatchNorm2d(channels) if batch_norm else nn.Identity(), nn.ReLU())


class EncoderStage(nn.Module):
    """A plain convolution, which may halve the size, then a deformable one."""

    def __init__(self, in_channels: int, channels: int, stride: int, batch_norm: bool) -> None:
        super().__init__()
        self.enter = nn.Sequential(
            nn.Conv2d(in_channels, channels, 3, stride, 1, bias=not batch_norm),
            activation(channels, batch_norm),
        )
        # Two offsets and a mask value for each tap. At zero, the layer starts as a plain convolution.
        self.predictor = nn.Conv2d(channels, 3 * TAPS, 3, padding=1)
        for parameter in self.predictor.parameters():
            nn.init.zeros_(parameter)
        self.deform = DeformConv2d(channels, channels, 3, padding=1, bias=not batch_norm)
        self.leave = activation(channels, batch_norm)

    def forward(self, x: Tensor) -> Tensor:
        x = self.enter(x)
        offset, mask = self.predictor(x).split([2 * TAPS, TAPS], dim=1)
        return self.leave(self.deform(x, offset, 2 * mask.sigmoid()))


class DecoderStage(nn.Module):
    """A stride-2 transposed convolution up to the size of the skip connection, merged with it."""

    def __init__(self, in_channels: int, channels: int, batch_norm: bool) -> None:
        super().__init__()
        self.up = ConvTranspose2d(in_channels, channels, 3, stride=2, padding=1)
        self.merge = nn.Sequential(
            nn.Conv2d(2 * channels, channels, 3, padding=1, bias=not batch_norm),
            activation(channels, batch_norm),
        )

    def forward(self, x: Tensor, skip: Tensor) -> Tensor:
        # Lengths 2n − 1 and 2n were both halved to n; output_size says which one to restore.
        return self.merge(torch.cat([self.up(x, output_size=skip.shape[2:]), skip], dim=1))


class UNet(nn.Module):
    """Four encoder stages of ``width`` × (1, 2, 4, 8) channels. The result has the input's size."""

    def __init__(
        self, in_channels: int = 3, out_channels: int = 3, width: int = 16, batch_norm: bool = True
    ) -> None:
        super().__init__()
        self.encoder = nn.ModuleList([EncoderStage(in_channels, width, 1, batch_norm)])
        self.decoder = nn.ModuleList()
        for channels in (width, 2 * width, 4 * width):
            self.encoder.append(EncoderStage(channels, 2 * channels, 2, batch_norm))
            self.decoder.insert(0, DecoderStage(2 * channels, channels, batch_norm))
        self.head = nn.Conv2d(width, out_channels, 1)

    def forward(self, x: Tensor) -> Tensor:
        skips = []
        for stage in self.encoder:
            x = stage(x)
            skips.append(x)
        for stage, skip in zip(self.decoder, reversed(skips[:-1]), strict=True):
            x = stage(x, skip)
        return self.head(x)


def photo(name: str) -> Tensor:
    """One of scikit-image's photographs as (3, H, W), from 0 to 1."""
    import skimage.data

    return torch.from_numpy(getattr(skimage.data, name)()).permute(2, 0, 1) / 255


def random_crops(photos: list[Tensor], each: int, size: int) -> Tensor:
    crops = []
    for image in photos * each:
        top, left = (int(torch.randint(length - size + 1, ())) for length in image.shape[1:])
        crops.append(image[:, top : top + size, left : left + size])
    return torch.stack(crops).contiguous(memory_format=torch.channels_last)


def add_noise(images: Tensor) -> Tensor:
    return images + NOISE * torch.randn_like(images)


def denoise(model: nn.Module, noisy: Tensor) -> Tensor:
    """The network predicts the noise, which is easier to learn than the image."""
    return noisy - NOISE * model(noisy - 0.5)


def train(model: nn.Module, steps: int) -> None:
    from tqdm import trange

    photos = [photo(name) for name in TRAINING_PHOTOS]
    optimizer = torch.optim.Adam(model.parameters(), lr=4e-3)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps)
    for _ in (progress := trange(steps, desc="training", unit="step")):
        clean = random_crops(photos, each=2, size=45)
        loss = nn.functional.mse_loss(denoise(model, add_noise(clean)), clean)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        schedule.step()
        progress.set_postfix(loss=f"{loss.item():.4f}", refresh=False)


def psnr(image: Tensor, clean: Tensor) -> float:
    return -10 * nn.functional.mse_loss(image.clamp(0, 1), clean).log10().item()


def draw(panels: dict[str, Tensor], path: str) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(12, 3), layout="constrained")
    for axes, (title, image) in zip(figure.subplots(1, len(panels)), panels.items(), strict=True):
        axes.imshow(image[0].clamp(0, 1).permute(1, 2, 0).numpy())
        axes.set_title(title)
        axes.set_axis_off()
    figure.savefig(path)


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--steps", type=int, default=300, help="training steps (default: 300)")
    parser.add_argument("--output", default="unet.png", help="the picture to write (default: unet.png)")
    args = parser.parse_args(argv)
    if args.steps < 1:
        parser.error(f"--steps must be at least 1, got {args.steps}")

    torch.manual_seed(0)
    model = UNet().to(memory_format=torch.channels_last)
    train(model, args.steps)

    clean = photo("chelsea")[None]
    noisy = add_noise(clean)
    with torch.no_grad():
        result = denoise(model.eval(), noisy)
    before, after = psnr(noisy, clean), psnr(result, clean)
    draw({f"Noisy, {before:.1f} dB": noisy, f"U-Net, {after:.1f} dB": result, "Original": clean}, args.output)
    print(f"PSNR on a photograph not used in training: {before:.1f} dB before, {after:.1f} dB after")
    print(f"Wrote {args.output}")


if __name__ == "__main__":
    main()
