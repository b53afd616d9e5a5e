"""Shrink a PIL image with Pillow's numbers, and see what antialiasing is for."""

import numpy as np
from picture import panels, save
from PIL import Image

import subpixel as sp

y, x = np.indices((768, 768)) - 383.5
rings = Image.fromarray(np.uint8(127.5 + 127 * np.cos((x**2 + y**2) / 900)))  # ever finer towards the edge

plain = sp.resize(rings, (128, 128), mode="cubic")  # Sizes are (height, width).
smooth = sp.resize(rings, (128, 128), mode="cubic", like="pillow")  # Pillow always antialiases.

difference = abs(np.asarray(smooth, int) - np.asarray(rings.resize((128, 128), Image.BICUBIC))).max()
print(f"The largest difference from Pillow is {difference} of 255")
assert difference <= 2

images = {"768 × 768": rings, "128 × 128, with false rings": plain, '128 × 128, like="pillow"': smooth}
save(panels({title: np.asarray(image) for title, image in images.items()}, interpolation="antialiased")[0])
