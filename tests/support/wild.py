"""Seeded calls with wild shapes, strides, options and values, and what must hold for each."""

import dataclasses
from unittest import mock

import numpy as np
import torch

import subpixel as sp
from subpixel.catalog import OPERATORS, Case
from subpixel.core import cache, taps
from subpixel.core.draw import Dice as TameDice
from subpixel.cpu import memory, views
from subpixel.ops.arguments import LIMIT
from subpixel.ops.deform_aggregate import cpu as deform_aggregate
from subpixel.ops.resize import COORDINATE_MODES, LIBRARIES, NEAREST_MODES
from subpixel.ops.resize.cpu import long_axes
from subpixel.ops.sample.samples import KERNELS
from support.cases import SAMPLERS, make
from support.evaluation import (
    DTYPES,
    assert_close,
    assert_identical,
    convert,
    dtype_name,
    evaluate,
    incoming,
    widen,
)
from support.guards import Fence

WIDTHS = (1, 1, 2, 3, 4, 7, 8, 9, 15, 16, 17, 31, 33, 65)  # around every vector length
FAR = (np.inf, -np.inf, 1e30, -1e30, 3e38, 2.0**63, 65504, -1e4, 1e-40)
WIDE = (1e9, -1e9, 2.0**31, -(2.0**31), 2.0**32, 3e11, -3e11)  # past 32 bits, yet a box's samples still count
FEW = 40  # the seeds of the quick tests
RESIZERS = ("resize", "interpolate")
# In these trials two candidates for a maximum are equal in exact arithmetic, so either may take the gradient.
TIED = {("roi_align", 594), ("roi_align", 967), ("roi_align3d", 230), ("roi_align3d", 317)}
TOLERANCES = {"float64": 1e-10, "float32": 1e-4, "float16": 4e-3, "bfloat16": 3e-2}


class Dice(TameDice):
    """Makes an operator's own ``draw`` go to extremes."""

    @classmethod
    def seeded(cls, *seed):
        return cls(np.random.default_rng(seed))

    def chance(self, probability=0.5):
        return bool(self.rng.random() < probability)

    def rarely(self, usual, *extremes):
        return self.pick(*extremes) if self.chance() else usual

    def width(self):
        return self.pick(*WIDTHS)

    def size(self, rank=2, longest=None):
        if rank == 1:
            return self.integers(1, self.pick(9, 300), 1)
        if rank == 3:
            return self.pick(self.integers(1, 3, 3), self.integers(1, 8, 3), [37, 1, 2], [2, 1, 40])
        return self.pick(self.integers(1, 3), self.integers(1, 9), self.integers(5, 24), [1, 70], [37, 1])

    def window(self, kernel):
        """Strides, dilations and paddings, up to the largest allowed, with which the window fits."""
        size, stride, dilation, padding = self.size(len(kernel)), [], [], []
        for n, k in zip(size, kernel, strict=True):
            if self.chance(0.12):
                step = self.pick(2**16, 2**30, LIMIT)
                spacing, sides = self.pick(1, step // k), [self.pick(0, step), step]
            else:
                step, spacing, sides = self.pick(1, 1, 2, 3, 11), self.pick(1, 1, 2, 7), self.integers(0, 3)
                sides[self.integer(0, 1)] += max(spacing * (k - 1) + 1 - n - sum(sides), 0)
            stride, dilation, padding = [*stride, step], [*dilation, spacing], padding + sides
        return {"size": size, "stride": stride, "dilation": dilation, "padding": padding}

    def sprinkle(self, array, values):
        chosen = self.rng.random(array.shape) < self.pick(0.02, 0.1, 0.5)
        return np.where(chosen, self.rng.choice(values, array.shape), array)


def _choices(dice, operator, thorough):
    """The operator's own draw, unless its wild calls have another form than those that a peer takes."""
    if operator in SAMPLERS:
        return _sampler(dice, operator, thorough)
    choices = globals().get(f"_{operator}", OPERATORS[operator].draw)(dice)
    if "offset_scale" in choices and max(choices["dilation"]) > 7:
        choices["offset_scale"] = 1  # float32 cannot place such taps once they are scaled
    return choices


def _roi_align(dice):
    bins, sensitive = dice.pick(dice.integers(1, 3), dice.integers(1, 9), [1, 19]), dice.chance(0.2)
    return {
        "size": dice.size(),
        "channels": dice.integer(1, 3) * bins[0] * bins[1] if sensitive else dice.width(),
        "boxes": dice.pick(0, 1, 2, 3, 5, 17),
        "output_size": bins,
        "spatial_scale": dice.pick(1, 0.5, 0.0625, 4.0, -1.0),
        "sampling_ratio": dice.pick(-1, 0, 1, 2, 5),
        "aligned": dice.chance(),
        "mode": dice.pick("avg", "avg", "max", "onnx_max"),
        "position_sensitive": sensitive,
        "box_grad": dice.chance(),
    }


def _roi_align3d(dice):
    choices, bins = _roi_align(dice), dice.pick(dice.integers(1, 3, 3), [7, 1, 2], [1, 1, 9])
    if choices["position_sensitive"]:
        choices["channels"] = dice.integer(1, 2) * int(np.prod(bins))
    return choices | {"size": dice.size(3), "output_size": bins, "sampling_ratio": dice.pick(-1, 0, 1, 2, 3)}


def _conv_transpose2d(dice):
    size, kernel, groups = dice.size(), dice.integers(1, 5, 2), dice.pick(1, 1, 2, 3)
    channels, outputs = groups * dice.pick(*WIDTHS), dice.pick(*WIDTHS[:-1])
    if dice.chance(0.25):
        groups, outputs = channels, dice.pick(1, 1, 2)
    choices = {"stride": [], "dilation": [], "padding": [], "output_padding": []}
    for n, k in zip(size, kernel, strict=True):
        step = LIMIT if n == 1 and dice.chance(0.3) else dice.pick(1, 2, 2, 3, 5)
        spacing = LIMIT if k == 1 and dice.chance(0.3) else dice.pick(1, 1, 2, 3)
        spare = (n - 1) * step + (k - 1) * spacing
        low = dice.integer(0, dice.pick(min(spare, 2), spare))
        choices["padding"] += [low, dice.integer(0, dice.pick(0, spare - low))]
        choices["output_padding"].append(dice.integer(0, min(max(step, spacing), 4) - 1))
        choices["stride"].append(step)
        choices["dilation"].append(spacing)
    return {
        "size": size,
        "kernel": kernel,
        "channels": channels,
        "outputs": outputs,
        "groups": groups,
        "without": dice.some("bias"),
        **choices,
    }


def _interpolate(dice):
    size = dice.pick(
        dice.size(), dice.size(), [dice.integer(1, 300)], dice.integers(1, 6, 3), dice.integers(30, 150, 2)
    )
    smooth = {1: ["linear"], 2: ["bilinear", "bicubic"] * 2, 3: ["trilinear"]}[len(size)]
    choices = {"mode": dice.pick("nearest", "nearest-exact", "area", *smooth)}
    if choices["mode"] in smooth:
        choices |= {"align_corners": dice.chance(), "antialias": len(size) == 2 and dice.chance()}
    target = [dice.pick(1, n, 2 * n, dice.integer(1, 20), n + 1) for n in size]
    choices |= (
        {"to": target}
        if dice.chance()
        else {"scale_factor": [(m + 0.3) / n for m, n in zip(target, size, strict=True)]}
    )
    return {"size": size, "channels": dice.pick(*WIDTHS), **choices}


def _resize(dice):
    size = dice.pick(dice.size(), dice.size(), [], dice.integers(1, 4, 4))
    axes = dice.rng.permutation(len(size) + 2)[: dice.integer(1, 3)].tolist()
    mode = dice.pick("nearest", "linear", "cubic")
    choices = {
        "size": size,
        "channels": dice.pick(*WIDTHS),
        "axes": axes,
        "sizes": [dice.pick(1, 2, 3, 8, 13) for _ in axes],
        "mode": mode,
        "like": dice.pick(*LIBRARIES),
        "coordinate_transformation_mode": dice.pick(*COORDINATE_MODES),
        "nearest_mode": dice.pick(*NEAREST_MODES),
        "exclude_outside": dice.chance(),
        "antialias": mode != "nearest" and dice.chance(),
        "roi": [dice.pick(0.0, 1.0, 0.3, -0.4, 1.7, 1e30, -1e300) for _ in 2 * axes],
        "extrapolation_value": dice.pick(0.0, -3.0),
    }
    idle = ["exclude_outside" if mode == "nearest" else "nearest_mode"]
    if choices["coordinate_transformation_mode"] != "tf_crop_and_resize":
        idle += "roi", "extrapolation_value"
    return {name: value for name, value in choices.items() if name not in idle}


def _sampler(dice, operator, thorough):
    """Each rank, mode and dtype is a kernel to compile: unless ``thorough``, few pairs are drawn."""
    rank, mode = dice.pick(*KERNELS, *[(2, "linear")] * 4)
    if thorough:
        rank, mode = dice.integer(1, 3), dice.pick(*taps.MODES)
    size, other = (
        {1: [dice.integer(1, 300)], 2: dice.size(), 3: dice.integers(1, 7, 3)}[rank] for _ in range(2)
    )
    choices = {"size": size, "channels": dice.pick(*WIDTHS), "items": dice.pick(None, None, None, 1)}
    if operator == "grid_sample":
        return choices | {
            "places": other,
            "mode": {"nearest": "nearest", "linear": "bilinear"}.get(mode, "bicubic"),
            "padding_mode": dice.pick("zeros", "border", "reflection"),
            "align_corners": dice.chance(),
        }
    choices |= {"mode": mode, "border": dice.pick(*taps.BORDERS)}
    if choices["border"] == "constant" and operator != "splat":
        choices["fill"] = dice.pick(0.0, -3.0)
    if operator == "warp":
        choices["by"] = dice.pick("flow", "flow", "affine")
    return choices | {"places" if operator == "sample" else "to": other}


def _with_wild_values(dice, case):
    """The case with coordinates on and far off the pixels, and which kind of poison it holds."""
    poison, arrays = dice.pick("none", "none", "far", "wide", "nan coordinates", "data"), {}
    for name, array in case.arrays.items():
        if name in case.coordinates:
            # Binary fractions put samples exactly on pixels and borders, in float32 as in float64.
            grain = dice.pick(2, 64) if name == "sampling_locations" else dice.pick(1, 2, 8)
            array = np.round(array * grain * dice.pick(1, 1, 4, -1)) / grain
            if poison != "none":
                array = dice.sprinkle(array, {"far": FAR, "wide": WIDE}.get(poison, (*FAR, np.nan, np.nan)))
            if case.options.get("reduce") == "mean":  # it jumps at the least share, which an index absorbs
                array = np.where(array == 1e-40, 0, array)
            if name == "boxes":
                array[:, 0] = dice.sprinkle(case.arrays[name][:, 0], (-1, -1e30, -np.inf, 0.9))
        elif poison == "data":
            array = dice.sprinkle(array, (*FAR, np.nan))
        arrays[name] = array
    return case.changed(**arrays), poison


def _restrided(dice, array):
    """The same values, with permuted, skipping or (in NumPy) reversed strides."""
    if dice.chance(0.3):
        return array
    order = dice.pick([0, *range(2, array.ndim), 1][: array.ndim], dice.rng.permutation(array.ndim).tolist())
    tensor = torch.is_tensor(array)
    steps = [dice.pick(1, 1, 2, 1 if tensor else -1) for _ in order] if dice.chance(0.4) else [1] * array.ndim
    shape = [array.shape[axis] * abs(step) for axis, step in zip(order, steps, strict=True)]
    block = array.new_zeros(shape) if tensor else np.zeros(shape, array.dtype)
    view = block[tuple(slice(None, None, step) for step in steps)]
    view = (view.permute if tensor else view.transpose)(np.argsort(order).tolist())
    view[...] = array
    return view


@dataclasses.dataclass
class Trial:
    case: Case
    dtypes: dict
    kind: str
    poison: str
    expanded: dict  # the axis along which an array is broadcast
    threads: int
    seed: int

    def __str__(self):
        arrays = {name: (array.shape, self.dtypes[name]) for name, array in self.case.arrays.items()}
        rest = f"{self.kind}, poison {self.poison}, expanded {self.expanded}, {self.threads} threads"
        return f"{self.case.operator}, seed {self.seed}: {arrays}, {self.case.options}, {rest}"

    def prepared(self, name, array):
        if name not in self.expanded:
            return _restrided(Dice.seeded(self.seed, len(name)), array)
        first = array[(slice(None),) * self.expanded[name] + (slice(1),)]
        return first.expand(array.shape) if torch.is_tensor(array) else np.broadcast_to(first, array.shape)

    def results(self):
        found = evaluate(self.case, self.kind, self.dtypes, prepare=self.prepared)
        return found | (self.second_order(self.dtypes, self.prepared) if self.kind == "torch" else {})

    def second_order(self, dtypes, prepare=lambda name, array: array):
        """Gradients of a sum of the gradients, for the arguments and the incoming gradient."""
        arrays = {
            name: prepare(name, convert(x, "torch", dtypes[name])) for name, x in self.case.arrays.items()
        }
        leaves = {name: arrays[name].requires_grad_() for name in self.case.differentiable}
        output = self.case.run(**arrays)
        grad = prepare("output", convert(incoming(output.shape)).to(output.dtype)).requires_grad_()
        first = torch.autograd.grad(output, list(leaves.values()), grad, create_graph=True)
        total = sum((part * convert(incoming(part.shape))).sum() for part in first) + 0 * grad.sum()
        leaves["output"] = grad
        second = torch.autograd.grad(total, list(leaves.values()), materialize_grads=True)
        return {f"second {name}": part for name, part in zip(leaves, second, strict=True)}


def draw(operator, seed):
    dice = Dice.seeded(seed)
    batch, is_sampler, thorough = dice.pick(0, *[1] * 8, *[2] * 8, 3, 3, 5), operator in SAMPLERS, seed >= FEW
    choices = _choices(dice, operator, thorough)
    case = make(operator, seed, batch or int(0 in choices.get("axes", ())), **choices)
    case, poison = _with_wild_values(dice, case)
    if operator not in ("deform_attention", "resize", "grid_sample") and dice.chance(0.3):
        moved = {name: np.moveaxis(x, 1, -1) for name, x in case.arrays.items() if name in case.images}
        case = case.changed(**moved, data_format="NHWC")
    elif operator in (
        "interpolate",
        "roi_align",
        "roi_align3d",
        "sample",
        "warp",
    ):  # it may look channels-last
        case = case.changed(data_format="NCHW")

    usual, mixed = dice.pick("float32", *DTYPES), dice.chance(0.2)
    if is_sampler and not thorough and (len(choices["size"]) != 2 or "linear" not in choices["mode"]):
        usual, mixed = dice.pick("float32", "float64"), False
    if is_sampler and thorough and max(choices["to" if operator == "splat" else "size"]) == 1:
        usual, mixed = "float64", False  # one pixel has no slopes: in float32 both sides would be noise
    if choices.get("reduce") == "mean" and thorough:
        usual, mixed = "float64", False  # likewise, a mean is flat where one value lands, or equal ones
    dtypes = {name: dice.pick(*DTYPES) if mixed else usual for name in case.arrays}
    expanded = {name: dice.integer(0, x.ndim - 1) for name, x in case.arrays.items() if dice.chance(0.1)}
    expanded.pop("boxes", None)
    if (operator, seed) == ("roi_align3d", 857):  # Its maxima would all tie along the broadcast axis.
        del expanded["input"]
    trial = Trial(
        case, dtypes, dice.pick("numpy", "torch"), poison, expanded, dice.pick(1, 2, 2, 3, 16), seed
    )
    rounded = {
        name: widen(trial.prepared(name, convert(x, "torch", dtypes[name])))
        for name, x in case.arrays.items()
    }
    return dataclasses.replace(trial, case=case.changed(**rounded))


def check(operator, seed):
    """Run one wild call behind guard pages; return how many kernel calls that took."""
    with np.errstate(all="ignore"):
        return check_trial(draw(operator, seed))


def check_trial(trial):
    with np.errstate(all="ignore"):
        try:
            found, entries = _guarded(trial.results, trial.threads)
            _compare_with_reference(trial, found)
            if trial.case.operator in RESIZERS:
                _check_integers(trial)
        except Exception as error:
            raise AssertionError(f"{error!r} in {trial}") from error
    return entries


def _guarded(compute, threads):
    """Compute behind a fence at either end, sharing even the smallest work among the threads."""
    runs, fences = [], (Fence("end"), Fence("start", fill=0x41))
    sp.set_num_threads(threads)
    try:
        for fence in fences:
            with fence.around_kernels(), mock.patch.object(views, "_GRAIN", 1), sp.backend("cpu"):
                runs.append(compute())
    finally:
        sp.set_num_threads(None)
    # An element that is left unwritten, or made from unwritten memory, differs between the fills.
    assert_identical(*runs)
    return runs[0], fences[0].entries


def _check_integers(trial):
    """Nearest copies items of any size. Other modes take uint8, which a tie may round either way."""
    nearest, dice = trial.case.options["mode"].startswith("nearest"), Dice.seeded(trial.seed)
    dtype = dice.pick("uint8", "int16", "int32", "int64") if nearest else "uint8"
    image = trial.prepared(
        "input", dice.rng.integers(256, size=trial.case.arrays["input"].shape, dtype=dtype)
    )
    found, _ = _guarded(lambda: trial.case.run(input=image), trial.threads)
    with sp.backend("reference"):
        np.testing.assert_allclose(widen(found), trial.case.run(input=image), atol=0 if nearest else 2)


def cancelling_terms():
    """A call in float16 with many outputs and few samples, whose second derivative's terms nearly cancel."""
    window = {"padding": [LIMIT] * 2, "stride": [LIMIT], "dilation": [LIMIT // 2], "convention": "mmcv"}
    case = make("deform_conv1d", 313, 1, 12, (6,), kernel=2, groups=3, offset_groups=3, outputs=31, **window)
    eighths = np.reshape([6, 15, -9, 2, 23, -17, 11, 14, 3, 15, 0, 25], (1, 6, 2))
    arrays = {name: widen(convert(x, "torch", "float16")) for name, x in case.arrays.items()}
    case = case.changed(**arrays | {"offset": eighths / 8})
    return Trial(case, dict.fromkeys(arrays, "float16"), "torch", "none", {}, 2, 313)


def check_faulty(fault):
    """Check a kernel with a planted fault, to show that such a fault cannot pass."""
    forward = deform_aggregate.forward

    def faulty(program, out, *arguments, **jet):
        last, kept = out[-1, -1, -1, -1:], program.scratch((1,), out.dtype)
        program.call(np.copyto, kept, last)
        forward(program, out, *arguments, **jet)
        if fault == "unwritten":
            program.call(np.copyto, last, kept)
        else:
            program.call(np.copyto, memory.borrowed(program.take(100), (101,), np.dtype("u1")), 0)

    cache.clear()
    with mock.patch.object(deform_aggregate, "forward", faulty):
        try:
            check("deform_aggregate", 1)
        finally:
            cache.clear()


def _compare_with_reference(trial, found):
    if trial.poison == "data":  # which outputs a non-finite pixel spoils is the kernel's choice
        return
    # Box geometry, nearest pixels and far positions follow float32 arithmetic, unless an array is float64.
    narrow = trial.case.operator in ("roi_align", "roi_align3d", *RESIZERS, *SAMPLERS)
    precise = "float32" if narrow and "float64" not in trial.dtypes.values() else "float64"
    if trial.poison == "wide" and "boxes" in trial.case.arrays and precise == "float32":
        return  # float32 cannot tell the samples of such a box apart
    expected = _reference(trial, precise)
    if (trial.case.operator, trial.seed) in TIED:
        expected |= _nearest_beside_a_tie(trial, found)
    tolerance = max(TOLERANCES[dtype] for dtype in trial.dtypes.values())
    # An infinity times an index or a scale of 0 is a NaN position too.
    has_nan = trial.case.operator in SAMPLERS and expected["output"].isnan().any()
    for name in ["output"] if has_nan or trial.poison == "nan coordinates" else expected:
        rounded = convert(widen(expected[name]), "torch", dtype_name(found[name]))  # it may overflow
        assert_close(found[name], rounded, tolerance, where=name)


def _reference(trial, dtype):
    with sp.backend("reference"):
        expected = evaluate(trial.case, "torch", dtype)
        if trial.kind == "torch" and trial.poison == "none":
            expected |= trial.second_order(dict.fromkeys(trial.dtypes, dtype))
    return expected


def _nearest_beside_a_tie(trial, found):
    """Nudge the boxes in many directions, and take each element's derivative that is nearest to ours."""
    boxes, rng = trial.case.arrays["boxes"], np.random.default_rng(0)
    nudges = 1e-9 * rng.standard_normal((40, *boxes.shape)) * (np.arange(boxes.shape[1]) > 0)
    cases = [trial.case.changed(boxes=boxes + nudge) for nudge in (0, *nudges)]
    runs, nearest = [_reference(dataclasses.replace(trial, case=case), "float64") for case in cases], {}
    for name in runs[0].keys() - {"output"}:
        sides = np.stack([widen(run[name]) for run in runs])
        nearest[name] = np.take_along_axis(sides, np.abs(sides - widen(found[name])).argmin(0)[None], 0)[0]
    return nearest


def check_streams(seeds):
    """Wild resizing in which every axis counts as long."""
    with mock.patch.multiple(long_axes, LONG=0, TOO_LONG=0, _BAND=6):
        return sum(check(operator, seed).total() for operator in RESIZERS for seed in seeds)
