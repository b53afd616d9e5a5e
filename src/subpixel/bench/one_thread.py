"""The work of a data loader's worker, and tiny maps, on one thread against the fastest peers."""

import contextlib
import itertools
import math
from collections.abc import Callable, Collection, Iterator, Sequence
from functools import partial

import numpy as np
import torch

import subpixel
from subpixel.bench import runtimes
from subpixel.bench.calls import Calls, race_calls
from subpixel.bench.loader import noise
from subpixel.bench.race import Pace
from subpixel.bench.results import FORWARD, OURS, TRAINING, Row, dimensions
from subpixel.core.record import Array
from subpixel.ops.resize import Mode

PEERS = "fast_image_resize", "pic-scale"
IMAGES, ARRAYS = "shrinking PIL images on one thread", "shrinking arrays of bytes on one thread"
OPENCV, MAPS = "small pictures on one thread", "grid_sample of tiny maps on one thread"
SHRINKS = ((375, 500), (224, 224)), ((1080, 1920), (224, 224)), ((3000, 4000), (768, 1024))
# With their names in fast_image_resize.
_FILTERS: dict[Mode, str] = {"bilinear": "bilinear", "bicubic": "catmull_rom", "lanczos": "lanczos3"}
_SIDES = 64, 128, 224
TINY_MAPS = (5000, 1, 7, 11), (5000, 1, 14, 22), (2000, 4, 8, 8)


def measure(pace: Pace, phases: Sequence[str], absent: Collection[str]) -> Iterator[Row]:
    rows = [*_tiny_maps(phases)]
    if FORWARD in phases:
        rows += [*_images(absent), *_arrays(absent), *_against_opencv(absent)]
    for row, calls in rows:
        arrange, tolerance = (list, 1e-3) if row.operator == MAPS else (_as_arrays, 2e-2)
        with _one_thread():
            race_calls(row, calls, pace, tolerance=tolerance, arrange=arrange)
        yield row


@contextlib.contextmanager
def _one_thread() -> Iterator[None]:
    count = torch.get_num_threads()
    torch.set_num_threads(1)
    subpixel.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(count)
        subpixel.set_num_threads(None)


def _as_arrays(results: Sequence[Array]) -> list[np.ndarray]:
    (result,) = results
    if hasattr(result, "get_buffer"):  # an image of fast_image_resize
        return [np.frombuffer(result.get_buffer(), np.uint8).reshape(result.height, result.width, 3).copy()]
    return [np.array(result)]


def _shrinks(subject: str) -> Iterator[tuple[Row, np.ndarray, tuple[int, int], Mode]]:
    for (size, to), mode in itertools.product(SHRINKS, _FILTERS):
        yield Row(subject, f"{size[0]}×{size[1]} to {to[0]}×{to[1]}, {mode}", FORWARD), noise(*size), to, mode


def _fast_resizer(mode: Mode, method: str, source: object, new: Callable[[], Array]) -> Callable[[], Array]:
    """Return a call of fast_image_resize, which keeps its buffers and allocates only the result."""
    library = runtimes.load("cykooz_resizer")
    options = library.ResizeOptions(library.ResizeAlg.convolution(library.FilterType[_FILTERS[mode]]))
    resize = getattr(library.Resizer(), method)

    def call() -> Array:
        resize(source, result := new(), options)
        return result

    return call


def _images(absent: Collection[str]) -> Iterator[tuple[Row, Calls]]:
    pillow = runtimes.load("PIL.Image")
    for row, pixels, to, mode in _shrinks(IMAGES):
        image, size = pillow.fromarray(pixels), to[::-1]
        calls: Calls = {"Pillow": partial(image.resize, size, pillow.Resampling[mode.upper()])}
        if "fast_image_resize" not in absent:
            new = partial(pillow.new, "RGB", size, None)
            calls["fast_image_resize"] = _fast_resizer(mode, "resize_pil", image, new)
        if "pic-scale" not in absent:
            library = runtimes.load("pic_scale")
            plan = library.Plan(image.size, size, getattr(library.Resampling, mode.upper()), "RGB")
            calls["pic-scale"] = partial(plan.resize, image)
        yield row, calls | {OURS: partial(subpixel.resize, image, to, mode=mode, like="pillow")}


def _arrays(absent: Collection[str]) -> Iterator[tuple[Row, Calls]]:
    for row, pixels, to, mode in _shrinks(ARRAYS) if "fast_image_resize" not in absent else ():
        library = runtimes.load("cykooz_resizer")
        source = library.ImageData(*pixels.shape[1::-1], library.PixelType.U8x3, pixels.tobytes())
        new = partial(library.ImageData, *to[::-1], library.PixelType.U8x3)
        ours = partial(subpixel.resize, pixels, to, mode=mode, like="pillow", data_format="HWC")
        yield row, {"fast_image_resize": _fast_resizer(mode, "resize", source, new), OURS: ours}


def _against_opencv(absent: Collection[str]) -> Iterator[tuple[Row, Calls]]:
    for side in _SIDES if "opencv" not in absent else ():
        cv2 = runtimes.load("cv2")
        cv2.setNumThreads(1)
        # Neighbours are alike, even at the border: OpenCV 4 rounds positions to 1/32 of a pixel.
        waves, fading = np.sin(np.arange(side) / 9), np.minimum(np.bartlett(side) * side / 12, 1)
        colours = 128 + 60 * waves[:, None, None] + 20 * waves[:, None] * [1, 2, 3]
        image = np.uint8(colours * np.outer(fading, fading)[..., None])
        turn, flags = cv2.getRotationMatrix2D((side / 2, side / 2), 17, 1.1), cv2.WARP_INVERSE_MAP
        theirs = partial(cv2.warpAffine, image, turn, (side, side), flags=flags | cv2.INTER_LINEAR)
        ours = partial(subpixel.warp, image, matrix=turn[::-1, [1, 0, 2]].copy(), data_format="HWC")
        yield Row(OPENCV, f"warp of {side}×{side}×3", FORWARD), {"opencv": theirs, OURS: ours}
        large = noise(math.ceil(1.5 * side), 2 * side)
        ours = partial(subpixel.resize, large, (side, side), mode="linear", like="opencv", data_format="HWC")
        row = Row(OPENCV, f"{dimensions(large.shape)} to {side}×{side}, bilinear", FORWARD)
        yield row, {"opencv": partial(cv2.resize, large, (side, side)), OURS: ours}


def _tiny_maps(phases: Sequence[str]) -> Iterator[tuple[Row, Calls]]:
    """Read each map in a window of 9×9 around a random point, as in RAFT."""
    for phase, shape, mode in itertools.product(phases, TINY_MAPS, ("bilinear", "nearest")):
        random, last = torch.Generator().manual_seed(0), torch.tensor(shape[:1:-1]) - 1
        window = torch.cartesian_prod(torch.arange(-4, 5), torch.arange(-4, 5)).view(9, 9, 2)
        # No position is near a whole or a half pixel, where rounding would decide.
        centres = (torch.rand(shape[0], 1, 1, 2, generator=random) * last).floor() + 0.3
        arrays = torch.randn(shape, generator=random), (centres + window) * 2 / last - 1
        grad = torch.randn(*shape[:2], 9, 9, generator=random) if phase == TRAINING else None
        calls: Calls = {
            "torch": partial(_step, torch.nn.functional.grid_sample, mode, arrays, grad),
            OURS: partial(_step, subpixel.grid_sample, mode, arrays, grad),
        }
        yield Row(MAPS, f"{dimensions(shape)}, {mode}", phase), calls


def _step(function: Callable[..., Array], mode: str, arrays: Sequence[Array], grad: Array) -> Array:
    if grad is None:
        return function(*arrays, mode, align_corners=True)
    result = function(*[array.requires_grad_() for array in arrays], mode, align_corners=True)
    return result, *torch.autograd.grad(result, arrays, grad)
