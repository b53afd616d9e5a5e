"""One record for each subject of the benchmark. Importing this needs no framework."""

import pkgutil
from collections.abc import Mapping
from statistics import geometric_mean
from typing import Any, NamedTuple

from subpixel.bench.results import FORWARD, HALVES, PENALTY, TRAINING, Row
from subpixel.bench.targets import ON_JAX, Target, ceiling, mean, memory_over, over, to_floor, worst

MODEL, KVSTORE, NDIMAGE = "model", "kvstore", "ndimage"
_GROUPED_ROWS = ("ResNeXt C4", "Depthwise")


class Contest(NamedTuple):
    """Functions are named as "<module of this package>:<function>", and take our operator's arguments."""

    title: str
    targets: Mapping[str, tuple[Target, ...]]  # by type of device
    peer: str = ""  # the name of what PyTorch users call today,
    function: str = ""
    channels_last: bool = True  # and whether it has that layout
    runtimes: str = ""  # the function's name in each inference runtime's module, if they have the operator
    floor: str = ""  # a convolution's; by default a copy of the bytes
    thorough: bool = False  # also time half precision, a gradient penalty and fixed costs, and weigh memory
    by_default: bool = True
    tolerance: float = 0  # of forward results, if not the usual one


def resolve(name: str) -> Any:
    return pkgutil.resolve_name(f"{__package__}.{name}")


_RESIZE = {"cpu": (worst(FORWARD, 0.9), mean(FORWARD, None, 1.3), mean(TRAINING, "torch", 2), ON_JAX)}
_GATHER = {"cpu": (mean(FORWARD, "grid_sample", 5), mean(TRAINING, "grid_sample", 5), ON_JAX)}

CONTESTS = {
    "deform_conv2d": Contest(
        "Deformable convolution",
        {
            "cpu": (
                worst(FORWARD, 1),
                mean(FORWARD, None, 2),
                mean(TRAINING, "torchvision", 20),
                Target(
                    "training time over conv2d's, mean of the ungrouped rows",
                    TRAINING,
                    to_floor,
                    geometric_mean,
                    2.5,
                    at_most=True,
                    without=_GROUPED_ROWS,
                ),
                ceiling("gradient-penalty time over training's, worst row", TRAINING, over(PENALTY), 5),
                ceiling("scratch memory over its limit, worst row", None, memory_over("limit"), 1),
                *(
                    ceiling(f"{half} time over float32's, worst row", None, over(half), 1.3)
                    for half in HALVES
                ),
                ON_JAX,
            ),
            "cuda": (
                mean(TRAINING, "torchvision", 3),
                Target(
                    "peak memory in training over torchvision's, mean",
                    TRAINING,
                    memory_over("torchvision"),
                    geometric_mean,
                    0.5,
                    at_most=True,
                ),
            ),
        },
        peer="torchvision",
        function="torch_peers:deform_conv2d",
        channels_last=False,
        runtimes="deform_conv2d",
        floor="torch_peers:plain_convolution",
        thorough=True,
    ),
    "deform_conv1d": Contest(
        "Deformable convolution, 1-D",
        {"cpu": (ON_JAX,)},
        peer="grid_sample",
        function="grid_sample:deform_conv",
        floor="torch_peers:plain_convolution",
    ),
    "deform_conv3d": Contest(
        "Deformable convolution, 3-D",
        {"cpu": (ceiling("training time over conv3d's", TRAINING, to_floor, 2), ON_JAX)},
        peer="grid_sample",
        function="grid_sample:deform_conv",
        floor="torch_peers:plain_convolution",
    ),
    "roi_align": Contest(
        "RoI Align",
        {
            "cpu": (mean(FORWARD, None, 5), mean(TRAINING, "torchvision", 15), ON_JAX),
            "cuda": (mean(FORWARD, "torchvision", 2), mean(TRAINING, "torchvision", 2)),
        },
        peer="torchvision",
        function="torch_peers:roi_align",
        channels_last=False,
        runtimes="roi_align",
    ),
    "roi_align3d": Contest(
        "RoI Align of volumes",
        {"cpu": (mean(FORWARD, "grid_sample", 10), mean(TRAINING, "grid_sample", 10), ON_JAX)},
        peer="grid_sample",
        function="grid_sample:roi_align3d",
    ),
    "resize": Contest("Resize", _RESIZE, "torch", "torch_peers:resize", runtimes="resize"),
    # The same workloads on the same engine as `resize`, so it runs only when named.
    "interpolate": Contest(
        "Interpolate", _RESIZE, "torch", "torch_peers:interpolate", runtimes="interpolate", by_default=False
    ),
    "conv_transpose2d": Contest(
        "Transposed convolution",
        {"cpu": (worst(None, 0.9), mean(FORWARD, "torch", 1.2), mean(TRAINING, "torch", 1.2), ON_JAX)},
        peer="torch",
        function="torch_peers:conv_transpose2d",
        runtimes="conv_transpose2d",
    ),
    "deform_attention": Contest(
        "Deformable attention", _GATHER, "grid_sample", "grid_sample:deform_attention"
    ),
    "deform_aggregate": Contest(
        "DCNv3/v4 aggregation", _GATHER, "grid_sample", "grid_sample:deform_aggregate"
    ),
    "grid_sample": Contest(
        "grid_sample",
        {
            "cpu": (
                mean(FORWARD, None, 3).on("smooth"),
                mean(TRAINING, "torch", 3.5).on("smooth"),
                worst(None, 1.2),
                ON_JAX,
            ),
            "cuda": (mean(FORWARD, "torch", 1), mean(TRAINING, "torch", 1)),
        },
        peer="torch",
        function="torch_peers:grid_sample",
        runtimes="grid_sample",
    ),
    # The engine of `grid_sample`, so it runs only when named.
    "sample": Contest("Sample", {"cpu": (ON_JAX,)}, "grid_sample", "torch_peers:sample", by_default=False),
    "splat": Contest("Splat", {"cpu": (ON_JAX,)}, "torch", "torch_peers:splat"),
    "warp": Contest(
        "Warp",
        {"cpu": (worst(FORWARD, 1), ON_JAX.on("float32"))},
        peer="grid_sample",
        function="torch_peers:warp",
        runtimes="warp",
        tolerance=2e-2,  # bytes round either way, and OpenCV 4 rounds positions to 1/32 of a pixel
    ),
    NDIMAGE: Contest("ndimage", {"cpu": (mean(FORWARD, "scipy", 20), worst(FORWARD, 8))}),
    MODEL: Contest(
        "",  # each model has a bar of its own
        {"cpu": (Target("training step, patched over unpatched", None, Row.speedup, min, 5).on("ResNet"),)},
    ),
    KVSTORE: Contest(
        "", {"cpu": (Target("sparse push over a dense all-reduce", None, Row.speedup, min, 10),)}
    ),
}
