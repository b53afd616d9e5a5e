"""Turn, scale and shift a photograph at random, together with its mask and its keypoints."""

import numpy as np
from picture import panels, save
from skimage import data

import subpixel as sp

photo = data.chelsea()  # (300, 451, 3), uint8
keypoints = np.array([[115.0, 172], [135, 316], [242, 262]])  # the eyes and the nose, as (y, x)
y, x = np.indices(photo.shape[:2])
mask = np.zeros(photo.shape[:2], np.uint8)
for label, (cy, cx) in enumerate(keypoints, 1):
    mask[np.hypot(y - cy, x - cx) < 36] = label


def augment(rng, size=200):
    angle, scale = rng.uniform(-0.8, 0.8), rng.uniform(1.3, 2.2)
    linear = scale * np.array([[np.cos(angle), -np.sin(angle)], [np.sin(angle), np.cos(angle)]])
    shift = keypoints.mean(0) + rng.uniform(-20, 20, 2) - linear @ np.full(2, (size - 1) / 2)
    view = {"matrix": np.column_stack([linear, shift]), "size": (size, size), "data_format": "HWC"}
    return (
        sp.warp(photo, fill=(124, 116, 104), antialias=True, **view),
        sp.warp(mask, mode="label", **view),
        (keypoints - shift)
        @ np.linalg.inv(linear).T,  # The matrix leads backwards, so points need its inverse.
    )


rng = np.random.default_rng(0)
samples = {"original": (photo[:, 90:390], mask[:, 90:390], keypoints - (0, 90))}
samples |= {f"draw {number}": augment(rng) for number in (1, 2, 3)}

figure, row = panels({title: sample[0] for title, sample in samples.items()})
for axes, (_, new_mask, points) in zip(row, samples.values(), strict=True):
    centres = [np.argwhere(new_mask == label).mean(0) for label in (1, 2, 3)]
    np.testing.assert_allclose(centres, points, atol=0.25)  # Each point is still the centre of its disc.
    axes.contour(new_mask > 0, [0.5], colors="cyan", linewidths=1)
    axes.plot(points[:, 1], points[:, 0], "y+")
save(figure)
