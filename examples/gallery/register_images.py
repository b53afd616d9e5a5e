"""Find the affine map between two images by gradient descent, from coarse to fine."""

import torch
from picture import panels, save
from skimage import data

import subpixel as sp

moving = sp.resize(torch.tensor(data.camera() / 255).float()[None, None], 128, mode="area")
truth = torch.tensor([[0.85, 0.14, 2.0], [-0.12, 0.88, 13.0]])
fixed = sp.warp(moving, matrix=truth, border="clamp")

change = torch.zeros(2, 3, requires_grad=True)
units = torch.tensor([1 / 128, 1 / 128, 1])  # so that a step of any entry moves the image about as far
for size, rate in ((8, 0.7), (32, 0.3), (128, 0.03)):
    optimizer = torch.optim.Adam([change], lr=rate)
    for _ in range(120):
        matrix = torch.eye(2, 3) + change * units
        aligned = sp.warp(moving, matrix=matrix, border="clamp")
        optimizer.zero_grad()
        sp.resize(aligned - fixed, size, mode="area").square().mean().backward()
        optimizer.step()

corners = torch.tensor([[0.0, 0, 127, 127], [0, 127, 0, 127], [1, 1, 1, 1]])
error = ((matrix.detach() - truth) @ corners).norm(dim=0).max()
print(f"The corners are within {error:.3f} pixels of their true places")
assert error < 0.1

images = {"moving": moving, "fixed": fixed, "difference before": (moving - fixed).abs()}
images["difference after"] = (aligned.detach() - fixed).abs()
save(panels({title: image[0, 0] for title, image in images.items()}, vmin=0, vmax=1)[0])
