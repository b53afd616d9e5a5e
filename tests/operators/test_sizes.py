"""Batches and channel counts that are awkward or empty, and shapes large enough to be tiled and split."""

import numpy as np
import pytest
from support.cases import OPERATORS, make, parameters
from support.evaluation import assert_close, assert_identical, evaluate, incoming, reference

import subpixel as sp

every_operator = pytest.mark.parametrize("operator", OPERATORS)
FEW_TAPS = {"deform_conv2d": {"kernel": (1, 2)}, "deform_aggregate": {"kernel_size": (2, 1)}}
FEW_TAPS["deform_conv3d"] = {"kernel": (1, 1, 2), "padding": 0}


@every_operator
@pytest.mark.parametrize("batch", [33, 80])
def test_a_batch_equals_its_samples(operator, batch, backend):
    case = make(operator, batch=batch, channels=1, size=(2, 3), **FEW_TAPS.get(operator, {}))
    if "boxes" in case.arrays:
        corners = [0.3, 0.4, 5, 3] if operator == "roi_align" else [0.3, 0.4, 0.2, 5, 1.5, 3]
        case = case.changed(boxes=np.column_stack([np.arange(batch), np.tile(corners, (batch, 1))]))
    whole = backend.evaluate(case)
    assert_close(whole, reference(case))
    for n in (0, 32, batch - 1):
        own = {name: a[n : n + 1].copy() for name, a in case.arrays.items() if name not in parameters(case)}
        if "boxes" in own:
            own["boxes"][:, 0] = 0
        single = reference(case.changed(**own), grad=incoming(whole["output"].shape)[n : n + 1])
        for name in {"output", *own} & set(whole):
            assert_close(whole[name][n : n + 1], single[name], where=f"{name} of sample {n}")


@every_operator
@pytest.mark.parametrize("channels", [1, 3, 7, 65])
def test_odd_channel_counts(operator, channels, kernels):
    case = make(operator, batch=1, channels=channels, size=(3, 4))
    assert_close(kernels.evaluate(case, "float32"), reference(case), 1e-5)


@pytest.mark.parametrize(
    ("case", "shape"),
    [
        (make("deform_conv2d", batch=0), (0, 3, 5, 7)),
        (make("roi_align", batch=0), (0, 4, 2, 3)),
        (make("roi_align", boxes=0), (0, 4, 2, 3)),
        (make("roi_align", boxes=0, mode="max", box_grad=True), (0, 4, 2, 3)),
        (make("roi_align", channels=0, box_grad=True), (3, 0, 2, 3)),
        (make("interpolate", batch=0), (0, 4, 7, 12)),
        (make("resize", batch=0), (0, 4, 3, 8)),
        (make("conv_transpose2d", batch=0), (0, 3, 11, 12)),
        (make("deform_attention", batch=0), (0, 3, 8)),
        (make("deform_attention", queries=0), (2, 0, 8)),
        (make("deform_attention", points=0), (2, 3, 8)),
        (make("deform_attention", channels=0), (2, 3, 0)),
        (make("deform_aggregate", batch=0), (0, 4, 6, 6)),
    ],
    ids=lambda value: getattr(value, "operator", None) or "x".join(map(str, value)),
)
def test_empty_in_gives_empty_out_and_zero_gradients(case, shape, backend):
    expected = {"output": np.zeros(shape), **{n: np.zeros_like(case.arrays[n]) for n in case.differentiable}}
    with backend.running(case.operator, directions=()):
        assert_identical(evaluate(case, backend.kind), expected)
    with sp.backend("reference"):
        assert_identical(case.run(), expected["output"])


# Sizes that leave a remainder after every vector, register block, tile and share of the work.
TILED = {
    "deform_conv2d": make("deform_conv2d", channels=67, size=(19, 23), outputs=77, kernel=3),
    "deform_conv2d-deep": make("deform_conv2d", batch=1, channels=301, size=(7, 9), outputs=263, kernel=3),
    "deform_conv2d-tall": make(
        "deform_conv2d", batch=1, channels=3, size=(151, 67), outputs=5, stride=(2, 1)
    ),
    "deform_conv2d-7x7": make(
        "deform_conv2d", batch=1, channels=18, size=(15, 17), outputs=33, kernel=7, padding=3
    ),
    "deform_conv2d-offset-groups": make(
        "deform_conv2d", channels=40, size=(13, 21), outputs=19, offset_groups=8
    ),
    "deform_conv2d-groups": make("deform_conv2d", channels=80, size=(13, 17), groups=16, outputs=7),
    "deform_conv2d-wide-groups": make("deform_conv2d", channels=64, size=(11, 13), groups=4, outputs=16),
    "deform_conv2d-crossed": make("deform_conv2d", channels=90, size=(11, 13), groups=6, offset_groups=10),
    "deform_conv2d-depthwise": make(
        "deform_conv2d", channels=51, size=(17, 19), groups=51, outputs=1, offset_groups=3
    ),
    "roi_align": make(
        "roi_align", batch=3, channels=67, size=(23, 31), boxes=41, output_size=7, sampling_ratio=2
    ),
    "roi_align-adaptive": make("roi_align", batch=1, channels=19, size=(61, 47), boxes=23, box_grad=True),
    "roi_align-fine": make(
        "roi_align", channels=259, size=(9, 8), boxes=5, output_size=(14, 17), aligned=True
    ),
    "roi_align-max": make("roi_align", channels=35, size=(17, 19), boxes=21, mode="max", box_grad=True),
    "roi_align-onnx_max": make("roi_align", channels=35, size=(17, 19), boxes=21, mode="onnx_max"),
    "roi_align-sensitive": make("roi_align", channels=114, size=(17, 19), boxes=21, position_sensitive=True),
    "interpolate-nearest": make("interpolate", channels=19, size=(33, 37), mode="nearest", scale_factor=2),
    "interpolate-bilinear": make("interpolate", batch=1, channels=19, size=(31, 41), scale_factor=4),
    "interpolate-bicubic": make("interpolate", channels=35, size=(21, 23), mode="bicubic", to=(47, 39)),
    "interpolate-3d": make("interpolate", channels=3, size=(9, 17, 19), mode="trilinear", to=(14, 11, 41)),
    "resize-shrink": make("resize", batch=1, channels=3, size=(271, 483), sizes=(57, 53)),
    "conv_transpose2d": make("conv_transpose2d", channels=67, size=(17, 19), outputs=37, kernel=4, padding=1),
    "conv_transpose2d-2x2": make(
        "conv_transpose2d", batch=1, channels=291, size=(13, 11), outputs=131, kernel=2
    ),
    "conv_transpose2d-groups": make(
        "conv_transpose2d", channels=45, size=(13, 21), groups=5, outputs=17, stride=(3, 1), dilation=2
    ),
    "conv_transpose2d-depthwise": make(
        "conv_transpose2d", channels=51, size=(23, 37), groups=51, outputs=1, kernel=4
    ),
    "deform_attention": make(
        "deform_attention", channels=32, size=(19, 23), heads=3, queries=211, levels=4, points=4
    ),
    "deform_attention-odd": make(
        "deform_attention", batch=1, channels=37, size=(9, 31), heads=1, queries=701, points=3
    ),
    "deform_aggregate": make("deform_aggregate", channels=80, size=(19, 23), groups=5, kernel_size=3),
    "deform_aggregate-odd": make(
        "deform_aggregate", batch=1, channels=21, size=(53, 29), groups=3, kernel_size=5, stride=2
    ),
}


@pytest.mark.parametrize("name", TILED)
def test_tiled_shapes_are_right_and_repeatable_on_any_thread_count(name, threads, kernel_calls):
    case = TILED[name]
    expected = reference(case)
    for count, kind, dtype, layout in [
        (1, "numpy", "float32", "NCHW"),
        (2, "torch", "float32", "channels_last"),
        (3, "numpy", "float64", "channels_last"),
        (3, "torch", "float32", "NCHW"),
        (16, "numpy", "float32", "channels_last"),
        (16, "torch", "float64", "NCHW"),
    ]:
        threads(count)
        where = f"{count} threads, {kind}, {dtype}, {layout}:"
        laid_out = case.to(layout=layout)
        with sp.backend("cpu"):
            first, second = (evaluate(laid_out, kind, dtype) for _ in range(2))
        assert_close(first, expected, 1e-11 if dtype == "float64" else 3e-5, where=where)
        assert_identical(second, first, where)
    assert {key.split(".")[2] for key in kernel_calls} == {"forward", "backward"}
