"""The usual calls, whose kernels ``subpixel compile`` builds.

No kernel is named here. The calls come from the catalog, so a new operator, mode or strategy joins the list
by itself, and ``tests/cli/test_compile.py`` checks that fresh calls need nothing else.
"""

import contextlib
import functools
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from unittest import mock

import numpy as np

import subpixel
from subpixel import ndimage
from subpixel.catalog import OPERATORS, Case, Samples
from subpixel.core.draw import Dice
from subpixel.cpu import isa, memory, native, rehearsal, views
from subpixel.frameworks import numpy as adapter

DTYPES = ("float32", "float64", "float16", "bfloat16", "uint8", "int16")
FAMILIES = (*OPERATORS, "ndimage")

Call = Callable[[], object]

_MODES = ("nearest", "linear", "cubic", "label")  # for each function that takes them
_SHAPES = (300,), (7, 10), (96, 96), (1000, 1500), (3, 4, 5), (24, 24, 24), (3, 400, 400)  # for ndimage
_MIXED = ("warp", "sample", "roi_align")
DRAWS = 96
_MOST_VALUES = 1 << 15  # of a drawn image, as building its call takes time


def kernels(family: str, dtypes: Sequence[str], target: isa.Isa) -> set[native.Kernel]:
    """Return the kernels of one of ``FAMILIES``. This plans calls, so no other thread may compute."""
    if family == "ndimage":
        calls = of_ndimage(dtypes, _SHAPES)
    else:
        samples = OPERATORS[family]
        special = [*samples.samples, *_OWN_CASES.get(family, lambda _: ())(samples)]
        cases = itertools.chain(special, _cases(samples), drawn(samples, range(DRAWS)))
        # A matrix, boxes or points that NumPy has computed are float64, whatever the image is.
        mixed = in_dtypes(special if family in _MIXED else (), dtypes, coordinates="float64")
        calls = itertools.chain(in_dtypes(cases, dtypes), mixed)
    # Small calls are then shared among threads as large ones are.
    with mock.patch.object(views, "_GRAIN", 1):
        return needed(calls, target) | {native.Kernel("help", "f", None, ())}


def needed(calls: Iterable[Call], target: isa.Isa) -> set[native.Kernel]:
    """Return the kernels that these calls need, each on some number of threads."""
    as_bfloat16 = mock.patch.dict(adapter._NAMES, {memory.BFLOAT16: "bfloat16"})  # even without ml_dtypes
    with rehearsal.rehearsing(target) as found, as_bfloat16, np.errstate(all="ignore"):
        try:
            for call, threads in zip(calls, itertools.cycle((1, 2, 16, 1, 3, 64, 8))):
                subpixel.set_num_threads(threads)
                with contextlib.suppress(TypeError, ValueError):  # The function refuses this dtype or mode.
                    call()
        finally:
            subpixel.set_num_threads(None)
    return found


def in_dtypes(cases: Iterable[Case], dtypes: Sequence[str], coordinates: str = "float32") -> Iterator[Call]:
    """Yield the calls of each case in each dtype and layout, with and without gradients."""
    for case, layout, dtype in itertools.product(cases, ("NCHW", "channels_last"), dtypes):
        yield functools.partial(_train, case, layout, dtype, coordinates)


def _train(case: Case, layout: str, dtype: str, coordinates: str) -> None:
    arrays = {}
    for name, array in case.arrays.items():
        own = _dtype(dtype if name not in case.coordinates or dtype == "float64" else coordinates)
        axis = 1 if name in case.images and case.data_format == "NCHW" and layout != "NCHW" else -1
        arrays[name] = np.moveaxis(np.zeros(np.moveaxis(array, axis, -1).shape, own), -1, axis)
    if "float" in dtype:
        with contextlib.suppress(TypeError, ValueError):  # Labels have no gradient.
            result, pullback = subpixel.vjp(case.function, **arrays, **case.options)
            pullback(result)
            return
    case.run(**arrays)


def _dtype(name: str) -> np.dtype:
    return memory.BFLOAT16 if name == "bfloat16" else np.dtype(name)


class _AnySize(Dice):
    """Draws lengths, which are the ranges that reach beyond 4, and channels by dice of their own."""

    lengths: Dice

    def integers(self, low: int, high: int, count: int = 2) -> list[int]:
        if high <= 4:
            return super().integers(low, high, count)
        return self.lengths.integers(low, high * self.lengths.pick(1, 3, 9), count)

    def width(self) -> int:
        return self.lengths.pick(1, 2, 3, 4, 8, 16, 32, 64)


def drawn(samples: Samples, seeds: Iterable[int], sizes: int = 0) -> Iterator[Case]:
    """Yield calls with the operator's own random options. ``sizes`` seeds the lengths and the channels."""
    for seed in seeds:
        lengths = Dice(np.random.default_rng([seed, 3, sizes]))
        for _ in range(8):
            (dice := _AnySize(np.random.default_rng([seed, 2]))).lengths = lengths
            choices = samples.draw(dice)
            if choices["channels"] * np.prod(choices["size"]) <= _MOST_VALUES:
                yield samples.make(seed, lengths.integer(1, 2), **choices)
                break


def _cases(samples: Samples) -> Iterator[Case]:
    for channels, side in (1, 64), (3, 160), (4, 7), (16, 48), (64, 8), (64, 48), (256, 4):
        kinds = [samples.model, samples.wide, *samples.variants.values()]
        if "outputs" in samples.model:  # convolutions: depthwise, in narrow groups, and with a vast kernel
            kinds += [
                samples.model | {"groups": n, "outputs": channels // n} for n in {channels, min(channels, 4)}
            ]
            kinds += [{"kernel": 200, "stride": 200, "size": (2, 2), "outputs": 1}] * (channels == 1)
        for choices in kinds:
            with contextlib.suppress(ValueError):
                yield samples.make(**{"batch": 1, "channels": channels, "size": (side, side), **choices})
    if "mode" in samples.function.__annotations__:
        for mode, size in itertools.product(_MODES, ((20, 20), (6, 6, 6))):
            with contextlib.suppress(ValueError):
                yield samples.make(size=size, mode=mode)


def _pictures(samples: Samples) -> Iterator[Case]:
    """Resizing has kernels for each number of channels, for halving, for long axes, and for flat regions."""
    modes, likes = ("linear", "area", "label"), ("onnx", "opencv", "pillow")
    for channels, side, mode, like in itertools.product((1, 2, 3, 4), (64, 50), modes, likes):
        yield samples.make(
            0, 1, channels, (128, 128), sizes=(side, side), mode=mode, like=like, antialias=None
        )
    for mode, sizes in itertools.product(modes, ((9,), (9, 9), (9, 9, 9))):
        yield samples.make(0, 1, 1, (8, 8, 8), sizes=sizes, mode=mode, antialias=None)
    for sizes in (3,), (1 << 17,):
        yield samples.make(0, 1, 1, (1 << 18,), sizes=sizes, mode="linear")
    for like in ("onnx", "torch"):
        yield samples.make(0, 1, 5, (100, 100), sizes=(1, 3), mode="area", like=like, antialias=None)


def _maps(samples: Samples) -> Iterator[Case]:
    """The sampler has kernels of its own for few channels, and a warp one for each number of them."""
    own = {"by": "affine"} if samples.function is subpixel.warp else {}
    for channels, mode in itertools.product((1, 2, 3, 4, 16), ("nearest", "linear")):
        yield samples.make(0, 8, channels, (9, 9), mode=mode, **own)
        yield samples.make(0, 1, channels, (9, 9), mode=mode, **own)


def _wide_layers(samples: Samples) -> Iterator[Case]:
    """Only such transposed convolutions go to the deformable engine with every instruction set and dtype."""
    yield samples.make(0, 1, 128, (48, 48), outputs=128, kernel=3, stride=1)


_OWN_CASES: dict[str, Callable[[Samples], Iterable[Case]]] = {
    "resize": _pictures,
    "conv_transpose2d": _wide_layers,
    **dict.fromkeys(("sample", "grid_sample", "warp"), _maps),
}


def of_ndimage(dtypes: Sequence[str], shapes: Iterable[Sequence[int]]) -> Iterator[Call]:
    for dtype, shape, order in itertools.product(dtypes, shapes, (0, 1, 3)):
        image = np.zeros(shape, _dtype(dtype))
        for function, argument in (
            (ndimage.zoom, 0.4),
            (ndimage.zoom, 1.5),
            (ndimage.shift, 0.5),
            (ndimage.rotate, 30),
            (ndimage.affine_transform, np.eye(len(shape)) + 0.1),
            (ndimage.map_coordinates, np.zeros((len(shape), 9))),
        ):
            for mode in ("constant", "nearest", "reflect"):
                yield functools.partial(function, image, argument, order=order, mode=mode)
            # Under the patch, SciPy's sums are in float64.
            yield functools.partial(function, image, argument, output=np.float64, order=order)
        yield functools.partial(ndimage.spline_filter, image, order)
        yield functools.partial(ndimage.spline_filter1d, image, order)
