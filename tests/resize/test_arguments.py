"""What ``resize`` and ``interpolate`` refuse, and the limits on their tables."""

import numpy as np
import pytest
import torch

import subpixel as sp
from subpixel.ops.resize import tables

IMAGE = np.zeros((1, 2, 4, 5), np.float32)
CROP = {"sizes": (3, 3), "coordinate_transformation_mode": "tf_crop_and_resize"}


@pytest.mark.parametrize(
    ("arguments", "error", "named"),
    [
        ({"sizes": ()}, ValueError, "sizes"),
        ({"sizes": (0, 3)}, ValueError, "sizes"),
        ({"sizes": (2.5, 3)}, TypeError, "sizes"),
        ({"sizes": (2**40, 3)}, ValueError, "sizes"),
        ({"sizes": (3, 3), "axes": [2]}, ValueError, "sizes"),
        ({"sizes": 3, "axes": []}, ValueError, "axes"),
        ({"sizes": 3, "axes": (3, -1)}, ValueError, "axes"),
        ({"scales": (0, 1)}, ValueError, "scales"),
        ({"scales": 0.1}, ValueError, "scales"),
        ({"scales": 1e-300}, ValueError, "scales"),
        ({"scales": 1e300}, ValueError, "scales"),
        ({"scales": np.inf}, ValueError, "scales"),
        ({"scales": "2"}, TypeError, "scales"),
        ({"scales": 2, "keep_aspect_ratio_policy": "not_larger"}, ValueError, "keep_aspect_ratio_policy"),
        ({"sizes": 3, "keep_aspect_ratio_policy": "fit"}, ValueError, "keep_aspect_ratio_policy"),
        ({"sizes": 3, "nearest_mode": "round"}, ValueError, "nearest_mode"),
        ({"sizes": 3, "cubic_coeff_a": np.nan}, ValueError, "cubic_coeff_a"),
        ({"sizes": 3, "exclude_outside": "yes"}, TypeError, "exclude_outside"),
        ({"sizes": 3, "extrapolation_value": "0"}, TypeError, "extrapolation_value"),
        ({"sizes": 3, "data_format": "HWC"}, ValueError, "data_format.*pass 'NHWC'"),
        ({"sizes": 3, "data_format": "WHC"}, ValueError, "data_format"),
        ({"input": np.zeros(3), "sizes": 3, "data_format": "CHW"}, ValueError, "data_format"),
        ({**CROP, "roi": (0, 0, 1, 1), "mode": "area"}, ValueError, "coordinate_transformation_mode"),
        (CROP, ValueError, "roi"),
        ({**CROP, "roi": (0, 1)}, ValueError, "roi"),
        ({**CROP, "roi": (0, 0, 1, np.nan)}, ValueError, "roi"),
        ({"input": IMAGE.astype(np.int32), "sizes": 3, "mode": "linear"}, TypeError, "input"),
        ({"input": IMAGE[:, :, :0], "sizes": 3}, ValueError, "sizes"),
        ({"input": np.zeros(()), "sizes": 3}, ValueError, "sizes"),
        ({"input": [1.0, 2.0], "sizes": 3}, TypeError, "input"),
        ({"input": torch.eye(3).to_sparse(), "sizes": 3}, TypeError, "input"),
    ],
    ids=lambda value: "-".join(value) if isinstance(value, dict) else "",
)
def test_resize_names_the_bad_argument(arguments, error, named):
    with pytest.raises(error, match=named):
        sp.resize(**{"input": IMAGE, **arguments})


@pytest.mark.parametrize(
    ("arguments", "named"),
    [
        ({"size": 3, "mode": "linear"}, "input"),
        ({"input": IMAGE[0, 0], "size": 3}, "input"),
        ({"size": 3, "recompute_scale_factor": True}, "recompute_scale_factor"),
        ({"size": 3, "mode": "area", "align_corners": False}, "align_corners"),
        ({"size": 3, "mode": "lanczos"}, "antialias"),
        ({"size": 3, "mode": "lanczos", "antialias": True, "align_corners": True}, "align_corners"),
        ({"scale_factor": 0.1}, "scale_factor"),
        ({"scale_factor": 1e308}, "scale_factor"),
        ({"scale_factor": (2, 2, 2)}, "scale_factor"),
    ],
)
def test_interpolate_names_the_bad_argument(arguments, named):
    with pytest.raises(ValueError, match=named):
        sp.interpolate(**{"input": IMAGE, **arguments})


@pytest.mark.parametrize("backend", ["cpu", "reference"])
@pytest.mark.parametrize("image", [IMAGE, torch.from_numpy(IMAGE)], ids=["numpy", "torch"])
@pytest.mark.parametrize("size", [10**7, 2 * 10**9])
def test_a_result_too_large_for_memory(size, image, backend):
    with (
        sp.backend(backend),
        pytest.raises((MemoryError, RuntimeError), match=r"(?i)memory|allocate|overflow"),
    ):
        sp.resize(image, size, mode="cubic")


def test_a_table_too_large_for_memory(monkeypatch):
    monkeypatch.setattr(tables, "_physical_memory", lambda: 2**20)
    with pytest.raises(MemoryError, match="memory"):
        sp.resize(np.zeros(3), [23_456], mode="cubic")
