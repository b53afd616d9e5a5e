"""The ``CorrBlock`` of torchvision's RAFT, on maps that are too large for its table of all pairs to pay.

In place of that table's levels, ``corr_pyramid`` then holds one tensor more: the first map, and the second's
levels. So the block gains no attribute, and its pickles do not name subpixel.
"""

import dataclasses
from collections.abc import Sequence
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from subpixel.compat.hooks import router
from subpixel.compat.hooks.errors import as_compiled
from subpixel.compat.hooks.pytorch import Original
from subpixel.frameworks.torch.composite import is_autocast, without_autocast
from subpixel.nn.correlation import CorrelationPyramid

# The pixels of a map from which we serve it. On a CPU the two ways take about as long at half of these.
FEWEST_PIXELS = 2800
FEWEST_PIXELS_ON_A_GPU = 14000  # not timed: from here on, the table takes a gigabyte an image


def edit(module: ModuleType) -> None:
    """Route the block's two methods."""
    router.replace(module, "CorrBlock.build_pyramid", _build, _WhereItPays(block_class=module.CorrBlock))
    router.replace(module, "CorrBlock.index_pyramid", as_compiled(_index), _AsBuilt(module.CorrBlock))


@dataclasses.dataclass(eq=False, kw_only=True)
class _WhereItPays(Original):
    """The policy for ``build_pyramid``: subpixel takes a plain block with large float32 maps."""

    block_class: object

    def why_left(self, arguments: Sequence[Any]) -> str | None:
        if (why := super().why_left(arguments)) is not None:
            return why
        block, fmap1, fmap2 = arguments
        if type(block) is not self.block_class or any(map(callable, vars(block).values())):
            return "a subclass or a changed block, which may read the table itself"
        if fmap1.ndim != 4 or fmap1.shape != fmap2.shape or min(fmap1.shape[2:]) < 2**block.num_levels:
            return router.UNREPORTED  # it raises
        if fmap1.shape[2] * fmap1.shape[3] < (FEWEST_PIXELS if fmap1.is_cpu else FEWEST_PIXELS_ON_A_GPU):
            return "on a small map, all pairs are about as fast"
        if is_autocast(fmap1) or not fmap1.dtype == fmap2.dtype == torch.float32:
            return "autocast, or a dtype other than float32"
        return None


@dataclasses.dataclass(eq=False)
class _AsBuilt(router.Policy):
    """The policy for ``index_pyramid``: whoever built the pyramid also reads it."""

    block_class: object

    def why_left(self, arguments: Sequence[Any]) -> str | None:
        block = arguments[0]
        is_ours = type(block) is self.block_class and len(block.corr_pyramid) == block.num_levels + 1
        return None if is_ours else router.UNREPORTED


def _build(self: Any, fmap1: Tensor, fmap2: Tensor) -> None:
    levels = CorrelationPyramid(self.num_levels, self.radius).build(fmap2)
    self.corr_pyramid = [fmap1.contiguous(memory_format=torch.channels_last), *levels]


def _index(self: Any, centroids_coords: Tensor) -> Tensor:
    fmap1, *levels = self.corr_pyramid
    with without_autocast(fmap1):
        return CorrelationPyramid(self.num_levels, self.radius)(fmap1, levels, centroids_coords).contiguous()
