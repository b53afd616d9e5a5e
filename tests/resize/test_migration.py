"""Both sides of each resizing row of docs/migration.md, at random sizes. docs/resize.md has the bounds."""

import re
from pathlib import Path

import numpy as np
import pytest
import torch
from support.peers import needs, require

import subpixel as sp

PAGE = (Path(__file__).parents[2] / "docs" / "migration.md").read_text(encoding="utf-8")
SECTIONS = dict(re.findall(r"^### (\w+)(.*?)(?=^##)", PAGE, re.MULTILINE | re.DOTALL))
SIDES = re.search(r"`sides = (.*?)`", PAGE)[1]

# The largest difference for each dtype, with floats from 0 to 1.
BOUNDS = {
    "Pillow": {"float32": 1e-6, "uint8": 2, "uint16": 2},
    "OpenCV": {"float32": 3e-6, "uint8": 1, "uint16": 1, "int16": 1},
    "torchvision": {"float32": 1e-4, "uint8": 2, "int16": 3},
    "JAX": {"float32": 1e-4},
}
OWN_BOUNDS = {
    "INTER_LANCZOS4": {"float32": 1e-4, "uint8": 1, "uint16": 5, "int16": 5},
}
RELEASES = {
    "Image.|image\\b": needs("pillow", "13.0"),
    "cv2": needs("opencv-python-headless", "5.0"),
    "InterpolationMode.LANCZOS": needs("torchvision", "0.29"),
    '"area"|cubic-pytorch': needs("jax", "0.10"),
}
ROWS = [
    pytest.param(
        library,
        theirs,
        ours,
        id=theirs,
        marks=[
            mark for pattern, mark in RELEASES.items() if re.search(pattern, theirs.replace("jax.image", ""))
        ],
    )
    for library in BOUNDS
    for theirs, ours in re.findall(r"^\| `(.*?)` \| `(.*?)` \|", SECTIONS[library], re.MULTILINE)
]


def noise(random, shape, dtype):
    if dtype == "float32":
        return random.random(shape, np.float32)
    return random.integers(np.iinfo(dtype).min, np.iinfo(dtype).max, shape, dtype, endpoint=True)


def draw(random, library, dtype, longest):
    """The names that the rows use."""
    height, width = (4 * random.integers(2, longest // 4, 2)).tolist()
    h, w = (2 * random.integers(5, longest // 2, 2) + 1).tolist()
    if 0.5 in (h * width / height % 1, w * height / width % 1):  # Pillow would round a fitted side to even
        return draw(random, library, dtype, longest)
    array = noise(random, (height, width, 3), dtype)
    if (library, dtype) == ("torchvision", "int16"):  # it wraps around where a filter overshoots
        array //= 3
    fx, fy = random.uniform(0.2, 2, 2).tolist()
    names = {"sp": sp, "array": array, "h": h, "w": w, "fx": fx, "fy": fy}
    if library == "OpenCV":
        return names | {"cv2": require("cv2")}
    if library == "JAX":
        jax = require("jax")
        return names | {"jax": jax, "x": jax.numpy.asarray(array), "shape": (h, w, 3)}
    names |= {name: require(f"PIL.{name}") for name in ("Image", "ImageOps")}
    names["image"] = names["Image"].fromarray(array if dtype == "uint8" else array[..., 0].copy())
    if library == "torchvision":
        v2, tensor = (
            require("torchvision.transforms.v2"),
            torch.from_numpy(array).permute(2, 0, 1).contiguous(),
        )
        names |= {"v2": v2, "InterpolationMode": v2.InterpolationMode, "tensor": tensor, "s": h // 3 + 9}
        names |= {"most": h // 2 + 12, "top": 1, "left": 2, "rows": height - 3, "columns": width - 2}
        names["transforms"] = require("torchvision.transforms")
        names["sides"] = eval(SIDES, names)
    return names


def test_every_row_is_found():
    assert len(ROWS) == sum(SECTIONS[library].count("\n| `") for library in BOUNDS) >= 40


@pytest.mark.parametrize(("draws", "longest"), [(4, 60), pytest.param(8, 700, marks=pytest.mark.slow)])
@pytest.mark.parametrize(("library", "theirs", "ours"), ROWS)
def test_a_row_gives_the_librarys_result(library, theirs, ours, draws, longest, random, kernel_calls):
    bounds = next((own for name, own in OWN_BOUNDS.items() if name in theirs), BOUNDS[library])
    for dtype, bound in bounds.items():
        if (dtype == "uint16" and "reduce" in theirs) or (dtype == "int16" and "(image)" in theirs):
            continue  # Pillow has no such thing
        for _ in range(draws // 4 if library == "JAX" else draws):  # it compiles for each size
            names = draw(random, library, dtype, longest)
            expected, found = eval(theirs, names), eval(ours, names)
            assert type(found) is type(expected)
            expected, found = np.asarray(expected), np.asarray(found)
            assert (found.shape, found.dtype) == (expected.shape, expected.dtype)
            difference = np.abs(found - expected.astype(float)).max()
            assert difference <= (bound if re.search(r"\bmode=", ours) else 0), (dtype, found.shape)
    assert kernel_calls["cpu.resize.forward"]
