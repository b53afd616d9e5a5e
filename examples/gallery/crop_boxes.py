"""Cut boxes of any size out of an image with RoI Align, as one batch of equal crops."""

import numpy as np
from matplotlib.patches import Rectangle
from picture import panels, save
from skimage import data

import subpixel as sp

photo = data.astronaut().astype(np.float32)[None] / 255  # (1, 512, 512, 3)
boxes = np.array([[128, 16, 320, 208], [128.5, 342.25, 212, 426], [275, 335, 505, 511]], np.float32)

# Boxes are (x1, y1, x2, y2), in a list with an array for each image.
crops = sp.roi_align(photo, [boxes], 96, aligned=True, data_format="NHWC")  # (3, 96, 96, 3)

# The first box is 192 pixels wide and lies on whole pixels, so its crop holds the means of 2×2 blocks.
np.testing.assert_allclose(
    crops[0], photo[0, 16:208, 128:320].reshape(96, 2, 96, 2, 3).mean((1, 3)), atol=1e-5
)

figure, row = panels({"boxes": photo[0]} | {f"crop {i}": crop.clip(0, 1) for i, crop in enumerate(crops)})
for x1, y1, x2, y2 in boxes:
    row[0].add_patch(Rectangle((x1 - 0.5, y1 - 0.5), x2 - x1, y2 - y1, fill=False, color="cyan"))
save(figure)
