"""Compute the optical flow between two frames from the correlation of their patches."""

import torch
import torch.nn.functional as F
from picture import panels, save
from skimage import data

import subpixel as sp

SIZE, RADIUS = 128, 6
second = sp.resize(torch.tensor(data.astronaut().mean(2) / 255).float()[None, None], SIZE, mode="area")
y, x = torch.meshgrid(*[torch.linspace(-1, 1, SIZE)] * 2, indexing="ij")
truth = 14 * (torch.stack([x, -y]) * torch.exp(-2 * (x**2 + y**2)))[None]  # a whirl, as (dy, dx)
first = sp.warp(second, truth, mode="cubic", border="clamp")


def features(image):
    """Each pixel's 5×5 patch, normalised so that a dot product measures likeness."""
    patches = F.unfold(image, 5, padding=2).view(1, 25, SIZE, SIZE)
    return F.normalize(patches - patches.mean(1, keepdim=True), dim=1)


likeness = sp.correlate(features(first), features(second), radius=RADIUS)  # a channel for each (dy, dx)
weights = (50 * F.avg_pool2d(likeness, 9, stride=1, padding=4)).softmax(1)
steps = torch.cartesian_prod(*[torch.arange(-RADIUS, RADIUS + 1.0)] * 2)
flow = torch.einsum("nkhw,kc->nchw", weights, steps)

error = (flow - truth).norm(dim=1).mean()
print(f"The mean motion is {truth.norm(dim=1).mean():.2f} pixels, and the mean error {error:.2f}")
assert error < 0.25 * truth.norm(dim=1).mean()

images = {"first frame": first, "true flow": first, "computed flow": first}
images["second frame, warped back"] = sp.warp(second, flow, border="clamp")
figure, row = panels({title: image[0, 0] for title, image in images.items()})
at = range(4, SIZE, 8)
for axes, field in ((row[1], truth), (row[2], flow)):
    dy, dx = field[0, :, 4::8, 4::8]
    axes.quiver(at, at, dx, dy, color="orange", angles="xy", scale_units="xy", scale=0.5, width=0.008)
save(figure)
