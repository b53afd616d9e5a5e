"""Warping and resizing in OpenCV, on the one HWC image and the ready maps that it wants."""

from collections.abc import Callable
from functools import partial

import numpy as np

from subpixel.bench.runtimes import load
from subpixel.catalog import Case


def has(case: Case) -> bool:
    if case.operator not in ("warp", "resize", "interpolate") or case.options.get("antialias"):
        return False
    image, mode = case.arrays["input"], case.options.get("mode", "linear").removeprefix("bi")
    is_one_picture = image.ndim == 4 and len(image) == 1 and image.shape[1] <= 4
    return is_one_picture and mode in ("nearest", "linear", "cubic")


def prepare(case: Case, threads: int) -> Callable[[], list[np.ndarray]]:
    cv2 = load("cv2")
    cv2.setNumThreads(threads)
    image = np.moveaxis(case.arrays["input"][0], 0, -1).copy()
    if case.operator != "warp":
        size = case.options.get("size") or case.options["sizes"]
        mode = case.options["mode"].removeprefix("bi")
        call = partial(cv2.resize, image, size[::-1], interpolation=getattr(cv2, f"INTER_{mode.upper()}"))
    elif "flow" in case.arrays:
        y, x = case.arrays["flow"][0] + np.indices(image.shape[:2], np.float32)
        call = partial(cv2.remap, image, x, y, cv2.INTER_LINEAR)
    else:
        matrix = case.arrays["matrix"][0, ::-1][:, [1, 0, 2]].copy()
        flags = cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP
        call = partial(cv2.warpAffine, image, matrix, image.shape[1::-1], flags=flags)
    return lambda: [np.atleast_3d(call()).transpose(2, 0, 1)[None]]
