"""Fast-FoundationStereo's cost volume by groups, in its compiled and its Triton form."""

from types import ModuleType

import torch
from torch import Tensor
from torch.nn import functional

from subpixel.compat.hooks import edits, router
from subpixel.compat.hooks.pytorch import Original
from subpixel.compat.operators import motion
from subpixel.ops import arguments as check


def edit(module: ModuleType) -> None:
    """Route whichever of the two functions the module has."""
    for name, ours in (("optimized_pytorch1", _compiled_form), ("triton", _triton_form)):
        label = f"{module.__name__}.build_gwc_volume_{name}"
        theirs = vars(module).get(f"build_gwc_volume_{name}")
        if theirs is not None and edits.same_parameters(theirs, ours, label):
            edits.rebind(theirs, router.route(theirs, ours, Original(), label))


def _volume(left: Tensor, right: Tensor, maxdisp: int, num_groups: int) -> Tensor:
    """Return (N, groups, disparities, H, W)."""
    radius = 0, (check.integer("maxdisp", maxdisp, 1) - 1, 0)
    volume = motion.cost_volume(left, right, radius=radius, groups=num_groups)
    return volume.unflatten(1, (num_groups, maxdisp)).flip(2).contiguous()


def _in_groups(left: Tensor, right: Tensor, num_groups: int) -> list[Tensor]:
    if motion.check_pair(left, right)[1] % check.integer("num_groups", num_groups, 1):
        raise ValueError(f"num_groups must divide the {left.shape[1]} channels, got {num_groups}")
    return [each.unflatten(1, (num_groups, -1)) for each in (left, right)]


def _compiled_form(
    refimg_fea: Tensor, targetimg_fea: Tensor, maxdisp: int, num_groups: int, normalize: bool = True
) -> Tensor:
    pair = _in_groups(refimg_fea, targetimg_fea, num_groups)
    if normalize:
        pair = [functional.normalize(each.float(), dim=2).to(each.dtype) for each in pair]
    return _volume(pair[0].flatten(1, 2), pair[1].flatten(1, 2), maxdisp, num_groups)


@torch.no_grad()
def _triton_form(
    refimg_fea: Tensor, targetimg_fea: Tensor, maxdisp: int, num_groups: int, normalize: bool = True
) -> Tensor:
    """Divide the sums by the product of the norms, plus a little."""
    left, right = (each.float() for each in _in_groups(refimg_fea, targetimg_fea, num_groups))
    volume = _volume(left.flatten(1, 2), right.flatten(1, 2), maxdisp, num_groups)
    if normalize:
        volume /= _volume(left.norm(dim=2), right.norm(dim=2), maxdisp, num_groups).add_(1e-5)
    return volume if refimg_fea.dtype == torch.float64 else volume.to(refimg_fea.dtype)
