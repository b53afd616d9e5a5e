"""What is replaced: one table a library. Importing this needs no framework.

The module of this package with the library's name has each replacement, ``abilities(module, name)`` and,
if the library has a ``gate``, ``prepare(module)``.
"""

from typing import NamedTuple


class Target(NamedTuple):
    module: str  # a regular expression, for what follows the library's name
    name: str  # of a function, a class's method or an ``autograd.Function``, if the module has it
    ours: str
    only_if_broken: bool = False


class Library(NamedTuple):
    gate: str | None  # the module after which a missing extension can be supplied
    targets: tuple[Target, ...]


_MODEL = r"models\.[\w.]+\.modeling_\w+"  # every model's file has its own copy

LIBRARIES = {
    "torchvision": Library(
        "torchvision.extension",
        (
            Target(r"ops\.deform_conv", "deform_conv2d", "deform_conv2d"),
            Target(r"ops\.roi_align", "roi_align", "roi_align"),
            Target(r"ops\.ps_roi_align", "ps_roi_align", "ps_roi_align"),
            Target(r"ops\.boxes", "nms", "nms", only_if_broken=True),  # every detector needs it
        ),
    ),
    "mmcv": Library(
        "mmcv",
        (
            Target(r"ops\.deform_conv", "DeformConv2dFunction", "deform_conv2d"),
            Target(r"ops\.modulated_deform_conv", "ModulatedDeformConv2dFunction", "modulated_deform_conv2d"),
            Target(r"ops\.roi_align", "RoIAlignFunction", "roi_align"),
            Target(r"ops\.multi_scale_deform_attn", "MultiScaleDeformableAttnFunction", "deform_attention"),
            Target(r"ops\.multi_scale_deform_attn", "multi_scale_deformable_attn_pytorch", "attend"),
            Target(r"ops\.roi_pool", "RoIPoolFunction", "roi_pool", only_if_broken=True),
            Target(r"ops\.focal_loss", "SigmoidFocalLossFunction", "sigmoid_focal_loss", only_if_broken=True),
            Target(r"ops\.carafe", "CARAFEFunction", "carafe", only_if_broken=True),
            Target(r"ops\.carafe", "CARAFENaiveFunction", "carafe", only_if_broken=True),
            Target(r"ops\.deform_roi_pool", "DeformRoIPoolFunction", "deform_roi_pool", only_if_broken=True),
            Target(
                r"ops\.roi_align_rotated", "RoIAlignRotatedFunction", "roi_align_rotated", only_if_broken=True
            ),
        ),
    ),
    "transformers": Library(
        None,
        (
            Target(_MODEL, "MultiScaleDeformableAttention.forward", "forward"),
            Target(_MODEL, "multi_scale_deformable_attention", "attend"),
            Target(_MODEL, "multi_scale_deformable_attention_v2", "attend_unevenly"),
        ),
    ),
}
