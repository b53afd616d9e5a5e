"""Random mid-size calls on the CPU kernels: the sizes choose the plan, and no plan may change a value."""

import numpy as np
import pytest
from support.cases import OPERATORS, SAMPLERS, draw, make, without
from support.evaluation import assert_close, assert_identical, incoming, reference

import subpixel as sp

WIDTHS = (1, 2, 3, 4, 7, 8, 9, 15, 16, 17, 24, 32, 33, 48, 64, 70, 130)


def mid_size(operator, random):
    """A call with the options of a small random one, on more pixels and channels."""

    def pick(*choices):
        return choices[random.integers(len(choices))]

    seed = int(random.integers(2**31))
    choices = draw(operator, seed).options
    groups, others = pick((1, 1), (1, 1), (1, 2), (2, 1), (2, 3), (1, 8), (8, 1), (8, 8), (32, 1), (16, 4))
    channels = int(np.lcm(groups, others)) * pick(
        *(w for w in WIDTHS if w * groups * others <= 200 or w == 1)
    )
    batch = pick(1, 1, 2, 3, 5)
    pixels = min(40_000 // (batch * channels), 4000)
    height = int(np.sqrt(pixels) * pick(0.3, 1, 1, 4)) + 7
    size = height, pixels // height + 7
    outputs = pick(*(w for w in WIDTHS if w * groups <= 140))
    if operator == "deform_conv2d":
        choices |= {
            "groups": groups,
            "offset_groups": others,
            "outputs": outputs,
            "kernel": pick(1, 3, (2, 3)),
        }
    elif operator in ("deform_conv1d", "deform_conv3d"):
        choices |= {"groups": groups, "offset_groups": others, "outputs": outputs, "kernel": pick(1, 2)}
        choices["dilation"] = 1
        size = height, size[1] + size[1] % 2 * (operator == "deform_conv3d")  # a row folds into two or more
    elif operator == "conv_transpose2d":
        choices |= {"groups": groups, "outputs": outputs, "kernel": pick(1, 2, 3, 4, (2, 5))}
    elif operator == "deform_aggregate":
        choices |= {"groups": groups}
    elif operator == "correlate":
        choices = {"groups": groups, "radius": pick(1, 2, (0, (11, 0))), "dilation": pick(1, 1, (2, 3))}
        choices["spread"] = pick(None, 0.2, 9)
    elif operator == "deform_attention":
        channels //= groups
        choices = {
            "heads": groups,
            "queries": pick(1, 31, 300),
            "points": pick(1, 4),
            "levels": pick(1, 3, 5),
        }
    elif operator in ("roi_align", "roi_align3d"):
        boxes, bins = ((1, 7, 20), (1, 7, (3, 9))) if operator == "roi_align" else ((1, 7), (1, 3, (5, 1, 2)))
        choices |= {"boxes": pick(*boxes), "output_size": pick(*bins), "box_grad": pick(False, True)}
        choices |= {"mode": pick("avg", "avg", "max", "onnx_max") if pixels < 500 else "avg"}
    elif operator in SAMPLERS:
        choices.pop("size", None)
        choices["mode"] = "bilinear" if operator == "grid_sample" else pick("linear", "linear", "spline3")
        choices["to" if operator in ("warp", "splat") else "places"] = pick(9, 40), pick(1, 33, 70)
        choices["items"] = pick(None, None, 1)
        if isinstance(choices.get("fill"), list):
            choices["fill"] = np.resize(choices["fill"], channels).tolist()
        if choices.get("antialias"):
            choices |= {"by": "affine", "mode": "linear"}
    elif operator in ("resize", "interpolate"):
        choices.pop("size", None)
        target = tuple(max(int(n * pick(0.13, 0.5, 1, 1.3, 2, 3)), 1) for n in size)
        choices["to" if operator == "interpolate" else "sizes"] = target
    case = make(operator, seed, batch, channels, size, **choices)
    if operator == "roi_align3d":  # Its last axis may be as short as one of channels.
        case = case.changed(data_format="NCHW")
    if "offset" in case.arrays:  # some taps travel far, out of any band of rows that a thread owns
        offset = case.arrays["offset"]
        jumps = random.integers(-height, height, offset.shape) * (
            random.random(offset.shape) < pick(0, 0.01, 1)
        )
        case = case.changed(offset=offset + 2 * jumps)
    optional = ("mask", "bias") if operator.endswith("2d") else ()
    return without(case, *(name for name in optional if pick(False, True)))


@pytest.mark.parametrize("seed", [0, 1, 2, *(pytest.param(n, marks=pytest.mark.slow) for n in range(3, 60))])
@pytest.mark.parametrize("operator", OPERATORS)
def test_any_mix_of_layouts_threads_and_requests(operator, seed, threads):
    random = np.random.default_rng([seed, OPERATORS.index(operator)])
    case = mid_size(operator, random)
    expected = reference(case)

    def any_layout(name, array):
        last = name in case.images and random.random() < 0.5
        return np.moveaxis(np.moveaxis(array, 1, -1).copy(), -1, 1) if last else array

    # In float32 a box's sample could cross a pixel's edge, or lose a near tie.
    narrow = "boxes" not in case.arrays or not (case.options["box_grad"] or case.options["mode"] != "avg")
    # PyTorch's nearest pixel depends on the dtype.
    narrow &= not (operator == "interpolate" and "nearest" in case.options["mode"])
    for count in (1, 2, 5, 16):
        threads(count)
        dtype = "float32" if narrow and random.random() < 0.7 else "float64"
        arrays = {name: any_layout(name, array.astype(dtype)) for name, array in case.arrays.items()}
        output, pullback = sp.vjp(case.function, **arrays, **case.options)
        grad = any_layout("output", incoming(output.shape).astype(dtype))
        req = {name: "null" for name in case.differentiable if count != 2 and random.random() < 0.3}
        grads = pullback(grad, req=req)
        wanted = {name: array for name, array in expected.items() if name not in req}
        where = f"{count} threads, {dtype}, {req}:"
        assert_close({"output": output, **grads}, wanted, 1e-11 if dtype == "float64" else 1e-4, where=where)
        assert_identical(pullback(grad, req=req), grads, where)
