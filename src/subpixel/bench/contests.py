"""One record for each subject of the benchmark. Importing this needs no framework."""

import pkgutil
from typing import Any, NamedTuple

MODEL, NDIMAGE = "model", "ndimage"

# The operators that `subpixel check` starts with, and the rows that it races.
MOST_USED = "deform_conv2d", "roi_align", "deform_attention", "grid_sample"
SHORT_RACE = {"deform_conv2d": ("ResNet C4", "EDVR"), "roi_align": ("1000 boxes",)}


class Contest(NamedTuple):
    """One subject. Its functions are named "<bench module>:<function>", and take our operator's arguments."""

    title: str
    peer: str = ""  # the name of what PyTorch users call today,
    function: str = ""
    channels_last: bool = True  # and whether it has that layout
    floor: str = ""  # a convolution's; by default a copy of the bytes
    thorough: bool = False  # also time half precision, a gradient penalty and fixed costs, and weigh memory
    by_default: bool = True
    halves: bool = False  # whether the peer is as accurate in 16 bits as in float32,
    bytes: bool = False  # and whether it takes uint8
    tolerance: float = 0  # of forward results, if not the usual one


def resolve(name: str) -> Any:
    return pkgutil.resolve_name(f"{__package__}.{name}")


_FLOOR = "torch_peers:plain_convolution"
_RESIZE = Contest("Resize", "torch", "torch_peers:resize", halves=True, bytes=True)

CONTESTS = {
    "deform_conv2d": Contest(
        "Deformable convolution",
        "torchvision",
        "torch_peers:deform_conv2d",
        channels_last=False,
        thorough=True,
        floor=_FLOOR,
    ),
    "deform_conv1d": Contest(
        "Deformable convolution, 1-D", "grid_sample", "grid_sample:deform_conv", floor=_FLOOR
    ),
    "deform_conv3d": Contest(
        "Deformable convolution, 3-D", "grid_sample", "grid_sample:deform_conv", floor=_FLOOR
    ),
    "roi_align": Contest("RoI Align", "torchvision", "torch_peers:roi_align", channels_last=False),
    "roi_align3d": Contest("RoI Align of volumes", "grid_sample", "grid_sample:roi_align3d"),
    "resize": _RESIZE,
    # The same workloads on the same engine as `resize`, so it runs only when named.
    "interpolate": _RESIZE._replace(
        title="Interpolate", function="torch_peers:interpolate", by_default=False
    ),
    "conv_transpose2d": Contest(
        "Transposed convolution", "torch", "torch_peers:conv_transpose2d", halves=True
    ),
    "deform_attention": Contest("Deformable attention", "grid_sample", "grid_sample:deform_attention"),
    "deform_aggregate": Contest("DCNv3/v4 aggregation", "grid_sample", "grid_sample:deform_aggregate"),
    "grid_sample": Contest("grid_sample", "torch", "torch_peers:grid_sample"),
    # The engine of `grid_sample`, so it runs only when named.
    "sample": Contest("Sample", "grid_sample", "torch_peers:sample", by_default=False),
    "splat": Contest("Splat", "torch", "torch_peers:splat"),
    "warp": Contest(
        "Warp",
        "grid_sample",
        "torch_peers:warp",
        bytes=True,
        tolerance=2e-2,  # bytes round either way, and OpenCV 4 rounds positions to 1/32 of a pixel
    ),
    "correlate": Contest("Correlation", "torch", "motion:correlate"),
    "forward_warp": Contest("Forward warp", "torch", "motion:forward_warp"),
    NDIMAGE: Contest("ndimage"),
}
