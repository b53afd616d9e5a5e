"""PyTorch's ``grid_sample``."""

import sys

from subpixel.core.call import Call
from subpixel.core.record import Array
from subpixel.core.taps import Sampler
from subpixel.ops import arguments as check
from subpixel.ops.public import public
from subpixel.ops.sample import checks
from subpixel.ops.sample.record import GRID_SAMPLE

MODES = {"bilinear": "linear", "nearest": "nearest", "bicubic": "cubic"}
PADDING_MODES = ("zeros", "border", "reflection")
_MODE_NAMES = tuple(MODES)


@public(scripted="torch.nn.functional:grid_sample")
def grid_sample(
    input: Array,
    grid: Array,
    mode: str = "bilinear",
    padding_mode: str = "zeros",
    align_corners: bool | None = None,
) -> Array:
    """Sample at normalised coordinates, as ``torch.nn.functional.grid_sample`` does.

    Values and first gradients are PyTorch's, at its kinks too. Beyond it there are signals, bicubic volumes,
    integer images, a grid of another dtype than the image's, a shared batch of 1, and every derivative.

    Args:
        input: (N, C, ...) with one to three spatial axes.
        grid: (N, ..., rank), with as many axes as ``input``. Components are (x, y, z), from −1 to 1.
        mode: ``"bilinear"``, ``"nearest"`` (ties to the even pixel) or ``"bicubic"``, at any rank.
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
    border = {"zeros": "constant", "border": "clamp", "reflection": "mirror" if aligned else "reflect"}[
        check.choice("padding_mode", padding_mode, PADDING_MODES)
    ]
    mode, like = MODES[check.choice("mode", mode, _MODE_NAMES)], "torch_aligned" if aligned else "torch"
    if framework.KIND == "a PyTorch tensor" and input.itemsize == 2:
        input = _autocast(input, grid)
    options = Sampler("sample", (), mode, border, 0.0, like, (), (), (0,) * rank)
    return Call(framework, GRID_SAMPLE, (input, grid, None), options)


def _autocast(input: Array, grid: Array) -> Array:
    """PyTorch's autocast widens the image on a CPU, and on a GPU if the grid is wider."""
    torch, device = sys.modules["torch"], input.device.type
    if (
        not input.is_floating_point()
        or device not in ("cpu", "cuda", "xpu")
        or not torch.is_autocast_enabled(device)
    ):
        return input
    return input.float() if device == "cpu" or grid.dtype == torch.float32 else input
