"""Rotate an image that has missing pixels, without letting the holes grow."""

import numpy as np
from picture import panels, save
from skimage import data

from subpixel import ndimage

whole = data.camera()[60:260:2, 140:340:2].astype(np.float32)
valid = np.random.default_rng(0).random(whole.shape) > 0.2
image = np.where(valid, whole, np.nan)


def turn(array):
    return ndimage.rotate(array.astype(np.float32), 15, reshape=False, order=1, mode="mirror")


plain = turn(image)  # A NaN spoils every result in which it has a weight.
total, weight = turn(np.where(valid, image, 0)), turn(valid)
skipped = np.divide(total, weight, out=np.full_like(total, np.nan), where=weight > 0)

print(
    f"Missing: {np.isnan(plain).mean():.1%} of a plain rotation, {np.isnan(skipped).mean():.1%} of this one"
)
assert np.isnan(skipped).mean() < 0.01 and np.nanmean(abs(skipped - turn(whole))) < 3

images = {"a fifth is missing": image, "rotated plainly": plain, "rotated, skipping them": skipped}
figure, row = panels(images)
for axes in row:
    axes.images[0].set_cmap(axes.images[0].cmap.with_extremes(bad="crimson"))
save(figure)
