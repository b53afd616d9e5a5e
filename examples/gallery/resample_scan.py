"""Resample a synthetic scan with thick slices, and its labels, to voxels of 1 mm."""

import numpy as np
from picture import panels, save

import subpixel as sp


def anatomy(shape, spacing):
    """The labels of a body with two organs, on a grid whose spacing is in millimetres."""
    z, y, x = np.indices(shape) * np.reshape(spacing, (3, 1, 1, 1))
    labels = np.zeros(shape, np.uint8)
    for label, (cz, cx, radius) in {1: (46, 48, 42), 2: (36, 34, 17), 5: (60, 64, 12)}.items():
        labels[(z - cz) ** 2 + (y - 48) ** 2 + (x - cx) ** 2 < radius**2] = label
    return labels


spacing, size = np.array([3.0, 1.5, 1.5]), (94, 95, 95)
labels = anatomy((32, 64, 64), spacing)
scan = np.array([-1000, 0, 500, 0, 0, 900])[labels] + np.random.default_rng(0).normal(0, 60, labels.shape)
scan = scan.astype(np.int16)

# The matrix leads from an index of the result to a position in the input, both as (z, y, x).
grid = {"matrix": np.diag([*1 / spacing, 1])[:3], "size": size, "border": "clamp"}
new_scan = sp.warp(scan[None, None], mode="linear", **grid)[0, 0]
new_labels = sp.warp(labels[None, None], mode="label", **grid)[0, 0]
nearest = sp.warp(labels[None, None], mode="nearest", **grid)[0, 0]

truth = anatomy(size, (1, 1, 1))
wrong, wrong_nearest = (new_labels != truth).sum(), (nearest != truth).sum()
print(f"Wrong voxels: {wrong} in label mode, {wrong_nearest} in nearest mode")
assert new_scan.dtype == np.int16 and set(np.unique(new_labels)) == {0, 1, 2, 5} and wrong < wrong_nearest

views = {"3 × 1.5 × 1.5 mm": scan[:, 32], "1 mm, linear": new_scan[:, 48]}
save(panels(views | {"labels, nearest": nearest[:, 48], "labels, label mode": new_labels[:, 48]})[0])
