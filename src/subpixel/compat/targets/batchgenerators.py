"""batchgenerators' ``resize_segmentation`` at order 1, in one pass in place of one for each label.

The original compares scores from SciPy's ``zoom``, whose rounding decides between labels that are tied in
exact arithmetic. So where totals are close, our kernel takes SciPy's own weights, and sums them in its order.
"""

import inspect
import math
from collections.abc import Sequence
from types import ModuleType

import numpy as np

from subpixel import settings
from subpixel.compat.hooks import edits, router
from subpixel.compat.hooks.errors import Declined, Function
from subpixel.compat.operators import warm_up
from subpixel.core.cache import cached
from subpixel.cpu import memory, threads
from subpixel.cpu.program import Program
from subpixel.ops.resize.ballots import Ballot
from subpixel.ops.resize.cpu import vote_plan
from subpixel.ops.resize.cpu.records import Rule

SMALL = 1 << 12  # outputs. With fewer, the original is done before a new shape is planned
_LONGEST = 1 << 14  # on an axis up to this length, the patch leaves the zoom of one line to SciPy
_LABELS = np.dtype(np.int32)  # one compiled kernel serves labels of every dtype
_SECONDS = 1e-7  # that the original takes at least for each output, as it does with two labels
_warm_up = warm_up.WarmUp()


def edit(module: ModuleType) -> None:
    """Route the function to the replacement that was written for its release."""
    if (theirs := vars(module).get("resize_segmentation")) is None:
        return
    name, parameters = f"{module.__name__}.resize_segmentation", inspect.signature(theirs).parameters
    ours: Function = _by_majority_with_cval if "cval" in parameters else _by_majority
    ours = _by_arg_max if "seg_tiebreak" in parameters else ours
    if edits.same_parameters(theirs, ours, name):
        routed = router.route(theirs, ours, _Policy(), name)
        edits.rebind(theirs, edits.known_as(routed, module.__name__, "resize_segmentation"))


class _Policy(router.Policy):
    refusals = (TypeError,)  # arguments that do not fit the signature

    def why_left(self, arguments: Sequence[object]) -> str | None:
        return None if settings.choice.backend in ("auto", "cpu") else warm_up.OTHER_BACKEND


def _by_arg_max(
    segmentation: np.ndarray, new_shape: Sequence[int], order: int = 3, *, seg_tiebreak: Rule = "nearest"
) -> np.ndarray:
    """From release 0.25.4 on, the label with the highest score wins."""
    if seg_tiebreak not in ("nearest", "lowest", "highest"):
        raise Declined("subpixel does not know this seg_tiebreak")
    return _resized(segmentation, new_shape, order, seg_tiebreak)


def _by_majority(segmentation: np.ndarray, new_shape: Sequence[int], order: int = 3) -> np.ndarray:
    """Older releases start from zeros, and write each label in ascending order where it scores 0.5."""
    return _resized(segmentation, new_shape, order, "half")


def _by_majority_with_cval(
    segmentation: np.ndarray, new_shape: Sequence[int], order: int = 3, cval: float = 0
) -> np.ndarray:
    """The oldest releases have a ``cval``, which only order 0 uses."""
    return _resized(segmentation, new_shape, order, "half")


def _resized(segmentation: np.ndarray, new_shape: Sequence[int], order: int, rule: Rule) -> np.ndarray:
    if not isinstance(order, (int, np.integer)) or order != 1:
        raise Declined("only order 1 takes one pass")
    if type(segmentation) not in (np.ndarray, np.memmap) or segmentation.dtype.kind not in "biuf":
        raise Declined("the labels are not a plain NumPy array of real numbers")
    is_shape = len(new_shape) == segmentation.ndim and all(
        isinstance(m, (int, np.integer)) for m in new_shape
    )
    if not (is_shape and 1 <= segmentation.ndim <= 4 and segmentation.size and min(new_shape) > 0):
        raise Declined("the shapes are not those of one to four axes with pixels")
    if math.prod(shape := tuple(map(int, new_shape))) < SMALL:
        raise Declined("the call is too small to gain")
    if max(*shape, *segmentation.shape) > _LONGEST:
        raise Declined("an axis is too long")
    kind = "labels", segmentation.ndim, rule
    if settings.choice.backend == "auto" and not _warm_up.is_repaid(kind, _SECONDS * math.prod(shape)):
        raise Declined(warm_up.NOT_REPAID)
    with np.errstate(invalid="ignore"):
        labels = np.ascontiguousarray(segmentation, _LABELS)
    if not np.can_cast(segmentation.dtype, _LABELS) and not np.array_equal(labels, segmentation):
        raise Declined("a label is not a whole number of 32 bits")
    threads.use_own("NumPy")
    out = memory.empty(shape, _LABELS)
    with warm_up.fair_threads():
        program = _program(labels.shape, shape, rule, threads.count())
        program.run([memory.address(out), memory.address(labels)])
    _warm_up.finish(kind)
    return out.astype(segmentation.dtype, copy=False)


@cached
def _program(shape: tuple[int, ...], new_shape: tuple[int, ...], rule: Rule, workers: int) -> Program:
    made = Program()
    out, labels = (memory.borrowed(made.number(), each, _LABELS) for each in (new_shape, shape))
    ballots = [
        _ballot(n, m)._replace(axis=axis) for axis, (n, m) in enumerate(zip(shape, new_shape, strict=True))
    ]
    vote_plan.plan(made, out, labels, ballots, rule)
    return made


@cached
def _ballot(n: int, m: int) -> Ballot:
    """Have SciPy show its nearest pixels and its weights, whose last bits depend on how it was compiled."""
    from scipy import ndimage

    def zoomed(line: np.ndarray, order: int, mode: str, cval: float = 0) -> np.ndarray:
        return ndimage.zoom(line, m / n, np.float64, order, mode, cval, grid_mode=True)

    # Every third pixel is 1, from −1 to n, so that each of three neighbours shows its weight alone.
    pixels, outputs = np.arange(n), np.arange(m)
    nearest = zoomed(pixels, 0, "nearest").astype(np.int64)
    thirds = np.stack([zoomed(pixels % 3 == i, 1, "grid-constant") for i in range(3)])
    beyond = zoomed(np.zeros(n), 1, "grid-constant", 1)
    is_before = (beyond > 0) & (2 * outputs < m)
    thirds[np.where(is_before, -1, n) % 3, outputs] += beyond
    low = np.where(beyond > 0, nearest - is_before, nearest - (thirds[(nearest - 1) % 3, outputs] > 0))
    weights = np.stack([thirds[(low + tap) % 3, outputs] for tap in (0, 1)], 1)
    inside = low.clip(0, max(n - 2, 0))
    return Ballot(0, inside, weights, nearest - inside, 1, True, repeats=(low < 0) | (low >= n - 1))
