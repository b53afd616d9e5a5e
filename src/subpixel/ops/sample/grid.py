"""PyTorch's ``grid_sample``."""

import sys
from typing import Literal, get_args

from subpixel.core import taps
from subpixel.core.annotations import ArrayT, NDArray
from subpixel.core.record import Array
from subpixel.core.taps import Sampler
from subpixel.ops import arguments as check
from subpixel.ops.public import deferred, public
from subpixel.ops.sample import checks
from subpixel.ops.sample.record import GRID_SAMPLE

TorchMode = Literal["bilinear", "nearest", "bicubic"]  # in the order of PyTorch's numbers for them
Mode = Literal[TorchMode, "linear", "trilinear", "cubic"]
PaddingMode = Literal["zeros", "border", "reflection"]
MODES, PADDING_MODES = get_args(TorchMode), get_args(PaddingMode)
_BORDERS = {padding: border for border, padding in taps.PADDING_MODES.items() if border != "mirror"}
_NAMES = get_args(Mode)


@public(scripted="torch.nn.functional:grid_sample")
def grid_sample(
    input: ArrayT | NDArray,
    grid: ArrayT | NDArray,
    mode: Mode = "bilinear",
    padding_mode: PaddingMode = "zeros",
    align_corners: bool | None = None,
) -> ArrayT:
    """Sample at normalised coordinates, as ``torch.nn.functional.grid_sample`` does.

    Values and first gradients are PyTorch's, at its kinks too. Beyond it there are signals, bicubic volumes,
    integer images, a grid of another dtype than the image's, a shared batch of 1, and every derivative.

    >>> sp.grid_sample(np.array([[[[1.0, 2.0], [3.0, 4.0]]]]), np.zeros((1, 1, 1, 2)))
    array([[[[2.5]]]])

    Args:
        input: (N, C, ...) with one to three spatial axes.
        grid: (N, ..., rank), with as many axes as ``input``. Components are (x, y, z), from −1 to 1.
        mode: ``"bilinear"``, ``"nearest"`` (ties to the even pixel) or ``"bicubic"``, at any rank.
            ``"linear"``, ``"trilinear"`` and ``"cubic"`` are other names of the first and the last.
        padding_mode: ``"zeros"``, ``"border"`` or ``"reflection"``.
        align_corners: whether −1 and 1 are the centres of the outer pixels, or else their outer edges.

    Returns:
        A contiguous (N, C, ...) with the middle axes of ``grid``, and the kind and dtype of ``input``.
    """
    framework, grid = checks.arrays("input", input, "grid", grid, mode == "nearest")
    rank = len(checks.spatial("input", input, False))
    checks.points("grid", grid, rank, "input", input)
    check.rank("grid", grid, rank + 2, "as many as input")
    aligned = align_corners is not None and check.flag("align_corners", align_corners)
    border = _BORDERS[check.choice("padding_mode", padding_mode, PADDING_MODES)]
    border = "mirror" if aligned and border == "reflect" else border
    kernel = taps.SYNONYMS.get(check.choice("mode", mode, _NAMES), mode)
    if framework.NAME == "torch" and input.itemsize == 2:
        input = _autocast(input, grid)
    like = "torch_aligned" if aligned else "torch"
    options = Sampler("sample", mode=kernel, border=border, like=like, orders=(0,) * rank)
    return deferred(framework, GRID_SAMPLE, (input, grid, None), options)


def _autocast(input: Array, grid: Array) -> Array:
    """Widen the image where PyTorch's autocast does: on a CPU, and on a GPU if the grid is wider."""
    torch, device = sys.modules["torch"], input.device.type
    if not (input.is_floating_point() and device in ("cpu", "cuda", "xpu")):
        return input
    is_widened = torch.is_autocast_enabled(device) and (device == "cpu" or grid.dtype == torch.float32)
    return input.float() if is_widened else input
